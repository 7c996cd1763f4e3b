"""Runs windows through the model and its SAEs, producing one activation matrix per SAE."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from saeml_ingest.model.batch_planner import Window, partition_windows
from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.model.hooks import resolve_hook_point
from saeml_ingest.model.memory_errors import suppress_out_of_memory
from saeml_ingest.model.optimization import Optimization
from saeml_ingest.model.runner import HiddenStates, ModelRunner
from saeml_ingest.sae import sparse
from saeml_ingest.sae.loader import LoadedSae
from saeml_ingest.sae.prefilter import PrefilterEncoder, can_prefilter
from saeml_ingest.sae.sparse import ActivationMatrix, CooActivations
from saeml_schema.errors import SaedbError, option

_MIN_BATCH_TOKENS = 64
_MIN_PART_TOKENS = 4096
_TYPICAL_L0 = 32  # active features per token


class NonFiniteError(Exception):
    """A hidden state has NaN or infinity. `args` is the SAE's name and the token's row."""


class HookedSae:
    """Encodes the hidden states at an SAE's hook, transformed as they were in training."""

    def __init__(self, loaded: LoadedSae, decoder: PreTrainedModel, context_length: int) -> None:
        self.loaded, self.context_length = loaded, context_length
        self.hook_point = resolve_hook_point(decoder, loaded.hook)
        self.input_transform = loaded.build_input_transform(decoder)
        self.is_temporal = loaded.sae.cfg.architecture() == "temporal"  # reads earlier tokens too
        self._sae, self._device = loaded.sae, loaded.encoder_weights.device
        self._prefilter_encoder: PrefilterEncoder | None = None  # built on first use
        self._prefiltering = Optimization(f"The prefilter of {loaded.name}", is_enabled=False)
        sorts_on_device = get_device_profile(self._device.type).sorts_on_device
        self._device_sort = Optimization("Sorting on the device", is_enabled=sorts_on_device)

    @torch.inference_mode()
    def encode(self, hidden: HiddenStates) -> CooActivations:
        """Return activations on the SAE's device, with a row per token in `hidden.token_mask`."""
        mask = hidden.token_mask
        x = self._gather_inputs(hidden, mask)
        is_finite = torch.linalg.vector_norm(x, dim=1).isfinite()
        if not is_finite.all():
            raise NonFiniteError(self.loaded.name, int(hidden.rows[0][~is_finite.cpu().numpy()][0]))
        if not self.is_temporal:
            return self._encode_rows(x)
        # Encode each full sequence, then drop the tokens outside the mask.
        sequences = self._gather_inputs(hidden, np.ones_like(mask)).unflatten(0, mask.shape)
        token_rows, parts = np.where(mask, mask.cumsum().reshape(mask.shape) - 1, -1), []
        for sequence, rows in zip(sequences, token_rows, strict=True):
            coo = self._encode_dense(sequence[: np.flatnonzero(rows >= 0).max(initial=0) + 1])
            coo = coo._replace(rows=torch.from_numpy(rows).int().to(self._device)[coo.rows])
            parts.append(coo.select(coo.rows >= 0))
        return sparse.concatenate_coo(parts, self._device)

    def _encode_rows(self, x: Tensor) -> CooActivations:
        def run_prefilter() -> CooActivations:
            self._prefilter_encoder = self._prefilter_encoder or PrefilterEncoder(self._sae, x)
            return self._prefilter_encoder(x)

        max_elements = 2**22 if x.is_cpu else 2**26  # in the dense [token, d_sae] output
        batch_size = max(max_elements // self._sae.cfg.d_sae, 128)
        return self._prefiltering.run(
            optimized=run_prefilter,
            plain=lambda: sparse.encode_in_batches(self._encode_dense, x, batch_size),
            find_mismatch=lambda actual: _find_activation_mismatch(actual, self._call_sae(x)[0]),
        )

    def _gather_inputs(self, hidden: HiddenStates, mask: np.ndarray) -> Tensor:
        """Return the SAE's input for the tokens in `mask`, as [token, d_in]."""
        values = hidden.values[self.hook_point].flatten(2).flatten(0, 1)
        indices = torch.from_numpy(np.flatnonzero(mask)).to(values.device)
        x = self.input_transform(values.index_select(0, indices).to(self._device).float())
        if (head := self.loaded.metadata.hook_head_index) is not None:
            x = x.unflatten(-1, (-1, self._sae.cfg.d_in))[:, head]
        self.loaded.check_width(x.shape[-1])
        return x

    def _call_sae(self, x: Tensor) -> Tensor:
        """Call the SAE's `encode` on `x` as one sequence. This works for every architecture."""
        x = x.to(self.loaded.encoder_weights.dtype)[None]
        expects_heads = getattr(self._sae, "hook_z_reshaping_mode", False)
        return self._sae.encode(x.unflatten(-1, (1, -1)) if expects_heads else x)

    def _encode_dense(self, x: Tensor) -> CooActivations:
        dense = self._call_sae(x)[0]
        rows, features = dense.nonzero(as_tuple=True)  # includes negative values and NaN
        return CooActivations(rows.int(), features.int(), dense[rows, features].float())

    def build_matrix(
        self, parts: list[CooActivations], token_rows: np.ndarray, row_count: int
    ) -> ActivationMatrix:
        """Build the matrix whose token `t` is row `token_rows[t]` of `parts`. Clear `parts`."""
        coo = sparse.concatenate_coo(parts, self._device)
        parts.clear()
        arguments = coo, token_rows, (row_count, self._sae.cfg.d_sae)
        sort_on_host = partial(sparse.compress_with_scipy, *arguments)
        return self._device_sort.run(
            optimized=partial(sparse.compress_on_device, *arguments),
            plain=sort_on_host,
            find_mismatch=lambda actual: _find_matrix_mismatch(actual, sort_on_host()),
        )

    @torch.inference_mode()
    def calibrate(
        self, sample: list[HiddenStates], is_non_special: np.ndarray, force: bool
    ) -> tuple[float | None, float | None]:
        """Return L0 and explained variance, and check the optimizations on `sample`.

        Unless `force` is set, raise if the SAE reconstructs its input worse than all zeros would.
        """
        inputs = []
        for hidden in sample:
            mask = hidden.token_mask.copy()
            mask[hidden.token_mask] = is_non_special[hidden.rows[0]]
            mask[:, 0] = False  # position 0 has a huge norm in most models, with or without BOS
            inputs.append(self._gather_inputs(hidden, mask))
        x = torch.cat(inputs)
        x = x[x.isfinite().all(1)]  # `encode` reports non-finite rows later
        if not len(x):
            return None, None
        features = self._call_sae(x)
        l0 = float(features.count_nonzero()) / len(x)
        self._check_optimizations(x)
        if self.loaded.metadata.hook_name_out:  # a transcoder predicts another hook's values
            return l0, None
        error = float((self._sae.decode(features).reshape(x.shape) - x).square().sum())
        if error > (zero_error := float(x.square().sum())) and not force:
            raise SaedbError(
                f"The SAE {self.loaded.name} reconstructs {self.loaded.hook} worse than all zeros "
                f"would ({error / zero_error:.3g} times the error, L0 {l0:.0f}), so it probably "
                f"belongs to another hook or model. Check {option('model')} and {option('hook')}, "
                f"or pass {option('force', True)}."
            )
        variance = float((x - x.mean(0)).square().sum())
        return l0, 1 - error / variance if variance and np.isfinite(error) else None

    def _check_optimizations(self, x: Tensor) -> None:
        """Make the first calls of the prefilter and of the sort, which are the checked ones."""
        self._prefiltering.is_enabled, coo = can_prefilter(self._sae), None
        if self._prefiltering.is_enabled:
            with suppress_out_of_memory():  # the prefilter copies the SAE's weights
                coo = self._encode_rows(x)
            if coo is None:
                self._prefiltering.disable("out of memory")
        if not self._prefiltering.is_enabled:
            self._prefilter_encoder = None
        if self._device_sort.is_enabled:
            token_rows = np.random.default_rng(0).integers(len(x), size=len(x))
            self.build_matrix([coo or self._encode_dense(x)], token_rows, len(x))


def _find_activation_mismatch(actual: CooActivations, dense: Tensor) -> str | None:
    """Require 99.5% of the activations to match. Values near a threshold may differ."""
    expected = dense[actual.rows, actual.features]
    is_close = actual.values.isclose(expected, rtol=1e-3, atol=1e-4 * float(dense.max()))
    count, match_count = max(len(expected), int(dense.count_nonzero())), int(is_close.sum())
    if match_count >= 0.995 * count - 1:
        return None
    return f"{count - match_count:,} of {count:,} activations differ"


def _find_matrix_mismatch(actual: ActivationMatrix, expected: ActivationMatrix) -> str | None:
    pairs = (actual.by_token, expected.by_token), (actual.by_feature, expected.by_token.tocsc())
    for name in ("indptr", "indices", "data"):
        arrays = ([getattr(matrix, name) for matrix in pair] for pair in pairs)
        if not all(np.array_equal(left, right, equal_nan=True) for left, right in arrays):
            return f"the sparse matrix's {name} array differs"
    return None


def compute_activations(
    runner: ModelRunner,
    saes: Mapping[str, HookedSae],
    windows: list[Window],
    token_count: int,
    on_progress: Callable[[int], object],
) -> dict[str, ActivationMatrix]:
    """Return each SAE's activations for the `token_count` tokens that `windows` were split from.

    Sorting takes several times the memory of its result, so a very long text is encoded in parts.
    On an out-of-memory error, this halves `runner.batch_tokens` and the part size, and restarts.
    """
    reported_tokens = 0

    def report_progress(count: int) -> None:
        nonlocal reported_tokens
        reported_tokens += count
        on_progress(count)

    while True:
        scale = runner.batch_tokens / runner.profile.batch_tokens  # below 1 after an OOM error
        part_tokens = max(scale * runner.profile.shard_activations / _TYPICAL_L0, _MIN_PART_TOKENS)
        # Leaving this block frees the tensors that the exception's traceback refers to.
        with suppress_out_of_memory():
            parts = [
                _encode_windows(runner, saes, part_windows, rows, report_progress)
                for part_windows, rows in partition_windows(windows, int(part_tokens), token_count)
            ]
            break
        if runner.batch_tokens <= _MIN_BATCH_TOKENS:
            max_length = max(len(window.ids) for window in windows)
            raise SaedbError(
                f"The device ran out of memory even on one text at a time, of up to {max_length:,} "
                f"tokens. Try a smaller {option('context')}, {option('dtype', 'bfloat16')}, or "
                "fewer SAEs at once."
            )
        report_progress(-reported_tokens)
        runner.batch_tokens //= 2
        torch.cuda.empty_cache()
    if len(parts) == 1:
        return parts[0]
    return {
        name: ActivationMatrix(sparse.stack_csr([part.pop(name).by_token for part in parts]), None)
        for name in saes
    }


def _encode_windows(
    runner: ModelRunner,
    saes: Mapping[str, HookedSae],
    windows: list[Window],
    rows: range,
    on_progress: Callable[[int], object],
) -> dict[str, ActivationMatrix]:
    prefix_caching = not any(sae.is_temporal for sae in saes.values())
    parts: dict[str, list[CooActivations]] = {name: [] for name in saes}
    # Batches arrive in any order, and a cached prefix once for many texts, so `token_rows` maps
    # each token to its COO row. Row 0 is empty, for tokens that are not encoded, such as BOS.
    token_rows, row_count = np.zeros(len(rows), np.int64), 1
    for hidden in runner.run(windows, {sae.hook_point for sae in saes.values()}, prefix_caching):
        for name, sae in saes.items():
            parts[name].append(sae.encode(hidden).shift_rows(row_count))
        token_rows[hidden.rows - rows.start] = row_count + np.arange(hidden.rows.shape[1])
        row_count += hidden.rows.shape[1]
        on_progress(hidden.rows.size)
    return {name: saes[name].build_matrix(parts[name], token_rows, row_count) for name in saes}
