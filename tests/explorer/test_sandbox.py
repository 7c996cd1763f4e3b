"""The SQL validator and the DuckDB lockdown of `store.confined()`, on local files and a server."""

import shutil

import duckdb
import pytest

import saeml
from file_server import serve_directory

FORBIDDEN_SQL = [
    "COPY (SELECT 1) TO '{inside}'",
    "WITH w AS (COPY (SELECT 1) TO '{inside}') SELECT 1 FROM w",
    "WITH w AS (DELETE FROM labels RETURNING *) SELECT 1 FROM w",
    "SELECT 1; COPY (SELECT 1) TO '{inside}'",
    "SELECT 1; SELECT 2",
    "EXPLAIN ANALYZE COPY (SELECT 1) TO '{inside}'",
    "EXPORT DATABASE '{inside}'",
    "ATTACH '{inside}'",
    "CREATE OR REPLACE VIEW sentences AS SELECT 1",
    "SET enable_external_access = true",
    "INSTALL '{url}/outside.csv'",
    "SELECT 1 FROM enable_logging(storage = 'file', storage_path = '{inside}')",
    "SELECT 1 FROM system.main.\"Enable_Logging\"(storage = 'file', storage_path = '{inside}')",
    "SELECT 1 FROM query('SELECT 1')",
    "SELECT json_serialize_plan('SELECT 1')",
    "SELECT 1 FROM read_text('{outside}')",
    "SELECT 1 FROM '{outside}'",
    "SELECT 1 FROM '{store}/../outside.csv'",
    "SELECT 1 FROM '{url}/outside.csv'",
]


def read_store_files(store):
    return {path: path.read_bytes() for path in store.path.rglob("*") if path.is_file()}


def test_sandbox_rejects_writes_and_external_reads(store_copy, tmp_path):
    (outside := tmp_path / "outside.csv").write_text("word\nprivate\n")
    files_before, confined = read_store_files(store_copy), store_copy.confined()
    with serve_directory(tmp_path) as server:
        paths = {"inside": store_copy.path / "new", "outside": outside, "store": store_copy.path}
        for sql in (template.format(**paths, url=server.url) for template in FORBIDDEN_SQL):
            with pytest.raises(saeml.SaedbError):
                confined.sql(sql).fetchall()
            for condition in (f"EXISTS ({sql})", f"true); {sql}; SELECT (true"):
                with pytest.raises(saeml.SaedbError):
                    confined.features(where=condition)
                with pytest.raises(saeml.SaedbError):
                    confined.compare({"it": ("true", condition)}, "item")
        assert not server.requested_paths
    assert read_store_files(store_copy) == files_before and not (store_copy.path / "new").exists()


def test_sandbox_rejects_condition_with_unbalanced_parentheses(reference_store):
    with pytest.raises(saeml.SaedbError, match="not valid SQL"):
        reference_store.store.confined().features(where="true) OR (true")


def test_sandbox_after_compaction_keeps_database_locked(store_copy, tmp_path):
    (outside := tmp_path / "outside.csv").write_text("word\nprivate\n")
    confined = store_copy.confined()
    old_snapshot = confined.snapshot
    store_copy.compact()
    assert len(confined.features(where="language = 'sr'")) and confined.snapshot is not old_snapshot
    for sql in (f"FROM read_text('{outside}')", "SET enable_external_access = true"):
        with pytest.raises(duckdb.Error, match=r"disabled|locked"):
            confined.snapshot.open_cursor().execute(sql).fetchall()


@pytest.mark.parametrize("directory_name", ["plain", "it's [a], b?"])
def test_sandbox_read_results_match_unsandboxed_store(reference_store, tmp_path, directory_name):
    confined = saeml.open(
        shutil.copytree(reference_store.store.path, tmp_path / directory_name)
    ).confined()
    where = "sentence IN (SELECT sentence FROM activations WHERE feature = 9) -- ;"
    assert (
        confined.features(where=where).rows() == reference_store.store.features(where=where).rows()
    )
    for sql in (
        "WITH RECURSIVE r(n) AS (SELECT 1 UNION SELECT n + 1 FROM r WHERE n < 3) FROM r;",
        "FROM activations, range(2), unnest([1]) WHERE sentence = 3 ORDER BY ALL",
        "DESCRIBE sentences",
    ):
        assert confined.sql(sql).fetchall() == reference_store.store.sql(sql).fetchall()
