"""Which version of a label a pull or a merge keeps."""

import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import saeml
from saeml_schema.format.table_schemas import get_side_table_schema
from saeml_schema.write.writer import open_writer


@pytest.fixture
def store(tmp_path):
    (store := saeml.create(tmp_path / "store")).append(["a"], [[[1] * 8]], sae="s")
    return store


def read_labels(store):
    return store.refresh().sql("SELECT label FROM labels WHERE feature = 7").fetchall()


def test_pull_after_label_change_keeps_the_newer(store, tmp_path):
    store.label(7, "old")
    old_pack = store.pack(tmp_path / "old.zip")
    saeml.pull(store.path, root := tmp_path / "pulled")
    store.label(7, "intermediate")
    store.label(7, "new")
    for source in (store.path, old_pack):
        assert read_labels(saeml.pull(source, root)) == [("new",)]


def test_pull_after_own_label_change_never_overwrites_it(store, tmp_path):
    store.label(7, "old")
    (pulled := saeml.pull(store.path, tmp_path / "pulled")).label(7, "mine")
    assert read_labels(saeml.pull(store.path, pulled.path)) == [("mine",)]
    store.label(7, "theirs")
    assert read_labels(saeml.pull(store.path, pulled.path)) == [("mine",), ("theirs",)]


def test_pull_after_change_of_unversioned_label_keeps_the_newer(tmp_path):
    frozen_path = Path(__file__).parents[2] / "format-2"
    store = saeml.open(shutil.copytree(frozen_path, tmp_path / "store"))
    saeml.pull(store.path, root := tmp_path / "pulled")
    sae, feature, source = store.sql("SELECT sae, feature, source FROM labels").fetchall()[0]
    store.import_labels([{"feature": feature, "label": "new"}], sae=sae, source=source)
    sql = f"SELECT label FROM labels WHERE (sae, feature, source) = {sae, feature, source}"
    assert saeml.pull(store.path, root).sql(sql).fetchall() == [("new",)]


def test_merge_edited_unversioned_label_of_other_store_keeps_both(store, tmp_path):
    other = saeml.pull(store.path, tmp_path / "other")
    for copy, label in ((store, "mine"), (other, "theirs")):
        row = {"sae": "s", "feature": 7, "label": label, "source": "user"}
        with open_writer(copy.path) as writer, writer.transaction() as transaction:
            rows = pa.Table.from_pylist([row], get_side_table_schema("labels"))
            transaction.overwrite_rows("labels", rows, ["s"])  # as release 0.2.0 does
    other.label(7, "theirs, edited")
    assert read_labels(store.merge(other.path)) == [("mine",), ("theirs, edited",)]


@pytest.mark.parametrize(
    "clear", [lambda store: store.label(7, None), lambda store: store.remove(labels="user")]
)
def test_pull_after_label_is_cleared_and_rewritten_keeps_the_newer(store, tmp_path, clear):
    store.label(7, "old")
    saeml.pull(store.path, root := tmp_path / "pulled")
    clear(store)
    (pulled_later := saeml.pull(store.path, tmp_path / "later")).label(7, "new")
    assert read_labels(saeml.pull(pulled_later.path, root)) == [("new",)]


def test_pull_after_merged_labels_are_replaced_keeps_the_replacement(store, tmp_path):
    other = saeml.pull(store.path, tmp_path / "other")
    other.label(7, "theirs")
    store.label(7, "mine")
    with pytest.warns(saeml.SaedbWarning, match="merged labels"):
        store.merge(other.path).label(7, "mine")
    assert read_labels(store.merge(other.path)) == [("mine",)]
