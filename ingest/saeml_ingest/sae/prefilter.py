"""The prefilter: exact sparse encoding without a dense float32 [token, d_sae] matmul.

Only tens of an SAE's thousands of features are active per token. A low-precision matmul first finds
the candidates, and only those are recomputed in float32, so the result is exact.

A feature is active where `x·w + score_bias > 0`, with `score_bias = b_enc - threshold`. The
prefilter multiplies rounded factors x' and w', and by the Cauchy-Schwarz inequality

    |x·w - x'·w'|  <=  |x - x'| |w'|  +  |x| |w - w'|

Each term is a per-token norm times a per-feature norm. Adding this margin gives a score that is at
least the true value, and exceeds it by at most twice the margin. Features are processed in tiles
and tokens in batches, so that the scores fit in the CPU cache or in GPU memory.
"""

import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.model.devices import has_fast_bfloat16
from saeml_ingest.model.onednn import build_int8_linear, build_linear, should_use_int8
from saeml_ingest.sae.sparse import CooActivations, concatenate_coo, encode_in_batches

if TYPE_CHECKING:
    from sae_lens import SAE

_SAE_LENS_CLASSES = ("StandardSAE", "JumpReLUSAE", "TopKSAE")
_GROUP_COUNT = 2048  # feature groups, whose maxima give a lower bound on a token's k-th score
_MAX_TOP_K_SCORES = 2**27  # TopK holds the scores of all tiles at once
# The candidate fraction at which rescoring cancels int8's advantage over each float prefilter.
_INT8_BREAK_EVEN = {torch.float32: 1 / 24, torch.bfloat16: 1 / 128}
_EPSILON = 1e-15  # avoids division by zero for all-zero rows
_MARGIN_SCALE = 1.02  # the margin's factors are rounded too, each by at most 0.4%


def can_prefilter(sae: "SAE") -> bool:
    # Compare exact types, because subclasses such as AbsTopKSAE encode differently.
    module, name = type(sae).__module__, type(sae).__name__
    if module == "saeml_ingest.sae.transcoders":  # the prefilter finds only positive activations
        is_supported = not sae.cfg.k and bool((sae.threshold >= 0).all())
    else:
        is_supported = module.startswith("sae_lens.") and name in _SAE_LENS_CLASSES
    return (
        is_supported
        and sae.cfg.normalize_activations in ("none", None)
        and sae.cfg.reshape_activations == "none"
        and getattr(sae.cfg, "k", 1) <= _GROUP_COUNT // 4
        and sae.W_enc.dtype == torch.float32
        and get_device_profile(sae.W_enc.device.type).prefilter_max_scores > 0
    )


class PrefilterScores(NamedTuple):
    tiles: Iterator[Tensor]  # [token, feature] for each weight tile
    margin: Tensor  # [token, 1]: the largest margin in each row
    scale: Tensor | float = 1.0  # each token's quantization scale, the unit of scores and margins


class FloatPrefilter:
    """Scores in bfloat16 or float32. Four extra columns make one matmul add margin and bias too.

    token:    x'   |x - x'|   |x|        1                    1
    feature:  w'   |w'|       |w - w'|   rounded score_bias   its remainder
    """

    def __init__(
        self, weights: Sequence[Tensor], biases: Sequence[Tensor], dtype: torch.dtype
    ) -> None:
        self._dtype, self._linears, max_factors = dtype, [], []
        for tile, bias in zip(weights, biases, strict=True):
            rounded, bias_high = tile.to(dtype), bias.to(dtype)
            norms, errors = _compute_norms(tile), _compute_norms(tile - rounded)
            # A GPU's accumulator truncates instead of rounding, which can lose 1 ulp per addition.
            sum_errors = tile.shape[1] * 2.0**-23 * norms
            factors = _MARGIN_SCALE * torch.cat([norms + errors, errors + sum_errors], dim=1)
            max_factors.append(factors.amax(0))
            bias_columns = torch.stack([bias_high.float(), bias - bias_high], dim=1)
            augmented = torch.cat([rounded, factors.to(dtype), bias_columns.to(dtype)], dim=1)
            # Fast GPU kernels need multiples of 8. Padding rows score 0, so are never candidates.
            augmented = pad(augmented, (0, -augmented.shape[1] % 8, 0, -len(tile) % 8))
            self._linears.append(build_linear(augmented))
        self._max_factors = torch.stack(max_factors).amax(0)

    def __call__(self, x: Tensor) -> PrefilterScores:
        rounded = x.to(self._dtype)
        factors = torch.cat([_compute_norms(x - rounded), _compute_norms(x)], dim=1)
        extra_columns = pad(pad(factors, (0, 2), value=1.0), (0, -(x.shape[1] + 4) % 8))
        augmented = torch.cat([rounded, extra_columns.to(self._dtype)], dim=1)
        margin = (factors * self._max_factors).sum(1, keepdim=True) * _MARGIN_SCALE
        return PrefilterScores((linear(augmented) for linear in self._linears), margin)


class Int8Prefilter:
    """Scores with 8-bit inputs and 7-bit weights, which a CPU multiplies twice as fast as float32.

    Quantization is absmax, per token and per feature, so outlier dimensions would take all the
    precision. As in SmoothQuant, each dimension is therefore divided by a smoothing factor in the
    input and multiplied by it in the weights. The factors are calibrated on `sample`.
    """

    def __init__(self, weights: Sequence[Tensor], biases: Sequence[Tensor], sample: Tensor) -> None:
        means = sample.abs().mean(0), torch.stack([tile.abs().mean(0) for tile in weights]).mean(0)
        input_mean, weight_mean = (mean + mean.mean() / 100 + _EPSILON for mean in means)
        self._smoothing = (input_mean / weight_mean).sqrt()
        self._linears, self._feature_terms = [], []
        for tile, bias in zip(weights, biases, strict=True):
            rounded, scale, norms, errors = _quantize(tile * self._smoothing, 63)
            self._linears.append(build_int8_linear(rounded.char(), scale[:, 0].contiguous()))
            # Integer sums are exact. The last term covers the float32 operations around them.
            factors = torch.cat([norms + errors, errors + 2.0**-12 * norms], dim=1) * scale
            self._feature_terms.append(torch.cat([factors, bias[:, None]], dim=1).T.contiguous())
        self._max_factors = torch.cat(self._feature_terms, dim=1)[:2].amax(1)

    def __call__(self, x: Tensor) -> PrefilterScores:
        rounded, scale, norms, errors = _quantize(x / self._smoothing, 127)
        unsigned = rounded.add_(128).byte()
        token_terms = torch.cat([errors, norms, 1 / scale], dim=1)
        pairs = zip(self._linears, self._feature_terms, strict=True)
        tiles = (linear(unsigned).addmm_(token_terms, terms) for linear, terms in pairs)
        margin = (token_terms[:, :2] * self._max_factors).sum(1, keepdim=True)
        return PrefilterScores(tiles, margin, scale)


def _quantize(rows: Tensor, max_value: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the rounded rows, their scales, and the norms of the scaled rows and of the errors."""
    scale = (rows.abs().amax(1, keepdim=True) / max_value).clamp(min=_EPSILON)
    scaled = rows / scale
    rounded = scaled.round()
    return rounded, scale, _compute_norms(scaled), _compute_norms(scaled.sub_(rounded))


def _compute_norms(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, dim=1, keepdim=True)


def _as_integers(values: Tensor) -> Tensor:
    """Positive floats sort like their bit patterns, and a CPU compares integers faster."""
    return values.view(torch.int16 if values.dtype == torch.bfloat16 else torch.int32)


class PrefilterEncoder:
    """Encodes with a ReLU, JumpReLU or TopK SAE, on the CPU or on CUDA.

    `sample` has typical inputs. `dtype` is the prefilter's precision (default: the fastest).
    """

    @torch.inference_mode()
    def __init__(self, sae: "SAE", sample: Tensor, dtype: torch.dtype | None = None) -> None:
        self._device, d_sae = sae.W_enc.device, sae.cfg.d_sae
        profile = get_device_profile(self._device.type)
        self._use_numpy = not profile.sorts_on_device  # several times faster than torch on a CPU
        self._tile_size, max_scores = profile.prefilter_tile_features, profile.prefilter_max_scores
        self._batch_size = max_scores // min(self._tile_size, max(d_sae, _GROUP_COUNT))
        self._k: int = getattr(sae.cfg, "k", 0)
        if self._k:
            self._batch_size = min(self._batch_size, max(max_scores, _MAX_TOP_K_SCORES) // d_sae)
        # Consume the one-time warnings that CSR is in beta, and that its checks are disabled.
        with warnings.catch_warnings(action="ignore"):
            torch.sparse_csr_tensor([0, 1], [0], [1.0], device="cpu")

        weights, b_enc = sae.W_enc.detach().T.contiguous(), sae.b_enc.detach()
        if getattr(sae.cfg, "rescale_acts_by_decoder_norm", False):
            norms = sae.W_dec.norm(dim=-1)
            weights, b_enc = weights * norms[:, None], b_enc * norms
        self._weights, self._b_enc = weights.split(self._tile_size), b_enc.split(self._tile_size)
        self._threshold = getattr(sae, "threshold", torch.zeros_like(b_enc)).detach().clamp(min=0)

        # The margin grows with the input's norm, and b_dec holds most of Gemma's outliers. So the
        # prefilter always subtracts b_dec, and the score bias compensates if the SAE does not.
        # A transcoder's encoder has no b_dec, so the mean of `sample` replaces it.
        self._b_dec = getattr(sae, "b_dec", sample.mean(0)).detach()
        self._apply_b_dec = sae.cfg.apply_b_dec_to_input
        score_bias = b_enc - self._threshold + (0 if self._apply_b_dec else weights @ self._b_dec)
        score_bias = score_bias.clamp(min=-1e30)  # an infinite threshold disables a feature
        # An upper bound on the rounding error of the score bias and of `weights @ b_dec`.
        error = 2.0**-14 * score_bias.abs() + 2.0**-18 * weights.norm(dim=1) * self._b_dec.norm()
        self._max_bias_error = float(error.max())
        score_biases = (score_bias + error).split(self._tile_size)
        self._prefilter = self._choose_prefilter(score_biases, sample, dtype)

    def _choose_prefilter(
        self, score_biases: Sequence[Tensor], sample: Tensor, dtype: torch.dtype | None
    ) -> FloatPrefilter | Int8Prefilter:
        """Choose int8, the fastest matmul, unless its wider margin gives too many candidates."""
        float_dtype = torch.bfloat16 if has_fast_bfloat16(self._device) else torch.float32
        max_candidates = _INT8_BREAK_EVEN[float_dtype] * len(self._threshold)
        # Int8 can beat bfloat16 only for a wide SAE with thresholds.
        try_int8 = float_dtype == torch.float32 or (max_candidates > 150 and not self._k)
        try_int8 = try_int8 and not dtype and sample.is_cpu and should_use_int8()
        if dtype == torch.int8 or try_int8:
            centered = sample[: self._batch_size] - self._b_dec
            prefilter = Int8Prefilter(self._weights, score_biases, centered)
            count = sum(len(rows) for rows, _ in self._find_candidates(prefilter(centered)))
            if dtype or count / len(centered) < max_candidates:
                return prefilter
        return FloatPrefilter(self._weights, score_biases, dtype or float_dtype)

    @torch.inference_mode()
    def __call__(self, x: Tensor) -> CooActivations:
        return encode_in_batches(self._encode, x.to(self._device, torch.float32), self._batch_size)

    def _encode(self, x: Tensor) -> CooActivations:
        centered = x - self._b_dec
        sae_in = centered if self._apply_b_dec else x.contiguous()
        candidates = enumerate(self._find_candidates(self._prefilter(centered)))
        parts = [
            self._rescore(sae_in, tile_index, rows, columns)
            for tile_index, (rows, columns) in candidates
            if len(rows)
        ]
        coo = concatenate_coo(parts, self._device)
        # The negation keeps NaN, so that the writer rejects it.
        coo = coo.select(~(coo.values <= self._threshold.index_select(0, coo.features)))
        return self._select_top_k(coo) if self._k else coo

    def _find_candidates(self, scores: PrefilterScores) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield, for each tile, the rows and columns of the features that may be active."""
        if not self._k:
            return (self._find_above(tile, 0) for tile in scores.tiles)
        # Split the features into groups. At least k features reach the k-th largest group maximum,
        # and their true values are at most two margins lower. That bounds the top k from below.
        tiles, margin = list(scores.tiles), scores.margin + self._max_bias_error / scores.scale
        maxima = tiles[0].new_zeros(len(margin), _GROUP_COUNT)
        for chunk in (chunk for tile in tiles for chunk in tile.split(_GROUP_COUNT, dim=1)):
            maxima_bits = _as_integers(maxima)[:, : chunk.shape[1]]
            torch.maximum(maxima_bits, _as_integers(chunk), out=maxima_bits)
        if self._use_numpy:
            kth_bits = np.partition(_as_integers(maxima).numpy(), -self._k, axis=1)[:, [-self._k]]
            kth_score = torch.from_numpy(kth_bits).view(maxima.dtype)
        else:
            kth_score = maxima.topk(self._k).values[:, -1:]
        lower_bound = kth_score.float() * (1 - 2 * torch.finfo(maxima.dtype).eps) - 2 * margin
        lower_bound = lower_bound.clamp(min=0).to(maxima.dtype)
        return (self._find_above(tile, lower_bound) for tile in tiles)

    def _find_above(self, scores: Tensor, bound: Tensor | int) -> tuple[Tensor, Tensor]:
        """Return the rows and columns of the scores above `bound`, in row-major order."""
        if self._use_numpy:
            bound_bits = bound if isinstance(bound, int) else _as_integers(bound).numpy()
            indices = np.flatnonzero(_as_integers(scores).numpy() > bound_bits)
            rows, columns = np.divmod(indices.astype(np.int32), np.int32(scores.shape[1]))
            return torch.from_numpy(rows), torch.from_numpy(columns)
        # Matches are rare, so scan the mask in 64-bit words. Row lengths are a multiple of 8.
        words = (scores > bound).view(torch.int64)
        rows, columns = words.nonzero(as_tuple=True)
        word, byte = words[rows, columns].view(torch.uint8).view(-1, 8).nonzero(as_tuple=True)
        return rows[word].int(), (columns[word] * 8 + byte).int()

    def _rescore(self, x: Tensor, tile_index: int, rows: Tensor, columns: Tensor) -> CooActivations:
        """Compute the float32 pre-activations of a tile's candidates, which are sorted by row."""
        weights, biases = self._weights[tile_index], self._b_enc[tile_index]
        row_indices = torch.arange(len(x) + 1, dtype=torch.int32, device=self._device)
        # `sampled_addmm` computes the matmul only at this matrix's entries, and adds their values.
        sparse_bias = torch.sparse_csr_tensor(
            torch.searchsorted(rows, row_indices).int(),
            columns,
            biases.index_select(0, columns),
            size=(len(x), len(weights)),
            device=self._device,
            check_invariants=False,
        )
        values = torch.sparse.sampled_addmm(sparse_bias, x, weights.T).values()
        return CooActivations(rows, columns + tile_index * self._tile_size, values)

    def _select_top_k(self, coo: CooActivations) -> CooActivations:
        """Keep the k largest values of each row. All values must be positive."""
        keys = (coo.rows.long() << 32) - coo.values.view(torch.int32)  # row, then descending value
        if self._use_numpy:
            order = torch.from_numpy(np.argsort(keys.numpy()))
        else:
            order = keys.sort(stable=True).indices
        # An entry is in its row's top k if the entry k positions earlier is in another row.
        rows, k = coo.rows[order], self._k
        mask = torch.ones_like(rows, dtype=torch.bool)
        mask[order[k:]] = rows[k:] != rows[: max(len(rows) - k, 0)]
        return coo.select(mask)
