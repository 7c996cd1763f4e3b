"""Loads Hugging Face models, omitting layers that no hook needs and merging LoRA adapters."""

import hashlib
import json
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch
import transformers
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    EntryNotFoundError,
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
)
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from saeml_ingest.model.hooks import find_blocks, parse_layer_index
from saeml_ingest.model.truncation import truncate_config
from saeml_schema import errors
from saeml_schema.errors import SaedbError, format_error, format_list

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

# A Hub name or a directory (optionally as `NAME=SPEC` or `(name, spec)`), or a loaded model.
ModelSpec: TypeAlias = "str | Path | tuple[str, str] | PreTrainedModel"

_DTYPES = ("float32", "bfloat16", "float16")
_ADAPTER_CONFIG = "adapter_config.json"


def parse_model_spec(spec: ModelSpec) -> tuple[str | None, str]:
    """Return the explicit name in `spec`, if any, and the model's directory or Hub name."""
    if isinstance(spec, torch.nn.Module):
        return None, spec.name_or_path
    name, location = spec if isinstance(spec, tuple) else split_named_spec(str(spec))
    return name, resolve_model_alias(location)


def split_named_spec(spec: str) -> tuple[str | None, str]:
    """Parse `NAME=SPEC` or `SPEC`."""
    match = re.fullmatch(r"([^=/\\]+)=(.+)", spec)
    return (match[1], match[2]) if match and not Path(spec).exists() else (None, spec)


def resolve_model_alias(name: str) -> str:
    """Expand an alias such as gpt2-small. An unknown name is left for the Hub to resolve."""
    if name.startswith("~"):
        return str(Path(name).expanduser())
    if "/" not in name and not Path(name).is_dir():
        name = _load_aliases().get(name.lower(), name)
    return "openai-community/gpt2" if name == "gpt2" else name


@cache
def _load_aliases() -> dict[str, str]:
    """Map TransformerLens's aliases, and its Hub names without the owner, to Hub names."""
    from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES

    aliases = {alias.lower(): name for name in MODEL_ALIASES for alias in MODEL_ALIASES[name]}
    return {name.rpartition("/")[2].lower(): name for name in OFFICIAL_MODEL_NAMES} | aliases


def to_portable_name(name: str) -> str:
    """Reduce a directory to its base name, so that no local path is written to a store."""
    path = Path(name)
    if not (path.is_absolute() or path.exists()):
        return name
    if path.parent.name == "snapshots":  # inside the Hub cache
        return path.parent.parent.name.removeprefix("models--").replace("--", "/")
    return path.resolve().name


def resolve_device(name: str | None) -> torch.device:
    """Return the device `name`, or the fastest available one for None and "auto"."""
    if name in (None, "auto"):
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, NotImplementedError, ImportError) as error:
        reason = format_error(error)[:120]
        raise SaedbError(f"The device {name} is not available: {reason}") from None


@contextmanager
def wrap_model_loading(name: str) -> Iterator[None]:
    """Silence transformers' warnings about omitted layers, and convert errors to `SaedbError`."""
    logging = transformers.logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if hides_progress_bar := Path(name).exists() or not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    except ImportError as error:  # such as bitsandbytes, for a quantized checkpoint
        raise SaedbError(
            f"The model {name} needs a package that is not installed: {format_error(error)}"
        ) from error
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        if isinstance(access_error := _find_access_error(error), GatedRepoError):
            raise SaedbError(
                f"The model {name} is gated. Accept its terms at https://huggingface.co/{name}, "
                "then run: hf auth login"
            ) from error
        if access_error:
            raise SaedbError(
                f"The Hub denied access to the model {name} (HTTP 403): "
                f"{access_error.server_message or 'No reason was given.'} Check your token's "
                "permissions at https://huggingface.co/settings/tokens. A fine-grained token "
                "needs read access to public gated repositories."
            ) from error
        message = f"Could not load the model {name}: {format_error(error)}"
        is_alias = "/" not in name and not Path(name).exists()
        if is_alias and (matches := get_close_matches(name.lower(), _load_aliases(), cutoff=0.7)):
            message += f" The closest known names: {format_list(matches)}."
        raise SaedbError(message) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar and hides_progress_bar:
            logging.enable_progress_bar()


def _find_access_error(error: BaseException | None) -> HfHubHTTPError | None:
    """Search the exception chain, since transformers reports HTTP 403 as a connection failure."""
    while error is not None:
        if isinstance(error, HfHubHTTPError) and (
            isinstance(error, GatedRepoError) or error.response.status_code == 403
        ):
            return error
        error = error.__cause__ or error.__context__
    return None


def find_model_file(name: str, file_name: str, revision: str | None) -> str | None:
    """Return the local path of a file in a model's directory or Hub repository, if it exists."""
    if Path(name).is_dir():
        return str(path) if (path := Path(name, file_name)).exists() else None
    # The Hub cache also records missing files, which saves a request.
    if not isinstance(try_to_load_from_cache(name, file_name, revision=revision), str | None):
        return None
    try:
        return hf_hub_download(name, file_name, revision=revision)
    except (EntryNotFoundError, HfHubHTTPError, HFValidationError):  # loading the model reports it
        return None


def find_commit_hash(name: str, revision: str | None) -> str | None:
    """Return the commit that a cached Hub model was loaded from, or None for a directory."""
    if not Path(name).exists():
        for file_name in ("config.json", _ADAPTER_CONFIG):
            if isinstance(path := try_to_load_from_cache(name, file_name, revision=revision), str):
                return Path(path).parent.name
    return None


class Adapter(NamedTuple):
    base_model: str
    base_revision: str | None
    model_class: "type[PreTrainedModel]"  # determines the prefix of the adapter's weight names


def find_adapter(name: str, revision: str | None) -> Adapter | None:
    """Return the PEFT adapter in a directory or Hub repository, or None for a full model."""
    if (path := find_model_file(name, _ADAPTER_CONFIG, revision)) is None:
        return None
    config = json.loads(Path(path).read_bytes())
    if not (base_model := config.get("base_model_name_or_path")):
        raise SaedbError(f"The adapter {name} has no base_model_name_or_path in {path}.")
    if (task_type := config.get("task_type")) in ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS"):
        raise SaedbError(
            f"The adapter {name} has a {task_type} head. "
            "Merge it with peft's merge_and_unload, and pass the saved model."
        )
    class_name = (config.get("auto_mapping") or {}).get("base_model_class", "AutoModel")
    class_name = "AutoModelForCausalLM" if task_type == "CAUSAL_LM" else class_name
    return Adapter(base_model, config.get("revision"), getattr(transformers, class_name, AutoModel))


def _merge_adapter(model: "PreTrainedModel", name: str, revision: str | None) -> "PreTrainedModel":
    errors.require_extra("ingest", "peft")
    import peft

    config = peft.PeftConfig.from_pretrained(name, revision=revision)
    if not isinstance(config, peft.LoraConfig):
        raise SaedbError(f"{name} is a {config.peft_type.value} adapter. Only LoRA is supported.")
    layer_count = model.config.get_text_config().num_hidden_layers
    layers = map(parse_layer_index, peft.load_peft_weights(name, "cpu", revision=revision))
    if all(layer is not None and layer >= layer_count for layer in layers):
        return model  # the adapter changes only layers that were not loaded
    with warnings.catch_warnings(action="ignore"):  # about the weights of omitted layers
        peft_model = peft.PeftModel(model, config)
        missing_keys = peft_model.load_adapter(name, "default", revision=revision).missing_keys
    if missing_keys:
        raise SaedbError(
            f"The adapter {name} does not match {config.base_model_name_or_path}. "
            f"Missing weights: {format_list(missing_keys, 3)}."
        )
    return peft_model.merge_and_unload()


def load_config(name: str, revision: str | None = None) -> "PreTrainedConfig":
    """Load the config of a model, or of an adapter's base model."""
    with wrap_model_loading(name):
        try:
            config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        except (OSError, ValueError) as error:  # an adapter has no config.json
            if _find_access_error(error) or not (adapter := find_adapter(name, revision)):
                raise
            return load_config(adapter.base_model, adapter.base_revision)
    if config.is_encoder_decoder:
        raise SaedbError(f"{name} is an encoder-decoder model, which saedb cannot run.")
    return config


def load_tokenizer(name: str, revision: str | None = None) -> "PreTrainedTokenizerBase":
    """Load a model's tokenizer. An adapter without one uses its base model's."""
    from transformers import AutoTokenizer

    with wrap_model_loading(name):
        adapter = find_adapter(name, revision)
        if adapter and not find_model_file(name, "tokenizer_config.json", revision):
            return load_tokenizer(adapter.base_model, adapter.base_revision)
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)


def load_model(
    name: str,
    config: "PreTrainedConfig",
    device: torch.device,
    dtype: str | None = None,
    revision: str | None = None,
    layer_count: int | None = None,
    with_lm_head: bool = False,
    max_memory: dict[int, int] | None = None,
) -> "PreTrainedModel":
    """Load at least the first `layer_count` layers in eval mode. `config` is truncated to match.

    `max_memory` maps GPU indices to bytes, and shards the model sequentially across those GPUs.
    """
    if (dtype := dtype or "float32") not in _DTYPES:
        raise errors.make_unknown_error("dtype", dtype, _DTYPES)
    truncate_config(config, layer_count)
    has_softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)  # Gemma 2
    auto_class = AutoModelForCausalLM if with_lm_head else AutoModel
    with wrap_model_loading(name):
        adapter = find_adapter(name, revision)
        base_model, base_revision, model_class = adapter or (name, revision, auto_class)
        model, loading_info = model_class.from_pretrained(
            base_model,
            config=config,
            revision=base_revision,
            trust_remote_code=False,
            dtype=getattr(torch, dtype),
            device_map="sequential" if max_memory else {"": device},
            max_memory=max_memory,
            attn_implementation="eager" if has_softcap else None,  # other kernels skip softcapping
            output_loading_info=True,
        )
        if missing := sorted(key for key in loading_info["missing_keys"] if "pooler" not in key):
            raise SaedbError(f"The model {base_model} lacks weights: {format_list(missing, 3)}.")
        if adapter and with_lm_head and model.get_output_embeddings() is None:
            raise SaedbError(f"The adapter {name} is for a model without an LM head.")
        return (_merge_adapter(model, name, revision) if adapter else model).eval()


def validate_preloaded_model(
    model: "PreTrainedModel", device: str | None, dtype: str | None
) -> None:
    """Raise unless a model that the user loaded can be run unmodified."""
    config = model.config.get_text_config()
    if model.training:
        raise SaedbError("The model is in training mode, which enables dropout. Call model.eval().")
    if any(hasattr(module, "base_layer") for module in model.modules()):
        raise SaedbError("The model has an unmerged adapter. Pass model.merge_and_unload().")
    if dtype and f"torch.{dtype}" != str(model.dtype):
        raise SaedbError(f"The loaded model is {model.dtype}, but {dtype=}. Call model.to().")
    if device not in (None, "auto") and str(device) not in str(model.device):
        raise SaedbError(f"The loaded model is on {model.device}, but {device=}. Call model.to().")
    if getattr(config, "attn_logit_softcapping", None) and config._attn_implementation == "sdpa":
        raise SaedbError("sdpa skips softcapping. Load the model with attn_implementation='eager'.")


def get_decoder(model: "PreTrainedModel") -> "PreTrainedModel":
    """Return the module that maps tokens to hidden states, without an LM head or vision tower."""
    return getattr(model.base_model, "language_model", model.base_model)


def is_causal(config: "PreTrainedConfig") -> bool:
    if config.model_type in (*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"):
        return bool(getattr(config, "is_decoder", False))
    # Gemma 4's value "vision" applies only to image tokens.
    is_bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return not is_bidirectional and getattr(config, "is_causal", True) is not False


def get_max_sequence_length(decoder: "PreTrainedModel") -> int:
    position_count = getattr(decoder.config, "max_position_embeddings", None) or 2048
    # RoBERTa's positions start after its padding index.
    padding_index = getattr(getattr(decoder, "embeddings", None), "padding_idx", None)
    return int(position_count if padding_index is None else position_count - padding_index - 1)


def hash_weights(decoder: "PreTrainedModel", last_layer: int | None) -> str:
    """Hash a sample of each tensor up to `last_layer`, to tell a fine-tuned model from its base."""
    blocks = find_blocks(decoder)[: None if last_layer is None else last_layer + 1]
    return _hash_parameter_samples([decoder.get_input_embeddings(), *blocks])


def hash_embeddings(decoder: "PreTrainedModel", dtype: str | None = None) -> str:
    """Hash a sample of the input embeddings, rounded as if they had been loaded in `dtype`."""
    return _hash_parameter_samples([decoder.get_input_embeddings()], dtype)


def _hash_parameter_samples(modules: list[torch.nn.Module], dtype: str | None = None) -> str:
    digest = hashlib.sha256()
    for module in modules:
        for _, tensor in sorted(module.named_parameters()):
            sample = tensor.detach().flatten()[:: tensor.numel() // 61 + 1]  # at most 61 values
            sample = sample.to(getattr(torch, dtype)) if dtype else sample
            # Rounding gives a checkpoint the same hash in float32 and in bfloat16.
            digest.update(sample.bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
