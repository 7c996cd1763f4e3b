"""Tuning parameters per device type. Tests give the CPU the CUDA profile to run the GPU path."""

from dataclasses import dataclass
from math import inf


@dataclass(frozen=True)
class DeviceProfile:
    batch_tokens: int  # per forward pass; halved after an out-of-memory error
    flops_per_second: float  # of a low-end device of this type
    shard_activations: int  # the maximum per SAE in one ingest chunk
    prefilter_max_scores: int = 0  # scores computed at once; 0 disables the prefilter
    prefilter_tile_features: int = 2**17
    sorts_on_device: bool = False  # search and sort with torch; NumPy is faster on the CPU
    uses_split_bfloat16: bool = False  # see split_bfloat16.py
    has_cudnn: bool = False
    # Subprocesses, torch.compile and multi-GPU workers start slowly, so short runs skip them.
    subprocess_min_tokens: float = inf
    compile_min_seconds: float = inf
    multi_gpu_min_seconds: float = inf


DEVICE_PROFILES = {
    # Larger batches and tiles exceed the CPU cache. The model leaves no core for subprocesses.
    "cpu": DeviceProfile(
        1024, 100e9, 4_000_000, prefilter_max_scores=2**21, prefilter_tile_features=2048
    ),
    "mps": DeviceProfile(16_384, 2e12, 4_000_000),
    "cuda": DeviceProfile(
        batch_tokens=32_768,
        flops_per_second=50e12,
        shard_activations=32_000_000,
        prefilter_max_scores=2**29,
        sorts_on_device=True,
        uses_split_bfloat16=True,
        has_cudnn=True,
        subprocess_min_tokens=500_000,
        compile_min_seconds=60,
        multi_gpu_min_seconds=120,
    ),
}


def get_device_profile(device_type: str) -> DeviceProfile:
    return DEVICE_PROFILES.get(device_type, DEVICE_PROFILES["mps"])


def estimate_min_seconds(token_count: int, flops_per_token: int) -> float:
    """Estimate the time on a fast GPU: 400 TFLOPS, plus 1 microsecond per token outside matmuls."""
    return token_count * (flops_per_token / 400e12 + 1e-6)
