import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

pytest_plugins = ["kernel_fixtures"]

# Isolate saedb's cache from the user's, but share the downloaded models.
os.environ.setdefault(
    "HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"))
)
os.environ["XDG_CACHE_HOME"] = _CACHE_DIRECTORY = tempfile.mkdtemp(prefix="saedb-tests-")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("quick", max_examples=60, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start the longest test first, so that no worker is idle while another finishes it."""
    items.sort(key=lambda item: not item.name.startswith("test_tutorial"))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would traverse torch's and transformers' objects


@pytest.fixture(scope="session", autouse=True)
def disable_fsync():
    """Only a power failure shows the effect of fsync, which takes a quarter of the tests' time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda descriptor: None)
        yield


def pytest_unconfigure():
    shutil.rmtree(_CACHE_DIRECTORY, ignore_errors=True)


@pytest.fixture(autouse=True)
def restore_location_cache():
    """Undo a test's changes to the cached model and SAE locations that shared stores rely on.

    An entry is keyed by the hash of the weights, and most tiny SAEs have the same weights. Each
    ingest overwrites the entry, and the ingest of an in-memory SAE erases the SAE's location.
    """
    from saeml_schema.user_cache import get_cache_path

    directory = get_cache_path("locations", "").parent
    contents_by_path = {path: path.read_bytes() for path in directory.glob("*")}
    yield
    for path, contents in contents_by_path.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)


@pytest.fixture(scope="session")
def tiny_factory(tmp_path_factory):
    from tiny_models import TinyModelFactory

    return TinyModelFactory(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference_store(tmp_path_factory):
    """A random store of several shards, with its activations as dense arrays. Read-only."""
    from random_stores import create_random_store

    return create_random_store(tmp_path_factory.mktemp("random") / "store")


@pytest.fixture
def store_copy(reference_store, tmp_path):
    import saeml

    return saeml.open(shutil.copytree(reference_store.store.path, tmp_path / "copy"))


@pytest.fixture
def run_cli():
    from saeml.cli import main

    def invoke_cli(*arguments, fails=False):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code != 0) == fails, result.output
        return result.stderr if fails else result.stdout

    return invoke_cli


@pytest.fixture(scope="session")
def docs_directory(tiny_factory, tmp_path_factory):
    """A directory with the files that the documentation's examples use."""
    import pandas as pd

    import saeml
    from saeml.data.settings import DATA_DIRECTORY
    from saeml_ingest.inputs.files import read_rows
    from tiny_models import save_delphi_cache

    directory = tmp_path_factory.mktemp("docs")
    shutil.copytree(tiny_factory.sae(), directory / "my-sae")
    shutil.copytree(tiny_factory.sae(layer=0, seed=1), directory / "my-other-sae")
    shutil.copytree(tiny_factory.model(), directory / "llama")
    save_delphi_cache(directory / "results" / "latents" / "layers.0")
    shutil.copy(DATA_DIRECTORY / "triplets.tsv", directory / "sheet.tsv")
    pd.DataFrame(saeml.triplets(directory / "sheet.tsv")[:27]).to_csv(
        directory / "sentences.csv", index=False
    )
    (directory / "topics.csv").write_text("item,topic\n1,work\n")
    (directory / "labels.csv").write_text("feature,label\n5,something\n")
    rows = [row.values for row in read_rows(DATA_DIRECTORY / "questions.tsv")]
    for name, questions in (
        ("english", rows[:3]),
        ("german", rows[8:11]),
        ("german-dev", rows[11:13]),
    ):
        saeml.Result.of(pd.DataFrame(questions)).save(directory / f"{name}.csv")
    prompts = saeml.prompts(directory / "english.csv", language="en")
    store = saeml.ingest(
        directory / "study.saedb", directory / "sentences.csv", prompts, sae=directory / "my-sae"
    )
    saeml.eval(prompts, model=tiny_factory.model(), store=store)
    return directory


@pytest.fixture
def cli_option_style():
    """Format options in error messages as CLI flags, although the test calls the Python API."""
    from saeml_schema.errors import use_cli_option_style

    with use_cli_option_style():
        yield


@pytest.fixture(scope="session")
def large_store(tmp_path_factory):
    """A store with large files. Read-only."""
    from random_stores import create_large_store

    return create_large_store(tmp_path_factory.mktemp("large") / "store")
