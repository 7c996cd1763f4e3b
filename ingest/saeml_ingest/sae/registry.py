"""Looks up published SAEs in sae-lens's registry (`pretrained_saes.yaml`).

The file is read directly, because importing sae-lens imports torch, which takes seconds.
"""

import re
from collections import defaultdict
from contextlib import suppress
from difflib import get_close_matches
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from saeml_schema.errors import SaedbError, cli_or_python, format_count, format_list, require_extra
from saeml_schema.user_cache import get_cache_path, write_cache

# The registry lists the base model, but these SAEs were trained on the instruction-tuned one.
_MODEL_OVERRIDES = {"gemma-scope-9b-it-res": "gemma-2-9b-it"}
_LAYER_IN_ID = re.compile(r"(?:blocks\.|layer_?|^l)(\d+)")


class _SaeRecord(msgspec.Struct):
    id: str
    path: str | int
    l0: float | None = None
    neuronpedia: str | None = None


class _ReleaseRecord(msgspec.Struct):
    repo_id: str
    model: str
    saes: list[_SaeRecord]
    conversion_func: str | None = None
    config_overrides: dict[str, Any] | None = None
    repo_type: str | None = None


@cache
def _load_releases() -> dict[str, _ReleaseRecord]:
    """Parsing the YAML takes a second, so the user cache has a JSON copy."""
    require_extra("ingest", "sae_lens")
    package = find_spec("sae_lens")
    assert package and package.origin
    content = Path(package.origin).with_name("pretrained_saes.yaml").read_text("utf-8")
    cache_path, schema = get_cache_path("sae-registry", content), dict[str, _ReleaseRecord]
    with suppress(OSError, msgspec.DecodeError):
        return msgspec.json.decode(cache_path.read_bytes(), type=schema)
    releases = yaml.load(content, yaml.CSafeLoader)
    write_cache(cache_path, msgspec.json.encode(releases))
    return msgspec.convert(releases, schema)


@cache
def _index_by_id(release: str) -> dict[str, _SaeRecord]:
    return {record.id: record for record in _load_releases()[release].saes}


class RegistryEntry(NamedTuple):
    release: str
    id: str

    def __str__(self) -> str:
        return f"{self.release}:{self.id}"

    @property
    def _release_record(self) -> _ReleaseRecord:
        return _load_releases()[self.release]

    @property
    def _record(self) -> _SaeRecord:
        return _index_by_id(self.release)[self.id]

    @property
    def hub_path(self) -> tuple[str, str]:
        """The Hub repository, and the path within it."""
        return self._release_record.repo_id, str(self._record.path)

    @property
    def repo_type(self) -> str | None:
        return self._release_record.repo_type

    @property
    def layer(self) -> int | None:
        """The layer in the ID, or None for an SAE of the embeddings."""
        return int(match[1]) if (match := _LAYER_IN_ID.search(self.id)) else None

    @property
    def l0(self) -> float | None:
        match = re.search(r"average_l0_(\d+)", str(self._record.path))
        return self._record.l0 or (float(match[1]) if match else None)

    @property
    def neuronpedia_id(self) -> str | None:
        """This entry's ID, or that of an alias for the same files, such as `canonical`."""
        aliases = [self, *_index_by_repository()[self.hub_path]]
        neuronpedia_id = next(filter(None, (alias._record.neuronpedia for alias in aliases)), None)
        # The registry links one Gemma Scope SAE to a Neuronpedia page for a distant layer.
        match = re.search(r"/(\d+)-", neuronpedia_id or "")
        is_distant = match and self.layer is not None and abs(int(match[1]) - self.layer) > 1
        return None if is_distant else neuronpedia_id

    @property
    def follows_tokenizer_bos(self) -> bool:
        """dictionary_learning adds BOS only if the tokenizer does, but sae-lens records it."""
        return (self._release_record.conversion_func or "").startswith("dictionary_learning")

    @property
    def processing_options(self) -> dict[str, object]:
        """The options that TransformerLens loaded the model with in training."""
        from saeml_ingest.sae.input_transforms import LEGACY_PROCESSING_OPTIONS

        if self.release.endswith("-ajt"):  # as old as res-jb, but the registry omits its options
            return dict(LEGACY_PROCESSING_OPTIONS)
        overrides = self._release_record.config_overrides or {}
        return dict(overrides.get("model_from_pretrained_kwargs", {}))

    def resolve_model_name(self, config_model_name: str | None = None) -> str:
        """Trust only a native sae-lens config, since converters may guess or shorten the name."""
        if config_model_name and self._release_record.conversion_func is None:
            return config_model_name
        return _MODEL_OVERRIDES.get(self.release) or self._release_record.model


def list_entries() -> list[RegistryEntry]:
    return [RegistryEntry(name, id_) for name in _load_releases() for id_ in _index_by_id(name)]


@cache
def _index_by_repository() -> dict[tuple[str, str], list[RegistryEntry]]:
    """Index the entries by `(repo_id, path)` and by `(repo_id, sae_id)`."""
    index = defaultdict(list)
    for entry in list_entries():
        for key in {entry.hub_path, (entry.hub_path[0], entry.id)}:
            index[key].append(entry)
    return dict(index)


def find_entry_by_neuronpedia_id(neuronpedia_id: str) -> RegistryEntry | None:
    """Identify an SAE that the user loaded or saved, whose metadata has no release name."""
    entries = (entry for entry in list_entries() if entry._record.neuronpedia == neuronpedia_id)
    return next(entries, None)


def find_entry(spec: str) -> RegistryEntry | None:
    """Return the entry for `release:id` or `repo_id:path`, or None for an unregistered path."""
    release, _, sae_id = spec.partition(":")
    releases, command = _load_releases(), cli_or_python("saedb saes", "saeml.saes()")
    if not sae_id and release not in releases:
        raise SaedbError(
            f"Unknown SAE {spec!r}: neither a directory nor a sae-lens release:id. "
            f"For the published SAEs, run: {command}"
        )
    if "/" in release:
        matches = _index_by_repository().get((release, sae_id.rstrip("/")), [])
        if len({entry.hub_path for entry in matches}) > 1:
            raise SaedbError(f"{spec} matches several SAEs. Pass one of: {format_list(matches)}.")
        return matches[0] if matches else None
    if release not in releases:
        closest = get_close_matches(release, releases, n=5, cutoff=0)
        raise SaedbError(
            f"Unknown SAE release {release!r}. The closest: {format_list(closest)}. "
            f"For the published SAEs, run: {command}"
        )
    if sae_id not in (ids := _index_by_id(release)):
        closest = get_close_matches(sae_id, ids, n=6, cutoff=0)
        model = RegistryEntry(release, sae_id).resolve_model_name()
        command = cli_or_python(f"saedb saes --model {model}", f"saeml.saes(model={model!r})")
        raise SaedbError(
            f"Unknown id {sae_id!r} in {release}, which has {format_count(len(ids), 'SAE')}. "
            f"The closest: {format_list(closest)}. For all of them, run: {command}"
        )
    return RegistryEntry(release, sae_id)
