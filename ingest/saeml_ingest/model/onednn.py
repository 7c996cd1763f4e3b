"""Faster matmuls on x86 CPUs, through the oneDNN library that is bundled with torch.

A matmul normally reorders its weights into a blocked layout on every call. Here each weight is
reordered once (prepacked), and an activation function that follows the matmul is fused into it.
"""

import platform
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

LinearFunction = Callable[[Tensor], Tensor]

# The oneDNN post-op (name, algorithm) for each activation class that can be fused.
_POST_OPS = {
    **dict.fromkeys(["NewGELUActivation", "GELUTanh", "FastGELUActivation"], ("gelu", "tanh")),
    "SiLUActivation": ("swish", ""),
}
# MLP classes whose activation directly follows a linear layer.
_MLPS = {"GPT2MLP", "Gemma2MLP", "Gemma3MLP", "LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP"}
_MAX_PACKED_BYTES = 4 * 2**30  # prepacking copies every weight, so a larger model is not packed
_BATCH_SIZE_HINT = 1024  # the number of input rows that oneDNN optimizes the layout for


def has_hardware_bfloat16() -> bool:
    """Return whether the CPU has bfloat16 instructions that ATEN_CPU_CAPABILITY allows."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


@cache
def _can_pack(dtype: torch.dtype) -> bool:
    """Test torch's private prepacking operators, which have no public equivalent."""
    if platform.machine() in ("x86_64", "AMD64") and dtype != torch.float16:
        weight = torch.arange(16.0).view(4, 4).to(dtype)
        with suppress(AttributeError, RuntimeError):
            return _pack_linear(weight)(torch.eye(4, dtype=dtype)).equal(weight.T)
    return False


def _pack_linear(
    weight: Tensor, bias: Tensor | None = None, activation: nn.Module | None = None
) -> LinearFunction:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), _BATCH_SIZE_HINT)
    post_op, algorithm = _POST_OPS.get(type(activation).__name__, ("none", ""))
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, post_op, [], algorithm)


def build_linear(weight: Tensor) -> LinearFunction:
    """Return a function that computes `x @ weight.T`, on any device."""
    if weight.is_cpu and _can_pack(weight.dtype):
        return _pack_linear(weight)
    return partial(nn.functional.linear, weight=weight)


@cache
def has_int8_matmul() -> bool:
    """Return whether `build_int8_linear` is available, and exact for extreme values."""
    if _can_pack(torch.float32):
        weight, x = torch.full((16, 64), 63.0), torch.full((4, 64), 127.0)
        weight[::2], x[::2] = -63, -127
        with suppress(AttributeError, RuntimeError):
            linear = build_int8_linear(weight.char(), torch.ones(16))
            return linear((x + 128).byte()).equal(x @ weight.T)
    return False


def should_use_int8() -> bool:
    """Return False with AMX, whose bfloat16 matmul is too fast for int8 quantization to pay off."""
    has_amx = has_hardware_bfloat16() and torch.cpu._is_amx_tile_supported()
    return not has_amx and has_int8_matmul()


def build_int8_linear(weight: Tensor, scales: Tensor) -> LinearFunction:
    """Return a function that computes `(x - 128) @ weight.T * scales` in float32, for uint8 `x`.

    `weight` is int8 and must be within ±63, because AVX2 adds pairs of products in 16 bits.
    """
    packed = torch.ops.onednn.qlinear_prepack(weight, [_BATCH_SIZE_HINT, weight.shape[1]])
    zero_points = torch.zeros(len(weight), dtype=torch.int64)
    return lambda x: torch.ops.onednn.qlinear_pointwise(
        x, 1.0, 128, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


def build_packed_forwards(
    blocks: Collection[nn.Module], hooked_modules: Collection[nn.Module] = ()
) -> dict[nn.Module, LinearFunction]:
    """Return prepacked `forward` functions for `patch_forwards`. Hooked modules are not fused."""
    modules = [module for block in blocks for module in block.modules()]
    linears = [
        module
        for module in modules
        if type(module) in (nn.Linear, Conv1D) and "forward" not in vars(module)
        if module.weight.is_cpu and _can_pack(module.weight.dtype)
    ]
    if sum(linear.weight.nbytes for linear in linears) > _MAX_PACKED_BYTES:
        return {}
    fused_activations = {}
    for mlp in (module for module in modules if type(module).__name__ in _MLPS):
        linear: nn.Module = getattr(mlp, "c_fc", None) or getattr(mlp, "gate_proj", None)
        activation: nn.Module = getattr(mlp, "act", None) or getattr(mlp, "act_fn", None)
        can_fuse = linear in linears and type(activation).__name__ in _POST_OPS
        pair = linear, activation
        if can_fuse and not any(layer in hooked_modules or layer._forward_hooks for layer in pair):
            fused_activations[linear] = activation
    forwards: dict[nn.Module, LinearFunction] = {}
    for linear in linears:
        weight = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
        forwards[linear] = _pack_linear(weight, linear.bias, fused_activations.get(linear))
    return forwards | dict.fromkeys(fused_activations.values(), lambda x: x)


@contextmanager
def patch_forwards(forwards: Mapping[nn.Module, Callable[..., Tensor]]) -> Iterator[None]:
    """Replace each module's `forward`, and restore it on exit: the model may be the user's."""
    originals = {module: vars(module).get("forward") for module in forwards}
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module, original in originals.items():
            del module.forward
            if original:
                module.forward = original
