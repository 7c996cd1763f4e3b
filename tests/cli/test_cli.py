"""The `saedb` command: parity with the Python API, output formats and lazy imports."""

import csv
import inspect
import io
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import saeml
from saeml.cli import main

PAIR_FLAGS = ["--left", "script = 'Latn'", "--right", "script = 'Cyrl'"]
PAIR_ARGUMENTS = {"left": PAIR_FLAGS[1], "right": PAIR_FLAGS[3]}


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("jaccard", [*PAIR_FLAGS, "--on", "item"], PAIR_ARGUMENTS | {"on": "item"}),
        (
            "focus",
            ["--segment", "heading,instruction", "--by", "language"],
            {"segment": ["heading", "instruction"], "by": "language"},
        ),
        ("tf", ["--count", "--by", "script"], {"count": True, "by": "script"}),
        ("hf", ["--p", "0.2"], {"p": 0.2}),
        ("features", ["--layer", "2"], {"layer": 2}),
        ("top", ["9", "--limit", "3"], {"feature": 9, "limit": 3}),
        ("show", ["4", "1"], {"sentence": [4, 1]}),
        ("diff", PAIR_FLAGS, PAIR_ARGUMENTS),
        ("shared", [*PAIR_FLAGS, "--on", "item"], PAIR_ARGUMENTS | {"on": "item"}),
        ("cooccur", ["9"], {"feature": 9}),
        ("similar", ["9", "--sae", "L1"], {"sentence": 9, "sae": "L1"}),
    ],
)
def test_query_command_matches_python_method(reference_store, run_cli, name, arguments, options):
    command = "query", name, reference_store.store.path, *arguments
    expected = getattr(reference_store.store, name)(**options).rows()
    assert expected and json.loads(run_cli(*command, "--format", "json")) == expected
    assert "FROM result;" in run_cli(*command, "--show-sql")


def iter_commands(group=main, path=()):
    for name, command in group.commands.items():
        yield from (
            iter_commands(command, (*path, name))
            if hasattr(command, "commands")
            else [((*path, name), command)]
        )


@pytest.mark.parametrize(
    ("path", "command"),
    list(iter_commands()),
    ids=lambda value: "-".join(value) if isinstance(value, tuple) else "",
)
def test_command_defaults_match_python_defaults(path, command):
    name = "_".join(path).removeprefix("query_").replace("-", "_")
    name = {"tf": "focus", "hf": "focus"}.get(name, name)
    function = saeml.Store.study if name.startswith("study_") else None
    function = function or (
        getattr(saeml, name) if name in saeml.__all__ else getattr(saeml.Store, name)
    )
    python_parameters = inspect.signature(function).parameters
    assert f"saedb {' '.join(path)}" in command.help
    for parameter in command.params:
        default = parameter.to_info_dict()["default"]
        # --show-sql and --overwrite apply to the result, and --yes has another default.
        if default not in (None, ()) and parameter.name not in ("show_sql", "overwrite", "yes"):
            assert default == python_parameters[parameter.name].default, parameter.name


def test_sql_output_formats_serialize_rows(reference_store, run_cli, tmp_path):
    sql = "sql", reference_store.store.path
    values = """SELECT '=1+1' AS a, '-5' AS b, 'x"y' AS c, 'nan'::DOUBLE AS d, -1 AS d"""
    assert list(csv.reader(io.StringIO(run_cli(*sql, values, "--format", "csv"))))[1] == [
        "'=1+1",
        "-5",
        'x"y',
        "nan",
        "-1",
    ]
    assert run_cli(*sql, values, "--format", "raw-csv").splitlines()[1].startswith("=1+1")
    assert json.loads(run_cli(*sql, values, "--format", "json")) == [
        {"a": "=1+1", "b": "-5", "c": 'x"y', "d": None, "d_1": -1}
    ]
    assert json.loads(run_cli(*sql, "FROM labels", "--format", "json")) == []
    run_cli(*sql, "FROM sentences", "-o", tmp_path / "rows.parquet")
    assert pq.read_table(tmp_path / "rows.parquet").num_rows == 48
    assert "Only the first 40 rows" in run_cli(*sql, "FROM sentences")
    assert len(run_cli(*sql, "FROM sentences", "--limit", 0).splitlines()) == 50
    run_cli(*sql, f"CREATE TEMP TABLE t AS FROM saes; COPY t TO '{tmp_path}/saes.csv'")
    assert (tmp_path / "saes.csv").read_text().count("\n") == 3


def test_result_conversions_return_same_rows(reference_store):
    result = reference_store.store.features(limit=2)
    assert (
        result.df().to_dict("records")
        == result.pl().to_dicts()
        == result.arrow().to_pylist()
        == list(result)
    )
    assert reference_store.store.sql(
        "SELECT text FROM sentences WHERE sentence = ?", [3]
    ).fetchall() == [(reference_store.rows[3]["text"],)]


def test_command_error_prints_one_line(reference_store, run_cli, tmp_path):
    assert run_cli("info", tmp_path / "none", fails=True).startswith("Error: No store at")
    message = run_cli("sql", reference_store.store.path, "SELECT txet FROM sentences", fails=True)
    assert message.count("\n") == 1 and '"text"' in message


def test_ingest_pack_pull_merge_compact_yields_valid_store(tiny_factory, run_cli, tmp_path):
    (file := tmp_path / "a.csv").write_text("id;Text\n007;The river\n008;=1+1\n")
    run_cli(
        "ingest",
        store := tmp_path / "store",
        file,
        "--sae",
        tiny_factory.sae(),
        "--set",
        "language=en",
        "--set",
        "run=2",
    )
    rows = (
        saeml.open(store)
        .sql("SELECT id, text, language, run, source, line FROM sentences")
        .fetchall()
    )
    assert rows == [("007", "The river", "en", 2, "a.csv", 1), ("008", "=1+1", "en", 2, "a.csv", 2)]
    assert "en (2)" in run_cli("info", store)
    run_cli("pack", store, tmp_path / "a.zip")
    run_cli("pull", tmp_path / "a.zip", tmp_path / "pulled")
    run_cli("merge", tmp_path / "merged", store, tmp_path / "pulled")
    run_cli("compact", tmp_path / "merged")
    assert "intact" in run_cli("verify", tmp_path / "merged", "--recompute", 2)


@pytest.mark.parametrize(
    ("arguments", "forbidden_modules"),
    [
        (["--help"], {"duckdb", "numpy"}),
        (["query", "jaccard", "STORE", *PAIR_FLAGS, "--on", "item"], set()),
        (["query", "top", "STORE", "3"], set()),
    ],
)
def test_small_command_imports_no_heavy_module(reference_store, arguments, forbidden_modules):
    arguments = [str(reference_store.store.path) if word == "STORE" else word for word in arguments]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "saeml", *arguments],
        capture_output=True,
        text=True,
        check=True,
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "click" in imported_modules
    assert not imported_modules & {
        "torch",
        "pandas",
        "numba",
        "zarr",
        "scipy",
        "pyarrow",
        "matplotlib",
        *forbidden_modules,
    }


def test_pack_pull_and_query_without_torch_succeed(reference_store, tmp_path):
    def run_without_torch(*arguments):
        script = "import sys; sys.modules['torch'] = None; from saeml.cli import main; main()"
        command = [sys.executable, "-c", script, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    run_without_torch("pack", reference_store.store.path, "a.zip")
    run_without_torch("pull", "a.zip", "pulled")
    assert (
        json.loads(run_without_torch("query", "tf", "pulled", "--format", "json").stdout)
        == reference_store.store.tf().rows()
    )
    assert (
        "pip install '.[ingest]'"
        in run_without_torch("ingest", "new", "a.txt", "--sae", "x").stderr
    )


@pytest.mark.parametrize("pattern", ["input.csv", "*.csv"])
def test_output_path_equal_to_input_raises(reference_store, run_cli, tmp_path, pattern):
    (file := tmp_path / "input.csv").write_text("a\n1\n")
    sql = f"SELECT 2 FROM '{tmp_path / pattern}'"
    message = run_cli("sql", reference_store.store.path, sql, "-o", file, fails=True)
    assert "is an input" in message and file.read_text() == "a\n1\n"


def test_output_path_of_ingested_file_or_in_input_directory_raises(
    docs_directory, run_cli, tmp_path
):
    command = "query", "tf", docs_directory / "study.saedb", "-o"
    message = run_cli(*command, docs_directory / "sentences.csv", fails=True)
    assert "the store's source sentences.csv" in message
    (file := tmp_path / "sentences.csv").write_text("text\na\n")
    assert "is an input" in run_cli("eval", tmp_path, "--model", "x", "-o", file, fails=True)
    run_cli(*command, file)  # an earlier result may be replaced
    assert file.read_text().startswith("sae,")


def test_plot_infers_format_from_extension(reference_store, run_cli, tmp_path):
    command = "query", "tf", reference_store.store.path, "--plot"
    run_cli(*command, tmp_path / "tf.svg")
    assert "<svg" in (tmp_path / "tf.svg").read_text("utf-8")
    assert "Unknown figure format 'doc'" in run_cli(*command, tmp_path / "tf.doc", fails=True)
