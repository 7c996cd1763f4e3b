"""Keeps one model's tokens in memory as integer codes, for the queries about a single feature.

The index gives a feature's rows quickly, but their strings and their densities' denominators need
every token. Scanning those in SQL dominates a feature's page on a large store.
"""

from dataclasses import dataclass

import numpy as np

from saeml_query.engine.query_context import QueryContext
from saeml_schema.database import quote_literal
from saeml_schema.format.manifest_schema import Sae, TokenPart
from saeml_schema.memory import get_tile_bytes
from saeml_schema.read.snapshot import Snapshot

MIN_CACHED_TOKENS = 500_000  # below this, SQL is faster than importing pyarrow
_MAX_BYTES = 2**29
_PEAK_BYTES_PER_TOKEN = 40  # while loading or counting; 4 are kept
_cache: dict[tuple[str, ...], "CachedTokens"] = {}  # one entry, by the hashes of its files


@dataclass(frozen=True)
class CachedTokens:
    """The tokens, in their files' order of sentence and position.

    A run is a range of tokens that have one sentence and one segment.
    """

    codes: np.ndarray  # per token, an index into `vocabulary`
    vocabulary: np.ndarray
    run_sentences: np.ndarray
    run_segments: np.ndarray  # indices into `segments`
    run_lengths: np.ndarray
    segments: list[str]
    sentence_ids: np.ndarray  # sorted
    sentence_offsets: np.ndarray  # the index in `codes` of each sentence's first token

    def select_sentence_counts(self, context: QueryContext, sorted_ids: np.ndarray) -> str:
        """Select (sentence, segment, weight), whose weights add up to the token counts."""
        mask = np.isin(self.run_sentences, sorted_ids)
        columns = {"sentence": self.run_sentences[mask], "weight": self.run_lengths[mask]}
        return self._select_counts(context, columns, self.run_segments[mask])

    def select_token_counts(
        self, context: QueryContext, sorted_ids: np.ndarray, index_rows: str
    ) -> tuple[str, str]:
        """Select `index_rows` with their `token`, and (token, segment, weight) for those tokens."""
        rows = context.fetch_arrays(f"SELECT sentence, position FROM {index_rows}")
        offsets = self.sentence_offsets[np.searchsorted(self.sentence_ids, rows["sentence"])]
        rows["code"] = self.codes[offsets + rows["position"]]
        codes = np.flatnonzero(np.bincount(rows["code"]))
        strings = {"code": codes, "token": self.vocabulary[codes]}
        vocabulary = context.register_arrays("vocabulary", strings, "the active tokens' strings")
        is_selected, counts = np.isin(self.run_sentences, sorted_ids), []
        for segment in range(len(self.segments)):
            mask = np.repeat(is_selected & (self.run_segments == segment), self.run_lengths)
            counts.append(np.bincount(self.codes[mask], minlength=len(self.vocabulary))[codes])
        columns = {"code": np.tile(codes, len(counts)), "weight": np.concatenate(counts)}
        totals = self._select_counts(context, columns, np.arange(len(counts)).repeat(len(codes)))
        active = context.register_arrays("active_tokens", rows, "the token of each index row")
        active += f" JOIN {index_rows} USING (sentence, position)"
        join = f"JOIN {vocabulary} USING (code)"
        return f"(FROM {active} {join})", f"(FROM {totals} {join})"

    def _select_counts(
        self, context: QueryContext, columns: dict[str, np.ndarray], segment_codes: np.ndarray
    ) -> str:
        columns = columns | {"segment": segment_codes}
        table = context.register_arrays("token_counts", columns, "counts of the table tokens")
        names = ", ".join(map(quote_literal, self.segments))
        return f"(SELECT * REPLACE ([{names}][segment + 1] AS segment) FROM {table})"


def load_cached_tokens(snapshot: Snapshot, sae: Sae, sentence_count: int) -> CachedTokens | None:
    """Return the tokens of the SAE's model, or None if SQL suits `sentence_count` sentences."""
    tree = snapshot.manifest.get_token_parts(sae.model)
    is_small = tree.n_tokens * sentence_count < MIN_CACHED_TOKENS * tree.n_sentences
    if is_small or tree.n_tokens * _PEAK_BYTES_PER_TOKEN > get_tile_bytes(_MAX_BYTES):
        return None
    parts = list(tree)
    if not (tokens := _cache.get(key := tuple(part.file.sha256 for part in parts))):
        _cache.clear()
        tokens = _cache[key] = _read_tokens(snapshot, parts)
    return tokens


def _read_tokens(snapshot: Snapshot, parts: list[TokenPart]) -> CachedTokens:
    import pyarrow as pa

    from saeml_query.engine.tasks import map_in_threads
    from saeml_schema.read.parquet_reader import open_parquet

    def read_part(part: TokenPart) -> pa.Table:
        with open_parquet(snapshot, part.file, ["token", "segment"]) as parquet:
            return parquet.read(["sentence", "token", "segment"], use_threads=False)

    table = pa.concat_tables(map_in_threads(read_part, parts)).unify_dictionaries()
    tokens, segments = (table[name].combine_chunks() for name in ("token", "segment"))
    vocabulary = np.array([*tokens.dictionary.to_pylist(), None], object)
    codes = np.from_dlpack(tokens.indices.fill_null(len(vocabulary) - 1))
    sentences = np.from_dlpack(table["sentence"].combine_chunks())
    segment_codes = np.from_dlpack(segments.indices)
    is_new = (sentences[1:] != sentences[:-1]) | (segment_codes[1:] != segment_codes[:-1])
    starts = np.flatnonzero(np.concatenate([[True], is_new]))
    sentence_ids, first_runs = np.unique(sentences[starts], return_index=True)
    return CachedTokens(
        codes,
        vocabulary,
        sentences[starts],
        segment_codes[starts],
        np.diff(starts, append=len(codes)),
        segments.dictionary.to_pylist(),
        sentence_ids,
        starts[first_runs],
    )
