"""Checks that new activations come from the same model, SAE and settings as stored activations."""

import shlex

import msgspec

from saeml_schema.errors import SaedbError, cli_or_python
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Model, Sae

_RENAME_SYNTAX = cli_or_python("--sae NAME=SAE", "sae={NAME: SAE}")
_IGNORED_SAE_FIELDS = {
    *("release", "neuronpedia_id", "l0", "explained_variance", "environments"),
    "model_embeddings",  # covered by `model_weights`
    "whole_context",  # affects only some texts, so ingest and merge check it themselves
}


def check_provenance(manifest: Manifest, model: Model, saes: list[Sae]) -> None:
    if stored_model := manifest.models.get(model.name):
        # A model loaded from a directory has no revision, so `Sae.model_weights` identifies it.
        ignored_fields = set() if stored_model.revision and model.revision else {"revision"}
        ignored_fields.add("causal")  # implied by the weights, and absent from older stores
        if differences := _format_differences(stored_model, model, ignored_fields):
            raise SaedbError(
                f"The store has model {model.name} with different settings: {differences}. "
                "Use the stored settings, or another store."
            )
    for sae in saes:
        old_sae = manifest.saes.get(sae.name)
        if old_sae and (differences := _format_differences(old_sae, sae, _IGNORED_SAE_FIELDS)):
            raise SaedbError(
                f"The store has a different SAE named {sae.name}: {differences}. Use the stored "
                f"settings, rename the new SAE ({_RENAME_SYNTAX}), or remove the stored one with: "
                f"saedb remove STORE --sae {shlex.quote(sae.name)}"
            )


def record_provenance(manifest: Manifest, model: Model, saes: list[Sae]) -> None:
    check_provenance(manifest, model, saes)
    stored_model = manifest.models.setdefault(model.name, model)
    if stored_model.causal is None:
        manifest.models[model.name] = msgspec.structs.replace(stored_model, causal=model.causal)
    for sae in saes:
        old_sae = manifest.saes.get(sae.name, sae)
        new_environments = [env for env in sae.environments if env not in old_sae.environments]
        manifest.saes[sae.name] = msgspec.structs.replace(
            old_sae,
            environments=old_sae.environments + new_environments,
            whole_context=sae.whole_context,
            model_embeddings=old_sae.model_embeddings or sae.model_embeddings,
            neuronpedia_id=old_sae.neuronpedia_id or sae.neuronpedia_id,
        )


def _format_differences(stored: Model | Sae, new: Model | Sae, ignored_fields: set[str]) -> str:
    return "; ".join(
        f"{field} is {getattr(new, field)}, but the store has {getattr(stored, field)}"
        for field in stored.__struct_fields__
        if field not in ignored_fields and getattr(stored, field) != getattr(new, field)
    )
