"""Selects how a model's sequences are batched, by comparing each mode with an unbatched run.

A model may ignore an argument without an error: a recurrent model ignores the attention mask, and
transformers passes a renamed keyword on to `**kwargs`. So every loaded model runs two short probe
sequences, and gets the fastest mode that reproduces its unbatched outputs.
"""

import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from math import inf

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from saeml_ingest.model.batch_planner import group_by_prefix
from saeml_ingest.model.hooks import DECODER_HOOK_PATHS, HookPoint
from saeml_ingest.model.loader import is_causal
from saeml_ingest.model.memory_errors import is_out_of_memory
from saeml_schema.errors import SaedbError, format_error, warn

PROBE_PREFIX_LENGTH = 6
# Mean relative errors that are always attributed to rounding.
_FLOAT32_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.1
# An output that amplifies rounding, as Pythia's do, may reach a multiple of its own rounding error.
_ROUNDING_ERROR_FACTOR, _MAX_TOLERANCE = 3, 0.5

PrefixGroup = tuple[int, list[int]]  # the prefix length, which may be 0, and sequence indices


class BatchingMode(Enum):
    PREFIX_CACHED = "prefix caching"  # padded batches, with one KV cache for a common prefix
    PADDED = "padded batches"
    UNBATCHED = "one sequence at a time"  # without a KV cache or prepacked weights


def create_probe_sequences(decoder: PreTrainedModel) -> list[np.ndarray]:
    """Return a long and a short token ID sequence that share `PROBE_PREFIX_LENGTH` tokens."""
    max_id = min(decoder.config.vocab_size, 1000)
    ids = np.random.default_rng(0).integers(max_id // 4, max_id, 18)  # special tokens come first
    return [ids[:16], np.r_[ids[:PROBE_PREFIX_LENGTH], ids[16:]]]


def select_batching_mode(
    decoder: PreTrainedModel, run_probe: Callable[[BatchingMode], list[Tensor]]
) -> BatchingMode:
    """Return the fastest mode whose `run_probe` outputs, each [row, width], match UNBATCHED's."""
    config, modes = decoder.config, [BatchingMode.PADDED]
    # The probe is too short to test an unknown type's cache, which may have windows or chunks.
    if config.model_type in DECODER_HOOK_PATHS and is_causal(config):
        modes.insert(0, BatchingMode.PREFIX_CACHED)
    if isinstance(expected := _try_probe(run_probe, BatchingMode.UNBATCHED), SaedbError):
        raise expected
    if isinstance(expected, Exception):
        raise SaedbError(
            f"This {config.model_type} model does not run on token IDs alone: "
            f"{format_error(expected)}"
        ) from expected
    run_plain = partial(run_probe, BatchingMode.UNBATCHED)
    selected, failures = BatchingMode.UNBATCHED, []
    for mode in modes:
        if isinstance(actual := _try_probe(run_probe, mode), Exception):
            failures.append(f"with {mode.value} ({type(actual).__name__}: {format_error(actual)})")
            continue
        if not (mismatch := find_output_mismatch(decoder, actual, expected, run_plain)):
            selected = mode
            break
        failures.append(f"with {mode.value} ({mismatch})")
    if failures:
        warn(
            f"This {config.model_type} model does not reproduce its unbatched outputs "
            f"{' or '.join(failures)}, so it runs more slowly, with {selected.value}."
        )
    return selected


def find_output_mismatch(
    decoder: PreTrainedModel,
    actual: list[Tensor],
    expected: list[Tensor],
    run_plain: Callable[[], list[Tensor]],
) -> str | None:
    """Describe an error in `actual` that exceeds rounding. `run_plain` recomputes `expected`."""
    tolerance = _FLOAT32_TOLERANCE if decoder.dtype == torch.float32 else _HALF_PRECISION_TOLERANCE
    errors = np.array(list(map(compute_relative_error, actual, expected)))
    if errors.max() <= tolerance:
        return None
    embeddings = getattr(decoder, "decoder", decoder).get_input_embeddings()  # BART's is wrapped
    with HookPoint(embeddings, "output").register_hook(_perturb_last_bit):
        perturbed = run_plain()
    rounding_errors = np.array(list(map(compute_relative_error, perturbed, expected)))
    tolerances = (_ROUNDING_ERROR_FACTOR * rounding_errors).clip(tolerance, _MAX_TOLERANCE)
    return None if (errors <= tolerances).all() else f"relative error {errors.max():.2g}"


def _perturb_last_bit(values: Tensor) -> Tensor:
    """Scale alternate channels up and down by the machine epsilon of the dtype of `values`."""
    signs = torch.arange(values.shape[-1], device=values.device) % 2 * 2 - 1
    return values + values * signs * torch.finfo(values.dtype).eps


def _try_probe(
    run_probe: Callable[[BatchingMode], list[Tensor]], mode: BatchingMode
) -> list[Tensor] | Exception:
    try:
        return run_probe(mode)
    except Exception as error:  # the type depends on the model's code
        if is_out_of_memory(error):
            raise
        return error


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the mean over rows. Rows that are not finite in `expected` are reported elsewhere."""
    is_finite = expected.isfinite().all(-1)
    actual, expected = actual[is_finite].float(), expected[is_finite].float()
    errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
    return float(errors.nan_to_num(inf).sum()) / max(len(errors), 1)


def get_rope_switch_length(config: PreTrainedConfig) -> float:
    """Return the length above which LongRoPE, as in Phi-3, changes a whole batch's frequencies."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return min(
        rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else inf
        for rope in by_layer_type or [parameters]
    )


def plan_groups(
    sequences: Sequence[np.ndarray], mode: BatchingMode, *, batch_tokens: int, max_length: float
) -> list[PrefixGroup]:
    """Group the sequences that may share a batch. One longer than `max_length` runs alone."""
    max_length = 0 if mode is BatchingMode.UNBATCHED else max_length
    groups = [(0, [index]) for index, ids in enumerate(sequences) if len(ids) > max_length]
    if not (indices := [index for index, ids in enumerate(sequences) if len(ids) <= max_length]):
        return groups
    if mode is not BatchingMode.PREFIX_CACHED:
        return [*groups, (0, indices)]
    prefix_groups = group_by_prefix([sequences[index] for index in indices], batch_tokens)
    return groups + [(length, [indices[row] for row in rows]) for length, rows in prefix_groups]


def get_cache_keyword(model: PreTrainedModel) -> str:
    """Return the KV cache's name in `model`'s arguments and output. transformers renamed it."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
