"""Define the model variants of an experiment, and format and parse the `intervention` column.

No other module depends on that column's syntax. It is NULL for the unmodified model, or one of:

    add 2.0 × (+3 -7) of SAE
    ablate (3 7) of SAE
    clamp (3 7)=5 of SAE at instruction
    control 2.0 × (+4 -9) for INTERVENTION
    control (4 9) for INTERVENTION
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import pandas as pd

if TYPE_CHECKING:
    from saeml_ingest.model.generation import Intervention


class Variant(NamedTuple):
    name: str  # appended to a prompt's condition
    description: str | None  # the value of the `intervention` column
    intervention: "Intervention"


BASELINE_VARIANT = Variant("", None, None)


def build_steering_variants(
    name: str, sae: str, settings: Sequence[tuple[float, str]], vectors: Sequence["Intervention"]
) -> list[Variant]:
    """Build variants from (alpha, signed features) for the steering, then for each control."""
    steering, *controls = (f"{alpha} × ({features})" for alpha, features in settings)
    return _build_variants(name, f"add {steering} of {sae}", controls, vectors)


def build_edit_variants(
    set_name: str,
    sae: str,
    clamp_value: float | None,
    segment: str | None,
    feature_sets: Sequence[list[int]],
    edits: Sequence["Intervention"],
) -> list[Variant]:
    """Build variants from the ablated or clamped feature set, followed by the control sets."""
    verb, value = ("ablate", "") if clamp_value is None else ("clamp", f"={clamp_value:.9g}")
    scope = f" at {segment}" if segment else ""
    target, *controls = (f"({' '.join(map(str, features))})" for features in feature_sets)
    description = f"{verb} {target}{value} of {sae}{scope}"
    return _build_variants(f"{verb} {set_name}{value}{scope}", description, controls, edits)


def _build_variants(
    name: str, description: str, controls: list[str], interventions: Sequence["Intervention"]
) -> list[Variant]:
    return [Variant(name, description, interventions[0])] + [
        Variant("control", format_control(control, description), intervention)
        for control, intervention in zip(controls, interventions[1:], strict=True)
    ]


def format_control(control: str, intervention: str) -> str:
    return f"control {control} for {intervention}"


def attach_intervention_fields(rows: pd.DataFrame) -> pd.DataFrame:
    """Add the columns that are parsed from `rows["intervention"]`.

    `control_for` is the intervention that a control belongs to, and `alpha` is a steering strength.
    `is_feature_edit` is true for an ablation or a clamp, and for its controls.
    """
    text = rows["intervention"].astype("string")
    control_for = text.str.extract(r"(?s)^control .*? for (.*)")[0]
    alpha = text.str.extract(r"^\w+ (\S+) ×")[0].astype(float)
    is_edit = control_for.fillna(text).str.match(r"(?:ablate|clamp) \(", na=False).astype(bool)
    return rows.assign(control_for=control_for, alpha=alpha, is_feature_edit=is_edit)
