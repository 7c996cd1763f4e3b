"""Float32-accurate matmuls with bfloat16 weights, by splitting the input into two bfloat16 terms.

Gemma's and Llama's checkpoints are exact in bfloat16, so only the hidden states need float32. A
linear layer splits its input into `high`, the nearest bfloat16, and `low`, the rounded remainder.
It multiplies both by the weights on the GPU's tensor cores, and accumulates in float32. The two
terms keep 16 of the input's 24 significand bits, 5 more than a stored activation has.
"""

import json
from contextlib import suppress
from pathlib import Path

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from saeml_ingest.model.batching import compute_relative_error
from saeml_ingest.model.hooks import find_blocks, parse_layer_index
from saeml_ingest.model.loader import find_adapter, find_model_file
from saeml_ingest.model.optimization import Optimization
from saeml_ingest.model.torch_flags import use_full_precision

_CHECKED_CALLS = 12  # per layer: the batching probe, the calibration sample and the first batches
_CHECKED_ROWS = 64
_TOLERANCE = 2e-4  # relative error; the split gives about 3e-6, and the high term alone 2e-3


def multiply_split(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight` in float32, for float32 `x` and bfloat16 `weight`."""
    high = x.bfloat16()
    low = torch.sub(x, high, out=torch.empty_like(high))
    if not x.is_cuda:  # torch supports `out_dtype` only on CUDA
        return high.float() @ weight.float() + low.float() @ weight.float()
    y = torch.mm(high, weight, out_dtype=torch.float32)
    return torch.addmm(y, low, weight, out_dtype=torch.float32, out=y)


class SplitBfloat16Linear(torch.nn.Module):
    def __init__(self, linear: torch.nn.Linear, optimization: Optimization) -> None:
        super().__init__()
        self.weight, self.bias, self._optimization = linear.weight, linear.bias, optimization

    def forward(self, x: Tensor) -> Tensor:
        flat, weight = x.flatten(0, -2), self.weight.T

        def find_mismatch(y: Tensor) -> str | None:
            expected = flat[-_CHECKED_ROWS:] @ weight.float()
            error = compute_relative_error(y[-_CHECKED_ROWS:], expected)
            return f"relative error {error:.2g}" if error > _TOLERANCE else None

        y = self._optimization.run(
            optimized=lambda: multiply_split(flat, weight),
            plain=lambda: flat @ weight.float(),
            find_mismatch=find_mismatch,
        )
        return (y if self.bias is None else y.add_(self.bias)).view(*x.shape[:-1], -1)


def convert_to_split_bfloat16(model: PreTrainedModel, decoder: PreTrainedModel) -> None:
    """Convert a bfloat16 model to float32 in place, except for its blocks' linear weights."""
    model.requires_grad_(False)
    linear_weights, optimization = set(), Optimization("The split-bfloat16 matmul")
    for parent in list(find_blocks(decoder).modules()):
        for name, child in list(parent.named_children()):
            if type(child) is torch.nn.Linear:
                setattr(parent, name, SplitBfloat16Linear(child, optimization))
                linear_weights.add(child.weight)
    optimization.remaining_checks = _CHECKED_CALLS * len(linear_weights)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype == torch.bfloat16 and tensor not in linear_weights:
            tensor.data = tensor.data.float()
    model.config.dtype = decoder.config.dtype = torch.float32

    # Non-persistent buffers, such as Gemma's embedding scale, were rounded when the model was
    # built. Copy them from a float32 model without weights.
    with use_full_precision(decoder.device), init_empty_weights(include_buffers=False):
        buffers = dict(type(decoder)(decoder.config).named_buffers())
    for name in buffers.keys() - decoder.state_dict().keys():
        decoder.get_buffer(name).copy_(buffers[name])


def is_exact_in_bfloat16(name: str, revision: str | None, layer_count: int | None) -> bool:
    """Check the values, not the dtype: Gemma 2 2B's files are float32 but hold bfloat16 values."""
    if find_adapter(name, revision):  # merged weights need more bits
        return False
    with suppress(OSError, SafetensorError):  # `load_model` reports the error
        if path := find_model_file(name, "model.safetensors", revision):
            return _is_file_exact(path, layer_count)
        if index_path := find_model_file(name, "model.safetensors.index.json", revision):
            shard_names = set(json.loads(Path(index_path).read_bytes())["weight_map"].values())
            paths = (find_model_file(name, shard, revision) for shard in sorted(shard_names))
            return all(path and _is_file_exact(path, layer_count) for path in paths)
    return False


def _is_file_exact(path: str, layer_count: int | None) -> bool:
    with safe_open(path, "pt") as file:
        tensors = (
            file.get_tensor(key)
            for key in file.keys()  # noqa: SIM118 (`file` is not a dict)
            if file.get_slice(key).get_dtype() != "BF16"
            if layer_count is None or (parse_layer_index(key) or 0) < layer_count
        )
        return all(tensor.bfloat16().to(tensor.dtype).equal(tensor) for tensor in tensors)
