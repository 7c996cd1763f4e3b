"""The documentation's examples run, its generated files are current, and its links resolve."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import saeml

ROOT = Path(__file__).parents[1]
TUTORIAL = ROOT / "docs" / "tutorial.md"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run: .*? -->\n)?```(sh|python|sql)\n(.*?)```", re.S)


def load_docs_script(name):
    return runpy.run_path(str(ROOT / "docs" / name))


def run_commands(code, run_cli):
    for line in code.replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        assert program == "saedb"
        run_cli(*arguments)


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_page_examples_run(page, docs_directory, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(shutil.copytree(docs_directory, tmp_path / "work"))
    for skip_marker, language, code in EXAMPLE.findall(page.read_text("utf-8")):
        if skip_marker:
            continue
        if language == "python":
            exec(code, {})
        elif language == "sql":
            assert saeml.open("study.saedb").sql(code).fetchall(), code
        else:
            run_commands(code, run_cli)


@pytest.mark.download
def test_tutorial_after_demo_supports_its_conclusions(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    output = run_cli("demo")
    assert "toys" in output and (tmp_path / "demo.saedb-files/report/report.html").exists()
    rows = [line.split() for line in output.splitlines() if line.startswith("toy-")]
    assert len(rows) == 3 and all(float(row[3]) > 2 * float(row[6]) for row in rows)
    explore, *suggestions = output.partition("Next, try:")[2].strip().splitlines()
    assert explore == "saedb explore demo.saedb"  # not run, because it blocks
    for line in suggestions:
        assert run_cli(*shlex.split(line)[1:]).count("\n") > 3

    # The tutorial begins with the demo, which is slow and has just run.
    monkeypatch.setattr(saeml, "demo", lambda: saeml.open("demo.saedb"))
    run_cell, namespace = load_docs_script("notebook.py")["run_cell"], {}
    for cell in json.loads(TUTORIAL.with_suffix(".ipynb").read_bytes())["cells"]:
        if cell["cell_type"] == "code":
            run_cell("".join(cell["source"]), namespace)

    # Training differs between machines, but the tutorial's conclusions must hold.
    tested, probe = namespace["tested"], namespace["probe"]
    assert namespace["analysis"].findings.df()["confirmed"].any()
    assert (tested["significant"] & (tested["difference"] > 0)).sum() > len(tested) / 2
    assert probe["score"].max() > max(probe["baseline"].max(), 0.9)
    assert namespace["theirs"].sets().rows() == namespace["store"].sets().rows()


def test_generated_files_are_current():
    files = load_docs_script("reference.py")["render_references"]()
    files["tutorial.ipynb"] = load_docs_script("notebook.py")["render_notebook"]()
    stale = [name for name in files if files[name] != (ROOT / "docs" / name).read_text("utf-8")]
    assert not stale, "Run: make docs"


def test_documented_saes_exist_in_registry():
    from saeml_ingest.sae.registry import find_entry

    text = "".join(page.read_text("utf-8") for page in PAGES)
    specs = set(re.findall(r"(?<!/)(?:gemma-scope|gpt2-small|llama_scope)[\w-]*:[\w./]+", text))
    assert specs
    for spec in specs:
        assert str(find_entry(spec)) == spec


def test_relative_links_resolve():
    for page in [*PAGES, ROOT / "CONTRIBUTING.md"]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
