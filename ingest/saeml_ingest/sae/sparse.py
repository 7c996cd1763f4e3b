"""Sparse activations: COO tensors on the SAE's device, and CSR and CSC matrices in host memory."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csc_array, csr_array
from torch import Tensor

from saeml_ingest.process import release_freed_memory
from saeml_schema.format.id_ranges import compute_offsets


class CooActivations(NamedTuple):
    """Rows may be in any order, but each row's features are in ascending order."""

    rows: Tensor  # int32
    features: Tensor  # int32
    values: Tensor  # float32

    def shift_rows(self, offset: int) -> "CooActivations":
        return self._replace(rows=self.rows + offset)

    def select(self, mask: Tensor) -> "CooActivations":
        indices = mask.nonzero()[:, 0]
        return CooActivations(*(column.index_select(0, indices) for column in self))


class ActivationMatrix(NamedTuple):
    by_token: csr_array  # [token, feature], for the shard
    by_feature: csc_array | None  # for the index; if None, the index builder computes it


def concatenate_coo(parts: list[CooActivations], device: torch.device) -> CooActivations:
    dtypes = torch.int32, torch.int32, torch.float32
    empty = [torch.empty(0, dtype=dtype, device=device) for dtype in dtypes]
    return CooActivations(*map(torch.cat, zip(empty, *parts, strict=True)))


def encode_in_batches(
    encode: Callable[[Tensor], CooActivations], x: Tensor, batch_size: int
) -> CooActivations:
    starts = range(0, len(x), batch_size)
    parts = [encode(x[start : start + batch_size]).shift_rows(start) for start in starts]
    return concatenate_coo(parts, x.device)


def compress_with_scipy(
    coo: CooActivations, token_rows: np.ndarray, shape: tuple[int, int]
) -> ActivationMatrix:
    """Build the matrix whose token `t` is row `token_rows[t]` of `coo`, which has `shape`."""
    rows, features, values = (column.cpu().numpy() for column in coo)
    return ActivationMatrix(csr_array((values, (rows, features)), shape=shape)[token_rows], None)


def compress_on_device(
    coo: CooActivations, token_rows: np.ndarray, shape: tuple[int, int]
) -> ActivationMatrix:
    """Like `compress_with_scipy`, but build both CSR and CSC. A GPU sorts in milliseconds."""
    device = coo.rows.device
    arange = partial(torch.arange, dtype=torch.int32, device=device)
    # CSR: sort the entries by row, then gather the entries of each token's row.
    sorted_rows, row_order = coo.rows.sort(stable=True)
    row_offsets = torch.searchsorted(sorted_rows, arange(shape[0] + 1))
    source_rows = torch.from_numpy(token_rows).to(device)
    counts = row_offsets.diff()[source_rows]
    token_offsets = torch.nn.functional.pad(counts.cumsum(0), (1, 0))
    tokens = torch.repeat_interleave(arange(len(token_rows)), counts)
    shifts = row_offsets[source_rows] - token_offsets[:-1]
    entries = row_order[shifts[tokens] + arange(len(tokens))]
    features, values = coo.features[entries], coo.values[entries]
    # CSC: a stable sort of the CSR entries by feature.
    sorted_features, order = features.sort(stable=True)
    feature_offsets = torch.searchsorted(sorted_features, arange(shape[1] + 1))

    csr = tuple(map(_copy_to_host, (values, features, token_offsets.int())))
    csc = tuple(map(_copy_to_host, (values[order], tokens[order], feature_offsets.int())))
    if values.is_cuda:
        torch.cuda.synchronize(device)
    shape = len(token_rows), shape[1]
    return ActivationMatrix(csr_array(csr, shape=shape), csc_array(csc, shape=shape))


def _copy_to_host(tensor: Tensor) -> np.ndarray:
    """Start a copy to pinned memory, which is fastest. Synchronize before reading the result."""
    host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor, non_blocking=True).numpy()


def stack_csr(parts: list[csr_array]) -> csr_array:
    """Like SciPy's `vstack`, in half the memory: it empties `parts` while copying them."""
    offsets = compute_offsets(np.concatenate([np.diff(part.indptr) for part in parts]))
    shape, stop = (len(offsets) - 1, parts[0].shape[1]), offsets[-1]
    features, values = np.empty(stop, np.int32), np.empty(stop, np.float32)
    while parts:
        part = parts.pop()
        start = stop - part.nnz
        features[start:stop], values[start:stop] = part.indices, part.data
        stop = start
        release_freed_memory()
    # SciPy would upcast `features` to the dtype of `offsets`.
    return csr_array((values, features, offsets.astype(np.int32)), shape=shape)
