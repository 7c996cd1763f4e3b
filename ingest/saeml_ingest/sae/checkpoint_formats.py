"""Loads sae-lens, sparsify and dictionary_learning checkpoints into sae-lens's SAE classes."""

import glob
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import sae_lens
import torch
from huggingface_hub import snapshot_download
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.saes.sae import SAE, SAEMetadata
from safetensors.torch import load_file

from saeml_ingest.sae.input_transforms import LEGACY_PROCESSING_OPTIONS
from saeml_ingest.sae.registry import RegistryEntry
from saeml_schema.errors import SaedbError, format_list

# Each sae-lens parameter, and its names in other libraries.
_PARAMETER_ALIASES = {
    "W_enc": ("W_enc", "encoder.weight"),
    "W_dec": ("W_dec", "decoder.weight"),
    "b_enc": ("b_enc", "encoder.bias"),
    "b_dec": ("b_dec", "bias", "decoder_bias", "decoder.bias"),
    "b_gate": ("gate_bias",),
    "b_mag": ("mag_bias",),
    "r_mag": ("r_mag",),
    "threshold": ("threshold",),
}
_CROSSCODER_CONFIG = re.compile(rb'"(architecture|dict_class|type)":\s*"\w*cross_?coder', re.I)


@dataclass
class GroupMaxSAEConfig(sae_lens.TopKSAEConfig):
    @classmethod
    def architecture(cls) -> str:
        return "groupmax"


class GroupMaxSAE(sae_lens.TopKSAE):
    """sparsify's GroupMax: keeps the maximum of each of `k` equal groups of features."""

    def get_activation_fn(self) -> Callable[[torch.Tensor], torch.Tensor]:
        return self._apply_group_max

    def _apply_group_max(self, values: torch.Tensor) -> torch.Tensor:
        groups = values.relu().unflatten(-1, (self.cfg.k, -1))
        maxima, indices = groups.max(-1, keepdim=True)
        return torch.zeros_like(groups).scatter_(-1, indices, maxima).flatten(-2)


def load_registered_sae(entry: RegistryEntry, device: torch.device) -> SAE:
    loader = loaders.NAMED_PRETRAINED_SAE_LOADERS[loaders.get_conversion_loader_name(entry.release)]
    converter = partial(_load_with_legacy_options, loader)
    return SAE.from_pretrained(*entry, str(device), "float32", converter=converter)


def download_checkpoint(repo_id: str, subdirectory: str) -> Path:
    """Download an SAE that is not in the registry, and return its directory in the Hub cache."""
    directory = PurePosixPath(subdirectory)
    paths = [directory / name for name in (*_LOADERS, "cfg.json")]
    paths += [parent / "config.json" for parent in (directory, *directory.parents)]
    patterns = [glob.escape(str(path)) for path in paths]
    return download_files(repo_id, patterns) / directory


def download_files(repo_id: str, patterns: list[str], revision: str | None = None) -> Path:
    """Download the files that match `patterns`, and return the repository's cache directory."""
    return Path(snapshot_download(repo_id, allow_patterns=patterns, revision=revision))


def list_files(repo_id: str, patterns: list[str], revision: str | None = None) -> list[str]:
    """Return the repository's paths that match `patterns`. Offline, raise `DryRunError`."""
    files = snapshot_download(repo_id, allow_patterns=patterns, revision=revision, dry_run=True)
    return [file.filename for file in files]


def build_crosscoder_error(spec: str) -> SaedbError:
    return SaedbError(
        f"{spec} is a crosscoder, whose features read several layers or models at once. saedb "
        "supports only encoders that read one hook: SAEs, and per-layer or cross-layer transcoders."
    )


def load_checkpoint(directory: Path, device: torch.device, spec: str) -> SAE:
    """Load the SAE in `directory`, detecting its format from the name of the weights file."""
    configs = [directory / name for name in ("cfg.json", "config.json")]
    if any(_CROSSCODER_CONFIG.search(path.read_bytes()) for path in configs if path.exists()):
        raise build_crosscoder_error(spec)
    for name, load in _LOADERS.items():
        if (directory / name).exists():
            return load(directory / name, device)
    subdirectories = {path.parent.name for name in _LOADERS for path in directory.glob(f"*/{name}")}
    if names := sorted(subdirectories):
        raise SaedbError(f"{spec} has several SAEs. Pass a subdirectory: {format_list(names)}.")
    if "crosscoder" in "/".join(Path(spec).parts[-2:]).lower():
        raise build_crosscoder_error(spec)
    raise SaedbError(
        f"{spec} has no SAE. Pass a directory from sae-lens or sparsify (with cfg.json), from "
        "dictionary_learning (with ae.pt) or from circuit-tracer (with config.yaml), or a "
        "release:id."
    )


def _load_with_legacy_options(loader: Callable, *args: object, **kwargs: object) -> tuple:
    """Detect an SAE from before sae-lens 3 by `hook_point`, which only the raw config has."""
    config, *rest = loader(*args, **kwargs)
    if "hook_point" in config:
        options = config.get("model_from_pretrained_kwargs") or {}
        config["model_from_pretrained_kwargs"] = LEGACY_PROCESSING_OPTIONS | options
    return config, *rest


def _load_sae_lens(weights_path: Path, device: torch.device) -> SAE:
    converter = partial(_load_with_legacy_options, loaders.sae_lens_disk_loader)
    return SAE.load_from_disk(weights_path.parent, str(device), "float32", converter)


def _load_sparsify(weights_path: Path, device: torch.device) -> SAE:
    """sparsify names the directory after the hooked module, next to the training config."""
    config = json.loads(weights_path.with_name("cfg.json").read_bytes())
    directory = weights_path.parent
    if re.fullmatch(r"seed\d+", directory.name):  # one of several SAEs for the same module
        directory = directory.parent
    run_config, module = _read_training_config(directory.parent), directory.name
    is_transcoder = (
        config.get("transcode") or config.get("skip_connection") or run_config.get("transcode")
    )
    metadata = SAEMetadata(
        model_name=run_config.get("model"),
        hook_name=f"{module}.input" if is_transcoder else module,
        hook_name_out=module if is_transcoder else None,
        context_size=run_config.get("ctx_len", 2048),
        prepend_bos=True,
    )
    classes = {
        "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig),
        "signed": (sae_lens.AbsTopKSAE, sae_lens.AbsTopKSAEConfig),
        "groupmax": (GroupMaxSAE, GroupMaxSAEConfig),
    }
    activation = "signed" if config.get("signed") else config.get("activation", "topk")
    if activation not in classes:
        raise ValueError(f"{activation=} is not one of {format_list(classes)}.")
    options = {"k": config["k"], "apply_b_dec_to_input": not config.get("transcode")}
    tensors = load_file(weights_path)
    return _build_sae(*classes[activation], tensors, device, metadata=metadata, **options)


def _load_dictionary_learning(weights_path: Path, device: torch.device) -> SAE:
    config = _read_training_config(weights_path.parent)
    trainer, buffer = config.get("trainer", {}), config.get("buffer", {})
    tensors = torch.load(weights_path, map_location="cpu", weights_only=True)
    dict_class = trainer.get("dict_class")
    if dict_class is None and ("k" in tensors or "threshold" in tensors):
        raise ValueError("config.json has no trainer.dict_class.")
    # JumpReluAutoEncoder and AutoEncoderNew do not subtract b_dec from their input.
    apply_b_dec = dict_class != "JumpReluAutoEncoder" and "decoder.bias" not in tensors
    options: dict = {"apply_b_dec_to_input": apply_b_dec}
    if dict_class == "AutoEncoderTopK":
        classes, options["k"] = (sae_lens.TopKSAE, sae_lens.TopKSAEConfig), trainer["k"]
    elif "threshold" in tensors:  # BatchTopK, Matryoshka and JumpReLU
        classes = sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig
    elif "gate_bias" in tensors:
        classes = sae_lens.GatedSAE, sae_lens.GatedSAEConfig
    elif dict_class in (None, "AutoEncoder", "AutoEncoderNew"):
        classes = sae_lens.StandardSAE, sae_lens.StandardSAEConfig
    else:
        raise ValueError(f"{dict_class=} is not supported.")
    # `submodule_name` is free text, so anything but the residual stream requires --hook.
    is_residual = (trainer.get("submodule_name") or "resid").startswith("resid")
    hook = "hook_resid_pre" if buffer.get("io") == "in" else "hook_resid_post"
    layer = trainer.get("layer") if is_residual else None
    metadata = SAEMetadata(
        model_name=trainer.get("lm_name"),
        hook_name=None if layer is None else f"blocks.{layer}.{hook}",
        context_size=buffer.get("ctx_len"),
        prepend_bos=None,  # dictionary_learning adds a BOS token only if the tokenizer does
    )
    return _build_sae(*classes, tensors, device, metadata=metadata, **options)


def _build_sae(
    sae_class: type, config_class: type, tensors: dict, device: torch.device, **options: object
) -> SAE:
    """Build a sae-lens SAE from another library's `tensors`. `options` go to `config_class`."""
    parameters = {
        name: tensors[alias].T if alias.endswith(".weight") else tensors[alias]
        for name, aliases in _PARAMETER_ALIASES.items()
        for alias in aliases
        if alias in tensors
    }
    if "W_enc" not in parameters or "W_dec" not in parameters:
        raise ValueError(f"no encoder and decoder weights among {format_list(tensors, 8)}.")
    d_in, d_sae = parameters["W_enc"].shape
    sae = sae_class(config_class(d_in, d_sae, device="meta", **options))  # allocates no weights
    state_dict = {  # `expand` broadcasts a scalar threshold to all features
        name: parameters[name].expand(placeholder.shape).to(device, torch.float32).contiguous()
        for name, placeholder in sae.state_dict().items()
    }
    sae.load_state_dict(state_dict, assign=True)
    return sae.to(device=str(device))


def _read_training_config(directory: Path) -> dict:
    return json.loads(path.read_bytes()) if (path := directory / "config.json").exists() else {}


_LOADERS = {
    "sae.safetensors": _load_sparsify,
    "sae_weights.safetensors": _load_sae_lens,
    "ae.pt": _load_dictionary_learning,
}
