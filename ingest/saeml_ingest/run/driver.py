"""The ingest loop: submits chunks to an executor, and commits the staged files in input order."""

from collections import deque
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, Self

import numpy as np

from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.run.chunking import (
    PrefetchTokenizer,
    compute_chunk_tokens,
    compute_context_lengths,
    iter_chunks,
)
from saeml_ingest.run.config import CalibrationSample, EncoderInfo, IngestSummary
from saeml_ingest.run.executor import Executor, LocalExecutor
from saeml_ingest.sources.source_diff import KeyedSentence
from saeml_schema.errors import SaedbError
from saeml_schema.progress import create_progress_bar
from saeml_schema.write.append import AppendPlan, PreparedAppend, StagedParts
from saeml_schema.write.batch import Batch
from saeml_schema.write.writer import Writer

_MAX_UNCOMMITTED_BATCHES = 64


class _PendingAppend(NamedTuple):
    batch: Batch
    plan: Future[AppendPlan]
    staged: Future[StagedParts]


class _BackgroundCommitter:
    """Group commit in a background thread.

    Batches finish staging in any order, but their sentence IDs were assigned in input order. The
    thread waits for the oldest batch, then commits it with the consecutive batches that are also
    staged. With `defer_commit`, it adds the batches to `deferred_appends` instead.
    """

    def __init__(self, writer: Writer, defer_commit: bool) -> None:
        self._writer, self._defer_commit = writer, defer_commit
        self.deferred_appends: list[PreparedAppend] = []
        self.activation_count = 0
        self._queue: deque[_PendingAppend] = deque()
        self._staging: set[Future[StagedParts]] = set()
        self._thread = ThreadPoolExecutor(1)
        self._commits: deque[Future[None]] = deque()
        self._stop_signal: Future[Any] = Future()

    def enqueue(self, pending: _PendingAppend) -> None:
        self._queue.append(pending)
        self._staging.add(pending.staged)
        self._commits.append(self._thread.submit(self._commit_staged_batches))

    def wait_for_capacity(self, max_pending: int) -> None:
        """Block until fewer than `max_pending` batches are staging. Reraise a commit's error."""
        while len(self._staging) >= max_pending:
            self._staging = wait(self._staging, return_when=FIRST_COMPLETED).not_done
        commits = self._commits
        while commits and (commits[0].done() or len(commits) > _MAX_UNCOMMITTED_BATCHES):
            commits.popleft().result()

    def _commit_staged_batches(self) -> None:
        if not self._queue or self._stop_signal.done():
            return
        try:
            wait([self._queue[0].staged, self._stop_signal], return_when=FIRST_COMPLETED)
            appends: list[PreparedAppend] = []
            while self._queue and self._queue[0].staged.done():
                if appends and self._queue[0].staged.exception():
                    break
                batch, plan, staged = self._queue.popleft()
                appends.append(PreparedAppend(batch, plan.result(), staged.result()))
            if self._defer_commit:
                self.deferred_appends += appends
                staged_parts = [append.staged for append in appends]
            else:
                staged_parts = self._writer.commit_appends(appends) if appends else []
            shards = [shard for parts in staged_parts for shard in parts.shards]
            self.activation_count += sum(shard.n_activations for shard in shards)
        except BaseException:
            self._stop()  # committing a later batch would leave a gap in the sentence IDs
            raise

    def _stop(self) -> None:
        with suppress(InvalidStateError):
            self._stop_signal.set_result(None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        try:
            # A `SaedbError` reports an invalid row, so the batches before it are still committed.
            while self._commits and (error_type is None or issubclass(error_type, SaedbError)):
                self._commits.popleft().result()
        finally:
            self._stop()
            self._thread.shutdown()


def _scale_out(
    executor: LocalExecutor, total_tokens: int, sample: CalibrationSample, cleanup: ExitStack
) -> Executor:
    """Return a Dask executor with one worker per free GPU for a long run, else `executor`."""
    config = executor.encoder.config
    if not (config.is_loadable_by_name and find_spec("distributed")):
        return executor
    if len(gpu_indices := executor.encoder.select_worker_gpus(total_tokens)) < 2:
        return executor
    from saeml_ingest.run.dask_executor import DaskExecutor

    executor.unload()
    return DaskExecutor(config, sample, cleanup, len(gpu_indices), None, gpu_indices)


def encode_and_commit(
    writer: Writer,
    row_batches: Iterable[list[KeyedSentence]],
    executor: Executor,
    info: EncoderInfo,
    summary: IngestSummary,
    progress: bool | None,
    sample: CalibrationSample,
    total_characters: int | None,
    defer_commit: bool,
) -> list[PreparedAppend]:
    """Encode and commit the rows that the store is missing. `row_batches` is read lazily.

    `total_characters` is the input's size, if known. With `defer_commit`, the staged batches are
    returned in input order for the caller to commit.
    """
    sample_characters = sum(len(s) if isinstance(s, str) else s.character_count for s in sample)
    tokens_per_character = len(info.tokenizer(sample).table) / max(sample_characters, 1)
    consumed_characters = 0  # skipped or submitted

    def estimate_total_tokens() -> int | None:
        if total_characters is None:
            return None
        remaining_characters = max(total_characters - consumed_characters, 0)
        return summary.tokens + int(remaining_characters * tokens_per_character)

    def on_skip(rows: list[KeyedSentence]) -> None:
        nonlocal consumed_characters
        summary.already_stored += len(rows)
        consumed_characters += sum(row.sentence.character_count for row in rows)

    chunk_tokens = compute_chunk_tokens(info)
    if executor.worker_count > 1 and (total_tokens := estimate_total_tokens()):
        # Give each worker about two chunks of a short input, but no chunk under 256 tokens.
        chunk_tokens = min(chunk_tokens, max(total_tokens // (2 * executor.worker_count), 256))
    with (
        ExitStack() as cleanup,
        create_progress_bar(progress, " tokens") as bar,
        # Planning an append blocks on the commit lock, which must not stall the device.
        ThreadPoolExecutor(1) as planner,
        _BackgroundCommitter(writer, defer_commit) as committer,
    ):
        tokenizer = PrefetchTokenizer(info.tokenizer.tokenize_sentences, cleanup)
        manifest = writer.initial_snapshot.manifest
        chunks = iter_chunks(row_batches, info, manifest, tokenizer, chunk_tokens, on_skip)
        for batch, sentence_ids in chunks:
            consumed_characters += sum(map(len, batch.texts["text"].to_pylist()))
            summary.sentences += len(batch.lengths)
            summary.tokens += len(batch.tokens)
            contexts = np.min([compute_context_lengths(batch, sae) for sae in batch.saes], axis=0)
            summary.windowed += int((contexts < batch.lengths).sum())
            bar.total = estimate_total_tokens()

            # For an input of unknown size, the tokens submitted so far are a lower bound.
            total_tokens = bar.total or summary.tokens
            if total_tokens >= get_device_profile(info.device_type).subprocess_min_tokens:
                tokenizer.start_subprocesses()
            if isinstance(executor, LocalExecutor):
                executor = _scale_out(executor, total_tokens, sample, cleanup)
            executor.tune(total_tokens)

            committer.wait_for_capacity(executor.max_pending_batches)
            plan = planner.submit(writer.plan_append, batch, sentence_ids)
            staged = executor.submit(writer.staging_directory, batch, plan, bar.update)
            committer.enqueue(_PendingAppend(batch, plan, staged))
    summary.activations += committer.activation_count
    return committer.deferred_appends
