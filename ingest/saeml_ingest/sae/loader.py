"""Loads an SAE from a spec, and determines the model, hook and input that it was trained on.

Importing sae-lens takes seconds, so the modules that need it are imported lazily.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeAlias

import torch

from saeml_ingest.model import loader as model_loader
from saeml_ingest.model.hooks import parse_layer_index
from saeml_ingest.sae.input_transforms import (
    InputTransform,
    WeightProcessing,
    get_processing_options,
)
from saeml_ingest.sae.registry import RegistryEntry, find_entry, find_entry_by_neuronpedia_id
from saeml_schema.errors import SaedbError, cli_or_python, format_error, format_list, option

if TYPE_CHECKING:
    from sae_lens.saes.sae import SAE, SAEMetadata
    from transformers import PreTrainedModel

# `release:id`, a directory, a transcoder set or a loaded SAE, optionally named:
# `NAME=SPEC` or `(name, spec)`.
SaeSpec: TypeAlias = "str | Path | SAE | tuple[str, str | Path | SAE]"

# The keys of an SAE's config that affect encoding.
_HASHED_KEYS = "apply_b_dec_to_input", "normalize_activations", "k", "rescale_acts_by_decoder_norm"


@dataclass(frozen=True)
class TrainingInfo:
    """What an SAE was trained on, according to its metadata and sae-lens's registry."""

    model: str | None
    hook: str  # in the original model, without weight processing
    weight_processing: WeightProcessing
    neuronpedia_id: str | None
    prepend_bos: bool | None  # None if the tokenizer decided, or if it is unknown

    @classmethod
    def from_metadata(
        cls, metadata: "SAEMetadata", entry: RegistryEntry | None, hook: str | None = None
    ) -> Self:
        model, neuronpedia_id = metadata.model_name, metadata.neuronpedia_id
        hook, options = hook or metadata.hook_name, get_processing_options(metadata)
        prepend_bos = metadata.prepend_bos
        if entry:
            model, options = entry.resolve_model_name(model), entry.processing_options | options
            neuronpedia_id = entry.neuronpedia_id
            prepend_bos = None if entry.follows_tokenizer_bos else prepend_bos
        if options.get("fold_ln"):
            hook = hook.replace(".mlp.hook_in", ".ln2.hook_normalized")
        processing = WeightProcessing.from_options(hook, options)
        return cls(model, hook, processing, neuronpedia_id, prepend_bos)


@dataclass(frozen=True)
class LoadedSae:
    sae: "SAE"
    name: str
    has_explicit_name: bool
    training: TrainingInfo
    release: str | None = None  # a spec that is valid on any machine
    location: str | None = None  # a spec that is valid on this machine

    @property
    def metadata(self) -> "SAEMetadata":
        return self.sae.cfg.metadata

    @property
    def hook(self) -> str:
        return self.training.hook

    @property
    def encoder_weights(self) -> torch.Tensor:
        """A matrix with the encoder's size, dtype and device. Some architectures have no W_enc."""
        return self.sae.W_enc if hasattr(self.sae, "W_enc") else self.sae.W_dec

    def check_width(self, input_width: int) -> None:
        if (d_in := self.sae.cfg.d_in) != input_width:
            raise SaedbError(
                f"The SAE {self.name} has {d_in=}, but the model's {self.hook} has width "
                f"{input_width}. Check {option('model')}."
            )

    def build_input_transform(self, decoder: "PreTrainedModel") -> InputTransform:
        return self.training.weight_processing.build_transform(decoder, self.hook)

    def get_decoder_directions(self) -> torch.Tensor:
        """Return what one unit of each feature adds to the SAE's output, in float32."""
        if hasattr(self.sae, "load_decoder_directions"):  # a layer of a transcoder set
            with _wrap_loading(f"decoder of {self.name}"):
                return self.sae.load_decoder_directions()
        directions = self.sae.W_dec.detach().float()
        if getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False):
            return directions / directions.norm(dim=1, keepdim=True)
        return directions

    def hash_weights(self) -> str:
        """Hash the tensors, and the config values that affect encoding."""
        settings = [getattr(self.sae.cfg, key, None) for key in _HASHED_KEYS]
        # A store has the field `centred`, but records other weight processing only in this hash.
        if (processing := self.training.weight_processing).without_value_bias:
            settings.append(processing._asdict())
        digest = hashlib.sha256(json.dumps([self.sae.cfg.architecture(), settings]).encode())
        for name, tensor in sorted(self.sae.state_dict().items()):
            values = tensor.detach().float().cpu().contiguous()
            # A threshold may be infinite. A sum detects non-finite values in one pass.
            if name != "threshold" and not values.sum().isfinite():
                raise SaedbError(f"The SAE {self.name} has NaN or infinity in {name}.")
            digest.update(values.numpy().data)
        return digest.hexdigest()[:32]


def load_saes(
    specs: Sequence[SaeSpec], device: torch.device, hook: str | None = None
) -> list[LoadedSae]:
    """Load and validate SAEs. A transcoder set gives one for each of its selected layers.

    `hook` overrides the hook in an SAE's metadata, and selects its layer from a set.
    """
    saes = []
    for named_spec in specs:
        name, spec = named_spec if isinstance(named_spec, tuple) else (None, named_spec)
        if isinstance(spec, str) and not name:
            name, spec = model_loader.split_named_spec(spec)
        spec = Path(spec) if isinstance(spec, os.PathLike) else spec
        layers = isinstance(spec, str | Path) and _load_set(name, str(spec), device, hook)
        saes += layers or [_load_single_sae(name, spec, device, hook)]
    return saes


def load_sae(spec: SaeSpec, device: torch.device, hook: str | None = None) -> LoadedSae:
    """Like `load_saes`, for a spec of exactly one SAE."""
    if len(saes := load_saes([spec], device, hook)) > 1:
        raise SaedbError(f"Expected one SAE, got a set. Select a layer: {saes[0].location}.")
    return saes[0]


def _load_set(
    explicit_name: str | None, spec: str, device: torch.device, hook: str | None
) -> list[LoadedSae]:
    """Load the selected layers of a transcoder set. Return [] if `spec` is not a set."""
    from saeml_ingest.sae.transcoder_sets import find_transcoder_set, split_layer_selection
    from saeml_ingest.sae.transcoders import load_encoders

    location, layers = split_layer_selection(spec)
    if hook:
        if (hook_layer := parse_layer_index(hook)) is not None and layers in (None, [hook_layer]):
            layers = [hook_layer]
        elif layers:
            raise SaedbError(f"The hook {hook} does not match the layers selected in {spec}.")
    is_repository = ":" not in location and not Path(location).expanduser().parent.exists()
    description = f"{spec}, which is not a directory, from the Hub" if is_repository else spec
    with _wrap_loading(f"SAE {description}"):
        if not (transcoder_set := find_transcoder_set(location, layers)):
            return []
        if hook and not layers:
            raise SaedbError(f"The hook {hook} is in no layer of the transcoder set {spec}.")
        encoders = load_encoders(transcoder_set, device)
    saes = []
    for layer, encoder in encoders.items():
        name = f"{explicit_name or transcoder_set.name}#{layer}"
        name = explicit_name if explicit_name and layers == [layer] else name
        location = f"{transcoder_set.location}#{layer}"
        training = TrainingInfo.from_metadata(encoder.cfg.metadata, None, hook)
        release = location if transcoder_set.is_remote else None
        saes.append(LoadedSae(encoder, name, bool(explicit_name), training, release, location))
    return saes


def _load_single_sae(
    explicit_name: str | None, spec: "str | Path | SAE", device: torch.device, hook: str | None
) -> LoadedSae:
    entry = release = location = None
    if isinstance(spec, str | Path):
        if (path := Path(spec).expanduser()).is_file():
            raise SaedbError(f"The SAE {spec} is a file. Pass the directory that contains it.")
        directory = path.resolve() if path.is_dir() else None
        sae, entry = _load_files(str(spec), directory, device)
        location = str(directory or entry or spec)
        default_name, release = (directory.name, None) if directory else (location, location)
    elif hasattr(spec, "encode") and hasattr(spec, "cfg"):
        sae, default_name = spec, hook or spec.cfg.metadata.hook_name
    else:
        raise SaedbError(f"Expected a release:id, a directory or a sae-lens SAE, got {spec!r:.60}.")

    name, metadata = explicit_name or default_name or "", sae.cfg.metadata
    if not (hook or metadata.hook_name):
        raise SaedbError(f"The SAE {name} has no hook_name in its metadata. Pass {option('hook')}.")
    if sae.cfg.normalize_activations in ("expected_average_only_in", "covariance_whitening"):
        raise SaedbError(
            f"The SAE {name} has normalize_activations={sae.cfg.normalize_activations!r}, but its "
            "files lack the scale. Load it by release name, or save it with the scale folded in."
        )
    if "BatchTopK" in type(sae).__name__:
        raise SaedbError(f"The BatchTopK SAE {name} is batch-dependent. Use save_inference_model.")
    if entry is None and metadata.neuronpedia_id:
        entry = find_entry_by_neuronpedia_id(metadata.neuronpedia_id)
    training = TrainingInfo.from_metadata(metadata, entry, hook)
    return LoadedSae(sae, name, bool(explicit_name), training, release, location)


def _load_files(
    spec: str, directory: Path | None, device: torch.device
) -> "tuple[SAE, RegistryEntry | None]":
    """Load the SAE from `directory` or else the Hub, and return its registry entry too, if any."""
    from saeml_ingest.sae import checkpoint_formats

    # sae-lens warns that the SAE needs weight processing, which `InputTransform` reproduces.
    with _wrap_loading(f"SAE {spec}"), warnings.catch_warnings(action="ignore"):
        # Only the registry has a release's corrections, such as its scaling factor.
        if directory is None and (entry := find_entry(spec)):
            return checkpoint_formats.load_registered_sae(entry, device), entry
        directory = directory or checkpoint_formats.download_checkpoint(*spec.split(":", 1))
        return checkpoint_formats.load_checkpoint(directory, device, spec), None


@contextmanager
def _wrap_loading(description: str) -> Iterator[None]:
    try:
        yield
    except SaedbError:
        raise
    except Exception as error:  # the loaders raise many exception types
        reason = f"missing key {error}." if isinstance(error, KeyError) else format_error(error)
        raise SaedbError(f"Could not load the {description}: {reason}") from error


def resolve_model(
    spec: "model_loader.ModelSpec | None", saes: Sequence[LoadedSae]
) -> tuple[str | None, str]:
    """Like `parse_model_spec`, but default to the model that `saes` were trained on."""
    if spec:
        return model_loader.parse_model_spec(spec)
    names = {model_loader.resolve_model_alias(name) for sae in saes if (name := sae.training.model)}
    if len(names) != 1:
        raise SaedbError(
            f"Expected one model in the SAEs' metadata, got {format_list(sorted(names))}. "
            f"Pass {option('model')}, and ingest one model at a time."
        )
    return None, names.pop()


def infer_revision(spec: "model_loader.ModelSpec | None", saes: Sequence[LoadedSae]) -> str | None:
    """Return the revision of the model `spec` that `train` recorded in `saes`, if any."""
    if isinstance(spec, torch.nn.Module) or not any(sae.metadata.model_revision for sae in saes):
        return None
    location = resolve_model(spec, saes)[1]
    revisions = {
        sae.metadata.model_revision or "main"
        for sae in saes
        if model_loader.resolve_model_alias(sae.training.model or "") == location
    }
    if len(revisions) > 1:
        raise SaedbError(
            f"The SAEs were trained on different revisions of {location}: "
            f"{format_list(sorted(revisions))}. Ingest one at a time, or pass {option('revision')}."
        )
    return revisions.pop() if revisions else None


def infer_prepend_bos(saes: Sequence[LoadedSae]) -> bool | None:
    """Return whether `saes` were trained with a BOS token, or None if none of them records it."""
    bos_flags = {sae.training.prepend_bos for sae in saes} - {None}
    if len(bos_flags) > 1:
        raise SaedbError(
            "Some SAEs were trained with a BOS token and some without. Use separate stores, "
            f"or choose with {cli_or_python('--bos or --no-bos', 'bos=True or bos=False')}."
        )
    return bos_flags.pop() if bos_flags else None
