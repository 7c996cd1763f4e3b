"""Tokenizes the input rows that the store is missing, and groups them into chunks.

Rows are grouped by the set of SAEs that they are missing, so that adding a layer to a store runs
only that layer's SAE. A group is emitted as one chunk when it reaches the target token count.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Generic, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from saeml_ingest.inputs.sentences import Sentence, build_sentence_tables
from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.run.config import EncoderInfo
from saeml_ingest.run.subprocess_pool import SubprocessPool
from saeml_ingest.sources.source_diff import KeyedSentence
from saeml_schema.cpu import count_available_cores
from saeml_schema.errors import SaedbError, option
from saeml_schema.format import csr_block, id_ranges
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.read.snapshot import Snapshot, has_long_prompts
from saeml_schema.write.batch import Batch

if TYPE_CHECKING:
    from saeml_ingest.model.tokenizer import TokenizedBatch

# The time that a crash can lose on a slow device. Chunk sizes derive from nominal rates, not from
# measured time, so that the chunks and the stored bits are deterministic.
_CHUNK_SECONDS = 45
_MAX_CHUNK_TOKENS = 500_000
_MAX_CHUNK_ACTIVATIONS = 64_000_000  # summed over SAEs, because a chunk is held in memory
_PREFETCH_BATCHES = 16  # slightly more than one chunk on a GPU

KeyT = TypeVar("KeyT")
ResultT = TypeVar("ResultT")
MissingMask = tuple[bool, ...]  # per SAE of the run: whether a row has no stored activations


@dataclass
class _PartialChunk:
    rows: list[KeyedSentence] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    tokens: list[pa.Table] = field(default_factory=list)
    token_count: int = 0


class PrefetchTokenizer(Generic[ResultT]):
    """Calls `tokenize` on demand or, after `start_subprocesses`, ahead of the consumer."""

    def __init__(self, tokenize: Callable[[list[Sentence]], ResultT], cleanup: ExitStack) -> None:
        self._tokenize, self._cleanup = tokenize, cleanup
        self._pool: SubprocessPool[ResultT] | None = None

    def start_subprocesses(self) -> None:
        if not self._pool:
            worker_count = min(1 + count_available_cores() // 8, 4)
            self._pool = SubprocessPool(self._tokenize, worker_count, self._cleanup)

    def __call__(
        self, batches: Iterable[tuple[KeyT, list[Sentence]]]
    ) -> Iterator[tuple[KeyT, ResultT | None]]:
        """Yield `(key, tokenize(sentences))` in input order, with None for an empty batch."""
        pending: deque[tuple[KeyT, Callable[[], ResultT | None]]] = deque()
        for key, sentences in batches:
            pool = self._pool if self._pool and self._pool.is_ready else None
            if not sentences:
                pending.append((key, lambda: None))
            elif pool:
                pending.append((key, pool.submit(sentences).result))
            else:
                pending.append((key, partial(self._tokenize, sentences)))
            if len(pending) > (_PREFETCH_BATCHES if pool else 0):
                key, get_result = pending.popleft()
                yield key, get_result()
        for key, get_result in pending:
            yield key, get_result()


def compute_chunk_tokens(info: EncoderInfo) -> int:
    """Return the largest chunk size within the limits on time, shard size and memory."""
    profile = get_device_profile(info.device_type)
    l0s = [max(sae.l0 or 64, 1) for sae in info.saes]  # 64 if calibration measured no L0
    by_time = _CHUNK_SECONDS * profile.flops_per_second / info.flops_per_token
    by_shard = min(profile.shard_activations, csr_block.TARGET_SHARD_ACTIVATIONS) / max(l0s)
    return max(int(min(by_time, by_shard, _MAX_CHUNK_ACTIVATIONS / sum(l0s), _MAX_CHUNK_TOKENS)), 1)


def iter_chunks(
    row_batches: Iterable[list[KeyedSentence]],
    info: EncoderInfo,
    manifest: Manifest,
    tokenizer: "PrefetchTokenizer[tuple[list[Sentence], TokenizedBatch]]",
    chunk_tokens: int,
    on_skip: Callable[[list[KeyedSentence]], None],
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yield batches of about `chunk_tokens` tokens, each with its sentence IDs.

    The IDs assume that there is no concurrent writer. `on_skip` receives the fully stored rows.
    """
    next_id = manifest.next_sentence
    chunks: dict[MissingMask, _PartialChunk] = {}

    def flush(missing: MissingMask) -> tuple[Batch, np.ndarray]:
        nonlocal next_id
        chunk = chunks.pop(missing)
        ids = _get_stored_ids(chunk.rows)
        new_indices = np.flatnonzero(ids < 0)
        ids[new_indices] = next_id + np.arange(len(new_indices))
        next_id += len(new_indices)
        keys = [row.key for row in chunk.rows]
        texts, spans = build_sentence_tables([row.sentence for row in chunk.rows], keys)
        saes = list(compress(info.saes, missing))
        tokens = pa.concat_tables(chunk.tokens).combine_chunks()
        return Batch(texts, spans, info.model, np.array(chunk.lengths), tokens, saes), ids

    groups = _group_by_missing_saes(row_batches, info, manifest)
    for (missing, rows), tokenized in tokenizer(groups):
        if tokenized is None:  # no SAE is missing
            on_skip(rows)
            continue
        sentences, (lengths, tokens) = tokenized
        rows = [row._replace(sentence=new) for row, new in zip(rows, sentences, strict=True)]
        offsets, start = id_ranges.compute_offsets(lengths), 0
        while start < len(rows):
            chunk = chunks.setdefault(missing, _PartialChunk())
            end_offset = offsets[start] + chunk_tokens - chunk.token_count
            stop = min(int(np.searchsorted(offsets, end_offset)), len(rows))
            token_count = int(offsets[stop] - offsets[start])
            chunk.rows += rows[start:stop]
            chunk.lengths += lengths[start:stop].tolist()
            chunk.tokens.append(tokens.slice(offsets[start], token_count))
            chunk.token_count += token_count
            start = stop
            if chunk.token_count >= chunk_tokens:
                yield flush(missing)
    yield from map(flush, list(chunks))


def _group_by_missing_saes(
    row_batches: Iterable[list[KeyedSentence]], info: EncoderInfo, manifest: Manifest
) -> Iterator[tuple[tuple[MissingMask, list[KeyedSentence]], list[Sentence]]]:
    """Yield `((mask, rows), sentences to tokenize)` for each distinct mask in each row batch."""
    stored_bounds = [manifest.get_shards(sae.name).get_bounds() for sae in info.saes]
    for row_batch in filter(None, row_batches):
        ids = _get_stored_ids(row_batch)
        masks = np.column_stack([~id_ranges.is_in_bounds(bounds, ids) for bounds in stored_bounds])
        for mask in np.unique(masks, axis=0):
            rows = list(compress(row_batch, (masks == mask).all(1)))
            yield (tuple(mask.tolist()), rows), [row.sentence for row in rows] if mask.any() else []


def _get_stored_ids(rows: list[KeyedSentence]) -> np.ndarray:
    return np.array([-1 if row.stored_id is None else row.stored_id for row in rows])


def compute_context_lengths(batch: Batch, sae: Sae) -> np.ndarray:
    """Return each text's window length, which is at most the text's token count.

    Plain text is split at `sae.context`, as in training. A chat's turns and a text's segments refer
    to each other, so such texts use `sae.whole_context`: the model's maximum length, or None if
    the user set `context` or the store already holds such texts in windows.
    """
    contexts = np.full(len(batch.lengths), sae.context)
    if sae.whole_context:
        indices = slice(None) if batch.model.chat_template else batch.spans["sentence"].to_numpy()
        contexts[indices] = sae.whole_context
    return np.minimum(contexts, batch.lengths)


def reconcile_whole_context(snapshot: Snapshot, sae: Sae) -> Sae:
    """Return `sae` with the `whole_context` of the store's long chats and segmented texts."""
    stored = snapshot.manifest.saes.get(sae.name, sae)
    if stored.whole_context == sae.whole_context or not has_long_prompts(snapshot, stored):
        return sae
    if sae.whole_context is None and stored.whole_context != stored.context:
        raise SaedbError(
            f"The store encoded chats and segmented texts without windows for {sae.name}, and this "
            f"run would split them. Leave out {option('context')}, or use another store."
        )
    return msgspec.structs.replace(sae, whole_context=stored.whole_context)
