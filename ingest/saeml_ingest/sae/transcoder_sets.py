"""Finds the files of a per-layer or cross-layer transcoder set, locally or on the Hub.

Each layer of a set is one SAE of a store, with the spec `SET#LAYER`. The layouts are:

    circuit-tracer, per-layer     config.yaml, layer_N.safetensors
    circuit-tracer, cross-layer   config.yaml, W_enc_N.safetensors, W_dec_N.safetensors
    circuit-tracer, by reference  config.yaml, whose `transcoders` lists a path or URI per layer
    Gemma Scope 2, per-layer      layer_N_width_W_l0_L/{config.json,params.safetensors}
    Gemma Scope 2, cross-layer    clt/width_W_l0_L/{config.json,params_layer_N.safetensors}
"""

import glob
import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import Literal, NamedTuple

import msgspec
import yaml
from huggingface_hub.errors import DryRunError

from saeml_ingest.sae import checkpoint_formats, registry
from saeml_schema.errors import SaedbError, format_list

_HUB_SPEC = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:[:/]([^@]*))?(?:@(.+))?")
_HUB_URI = re.compile(r"hf://([^/]+/[^/]+)/([^?]+)(?:\?revision=(.+))?")
_LAYER_SELECTION = re.compile(r"(.+)#((?:\d{1,3}(?:-\d{1,3})?,)*\d{1,3}(?:-\d{1,3})?)")
_LAYER_IN_PATH = re.compile(r"(?:layer|W_enc)_(\d+)")
_GEMMA_NAME = re.compile(r"gemma-(?:scope-2|v?3)-(\d+[bm])(-pt|-it)?")
_GEMMA_CONTEXT_SIZE = 1024
# circuit-tracer hard-codes k for this set, whose config.yaml lacks it.
_K_BY_REPOSITORY = {"facebook/crv-8b-instruct-transcoders": 128}


class SetConfig(msgspec.Struct):
    """The keys of circuit-tracer's config.yaml, and `context_size`."""

    model_kind: Literal["transcoder_set", "cross_layer_transcoder"]
    feature_input_hook: str
    feature_output_hook: str
    model_name: str | None = None
    activation: str | None = None
    k: int | None = None
    transcoders: list[str] | None = None
    context_size: int | None = None

    @property
    def is_cross_layer(self) -> bool:
        return self.model_kind == "cross_layer_transcoder"


class FileLocation(NamedTuple):
    """A local path, or a path in the Hub repository `repo_id`."""

    path: PurePosixPath | Path
    repo_id: str | None = None
    revision: str | None = None

    @property
    def parent(self) -> "FileLocation":
        return self._replace(path=self.path.parent)

    def join(self, relative_path: str) -> "FileLocation":
        return self._replace(path=self.path / relative_path)

    def fetch_matches(self, *patterns: str) -> list[Path]:
        """Return the files under this directory that match `patterns`, downloaded if remote."""
        directory = Path(self.path)
        if self.repo_id:
            paths = self._to_repository_patterns(patterns)
            root = checkpoint_formats.download_files(self.repo_id, paths, self.revision)
            directory = root / self.path
        return sorted(path for pattern in patterns for path in directory.glob(pattern))

    def list_matches(self, *patterns: str) -> Sequence[PurePath]:
        """Like `fetch_matches`, without a download: a set may be too large to load."""
        if self.repo_id:
            with suppress(DryRunError):  # offline, `fetch_matches` reads the cache
                paths = self._to_repository_patterns(patterns)
                names = checkpoint_formats.list_files(self.repo_id, paths, self.revision)
                # The Hub's `*` also matches a slash.
                depth = paths[0].count("/")
                return sorted(PurePosixPath(name) for name in names if name.count("/") == depth)
        return self.fetch_matches(*patterns)

    def _to_repository_patterns(self, patterns: Sequence[str]) -> list[str]:
        if self.path.is_absolute() or ".." in self.path.parts:
            raise ValueError(f"{self.path} is outside the repository {self.repo_id}.")
        return [str(PurePosixPath(glob.escape(str(self.path)), name)) for name in patterns]

    def fetch_file(self) -> Path:
        if not (paths := self.parent.fetch_matches(glob.escape(self.path.name))):
            raise FileNotFoundError(f"{self.repo_id or 'The set'} has no file {self.path}.")
        return paths[0]


@dataclass(frozen=True)
class TranscoderSet:
    name: str
    location: str  # the spec, without a layer selection
    is_remote: bool
    config: SetConfig
    encoder_files: dict[int, FileLocation]  # by layer


def split_layer_selection(spec: str) -> tuple[str, list[int] | None]:
    """Parse `SET#0-3,7`. The layers are None if `spec` selects none."""
    if not (match := _LAYER_SELECTION.fullmatch(spec)) or Path(spec).expanduser().exists():
        return spec, None
    ranges = [list(map(int, part.split("-"))) for part in match[2].split(",")]
    return match[1], sorted({n for ends in ranges for n in range(min(ends), max(ends) + 1)})


def find_transcoder_set(spec: str, layers: Collection[int] | None) -> TranscoderSet | None:
    """Return `layers` (default: all) of the set at `spec`, or None if `spec` is not a set."""
    if not (directory := _parse_location(spec)):
        return None
    if directory.repo_id and "crosscoder" in directory.path.parts:  # before any download
        raise checkpoint_formats.build_crosscoder_error(spec)
    if config := _read_circuit_tracer_config(directory):
        if config.transcoders:
            # circuit-tracer ignores a cross-layer list's last entry, so configs repeat that entry.
            files = [_parse_reference(directory, uri) for uri in dict.fromkeys(config.transcoders)]
            files_by_layer = dict(enumerate(files))
        else:
            template = "W_enc_*.safetensors" if config.is_cross_layer else "layer_*.safetensors"
            files_by_layer = _find_layer_files(directory, template, layers)
    elif layout := _detect_gemma_scope_layout(directory, spec):
        config, parent, template = layout
        files_by_layer = _find_layer_files(parent, template, layers)
    else:
        return None
    if missing := sorted(set(layers or ()) - set(files_by_layer)):
        raise SaedbError(f"The transcoder set {spec} has no layer {format_list(missing)}.")
    if not files_by_layer:
        raise SaedbError(f"The transcoder set {spec} has a config, but no weights of any layer.")
    selected_files = {layer: files_by_layer[layer] for layer in layers or sorted(files_by_layer)}
    if directory.repo_id:
        return TranscoderSet(spec, spec, True, config, selected_files)
    name = directory.path.name.replace("layer_*_", "")
    return TranscoderSet(name, str(directory.path), False, config, selected_files)


def _parse_location(spec: str) -> FileLocation | None:
    """Return None if `spec` is a registered SAE, or neither a local path nor a Hub path."""
    path = Path(spec).expanduser()
    if path.is_dir() or ("*" in path.name and path.parent.is_dir()):
        return FileLocation(path.resolve())
    if not (match := _HUB_SPEC.fullmatch(spec)):
        return None
    # Without a colon, a spec under an existing directory is a mistyped local path.
    if registry.find_entry(spec) if ":" in spec else Path(path.parts[0]).exists():
        return None
    return FileLocation(PurePosixPath(match[2] or ""), match[1], match[3])


def _parse_reference(directory: FileLocation, reference: str) -> FileLocation:
    if match := _HUB_URI.fullmatch(reference):
        return FileLocation(PurePosixPath(match[2]), match[1], match[3])
    return directory.join(reference)


def _read_circuit_tracer_config(directory: FileLocation) -> SetConfig | None:
    paths = directory.fetch_matches("config.yaml")
    if not paths or b"feature_input_hook" not in (content := paths[0].read_bytes()):
        return None
    config = msgspec.convert(yaml.safe_load(content), SetConfig)
    config.k = config.k or _K_BY_REPOSITORY.get(directory.repo_id or "")
    return config


def _detect_gemma_scope_layout(
    directory: FileLocation, spec: str
) -> tuple[SetConfig, FileLocation, str] | None:
    """Return the set's config, and a directory and a template that locate its weights."""
    path, is_per_layer = directory.path, "layer_*" in directory.path.name
    if is_per_layer:
        parent, template = directory.parent, f"{path.name}/params.safetensors"
        config_paths = parent.fetch_matches(f"{path.name}/config.json")
    else:
        parent, template = directory, "params_layer_*.safetensors"
        if not ("clt" in path.parts if directory.repo_id else directory.fetch_matches(template)):
            return None
        config_paths = directory.fetch_matches("config.json")
    raw_config = json.loads(config_paths[0].read_bytes()) if config_paths else {}
    # Only the path and config.json distinguish these files from an SAE's or a crosscoder's.
    input_hook = str(raw_config.get("hf_hook_point_in"))
    is_named_transcoder = path.parent.name in ("clt", "transcoder", "transcoder_all")
    if not (is_named_transcoder or "pre_feedforward_layernorm" in input_hook):
        if is_per_layer:
            raise SaedbError(f"{spec} matches no transcoders. Pass each SAE by its release:id.")
        raise checkpoint_formats.build_crosscoder_error(spec)
    model_name = raw_config.get("model_name")
    if match := _GEMMA_NAME.search(model_name or f"{directory.repo_id} {path}"):
        model_name = f"google/gemma-3-{match[1]}{match[2] or ''}".replace("270m-pt", "270m")
    config = SetConfig(
        "transcoder_set" if is_per_layer else "cross_layer_transcoder",
        "mlp.hook_in",
        "hook_mlp_out",
        model_name,
        context_size=_GEMMA_CONTEXT_SIZE,
    )
    return config, parent, template


def _find_layer_files(
    directory: FileLocation, template: str, layers: Collection[int] | None
) -> dict[int, FileLocation]:
    """List the files of `layers`. The first `*` in `template` stands for the layer's index."""
    indices = map(str, layers) if layers else ["[0-9]*"]
    patterns = [template.replace("*", index, 1) for index in indices]
    files: dict[int, FileLocation] = {}
    for path in directory.list_matches(*patterns):
        relative_path = "/".join(path.parts[-1 - template.count("/") :])
        layer = int(_LAYER_IN_PATH.findall(relative_path)[0])
        if layer in files:
            raise ValueError(f"{files[layer].path} and {relative_path} are both for layer {layer}.")
        files[layer] = directory.join(relative_path)
    return files
