"""Device placement: chooses a model's weight dtype, and shards it across GPUs if necessary."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy

import torch
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from saeml_ingest.model import loader
from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.model.hooks import DECODER_HOOK_PATHS
from saeml_ingest.model.onednn import has_hardware_bfloat16
from saeml_ingest.model.split_bfloat16 import convert_to_split_bfloat16, is_exact_in_bfloat16
from saeml_ingest.model.truncation import truncate_config
from saeml_schema.errors import SaedbError, option

_WEIGHT_MEMORY_FRACTION = 0.8  # of a GPU's free memory; the rest is for batches


def load_on_device(
    name: str,
    config: PreTrainedConfig,
    device: str | None,
    dtype: str | None = None,
    revision: str | None = None,
    layer_count: int | None = None,
    with_lm_head: bool = False,
) -> PreTrainedModel:
    """Call `loader.load_model` for the user's `device` option, which may allow several GPUs."""
    primary_device, max_memory = loader.resolve_device(device), None
    use_split_bfloat16 = (
        dtype in (None, "float32")
        and get_device_profile(primary_device.type).uses_split_bfloat16
        and has_fast_bfloat16(primary_device)
        and not torch.version.hip  # some ROCm builds lack bfloat16 matmul with float32 output
        # Other architectures may cast their hidden states to a weight's dtype.
        and config.get_text_config().model_type in DECODER_HOOK_PATHS
        and not getattr(config, "quantization_config", None)
        and is_exact_in_bfloat16(name, revision, layer_count)
    )
    dtype = "bfloat16" if use_split_bfloat16 else dtype or "float32"
    if (gpu_count := count_visible_gpus(device)) > 1:
        with loader.wrap_model_loading(name):
            parameter_count = _count_parameters(config, layer_count, with_lm_head)
        weight_bytes = parameter_count * (4 if dtype == "float32" else 2)
        max_memory = _compute_max_memory(weight_bytes, primary_device.index or 0, gpu_count)
    model = loader.load_model(
        name, config, primary_device, dtype, revision, layer_count, with_lm_head, max_memory
    )
    if any(parameter.is_meta for parameter in model.parameters()):
        raise SaedbError(
            f"The model {name} does not fit in the free memory of {gpu_count} GPUs. "
            f"Use more GPUs, or {option('dtype', 'bfloat16')}."
        )
    if use_split_bfloat16:
        convert_to_split_bfloat16(model, loader.get_decoder(model))
    return model


def _count_parameters(config: PreTrainedConfig, layer_count: int | None, with_lm_head: bool) -> int:
    model_class = AutoModelForCausalLM if with_lm_head else AutoModel
    truncate_config(config := deepcopy(config), layer_count)
    with torch.device("meta"):
        model = model_class.from_config(config, trust_remote_code=False)
    return sum(parameter.numel() for parameter in model.parameters())


def _compute_max_memory(
    weight_bytes: int, primary_gpu: int, gpu_count: int
) -> dict[int, int] | None:
    """Return transformers' `max_memory`, or None if `weight_bytes` fits on `primary_gpu`."""
    torch.cuda.empty_cache()  # blocks cached by an earlier run would count as used
    budgets = _query_weight_budgets([primary_gpu])
    if weight_bytes <= budgets.get(primary_gpu, 0):
        return None
    return budgets | _query_weight_budgets(gpu for gpu in range(gpu_count) if gpu != primary_gpu)


def find_replica_gpus(device: str | None, primary_device: torch.device) -> list[int]:
    """Return the index of `primary_device`, then of each GPU with memory for a model replica."""
    if (gpu_count := count_visible_gpus(device)) < 2:
        return []
    required_bytes = torch.cuda.memory_allocated(primary_device)
    budgets = _query_weight_budgets(gpu for gpu in range(gpu_count) if gpu != primary_device.index)
    return [primary_device.index, *(gpu for gpu in budgets if required_bytes <= budgets[gpu])]


def _query_weight_budgets(gpus: Iterable[int]) -> dict[int, int]:
    """Return the bytes available for weights. Querying a GPU takes hundreds of MB until exit."""
    budgets = {}
    for gpu in gpus:
        with suppress(RuntimeError):  # another job has filled the GPU or holds it exclusively
            budgets[gpu] = int(_WEIGHT_MEMORY_FRACTION * torch.cuda.mem_get_info(gpu)[0])
    return budgets


def count_visible_gpus(device: str | None) -> int:
    """Count the GPUs that a job may choose from: 0 if `device` is specific, such as cuda:1."""
    # `device_count` includes unusable GPUs, such as those with an outdated driver.
    can_choose = device in (None, "auto", "cuda") and torch.cuda.is_available()
    return torch.cuda.device_count() if can_choose else 0


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8  # Ampere or newer
    return has_hardware_bfloat16()
