"""`Store.label` and `Store.import_labels`."""

import gzip
import json

import pytest
from click.testing import CliRunner

import saeml
from saeml.cli import main


def fetch_labels(store):
    sql = "SELECT sae, feature, label, source FROM labels ORDER BY ALL"
    return store.refresh().sql(sql).fetchall()


def test_label_repeated_calls_set_replace_and_clear(store_copy, run_cli):
    run_cli("label", store_copy.path, 5, "first", "--layer", 1)
    store_copy.label(5, " 猫's $x$ ", sae="L1")
    store_copy.label(5, "other", layer=2)
    assert fetch_labels(store_copy) == [("L1", 5, "猫's $x$", "user"), ("L2", 5, "other", "user")]
    run_cli("label", store_copy.path, 5, "", "--layer", 1)
    assert fetch_labels(store_copy) == [("L2", 5, "other", "user")]
    for _ in range(2):
        store_copy.label(5, None, layer=2)
        assert fetch_labels(store_copy) == []


def test_label_over_previous_label_reports_it(store_copy):
    def run_label(text):
        return (
            CliRunner()
            .invoke(main, ["label", str(store_copy.path), "5", text, "--layer", "1"])
            .stderr
        )

    store_copy.label(5, "a guess", layer=1, source="sheet")
    assert store_copy.label(5, "first", layer=1) is None
    assert store_copy.label(5, "second", layer=1) == "first"
    assert "Replaced the label of feature 5, which was 'second'." in run_label("third")
    assert store_copy.label(5, "a guess", layer=1, source="sheet") == "a guess"
    assert "Cleared the label of feature 5, which was 'third'." in run_label("")
    assert "has no label from this source" in run_label("")


def test_label_over_merged_labels_reports_each(store_copy, tmp_path):
    (other := saeml.pull(store_copy.path, tmp_path / "other")).label(5, "theirs", layer=1)
    store_copy.label(5, "mine", layer=1)
    with pytest.warns(saeml.SaedbWarning, match="merged labels of feature 5 from user: 'theirs'"):
        assert store_copy.merge(other.path).label(5, "ours", layer=1) == "mine"


def test_label_clear_keeps_other_sources_and_warns(store_copy):
    store_copy.label(5, "mine", layer=1)
    store_copy.label(5, "a guess", layer=1, source="model:tiny")
    assert store_copy.features(feature=5, layer=1).rows()[0]["label"] == "mine"
    with pytest.warns(saeml.SaedbWarning, match="still has a label from model:tiny"):
        store_copy.label(5, "", layer=1)
    assert fetch_labels(store_copy) == [("L1", 5, "a guess", "model:tiny")]


@pytest.mark.parametrize(
    ("feature", "text", "layer", "message"),
    [
        (5, "x", None, "L1, L2"),
        (40, "x", 1, "0 to 39"),
        (5, 7, 1, "text"),
        (5, "\udcff", 1, "UTF-8"),
    ],
)
def test_label_invalid_argument_raises_and_changes_nothing(
    store_copy, feature, text, layer, message
):
    with pytest.raises(saeml.SaedbError, match=message):
        store_copy.label(feature, text, layer=layer)
    assert fetch_labels(store_copy) == []


def test_import_labels_from_table_shows_them_in_queries(store_copy, tmp_path):
    (file := tmp_path / "labels.csv").write_text(
        "index,Feature_ID,Description\n0,0,old\n1,5,instructions\n"
    )
    with pytest.raises(saeml.SaedbError, match="SAE is ambiguous"):
        store_copy.import_labels(file)
    store_copy.import_labels(file, layer=1)
    store_copy.import_labels([{"feature": 0, "label": "always", "sae": "L1"}])
    assert [row["label"] for row in store_copy.features(feature=0)] == ["always", None]
    assert store_copy.tf(layer=1).rows()[0]["label"] == "instructions"
    assert "Feature 5 of L1  instructions" in store_copy.top(5, layer=1).heatmap.render_terminal(
        False
    )
    with pytest.raises(saeml.SaedbError, match="'40' is not a feature"):
        store_copy.import_labels([{"feature": 40, "label": "x"}], layer=1)


def test_import_labels_neuronpedia_export_matches_sae_by_id(tiny_factory, tmp_path):
    from tiny_models import create_random_sae

    metadata = {"hook_name": "blocks.1.hook_resid_post", "neuronpedia_id": "tiny/1-res"}
    store = saeml.ingest(
        tmp_path / "store",
        ["a b"],
        model=tiny_factory.model(),
        sae=create_random_sae(metadata=metadata),
    )
    (directory := tmp_path / "explanations").mkdir()
    rows = [
        {"modelId": "tiny", "layer": layer, "index": "3", "description": layer}
        for layer in ("1-res", "2-res")
    ]
    (directory / "batch-0.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.warns(saeml.SaedbWarning, match="1 label is for other SAEs"):
        store.import_labels(directory)
    (row,) = store.features(feature=3)
    assert (row["label"], row["neuronpedia"]) == ("1-res", "https://neuronpedia.org/tiny/1-res/3")

    # A complete export, whose other directories and files are not labels.
    (export := tmp_path / "v1" / "tiny" / "1-res" / "activations").mkdir(parents=True)
    (export / "batch-0.jsonl").write_text(json.dumps({"index": "3", "tokens": ["a"]}))
    (export.parent / "source.jsonl").write_text(json.dumps({"id": "1-res"}))
    (export.parent / "explanations").mkdir()
    line = json.dumps(rows[0] | {"index": "4"}).encode()
    (export.parent / "explanations" / "batch-1.jsonl.gz").write_bytes(gzip.compress(line))
    assert store.import_labels(tmp_path / "v1") == 1
    assert store.sql("SELECT feature FROM labels ORDER BY 1").fetchall() == [(3,), (4,)]


def test_import_labels_modified_file_replaces_previous_labels(store_copy, tmp_path):
    def read_labels():
        return store_copy.sql("SELECT sae, feature, label FROM labels ORDER BY ALL").fetchall()

    store_copy.import_labels([{"feature": 9, "label": "listed"}], layer=1)
    (file := tmp_path / "labels.csv").write_text("feature,label\n0,a\n1,b\n2,c\n")
    for layer in (1, 2):
        store_copy.import_labels(file, layer=layer)
    file.write_text("feature,label\n0,better\n1,\n")
    store_copy.import_labels(file, layer=1)
    layer_2_labels = [("L2", 0, "a"), ("L2", 1, "b"), ("L2", 2, "c")]
    assert read_labels() == [("L1", 0, "better"), ("L1", 9, "listed"), *layer_2_labels]
    file.write_text("sae,feature,label,score\nL1,3,only,0.75\n")
    with pytest.warns(saeml.SaedbWarning, match="no longer has labels for L2"):
        store_copy.import_labels(file)
    assert read_labels() == [("L1", 3, "only"), ("L1", 9, "listed")]
    assert store_copy.sql("SELECT max(score) FROM labels").fetchall() == [(0.75,)]
    file.write_text("feature;label;score\n3;only;high\n")
    with pytest.warns(saeml.SaedbWarning, match=r"1 non-numeric score, such as 'high' in .*line 2"):
        store_copy.import_labels(file, layer=1)


def test_import_labels_unrelated_file_of_same_name_raises(tmp_path):
    store = saeml.create(tmp_path / "store")
    store.append(["a"], [[[1.0, 1, 1, 1]]], sae="s")
    for name, rows in (("ann", "0,cats\n1,dogs"), ("bob", "0,cats\n2,owls")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "labels.csv").write_text(f"feature,label\n{rows}")
    store.import_labels(tmp_path / "ann" / "labels.csv")
    with pytest.raises(saeml.SaedbError, match="from another directory"):
        store.import_labels(tmp_path / "bob" / "labels.csv")
    sql = "SELECT list(label ORDER BY label) FROM labels"
    assert store.refresh().sql(sql).fetchall() == [(["cats", "dogs"],)]
    store.import_labels(tmp_path / "bob" / "labels.csv", source="labels.csv")
    assert store.sql(sql).fetchall() == [(["cats", "owls"],)]
    with pytest.raises(saeml.SaedbError, match="from another directory"):
        store.import_labels(tmp_path / "ann" / "labels.csv")
