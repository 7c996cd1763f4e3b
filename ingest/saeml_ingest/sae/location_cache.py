"""Keeps each SAE's and model's location in the user cache: a store holds no local paths.

A location is a directory, a Hub name or a `release:id`.
"""

import json
from contextlib import suppress
from pathlib import Path

from saeml_schema.format.manifest_schema import Sae
from saeml_schema.user_cache import get_cache_path, write_cache


def _get_entry_path(sae: Sae) -> Path:
    return get_cache_path("locations", f"{sae.weights} {sae.model_weights}")


def write_cached_locations(sae: Sae, model_location: str, sae_location: str | None) -> None:
    if model_location and Path(model_location).exists():
        model_location = str(Path(model_location).resolve())
    write_cache(_get_entry_path(sae), json.dumps([model_location, sae_location]).encode())


def read_cached_locations(sae: Sae) -> tuple[str, str | None]:
    """Return `(model_location, sae_location)`, by default `sae.model` and `sae.release`."""
    model_location = sae_location = None
    with suppress(OSError, ValueError):
        model_location, sae_location = json.loads(_get_entry_path(sae).read_bytes())
    return model_location or sae.model, sae_location or sae.release
