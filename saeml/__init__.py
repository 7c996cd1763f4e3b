"""saedb: the database for sparse-autoencoder activations."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from saeml.demos import demo
    from saeml.experiments.evaluation import eval
    from saeml.experiments.multiple_choice.answer_parser import answer_in
    from saeml.experiments.prompt_builder import prompts
    from saeml.experiments.steer import steer
    from saeml.sae_tools import saes, train
    from saeml.store import Store, create, ingest, open, pull
    from saeml.studies.triplets import triplets
    from saeml_query.render.result import Result
    from saeml_schema.errors import DamagedStoreError, SaedbError, SaedbWarning

__all__ = [
    "DamagedStoreError",
    "Result",
    "SaedbError",
    "SaedbWarning",
    "Store",
    "answer_in",
    "create",
    "demo",
    "eval",
    "ingest",
    "open",
    "prompts",
    "pull",
    "saes",
    "steer",
    "train",
    "triplets",
]

# Exports are imported lazily, so that `import saeml` loads none of these modules.
_MODULE_BY_EXPORT = {
    **dict.fromkeys(["DamagedStoreError", "SaedbError", "SaedbWarning"], "saeml_schema.errors"),
    **dict.fromkeys(["Store", "create", "ingest", "open", "pull"], "saeml.store"),
    **dict.fromkeys(["saes", "train"], "saeml.sae_tools"),
    "answer_in": "saeml.experiments.multiple_choice.answer_parser",
    "eval": "saeml.experiments.evaluation",
    "steer": "saeml.experiments.steer",
    "Result": "saeml_query.render.result",
    "demo": "saeml.demos",
    "prompts": "saeml.experiments.prompt_builder",
    "triplets": "saeml.studies.triplets",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module 'saeml' has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)


def __dir__() -> list[str]:
    return __all__
