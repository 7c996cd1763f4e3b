"""Context managers that set torch's process-wide flags and restore them on exit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from saeml_ingest.model.device_profiles import get_device_profile


@contextmanager
def use_full_precision(device: torch.device) -> Iterator[None]:
    """Disable autocast, TF32 and reduced-precision reductions, whatever the caller has enabled.

    Under TF32 or autocast, a store would record float32 but hold less precise values. By default,
    cuBLAS may accumulate a bfloat16 matmul in bfloat16, which exceeds the prefilter's margin.
    """
    cublas = torch.backends.cuda.matmul
    onednn: Any = getattr(torch.backends.mkldnn, "matmul", None)
    # Since torch 2.9 each backend has an `fp32_precision`, which the global setter overwrites.
    backends = [backend for backend in (cublas, onednn) if hasattr(backend, "fp32_precision")]
    precisions = {backend: backend.fp32_precision for backend in backends}
    global_precision = "highest"
    with suppress(RuntimeError):  # raised if only the per-backend flags have been set
        global_precision = torch.get_float32_matmul_precision()
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if {global_precision, *precisions.values()} - {"highest", "ieee", "none"}:
            for backend, precision in precisions.items():
                stack.callback(setattr, backend, "fp32_precision", precision)
            stack.callback(torch.set_float32_matmul_precision, global_precision)
            torch.set_float32_matmul_precision("highest")
        if cublas.allow_bf16_reduced_precision_reduction:
            stack.callback(setattr, cublas, "allow_bf16_reduced_precision_reduction", True)
            cublas.allow_bf16_reduced_precision_reduction = False
        yield


def disable_cudnn_attention(device: torch.device) -> AbstractContextManager[object]:
    """Disable cuDNN attention, which builds a new execution plan for every batch shape."""
    if not get_device_profile(device.type).has_cudnn:
        return nullcontext()
    flash, efficient = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    return sdpa_kernel([flash, efficient, SDPBackend.MATH, SDPBackend.OVERRIDEABLE])
