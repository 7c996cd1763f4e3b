"""Computes hidden states for training, and serves them from a bounded, shuffled buffer."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from saeml_ingest.model.batch_planner import Window
from saeml_ingest.model.hooks import count_required_layers, resolve_hook_point
from saeml_ingest.model.memory_errors import suppress_out_of_memory
from saeml_ingest.model.runner import ModelRunner
from saeml_ingest.training.corpus import WindowCorpus
from saeml_schema.errors import SaedbError, option

BUFFER_BYTES = 2**30
_MIN_BATCH_TOKENS = 64


class HiddenStateExtractor:
    """Runs windows through `decoder` as far as `hook`, which has the model's hidden size."""

    def __init__(
        self,
        decoder: PreTrainedModel,
        hook: str,
        on_progress: Callable[[int], object] = lambda _: None,
    ) -> None:
        self._hook, self._hook_point = hook, resolve_hook_point(decoder, hook)
        self._runner = ModelRunner(decoder, [self._hook_point], count_required_layers([hook]))
        self._device, self._on_progress = decoder.device, on_progress
        self.hidden_size: int = decoder.config.hidden_size

    def extract(self, windows: list[Window]) -> Tensor:
        """Return a float32 matrix, in which each token's row is its entry in `Window.rows`."""
        while True:
            with suppress_out_of_memory():
                return self._run_windows(windows)
            if self._runner.batch_tokens <= _MIN_BATCH_TOKENS:
                raise SaedbError(
                    "The device ran out of memory even on one text at a time. Try a smaller "
                    f"{option('context')} or {option('width')}, or {option('dtype', 'bfloat16')}."
                )
            self._runner.batch_tokens //= 2
            torch.cuda.empty_cache()

    def _run_windows(self, windows: list[Window]) -> Tensor:
        row_count = 1 + max(int(window.rows.max()) for window in windows)
        states = torch.zeros(row_count, self.hidden_size, device=self._device)
        for hidden in self._runner.run(windows, {self._hook_point}):
            values = hidden.values[self._hook_point].to(self._device)
            values = values[torch.from_numpy(hidden.token_mask)].float()
            if not values.isfinite().all():
                raise SaedbError(
                    f"The hidden states at {self._hook} have NaN or infinity. If the model runs "
                    f"in float16, pass {option('dtype', 'bfloat16')}."
                )
            states[torch.from_numpy(hidden.rows)] = values
            self._on_progress(hidden.rows.size)
        return states


class ShuffledBuffer:
    """Yields `step_count` batches of the hidden states of the windows `indices` of `corpus`.

    Each refill takes random windows, and yields their tokens in random order. An input that fits
    in the buffer runs through the model only once, however many epochs there are.
    """

    def __init__(
        self,
        corpus: WindowCorpus,
        indices: np.ndarray,
        *,
        hidden_size: int,
        batch_size: int,
        step_count: int,
        seed: int,
    ) -> None:
        self._corpus, self._indices, self._rng = corpus, indices, np.random.default_rng(seed)
        self._batch_size, self._budget = batch_size, step_count * batch_size
        self._capacity = max(BUFFER_BYTES // (4 * hidden_size), batch_size)
        input_tokens = int(corpus.token_counts[indices].sum())
        self._is_cached = input_tokens <= min(self._capacity, self._budget)
        self.model_tokens = input_tokens if self._is_cached else self._budget  # approximate

    def iter_batches(self, extractor: HiddenStateExtractor) -> Iterator[Tensor]:
        remaining_tokens, states = self._budget, None
        pending_indices = self._indices[:0]  # the rest of this epoch's windows
        while remaining_tokens:
            if states is None or not self._is_cached:
                if not len(pending_indices):
                    pending_indices = self._rng.permutation(self._indices)
                cumulative_tokens = self._corpus.token_counts[pending_indices].cumsum()
                size = np.searchsorted(cumulative_tokens, min(self._capacity, remaining_tokens))
                indices, pending_indices = np.split(pending_indices, [size + 1])
                del states  # frees the previous buffer before the next is allocated
                states = extractor.extract(self._corpus.read_windows(indices))
            batch_count = min(len(states), remaining_tokens) // self._batch_size
            order = torch.from_numpy(self._rng.permutation(len(states)))
            for rows in order.split(self._batch_size)[:batch_count]:
                yield states[rows]
            remaining_tokens -= batch_count * self._batch_size
