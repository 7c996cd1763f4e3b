"""Pack, pull and export, and the validation of untrusted stores."""

import getpass
import json
import os
import re
import shutil
import warnings
import zipfile
from functools import partial

import duckdb
import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import saeml
from file_server import serve_directory
from random_stores import dump_store
from saeml_schema.format.checksums import create_file_entry
from saeml_schema.format.manifest import read_manifest
from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.maintain.pull import PullSource
from saeml_schema.read import retry


@pytest.fixture
def server(store_copy, monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_BACKOFF_SECONDS", 0)
    store_copy.pack(store_copy.path.parent / "copy.zip")
    with serve_directory(store_copy.path.parent) as server:
        yield server


@pytest.mark.parametrize("name", ["copy.zip", "copy"])
@pytest.mark.parametrize("has_ranges", [True, False])
def test_pull_over_http_reproduces_store(server, reference_store, tmp_path, name, has_ranges):
    server.has_ranges = has_ranges
    pulled = saeml.pull(f"{server.url}/{name}", tmp_path / "pulled")
    assert dump_store(pulled) == dump_store(reference_store.store)
    assert pulled.top(9).rows() == reference_store.store.top(9).rows()
    pulled.verify()


def test_pull_one_layer_downloads_only_its_shards_and_resumes(server, reference_store, tmp_path):
    shards = read_manifest(reference_store.store.path).shards
    source, root = f"{server.url}/copy", tmp_path / "pulled"
    server.get_error_status = lambda name: 503 if shards[-1].path in name else None
    with pytest.raises(saeml.SaedbError, match="Could not fetch shards"):
        saeml.pull(source, root, layer=2)
    assert not any(
        shard.path in path
        for shard in shards
        if shard.sae == "L1"
        for path in server.requested_paths
    )
    server.requested_paths, server.get_error_status = [], lambda _: None
    assert [row["sae"] for row in saeml.pull(source, root, layer=2).info()] == ["L2"]
    assert all(shards[-1].path in path or path.endswith(".json") for path in server.requested_paths)
    assert dump_store(saeml.pull(source, root)) == dump_store(reference_store.store)
    with pytest.raises(saeml.SaedbError, match="No pack or store"):
        saeml.pull(f"{server.url}/nothing", tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_pack_with_filters_excludes_all_other_data(store_copy, tmp_path):
    store_copy.import_labels([{"feature": 0, "label": "private"}], layer=1)
    pack_path = store_copy.pack(tmp_path / "part.zip", where="script = 'Cyrl'", layer=2)
    pulled = saeml.pull(pack_path, tmp_path / "pulled")
    for sql in (
        "FROM activations WHERE script = 'Cyrl' AND layer = 2",
        "FROM sentences WHERE script = 'Cyrl'",
    ):
        assert (
            pulled.sql(f"{sql.partition(' WHERE')[0]} ORDER BY ALL").fetchall()
            == store_copy.sql(f"{sql} ORDER BY ALL").fetchall()
        )
    assert not pulled.sql("FROM labels").fetchall()
    with zipfile.ZipFile(pack_path) as archive:
        assert not [
            name for name in archive.namelist() if name.startswith(("index", "stats", "catalog"))
        ]
        text = archive.read("README.md").decode() + archive.read("manifest.json").decode()
    assert "24 sentences" in text and "saedb pull" in text
    assert str(tmp_path) not in text and not re.search(rf"\b{getpass.getuser()}\b", text)
    assert (
        not saeml.pull(store_copy.path, tmp_path / "layer", layer=2).sql("FROM labels").fetchall()
    )


def test_pack_and_export_over_unrelated_file_raise(store_copy, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "notes.db").write_text("user data")
    for write in (store_copy.pack, store_copy.export):
        with pytest.raises(saeml.SaedbError, match="exists"):
            write("~/notes.db")


def test_pull_during_source_compaction_retries(store_copy, reference_store, tmp_path, monkeypatch):
    download_file = PullSource.download_file
    pending_calls = [store_copy.compact]

    def compact_first(*arguments):
        while pending_calls:
            pending_calls.pop()()
        download_file(*arguments)

    monkeypatch.setattr(PullSource, "download_file", compact_first)
    pulled = saeml.pull(store_copy.path, tmp_path / "pulled")
    assert dump_store(pulled) == dump_store(reference_store.store)


def rewrite_manifest(root, update):
    manifest = read_manifest(root)
    update(manifest)
    (root / "manifest.json").write_bytes(manifest.write_nodes(root).to_bytes())


@pytest.mark.parametrize(
    "path", ["../outside.parquet", "/etc/passwd", "labels/../../x", "labels/*.parquet"]
)
def test_open_manifest_with_path_traversal_raises(store_copy, tmp_path, path):
    rewrite_manifest(
        store_copy.path,
        lambda manifest: manifest.tables.update(labels={"": FileEntry(path, 0, "")}),
    )
    for operation in (saeml.open, partial(saeml.pull, store=tmp_path / "pulled")):
        with pytest.raises(saeml.DamagedStoreError, match=r"manifest.json is damaged"):
            operation(store_copy.path)


def test_read_symlinked_directory_raises(store_copy, tmp_path):
    (store_copy.path / "tokens").rename(tmp_path / "outside")
    (store_copy.path / "tokens").symlink_to(tmp_path / "outside")
    with pytest.raises(saeml.DamagedStoreError, match="not a regular file inside the store"):
        store_copy.sql("FROM tokens")


def test_sql_with_modified_catalog_ignores_it(store_copy):
    with duckdb.connect(store_copy.path / "catalog.duckdb") as catalog:
        catalog.execute("CREATE OR REPLACE VIEW sentences AS SELECT 'injected' AS text")
    assert len(saeml.open(store_copy.path).sql("FROM sentences")) == 48


def test_open_newer_format_suggests_upgrade(store_copy):
    (store_copy.path / "manifest.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(saeml.SaedbError, match="Upgrade saedb"):
        saeml.open(store_copy.path)


def test_pull_decompression_bomb_raises(store_copy, tmp_path):
    bomb = store_copy.pack(tmp_path / "bomb.zip")
    with zipfile.ZipFile(bomb, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("tokens/more.parquet", bytes(50_000_000))

    def corrupt_activation_count(manifest):
        shard = manifest.shards[0]
        manifest.update_parts([msgspec.structs.replace(shard, n_activations=10**8)], [shard])

    rewrite_manifest(store_copy.path, corrupt_activation_count)
    for source in (bomb, store_copy.path):
        with pytest.raises(saeml.SaedbError, match="far more than its size"):
            saeml.pull(source, tmp_path / "pulled")
    assert not (tmp_path / "pulled").exists()


def test_pull_corrupt_source_commits_nothing(store_copy, tmp_path):
    path = store_copy.path / read_manifest(store_copy.path).token_parts[0].file.path
    path.write_bytes(path.read_bytes() + b"more")
    with pytest.raises(saeml.DamagedStoreError, match=path.name):
        saeml.pull(store_copy.path, tmp_path / "pulled")
    assert len(saeml.open(tmp_path / "pulled").sql("FROM sentences")) == 0


def test_export_after_store_deletion_stays_readable(store_copy, tmp_path):
    expected = store_copy.sql(
        "FROM activations WHERE script = 'Latn' AND layer = 1 ORDER BY ALL"
    ).fetchall()
    for name in ("all.duckdb", "one.parquet", "tables"):
        store_copy.export(tmp_path / name, where="script = 'Latn'", layer=1)
        with pytest.raises(saeml.SaedbError, match="exists"):
            store_copy.export(tmp_path / name)
    shutil.rmtree(store_copy.path)
    with duckdb.connect(tmp_path / "all.duckdb") as database:
        for table in (
            "activations",
            f"'{tmp_path}/one.parquet'",
            f"'{tmp_path}/tables/activations.parquet'",
        ):
            assert database.sql(f"FROM {table} ORDER BY ALL").fetchall() == expected
        non_special_count = sum(row[3] != "special" for row in expected)
        assert database.sql("SELECT sum(n_tokens) FROM feature_stats").fetchall() == [
            (non_special_count,)
        ]
    assert pq.read_table(tmp_path / "tables" / "sentences.parquet").num_rows == 24


def test_export_corrupt_store_leaves_no_output(store_copy, tmp_path):
    (store_copy.path / read_manifest(store_copy.path).token_parts[0].file.path).unlink()
    (directory := tmp_path / "out").mkdir()
    for name in ("all.duckdb", "tables"):
        with pytest.raises(saeml.DamagedStoreError):
            store_copy.export(directory / name)
    with pytest.raises(saeml.DamagedStoreError):
        store_copy.pack(directory / "all.zip")
    assert not list(directory.iterdir())


def test_output_over_input_or_inside_store_raises(store_copy, reference_store, tmp_path):
    file = store_copy.export(tmp_path / "ids.parquet", table="sentences")
    with pytest.raises(saeml.SaedbError, match="is an input"):
        store_copy.export(file, where=f"sentence IN (SELECT sentence FROM '{file}')", force=True)
    for operation in (
        lambda: store_copy.pack(store_copy.path / "a.zip"),
        lambda: store_copy.export(store_copy.path / "catalog.duckdb", force=True),
        lambda: reference_store.store.export(store_copy.path / "catalog.duckdb", force=True),
        lambda: saeml.pull(reference_store.store.path, store_copy.path / "tokens" / "a"),
    ):
        with pytest.raises(saeml.SaedbError, match="inside the store"):
            operation()
    store_copy.verify()


@pytest.mark.skipif(os.name == "nt", reason="Windows forbids these characters in file names")
def test_operations_on_paths_with_special_characters_succeed(reference_store, tmp_path):
    directory = tmp_path / "why? a\\b::[c]"
    file = reference_store.store.pack(directory / "a?.zip")
    pulled = saeml.pull(saeml.pull(file, directory / "one?").path, directory / "two\\")
    merged = saeml.create(directory / "three").merge(pulled)
    assert dump_store(merged) == dump_store(reference_store.store)
    merged.annotate([{"item": 1, "topic": "a"}], on="item")
    assert merged.remove(where="topic = 'a'").counts == {"sentences": 2}
    for name in ("a?.duckdb", "b?\\.parquet", "c?\\"):
        assert merged.export(directory / name, table="sentences").exists()
    assert pq.read_table(directory / "b?\\.parquet").num_rows == 46
    assert len(list(directory.iterdir())) == 7


@pytest.mark.parametrize("name", ["copy.zip", "copy"])
def test_pull_http_error_retries_503_and_reports_401_and_403(
    server, reference_store, tmp_path, name
):
    for failure_index in (1, 3, 9):
        server.requested_paths.clear()
        server.get_error_status = lambda _, failure_index=failure_index: (
            503 if len(server.requested_paths) == failure_index else None
        )
        pulled = saeml.pull(f"{server.url}/{name}", tmp_path / str(failure_index), layer=2)
        assert pulled.top(9).rows() == reference_store.store.top(9, layer=2).rows()
    for status in (401, 403):
        server.get_error_status = lambda _, status=status: status
        with pytest.raises(saeml.SaedbError, match=rf"access was refused \({status}\)"):
            saeml.pull(f"{server.url}/{name}", tmp_path / "refused")


def test_pack_export_and_merge_from_remote_store_match_local(server, store_copy, tmp_path):
    remote, where = saeml.open(f"{server.url}/copy"), "script = 'Cyrl'"
    subsets = [
        saeml.pull(store.pack(tmp_path / "a.zip", where=where), tmp_path / name)
        for name, store in (("remote", remote), ("local", store_copy))
    ]
    assert dump_store(subsets[0]) == dump_store(subsets[1])
    assert dump_store(subsets[0].merge(remote)) == dump_store(store_copy)
    pulled = saeml.pull(remote.pack(tmp_path / "a.zip"), tmp_path / "all")
    assert dump_store(pulled) == dump_store(store_copy)
    with duckdb.connect(remote.export(tmp_path / "all.duckdb")) as database:
        query = "FROM activations ORDER BY ALL"
        assert database.sql(query).fetchall() == store_copy.sql(query).fetchall()
    assert pq.read_table(remote.export(tmp_path / "s.parquet", table="sentences")).num_rows == 48


def build_text_bomb(table):
    """Return a gigabyte of text that compresses to a few kilobytes."""
    texts = pa.DictionaryArray.from_arrays([0] * 2000, ["a" * 500_000])
    return table.take([0] * 2000).drop_columns("text").append_column("text", texts)


@pytest.mark.parametrize(
    ("table_name", "corrupt", "message"),
    [
        ("texts", build_text_bomb, "far more than its size"),
        ("texts", lambda _: b"junk", "not valid Parquet"),
        ("texts", lambda _: b"PAR1" + bytes(40) + b"\x28\0\0\0PAR1", "not valid Parquet"),
        (
            "texts",
            lambda table: table.drop_columns("text"),
            "column list is .*, expected a column text",
        ),
        ("texts", lambda table: table.slice(1), "sentence count is 11, expected 12"),
        (
            "tokens",
            lambda table: table.drop_columns("token"),
            "column list is .*, expected a column token",
        ),
        (
            "tokens",
            lambda table: table.set_column(1, "position", table["token"]),
            "type of column position is string, expected int32",
        ),
        (
            "spans",
            lambda table: table.set_column(3, "stop", pc.negate(table["stop"])),
            r"span 0 is \d+:-\d+, expected a range in 0:\d+",
        ),
        (
            "labels",
            lambda table: table.drop_columns("label"),
            "column list is .*, expected a column label",
        ),
    ],
)
def test_pull_and_merge_invalid_table_with_valid_hash_raise(
    store_copy, tmp_path, table_name, corrupt, message
):
    store_copy.import_labels([{"feature": 0, "label": "a"}], layer=1)

    def corrupt_file(file):
        path = store_copy.path / file.path
        if isinstance(content := corrupt(pq.read_table(path)), bytes):
            path.write_bytes(content)
        else:
            pq.write_table(content, path, compression="zstd", store_schema=False)
        return create_file_entry(store_copy.path, path)

    def update(manifest):
        if table_name == "labels":
            manifest.tables["labels"] = {"L1": corrupt_file(manifest.tables["labels"]["L1"])}
            return
        part = manifest.token_parts[0] if table_name == "tokens" else next(iter(manifest.texts))
        field = "segments" if table_name == "spans" else "file"
        manifest.update_parts(
            [msgspec.structs.replace(part, **{field: corrupt_file(getattr(part, field))})], [part]
        )

    rewrite_manifest(store_copy.path, update)
    root = tmp_path / "target"
    for operation in (
        lambda: saeml.pull(store_copy.path, root),
        lambda: saeml.open(root).merge(store_copy.path),
    ):
        with pytest.raises(saeml.SaedbError, match=message):
            operation()
    assert not saeml.open(root).sql("FROM sentences").fetchall()


def test_pack_feature_set_origin_leaks_no_path_or_excluded_sentence(tmp_path):
    store = saeml.create(tmp_path / "store")
    store.append(["secret", "public"], [[[1.0, 0]], [[0, 1.0]]], sae="s")
    (tmp_path / "ids.csv").write_text("sentence\n0\n")
    where = f"sentence IN (FROM '{tmp_path}/ids.csv') OR text IN ('secret', '/a/b')"
    store.features(where=where).save_set("selection")
    (row,) = saeml.pull(store.pack(tmp_path / "all.zip"), tmp_path / "all").sets()
    assert "'…/ids.csv') OR text IN ('secret', '/a/b')" in row["origin"]
    subset_pack = store.pack(tmp_path / "part.zip", where="text = 'public'")
    (row,) = saeml.pull(subset_pack, tmp_path / "part").sets()
    assert (row["features"], row["origin"]) == (1, None)
    with warnings.catch_warnings(action="error"):
        store.merge(tmp_path / "part")
