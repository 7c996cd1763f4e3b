"""Imports: every library is a direct dependency, and no two directories import each other."""

import ast
import graphlib
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import grimp
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
PACKAGES = [
    ROOT / path for path in PYPROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
]


def iter_imported_modules(node):
    """Yield the top-level name of each import outside `if TYPE_CHECKING`."""
    if isinstance(node, ast.Import):
        yield from (alias.name.partition(".")[0] for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield node.module.partition(".")[0]
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from iter_imported_modules(child)


def test_imports_are_declared_dependencies():
    """Any upgrade may drop a transitive dependency."""
    project = PYPROJECT["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra != "dev"]
    declared = {
        canonicalize_name(Requirement(requirement).name)
        for names in (project["dependencies"], *extras)
        for requirement in names
    }
    first_party, providers = {package.name for package in PACKAGES}, packages_distributions()
    undeclared = {
        module: str(file.relative_to(ROOT))
        for package in PACKAGES
        for file in package.rglob("*.py")
        for module in set(iter_imported_modules(ast.parse(file.read_bytes())))
        if module not in first_party | sys.stdlib_module_names
        and declared.isdisjoint(map(canonicalize_name, providers.get(module, [module])))
    }
    assert not undeclared, f"Add these to pyproject.toml: {undeclared}"


def test_directory_imports_have_no_cycle():
    """import-linter compares only siblings, so it misses a cycle with a parent directory."""
    graph = grimp.build_graph(*(package.name for package in PACKAGES), cache_dir=None)

    def get_directory(module):
        return module if graph.find_children(module) else module.rpartition(".")[0]

    sorter = graphlib.TopologicalSorter()
    for module in graph.modules - {"saeml.__main__"}:  # the entry point must import the CLI
        imported = set(map(get_directory, graph.find_modules_directly_imported_by(module)))
        sorter.add(get_directory(module), *imported - {get_directory(module)})
    order = list(sorter.static_order())  # raises CycleError
    assert order.index("saeml_schema.format") < order.index("saeml.cli")
