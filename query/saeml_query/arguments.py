"""Parses and validates query arguments, which a Python caller may pass as any type."""

import math
import operator
from collections.abc import Collection, Iterable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

from saeml_schema.errors import SaedbError, format_list, make_unknown_error, option

if TYPE_CHECKING:
    from saeml_schema.format.manifest import Manifest
    from saeml_schema.format.manifest_schema import Sae

Names = str | Sequence[str] | None
Numbers = int | Sequence[int] | None

Pool = Literal["last", "any", "max", "mean", "last-word"]
Average = Literal["firing", "all", "pooled"]
Sort = Literal["density", "n_tokens", "n_sentences", "mean", "max", "feature", "specificity"]
Metric = Literal["jaccard", "cosine"]
Direction = Literal["left", "right", "both"]
Precision = Literal["float32", "bfloat16", "float16"]
TargetType = Literal["categorical", "numeric"]
CooccurrenceLevel = Literal["token", "sentence"]
CooccurrenceSort = Literal["jaccard", "npmi"]


class NoMatchError(SaedbError):
    """A search had no match. The CLI reports an error, and the explorer an empty result."""


def to_list(value: object, unsplit_names: Collection[str] = ()) -> list[Any]:
    """Flatten `value` into a list, splitting strings at commas unless in `unsplit_names`."""
    if isinstance(value, str):
        return [value] if value in unsplit_names else [name.strip() for name in value.split(",")]
    if isinstance(value, Iterable):
        return [scalar for element in value for scalar in to_list(element, unsplit_names)]
    return [] if value is None else [value]


def parse_integers(name: str, value: object) -> list[int]:
    """Convert strings and NumPy integers to `int`. `name` identifies the argument in errors."""
    try:
        return [int(n) if isinstance(n, str) else operator.index(n) for n in to_list(value)]
    except (TypeError, ValueError):
        raise SaedbError(f"The {name} must be an integer, got {value!r:.60}.") from None


def parse_integer(name: str, value: object) -> int:
    if value is None:
        raise SaedbError(f"The {name} is missing: expected exactly one integer.")
    if len(integers := parse_integers(name, value)) != 1:
        raise SaedbError(f"The {name} must be exactly one integer, got {value!r:.60}.")
    return integers[0]


def check_choice(name: str, value: str, choices: Sequence[str]) -> str:
    if value not in choices:
        raise make_unknown_error(name, value, choices)
    return value


def resolve_saes(
    manifest: "Manifest", sae: Names = None, layer: Numbers | str = None
) -> "list[Sae]":
    """Return the SAEs with these names and layers, sorted by model and layer. None selects all."""
    saes = sorted(manifest.saes.values(), key=lambda sae: (sae.model, sae.layer or 0, sae.name))
    if not saes:
        raise SaedbError("The store is empty. Add to it with: saedb ingest")
    if sae is not None:
        available = [candidate.name for candidate in saes]
        names = [check_choice("SAE", name, available) for name in to_list(sae, available)]
        saes = [candidate for candidate in saes if candidate.name in names]
    if layer is not None:
        layers = parse_integers("layer", layer)
        stored_layers = {candidate.layer for candidate in saes if candidate.layer is not None}
        if unknown_layers := [index for index in layers if index not in stored_layers]:
            raise make_unknown_error("layer", unknown_layers[0], sorted(stored_layers))
        saes = [candidate for candidate in saes if candidate.layer in layers]
    if not saes:
        raise SaedbError("An empty list of SAEs or layers selects no SAE. Pass None to select all.")
    return saes


def resolve_sae(manifest: "Manifest", sae: Names = None, layer: Numbers = None) -> "Sae":
    if len(saes := resolve_saes(manifest, sae, layer)) > 1:
        raise SaedbError(
            f"Expected one SAE, got {len(saes)}. Choose with {option('sae')} or {option('layer')} "
            f"from: {format_list(candidate.name for candidate in saes)}."
        )
    return saes[0]


def list_twin_names(manifest: "Manifest", sae: "Sae") -> list[str]:
    """Return the SAEs with the weights of `sae`, itself included. They share labels and sets."""
    if sae.weights is None:
        return [sae.name]
    return [other.name for other in manifest.saes.values() if other.weights == sae.weights]


def check_features(sae: "Sae", features: Iterable[int]) -> None:
    if unknown := [feature for feature in features if not 0 <= feature < sae.width]:
        raise SaedbError(f"Unknown feature {unknown[0]}. {sae.name} has 0 to {sae.width - 1}.")


def is_in_range(
    value: object, min_value: float = 0, max_value: float = math.inf, integer: bool = False
) -> bool:
    """Return whether `value` is a number within the inclusive bounds. NaN never is."""
    if not isinstance(value, Real):
        return False
    return min_value <= float(value) <= max_value and (not integer or float(value).is_integer())


def check_number(
    name: str, value: object, max_value: float = math.inf, integer: bool = False
) -> None:
    """Raise unless `value`, passed as the option `name`, is a number from 0 to `max_value`."""
    if not is_in_range(value, 0, max_value, integer):
        bounds = f"from 0 to {max_value:g}" if max_value < math.inf else "of 0 or more"
        expected = "an integer" if integer else "a number"
        raise SaedbError(f"{option(name)} must be {expected} {bounds}, got {value!r:.60}.")
