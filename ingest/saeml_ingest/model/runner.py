"""Runs batched forward passes with prefix caching, and exits early after the last hook point.

With prefix caching, windows that start with the same tokens, such as a chat template or few-shot
examples, form a group (`batch_planner.group_by_prefix`). The group's prefix is prefilled once, and
each batch then runs only its remaining tokens on a copy of that KV cache. The prefix's hidden
states are also encoded once for the whole group. The KV cache is discarded after each group.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from saeml_ingest.model import batching
from saeml_ingest.model.batch_planner import Window, batch_by_length
from saeml_ingest.model.batching import BatchingMode
from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.model.hooks import DECODER_HOOK_PATHS, HookPoint, find_blocks
from saeml_ingest.model.onednn import build_packed_forwards, patch_forwards
from saeml_ingest.model.optimization import Optimization
from saeml_ingest.model.torch_flags import disable_cudnn_attention, use_full_precision
from saeml_schema.errors import SaedbError


class HiddenStates(NamedTuple):
    values: dict[HookPoint, Tensor]  # each [batch, position, width]
    token_mask: np.ndarray  # [batch, position]: the tokens to encode
    # [copy, encoded token]: rows of the activation matrix. A cached prefix has a copy per window.
    rows: np.ndarray


class _EarlyExit(Exception):
    """Stops the forward pass once every hook point has been captured."""


def pad_sequences(sequences: Sequence[np.ndarray], pad_value: int) -> np.ndarray:
    """Pad on the right, which leaves positions unchanged."""
    padded = np.full((len(sequences), max(map(len, sequences))), pad_value, np.int64)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded


def _expand_kv_cache(prefix_cache: DynamicCache, batch_size: int) -> DynamicCache:
    # Without a config, sliding-window layers keep every key, and the mask applies the window.
    cache, shape = DynamicCache(), (batch_size, -1, -1, -1)
    for index, layer in enumerate(prefix_cache.layers):
        cache.update(layer.keys.expand(shape), layer.values.expand(shape), index)
    return cache


class ModelRunner:
    """Computes the hidden states at `hook_points`, which lie in the first `layer_count` layers."""

    def __init__(
        self, decoder: PreTrainedModel, hook_points: Sequence[HookPoint], layer_count: int | None
    ) -> None:
        self._decoder, self._cache_keyword = decoder, batching.get_cache_keyword(decoder)
        self._device = decoder.get_input_embeddings().weight.device
        self._blocks = find_blocks(decoder)[:layer_count]
        self._hooked_modules = [point.module for point in hook_points]
        self._packed_forwards = build_packed_forwards(self._blocks, self._hooked_modules)
        self._compiled_forwards: dict[nn.Module, Callable[..., Tensor]] = {}
        self._compilation = Optimization("Compiling the model", is_enabled=False)
        self._compilable_blocks: list[nn.Module] | None = None
        self.profile = get_device_profile(self._device.type)
        self.batch_tokens = self.profile.batch_tokens
        if decoder.config.model_type in DECODER_HOOK_PATHS:
            # At a late hook, rounding can be as large as the effect of an ignored KV cache.
            hook_points = [*hook_points, HookPoint(self._blocks[len(self._blocks) // 2], "input")]
        self.mode = batching.select_batching_mode(decoder, partial(self._run_probe, hook_points))

    def _run_probe(self, hook_points: Sequence[HookPoint], mode: BatchingMode) -> list[Tensor]:
        """Return the probe sequences' hidden states at each hook point, as [token, width]."""
        sequences, points = batching.create_probe_sequences(self._decoder), set(hook_points)
        start = batching.PROBE_PREFIX_LENGTH  # the prefix is compared through the later tokens
        with use_full_precision(self._device):
            if mode is BatchingMode.UNBATCHED:
                batches = [self._compute_hidden_states([ids], points, mode) for ids in sequences]
            elif mode is BatchingMode.PADDED:
                batches = [self._compute_hidden_states(sequences, points, mode)]
            else:
                cache = DynamicCache()
                self._compute_hidden_states([sequences[0][:start]], points, mode, cache)
                sequences, cache = [ids[start:] for ids in sequences], _expand_kv_cache(cache, 2)
                batches = [self._compute_hidden_states(sequences, points, mode, cache, start)]
                start = 0
        outputs = []
        for point in hook_points:
            rows = zip((row for batch in batches for row in batch[point]), sequences, strict=True)
            outputs.append(torch.cat([row[start : len(ids)].flatten(1) for row, ids in rows]))
        return outputs

    def compile_blocks(self) -> None:
        """Apply `torch.compile` to the blocks of a half-precision model. Float32 gains little.

        Blocks are compiled separately, so that they share kernels and hooks run between them.
        """
        is_half_precision = self._decoder.dtype != torch.float32
        is_known_decoder = self.mode is BatchingMode.PREFIX_CACHED
        if self._compilable_blocks is None and is_known_decoder and is_half_precision:
            self._compilable_blocks = list(filter(self._can_compile, self._blocks))
            self._compilation.is_enabled = bool(self._compilable_blocks)

    def _can_compile(self, block: nn.Module) -> bool:
        """Return False if accelerate has wrapped `block`, or one of its submodules has a hook."""
        return "forward" not in vars(block) and not any(
            module in self._hooked_modules or module._forward_hooks or module._forward_pre_hooks
            for module in block.modules()
            if module is not block
        )

    def run(
        self, windows: list[Window], hook_points: set[HookPoint], prefix_caching: bool = True
    ) -> Iterator[HiddenStates]:
        """Yield the hidden states of each cached prefix and of each batch."""
        mode = self.mode
        groups = batching.plan_groups(
            [window.ids for window in windows],
            mode if prefix_caching or mode is BatchingMode.UNBATCHED else BatchingMode.PADDED,
            batch_tokens=self.batch_tokens,
            max_length=batching.get_rope_switch_length(self._decoder.config),
        )
        for prefix_length, indices in groups:
            group = [windows[index] for index in indices]
            prefix_cache = DynamicCache() if prefix_length else None
            if prefix_length:
                prefix_ids = group[0].ids[:prefix_length]
                rows = np.stack([window.rows[:prefix_length] for window in group])
                values = self._compute_hidden_states([prefix_ids], hook_points, mode, prefix_cache)
                yield HiddenStates(values, rows[:1] >= 0, rows[:, rows[0] >= 0])
            lengths = [len(window.ids) - prefix_length for window in group]
            for batch in batch_by_length(lengths, self.batch_tokens, prefix_length):
                cache = _expand_kv_cache(prefix_cache, len(batch)) if prefix_length else None
                sequences = [group[index].ids[prefix_length:] for index in batch]
                values = self._compute_hidden_states(
                    sequences, hook_points, mode, cache, prefix_length
                )
                rows = pad_sequences([group[index].rows[prefix_length:] for index in batch], -1)
                yield HiddenStates(values, rows >= 0, rows[rows >= 0][None])

    @torch.inference_mode()
    def _compute_hidden_states(
        self,
        sequences: list[np.ndarray],
        hook_points: set[HookPoint],
        mode: BatchingMode,
        cache: DynamicCache | None = None,
        past_length: int = 0,
    ) -> dict[HookPoint, Tensor]:
        ids = torch.from_numpy(pad_sequences(sequences, -1)).to(self._device)
        inputs = {"input_ids": ids.clamp(min=0), "use_cache": cache is not None}
        if mode is BatchingMode.PREFIX_CACHED:  # causal attention ignores right padding: no mask
            positions = past_length + torch.arange(ids.shape[1], device=self._device)[None]
            inputs |= {"position_ids": positions, self._cache_keyword: cache}
        else:
            inputs["attention_mask"] = (ids >= 0).long()
        forward = partial(self._forward_with_early_exit, hook_points, inputs)

        def run_plain() -> dict[HookPoint, Tensor]:
            with patch_forwards({} if mode is BatchingMode.UNBATCHED else self._packed_forwards):
                return forward()

        def run_compiled() -> dict[HookPoint, Tensor]:
            self._compiled_forwards = self._compiled_forwards or {
                block: torch.compile(block.forward, dynamic=True)
                for block in self._compilable_blocks or ()
            }
            with patch_forwards(self._compiled_forwards):
                return forward()

        def list_rows(values: dict[HookPoint, Tensor]) -> list[Tensor]:
            return [values[point][ids >= 0].flatten(1) for point in hook_points]

        def find_mismatch(values: dict[HookPoint, Tensor]) -> str | None:
            return batching.find_output_mismatch(
                self._decoder,
                list_rows(values),
                list_rows(run_plain()),
                lambda: list_rows(run_plain()),
            )

        if cache is not None:  # each compiled block would need its own kernels
            return run_plain()
        return self._compilation.run(
            optimized=run_compiled, plain=run_plain, find_mismatch=find_mismatch
        )

    def _forward_with_early_exit(
        self, hook_points: set[HookPoint], inputs: dict[str, Tensor]
    ) -> dict[HookPoint, Tensor]:
        captured: dict[HookPoint, Tensor] = {}
        shape, model_type = inputs["input_ids"].shape, self._decoder.config.model_type

        def capture(point: HookPoint, value: Tensor) -> None:
            if value.shape[:-1] == (shape.numel(),):  # some MLPs flatten the batch
                value = value.unflatten(0, shape)
            if value.shape[:2] != shape:
                raise SaedbError(
                    f"The {point.side} of {type(point.module).__name__} in this {model_type} model "
                    f"has shape {list(value.shape)}, but a hook needs [batch, position, width] for "
                    f"token IDs of shape {list(shape)}."
                )
            # Later modules may modify the tensor in place.
            captured[point] = value if len(captured) + 1 == len(hook_points) else value.clone()
            if len(captured) == len(hook_points):
                raise _EarlyExit

        with ExitStack() as stack, disable_cudnn_attention(self._device), suppress(_EarlyExit):
            for point in hook_points:
                stack.enter_context(point.register_hook(partial(capture, point)))
            self._decoder(**inputs)
            modules = sorted(type(point.module).__name__ for point in hook_points - set(captured))
            raise SaedbError(f"This {model_type} model never calls the hooked {modules[0]} module.")
        return captured
