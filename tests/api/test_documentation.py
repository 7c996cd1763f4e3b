"""Every public function documents its parameters, and has an example that runs."""

import doctest
import inspect
import shutil

import pytest

import saeml
from saeml.api.docstrings import parse_parameter_docs

PUBLIC_FUNCTIONS = {
    f"{owner.__name__}.{name}": member
    for owner in (saeml, saeml.Store, saeml.Result)
    for name, member in inspect.getmembers(owner, inspect.isfunction)
    if not name.startswith("_")
}


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_documents_every_parameter(name):
    parameters = inspect.signature(PUBLIC_FUNCTIONS[name]).parameters
    assert all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values())
    assert set(parameters) - {"self"} <= set(parse_parameter_docs(PUBLIC_FUNCTIONS[name]))


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_docstring_example_runs(name, docs_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(docs_directory, tmp_path / "work"))
    namespace = {"saeml": saeml, "store": saeml.open("study.saedb")}
    docstring = inspect.getdoc(PUBLIC_FUNCTIONS[name])
    example = doctest.DocTestParser().get_doctest(docstring, namespace, name, "", 0)
    assert example.examples
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    doctest.DebugRunner(verbose=False, optionflags=flags).run(example)
