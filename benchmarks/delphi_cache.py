"""Imports Delphi's `LatentCache`. Install it with `pip install --no-deps eai-delphi`."""

import importlib
import sys
import types
from pathlib import Path


def import_latent_cache():
    import delphi

    # The package's __init__ imports heavy libraries that the cache does not need.
    latents = sys.modules.setdefault("delphi.latents", types.ModuleType("delphi.latents"))
    latents.__path__ = [str(Path(delphi.__file__).parent / "latents")]
    return importlib.import_module("delphi.latents.cache").LatentCache
