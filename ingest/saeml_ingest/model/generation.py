"""Batched greedy decoding and next-token log-probabilities, under several steering interventions.

With prefix caching (see runner.py), the KV cache of a shared prompt prefix is computed once per
intervention. With `LayerCache`, the layers below the hook run once for all interventions.
"""

import hashlib
from collections import namedtuple
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from saeml_ingest.model import batching, hooks, loader
from saeml_ingest.model.batch_planner import batch_by_length
from saeml_ingest.model.batching import BatchingMode
from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.model.devices import load_on_device
from saeml_ingest.model.memory_errors import suppress_out_of_memory
from saeml_ingest.model.onednn import build_packed_forwards, patch_forwards
from saeml_ingest.model.runner import pad_sequences
from saeml_ingest.model.tokenizer import Tokenizer
from saeml_ingest.model.torch_flags import disable_cudnn_attention, use_full_precision
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.spans import Span, assign_token_segments, build_span_table

# What is added at the hook: a steering vector, a function of the hidden states, or nothing.
Intervention = np.ndarray | Callable[[Tensor], Tensor] | None
_Output = TypeVar("_Output")
_THINK_TAG = "<think>"
_DECODE_BATCH_SCALE = 4  # each decode step reads all weights, so larger batches are faster
# `compute_fingerprint` hashes the repr: renaming the type or a field invalidates fingerprints.
_HashedAffixes = namedtuple("Wrapping", ["lead", "trail"])  # type: ignore[name-match]


class GenerationRequest(NamedTuple):
    text: str
    location: str  # for error messages
    should_stop: Callable[[str], bool]  # receives the output so far
    spans: Sequence[Span] = ()


class _Prompt(NamedTuple):
    ids: np.ndarray
    token_mask: np.ndarray | None  # the tokens that an intervention applies to; None means all


class _DecodeState(NamedTuple):
    logits: Tensor  # [batch, vocabulary], for the next token
    cache: Cache | None  # without one, each step recomputes the whole sequence
    ids: Tensor  # [batch, position], left-padded with -1


class LayerCache:
    """Runs the layers below `hook` once per batch, because no intervention can affect them.

    The first forward pass saves their keys, values and final output, and later passes replay them.
    """

    def __init__(self, decoder: PreTrainedModel, hook: str | None) -> None:
        blocks, layer_count = hooks.find_blocks(decoder), 0
        if hook and (layer := hooks.parse_layer_index(hook)) is not None:
            point = hooks.resolve_hook_point(decoder, hook)
            is_block_output = point.module is blocks[layer] and point.side == "output"
            layer_count = layer + 1 if is_block_output else layer
        self._blocks = blocks[:layer_count]
        self._key_values: dict[int, tuple[Tensor, Tensor]] = {}
        self._output: Tensor | None = None

    def patch_blocks(self, cache: Cache) -> AbstractContextManager[None]:
        def run_block(index: int, forward: Callable, /, *args: object, **kwargs: object) -> Tensor:
            if index in self._key_values:
                cache.update(*self._key_values[index], index)
                return self._output  # only the last cached block's output is used
            self._output = output = forward(*args, **kwargs)
            layer, length = cache.layers[index], output.shape[1]
            self._key_values[index] = layer.keys[:, :, -length:], layer.values[:, :, -length:]
            return output

        blocks = enumerate(self._blocks)
        forwards = {block: partial(run_block, index, block.forward) for index, block in blocks}
        return patch_forwards(forwards)


def resolve_name_and_location(model: loader.ModelSpec) -> tuple[str, str]:
    """Return the model's name in a store and its directory or Hub name, without loading it."""
    name, location = loader.parse_model_spec(model)
    return name or loader.to_portable_name(location), location


class TextGenerator:
    """A causal language model and its tokenizer, which answer batches of `GenerationRequest`."""

    def __init__(
        self,
        model: loader.ModelSpec,
        tokenizer: PreTrainedTokenizerBase | None = None,
        chat: bool = False,
        device: str | None = None,
        dtype: str | None = None,
        revision: str | None = None,
        thinking: bool = False,
        bos: bool | None = None,
    ) -> None:
        self.name, location = resolve_name_and_location(model)
        if isinstance(model, torch.nn.Module):
            loader.validate_preloaded_model(model, device, dtype)
        else:
            config = loader.load_config(location, revision)
            if not loader.is_causal(config.get_text_config()):
                raise SaedbError(f"The model {location} is an encoder, and cannot generate text.")
            model = load_on_device(location, config, device, dtype, revision, with_lm_head=True)
        self.thinking = thinking
        self.model: PreTrainedModel = model
        self.decoder = loader.get_decoder(model)
        backend = tokenizer or loader.load_tokenizer(location, revision)
        self.tokenizer = Tokenizer(backend, causal=True, bos=bos, chat=chat, thinking=thinking)
        eos_ids = model.generation_config.eos_token_id
        self._eos_ids = set(eos_ids if isinstance(eos_ids, list) else [eos_ids])
        self._max_length = loader.get_max_sequence_length(self.decoder)
        self._rope_switch_length = batching.get_rope_switch_length(self.decoder.config)
        modules = [*hooks.find_blocks(self.decoder), model.get_output_embeddings()]
        self._packed_forwards = build_packed_forwards(modules)
        self._cache_keyword = batching.get_cache_keyword(model)

    @cached_property
    def mode(self) -> BatchingMode:
        return batching.select_batching_mode(self.decoder, self._run_probe)

    def _run_probe(self, mode: BatchingMode) -> list[Tensor]:
        """Return the probe's logits, and the middle layer's output at the same positions.

        GPT-2's logits share a large offset, so their relative error alone would hide a fault.
        """
        states: list[Tensor] = []
        hook = f"blocks.{self.decoder.config.num_hidden_layers // 2}"
        hook_point = hooks.resolve_hook_point(self.decoder, hook)
        with hook_point.register_hook(lambda x: states.extend(x[:, -1].flatten(1).split(1))):
            logits = self._compute_probe_logits(mode)
        return logits + states[-len(logits) :]

    def _compute_probe_logits(self, mode: BatchingMode) -> list[Tensor]:
        """Return both probe sequences' logits, and the shorter one's after one decode step."""
        long_ids, short_ids = batching.create_probe_sequences(self.decoder)
        if mode is BatchingMode.UNBATCHED:
            with self.apply_intervention(None, None, mode=mode):
                rows = [self._pad_left([ids], -1) for ids in (long_ids, short_ids[:-1], short_ids)]
                return [self._run_model(ids, use_cache=False).logits for ids in rows]
        prompts, hook = [_Prompt(ids, None) for ids in (long_ids, short_ids[:-1])], "blocks.0"
        is_cached = mode is BatchingMode.PREFIX_CACHED
        runs = [None] * (1 + is_cached)  # the second run replays the `LayerCache`
        prefix_length = batching.PROBE_PREFIX_LENGTH if is_cached else 0
        prefixes = self._prefill_prefix(prompts[0], prefix_length, runs, hook)
        *_, state = self._prefill_batch(prompts, prefixes, runs, hook, mode)
        with self.apply_intervention(None, None):
            next_ids = self._pad_left([short_ids[-1:]], -1)
            return [*state.logits.split(1), self._decode_step(state, [1], next_ids).logits]

    def hash_weights(self, hook: str = "") -> str:
        """Hash the layers up to `hook`, or all layers if `hook` names no layer."""
        return loader.hash_weights(self.decoder, hooks.parse_layer_index(hook))

    def compute_fingerprint(self) -> str:
        """Return a hash that changes with any weight, the tokenization or the model's config."""
        model, tokenizer = self.model, self.tokenizer
        sums = [float(tensor.detach().sum(dtype=torch.float32)) for tensor in model.parameters()]
        affixes = _HashedAffixes(*tokenizer.affixes)
        tokenization = tokenizer.hash_vocabulary(), tokenizer.hash_chat_template(), affixes
        settings = model.dtype, model.config.to_json_string(), sorted(map(str, self._eos_ids))
        description = repr((sums, self.hash_weights(), tokenization, settings))
        return hashlib.sha256(description.encode()).hexdigest()

    def generate(
        self,
        requests: Sequence[GenerationRequest],
        interventions: Sequence[Intervention],
        hook: str | None,
        max_new_tokens: int,
        segment: str | None = None,
    ) -> Iterator[tuple[list[int], list[list[str]]]]:
        """Yield each batch's indices in `requests`, and its outputs under each intervention.

        With `segment`, interventions apply only to that segment's tokens.
        """
        prompts = self._tokenize(requests, interventions, segment)

        def decode_batch(indices: list[int], states: Iterator[_DecodeState]) -> list[list[str]]:
            first_prompt = prompts[indices[0]]  # the longest
            prompt_length = len(first_prompt.ids)
            max_tokens = min(max_new_tokens, self._max_length - prompt_length)
            batch, outputs = [requests[index] for index in indices], []
            # Some chat templates end the prompt with the opening reasoning tag.
            prompt_tail = self.tokenizer.backend.decode(first_prompt.ids[-10:].tolist())
            output_prefix = _THINK_TAG if prompt_tail.rstrip().endswith(_THINK_TAG) else ""
            is_cache_valid = not 0 <= self._rope_switch_length - prompt_length < max_tokens
            for intervention, state in zip(interventions, states, strict=True):
                mask = None
                if state.cache is not None and is_cache_valid:
                    intervention = None if segment else intervention
                else:  # the batch has one prompt, which each step recomputes
                    state = state._replace(cache=None)
                    if first_prompt.token_mask is not None:
                        mask = np.r_[first_prompt.token_mask, [not segment] * max_tokens][None]
                with self.apply_intervention(hook, intervention, mask, self.mode):
                    outputs.append(self._decode_greedy(state, batch, output_prefix, max_tokens))
            return outputs

        yield from self._map_batches(decode_batch, prompts, interventions, hook, max_new_tokens)

    def compute_log_probs(
        self,
        requests: Sequence[GenerationRequest],
        interventions: Sequence[Intervention],
        hook: str | None,
        letters: str,
        segment: str | None = None,
    ) -> Iterator[tuple[list[int], list[list[list[float]]]]]:
        """Like `generate`, but each output is a list of floats.

        The list has each letter's log-probability as the next token, with or without a leading
        space, and then KL(baseline || intervened) over the whole vocabulary.
        """
        vocabulary, letter_ids = self.tokenizer.backend.get_vocab(), []
        for letter in letters:
            tokens = [space + letter for space in ("", "Ġ", "▁", " ")]  # BPE, SentencePiece
            letter_ids.append([vocabulary[token] for token in tokens if token in vocabulary])
            if not letter_ids[-1]:
                raise SaedbError(f"The tokenizer of {self.name} has no token for {letter!r}.")
        runs = [None, *(run for run in interventions if run is not None)]  # None is the baseline

        def score_batch(_: list[int], states: Iterator[_DecodeState]) -> list[list[list[float]]]:
            scores, baseline = [], None
            for state in states:
                log_probs = state.logits.cpu().double().log_softmax(-1)
                baseline = log_probs if baseline is None else baseline
                kl = (baseline.exp() * (baseline - log_probs)).nansum(-1).clamp(min=0)
                columns = [*(log_probs[:, ids].logsumexp(-1) for ids in letter_ids), kl]
                scores.append(torch.stack(columns, 1).tolist())
            intervened = iter(scores[1:])
            return [scores[0] if run is None else next(intervened) for run in interventions]

        yield from self._map_batches(
            score_batch, self._tokenize(requests, runs, segment), runs, hook
        )

    def apply_intervention(
        self,
        hook: str | None,
        intervention: Intervention,
        mask: np.ndarray | Tensor | None = None,
        mode: BatchingMode | None = None,
    ) -> ExitStack:
        """Return an inference context that adds `intervention` at `hook`, where `mask` is true."""

        def add_delta(x: Tensor) -> Tensor:
            delta = intervention(x) if callable(intervention) else intervention
            steered = (x.float() + torch.as_tensor(delta, device=x.device)).to(x.dtype)
            if mask is None:
                return steered
            return steered.where(torch.as_tensor(mask, device=x.device)[:, : x.shape[1], None], x)

        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode())
            stack.enter_context(use_full_precision(self.model.device))
            stack.enter_context(disable_cudnn_attention(self.model.device))
            if mode is not BatchingMode.UNBATCHED:
                stack.enter_context(patch_forwards(self._packed_forwards))
            if hook and intervention is not None:
                if not hooks.has_residual_width(hook):
                    raise SaedbError(f"{hook} is not in the residual stream of {self.name}.")
                d_model = self.decoder.config.hidden_size
                if not callable(intervention) and (width := len(intervention)) != d_model:
                    raise SaedbError(f"The vector has {width=}, but {self.name} has {d_model=}.")
                hook_point = hooks.resolve_hook_point(self.decoder, hook)
                stack.enter_context(hook_point.register_hook(add_delta))
            return stack.pop_all()

    def _tokenize(
        self,
        requests: Sequence[GenerationRequest],
        interventions: Sequence[Intervention],
        segment: str | None,
    ) -> list[_Prompt]:
        texts = [request.text for request in requests]
        lengths, tokens = self.tokenizer(texts)
        if lengths.max() >= self._max_length:
            raise SaedbError(
                f"{requests[int(lengths.argmax())].location} has {lengths.max():,} tokens, but the "
                f"prompt and the answer must fit in the model's context of {self._max_length:,}."
            )
        offsets, sentence_ids = np.cumsum(lengths)[:-1], np.arange(len(texts))
        sequences = np.split(tokens["token_id"].to_numpy(), offsets)
        if segment:
            spans = [_select_spans(request.spans, segment) for request in requests]
            segments = assign_token_segments(
                pa.table({"sentence": sentence_ids, "text": texts}),
                tokens.append_column("sentence", pa.array(np.repeat(sentence_ids, lengths))),
                tokens["special"].to_numpy(),
                build_span_table(dict(enumerate(spans))),
            )
            masks = np.split(segments.to_numpy(zero_copy_only=False) == segment, offsets)
            return list(map(_Prompt, sequences, masks))
        # An intervention that reads hidden states skips BOS, as ingest does. BOS has a huge norm
        # and is out of distribution for an SAE, so its feature activations are meaningless.
        if any(map(callable, interventions)) and (start := len(self.tokenizer.affixes.prefix_ids)):
            return [_Prompt(ids, np.arange(len(ids)) >= start) for ids in sequences]
        return [_Prompt(ids, None) for ids in sequences]

    def _map_batches(
        self,
        process_batch: Callable[[list[int], Iterator[_DecodeState]], _Output],
        prompts: list[_Prompt],
        interventions: Sequence[Intervention],
        hook: str | None,
        max_new_tokens: int = 0,
    ) -> Iterator[tuple[list[int], _Output]]:
        """Yield each batch's indices in `prompts`, and the result of `process_batch` for it.

        On an out-of-memory error, this halves the batch size and continues with the other prompts.
        """
        batch_tokens = get_device_profile(self.model.device.type).batch_tokens
        pending = dict(enumerate(prompts))
        while True:
            with suppress_out_of_memory():
                yield from self._process_pending(
                    process_batch, pending, interventions, hook, max_new_tokens, batch_tokens
                )
                return
            if batch_tokens == 1:
                max_length = max(len(prompt.ids) for prompt in pending.values())
                raise SaedbError(
                    f"The device ran out of memory on prompts of up to {max_length:,} tokens, even "
                    f"one at a time. Try {option('dtype', 'bfloat16')}."
                )
            batch_tokens //= 2

    def _process_pending(
        self,
        process_batch: Callable[[list[int], Iterator[_DecodeState]], _Output],
        pending: dict[int, _Prompt],
        interventions: Sequence[Intervention],
        hook: str | None,
        max_new_tokens: int,
        batch_tokens: int,
    ) -> Iterator[tuple[list[int], _Output]]:
        """Pass `process_batch` its state under each intervention, and remove it from `pending`."""
        prompt_indices, prompts = list(pending), list(pending.values())
        # A key's lowest bit is the token mask, which must match too.
        keys = [2 * ids + (0 if mask is None else mask) for ids, mask in prompts]
        max_length = min(self._max_length, self._rope_switch_length) - max_new_tokens
        groups = batching.plan_groups(
            keys, self.mode, batch_tokens=batch_tokens, max_length=max_length
        )
        budget = batch_tokens * (_DECODE_BATCH_SCALE if max_new_tokens else 1)
        for prefix_length, group in groups:
            prefixes = self._prefill_prefix(prompts[group[0]], prefix_length, interventions, hook)
            lengths = [len(prompts[index].ids) - prefix_length for index in group]
            for rows in batch_by_length(lengths, budget, prefix_length):
                indices = [prompt_indices[group[row]] for row in rows]
                batch = [pending[index] for index in indices]
                output = process_batch(
                    indices, self._prefill_batch(batch, prefixes, interventions, hook, self.mode)
                )
                for index in indices:
                    del pending[index]
                yield indices, output

    def _prefill_prefix(
        self, prompt: _Prompt, length: int, interventions: Sequence[Intervention], hook: str | None
    ) -> list[DynamicCache]:
        """Return the KV cache of the first `length` tokens of `prompt` under each intervention."""
        caches = [DynamicCache() for _ in interventions]
        if not length:
            return caches
        ids = torch.tensor(prompt.ids[None, :length], dtype=torch.long, device=self.model.device)
        mask = None if prompt.token_mask is None else torch.tensor(prompt.token_mask[None, :length])
        layer_cache = LayerCache(self.decoder, hook if len(interventions) > 1 else None)
        keyword = batching.get_cache_keyword(self.decoder)
        for intervention, cache in zip(interventions, caches, strict=True):
            with self.apply_intervention(hook, intervention, mask), layer_cache.patch_blocks(cache):
                self.decoder(input_ids=ids, use_cache=True, **{keyword: cache})
        return caches

    def _prefill_batch(
        self,
        prompts: list[_Prompt],
        prefixes: list[DynamicCache],
        interventions: Sequence[Intervention],
        hook: str | None,
        mode: BatchingMode,
    ) -> Iterator[_DecodeState]:
        """Run the uncached tokens of `prompts` under each intervention and its cached prefix.

        Rows are left-padded. The padding precedes the prefix, because a gap after it would shift a
        sliding window. So each row gets a copy of the prefix's KV cache, shifted by its padding.
        """
        ids = self._pad_left([prompt.ids for prompt in prompts], -1)
        start, is_prefix_cached = prefixes[0].get_seq_length(), mode is BatchingMode.PREFIX_CACHED
        token_masks = [prompt.token_mask for prompt in prompts if prompt.token_mask is not None]
        mask = self._pad_left(token_masks, 0)[:, start:].bool() if token_masks else None
        replays_layers = is_prefix_cached and len(interventions) > 1
        layer_cache = LayerCache(self.decoder, hook if replays_layers else None)
        prefix_positions = _compute_positions(ids)[:, :start]
        for intervention, prefix in zip(interventions, prefixes, strict=True):
            cache: Cache = DynamicCache() if is_prefix_cached else None
            with (
                self.apply_intervention(hook, intervention, mask, mode),
                layer_cache.patch_blocks(cache),
            ):
                for index, layer in enumerate(prefix.layers):
                    positions = prefix_positions.to(layer.keys.device)
                    shifted = (kv[0][:, positions] for kv in (layer.keys, layer.values))
                    cache.update(*(kv.transpose(0, 1) for kv in shifted), index)
                use_cache = mode is not BatchingMode.UNBATCHED
                state = self._run_model(ids, cache, start, use_cache=use_cache)
            yield state

    def _pad_left(self, rows: list[np.ndarray], pad_value: int) -> Tensor:
        flipped = torch.from_numpy(pad_sequences([row[::-1] for row in rows], pad_value))
        return flipped.flip(1).to(self.model.device)

    def _run_model(
        self, ids: Tensor, cache: Cache | None = None, start: int = 0, *, use_cache: bool = True
    ) -> _DecodeState:
        """Run the columns of `ids` from `start`. `cache` holds the earlier ones."""
        inputs = {"input_ids": ids[:, start:].clamp(min=0), "attention_mask": (ids >= 0).long()}
        if use_cache:
            positions = _compute_positions(ids)[:, start:]
            inputs |= {"position_ids": positions, self._cache_keyword: cache}
        output = self.model(**inputs, use_cache=use_cache, logits_to_keep=1)
        if output.logits.isnan().any():
            raise SaedbError(
                f"The logits are NaN. Use {option('dtype', 'float32')}, or a weaker intervention."
            )
        logits = output.logits[:, -1].to(ids.device)
        return _DecodeState(logits, output[self._cache_keyword] if use_cache else None, ids)

    def _decode_step(self, state: _DecodeState, rows: list[int], next_ids: Tensor) -> _DecodeState:
        """Keep `rows` of the batch, and append `next_ids`, which is [len(rows), 1]."""
        ids = torch.cat([state.ids[rows], next_ids], 1)
        if state.cache is None:
            return self._run_model(ids, use_cache=False)
        if len(rows) < len(state.ids):
            # Unlike `batch_select_indices`, this also handles linear attention's state.
            state.cache.reorder_cache(torch.tensor(rows, device=ids.device))
        return self._run_model(ids, state.cache, start=-1)

    def _decode_greedy(
        self, state: _DecodeState, requests: list[GenerationRequest], prefix: str, max_tokens: int
    ) -> list[str]:
        """Return `prefix` plus each request's continuation. Finished rows leave the batch."""
        output_ids: list[list[int]] = [[] for _ in requests]
        outputs, active_indices = [""] * len(requests), list(range(len(requests)))
        while True:
            ids, unfinished_rows = state.logits.argmax(-1, keepdim=True), []
            next_tokens = zip(active_indices, ids[:, 0].tolist(), strict=True)
            for row, (index, token_id) in enumerate(next_tokens):
                output_ids[index].append(token_id)
                text = self.tokenizer.backend.decode(output_ids[index], skip_special_tokens=True)
                outputs[index] = prefix + text
                is_finished = token_id in self._eos_ids or len(output_ids[index]) >= max_tokens
                if not (is_finished or requests[index].should_stop(outputs[index])):
                    unfinished_rows.append(row)
            if not unfinished_rows:
                return outputs
            active_indices = [active_indices[row] for row in unfinished_rows]
            state = self._decode_step(state, unfinished_rows, ids[unfinished_rows])


def _compute_positions(ids: Tensor) -> Tensor:
    """Return the position IDs for `ids`, which is left-padded with -1."""
    return ((ids >= 0).cumsum(1) - 1).clamp(min=0)


def _select_spans(spans: Sequence[Span], segment: str) -> list[Span]:
    """Drop the spans of other segments that overlap a span of `segment`."""
    bounds = [(start, stop) for name, start, stop in spans if name == segment]
    return [
        span
        for span in spans
        if span[0] == segment
        or not any(span[1] < stop and start < span[2] for start, stop in bounds)
    ]
