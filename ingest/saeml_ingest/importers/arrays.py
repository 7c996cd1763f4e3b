"""Implements `Store.append`, which stores precomputed activations.

Each row becomes a new sentence at the source's next line, unless the source has an equal row
without this SAE: the activations are then added to the first such sentence. The choice depends
only on earlier rows, so the result does not depend on how the rows are split into calls.
"""

import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, issparse, sparray, vstack

from saeml_ingest.inputs.read_options import RowData
from saeml_ingest.inputs.sentences import (
    Sentence,
    build_sentence_tables,
    parse_sentence,
    to_python_value,
)
from saeml_ingest.inputs.source_resolver import iter_memory_rows
from saeml_ingest.sources.legacy_digests import list_candidate_digests
from saeml_ingest.sources.source_names import strip_absolute_path
from saeml_ingest.sources.source_state import redact_digest, sort_column_sets
from saeml_schema.errors import SaedbError, format_error
from saeml_schema.format import id_ranges
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.format.row_identity import DIGEST_LENGTH, match_rows
from saeml_schema.format.table_schemas import KEY_COLUMN, NONCE_SEPARATOR
from saeml_schema.read.parquet_reader import read_rows
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.append import assign_new_ids, find_source_parts
from saeml_schema.write.batch import TOKEN_SCHEMA, Batch
from saeml_schema.write.writer import open_writer

if TYPE_CHECKING:
    import torch

Matrix: TypeAlias = "np.ndarray | sparray | torch.Tensor"
# [tokens, width], [sentences, tokens, width], or one [tokens, width] matrix per sentence.
Activations: TypeAlias = "Matrix | Iterable[Matrix | Sequence[Sequence[float]]]"

_KEY_CHUNK_ROWS = 16_384


def append_activations(
    root: Path,
    rows: RowData,
    activations: Activations,
    tokens: Iterable[Sequence[Any]] | None,
    source: str,
    sae_name: str,
    model_name: str,
    layer: int | None,
    hook: str,
    lossless: bool,
) -> int:
    source, sae_name, model_name = map(strip_absolute_path, (source, sae_name, model_name))
    sentences = []
    for row in iter_memory_rows([rows] if isinstance(rows, str) else rows):
        if (sentence := parse_sentence(row, source, None, {})) is None or not sentence.text:
            raise row.build_error("the text is empty.")
        sentences.append(sentence)
    if not sentences:
        return 0
    matrix, row_counts = _stack_activations(activations)
    lengths, token_table = _build_tokens(sentences, tokens, row_counts)
    fields = {"name": sae_name, "model": model_name, "hook": hook, "lossless": lossless}
    fields |= {"layer": to_python_value(layer), "width": int(matrix.shape[1])}
    try:
        sae = msgspec.convert(fields, Sae)
    except msgspec.ValidationError as error:
        raise SaedbError(f"Cannot store the SAE {sae_name}: {error}.") from None
    texts, spans = build_sentence_tables(sentences, [sentence.digest for sentence in sentences])
    batch = Batch(texts, spans, Model(model_name), lengths, token_table, [sae], {sae_name: matrix})
    if not np.isfinite(matrix.data).all():
        batch.build_storage_csr(sae)  # raises now, while `line` is the row number in this call

    # The transaction holds the commit lock, so two writers never assign the same line.
    with open_writer(root) as writer, writer.transaction() as transaction:
        ids = _find_reusable_ids(sae_name, transaction.base, sentences)
        lines = pa.array(transaction.base.get_last_line(source) + np.cumsum(ids < 0), pa.int64())
        # The line distinguishes duplicate rows, and the nonce equal rows of different stores.
        keys = pc.binary_join_element_wise(texts[KEY_COLUMN], lines.cast(pa.string()), "-")
        keys = pc.binary_join_element_wise(keys, os.urandom(6).hex(), NONCE_SEPARATOR)
        for column, values in ((KEY_COLUMN, keys), ("line", lines)):
            texts = texts.set_column(texts.column_names.index(column), column, values)
        ids = assign_new_ids(ids, transaction.manifest)
        transaction.append_batch(replace(batch, texts=texts), ids)
    return len(sentences)


def _stack_activations(activations: Any) -> tuple[csr_array, np.ndarray | None]:
    """Return one [tokens, width] matrix, and each sentence's row count if the shape implies it."""
    try:
        if getattr(activations, "ndim", None) == 2:
            return _to_csr(activations), None
        if getattr(activations, "ndim", None) == 3:
            return _to_csr(activations), np.full(activations.shape[0], activations.shape[1])
        arrays = [array if hasattr(array, "ndim") else np.asarray(array) for array in activations]
        for array in arrays:  # a batch dimension of size 1 is allowed
            if array.ndim < 2 or tuple(array.shape[:-2]) not in ((), (1,)):
                raise ValueError(f"got shape {tuple(array.shape)}")
        row_counts = np.array([array.shape[-2] for array in arrays])
        return vstack(list(map(_to_csr, arrays)), "csr"), row_counts
    except (ValueError, TypeError, IndexError) as error:
        expected = "Each sentence's activations must be [tokens, width], with one width"
        raise SaedbError(f"{expected}: {format_error(error)}.") from None


def _to_csr(values: Any) -> csr_array:
    """Convert a dense or sparse array to CSR, flattening all axes but the last."""
    if hasattr(values, "detach"):
        values = values.detach().to_dense().float().cpu().numpy()
    if issparse(values):
        return csr_array(values.reshape(-1, values.shape[-1]), dtype=np.float32)
    # SciPy converts through COO, which takes several times as long.
    elements, width = np.asarray(values, np.float32).ravel(), values.shape[-1]
    indices = np.flatnonzero(elements != 0)
    indptr = np.searchsorted(indices, np.arange(0, len(elements) + 1, max(width, 1)))
    return csr_array((elements[indices], indices % width, indptr), shape=(len(indptr) - 1, width))


def _build_tokens(
    sentences: list[Sentence], tokens: Iterable[Sequence[Any]] | None, row_counts: np.ndarray | None
) -> tuple[np.ndarray, pa.Table]:
    """Align `tokens` or create placeholders, and check them against the activation `row_counts`."""
    if tokens is not None:
        lengths, table = align_tokens([sentence.text for sentence in sentences], tokens)
    elif row_counts is None or any(sentence.spans for sentence in sentences):
        raise SaedbError("tokens= is required for a single 2-D activation matrix, or for segments.")
    else:  # placeholders have no ID, string or span
        lengths, zeros = row_counts, np.zeros(count := int(row_counts.sum()), np.int32)
        columns = [pa.nulls(count, pa.int32()), pa.repeat("", count), zeros, zeros, zeros != 0]
        table = pa.table(columns, schema=TOKEN_SCHEMA)
    if row_counts is not None and len(row_counts) != len(sentences):
        raise SaedbError(f"activations has {len(row_counts)} matrices, expected {len(sentences)}.")
    if row_counts is not None and (is_invalid := (row_counts != lengths) | (lengths == 0)).any():
        index = is_invalid.argmax()
        problem = f"{row_counts[index]} rows of activations for {lengths[index]} tokens"
        raise SaedbError(f"Row {index + 1} has {problem}, expected one per token and at least one.")
    return lengths, table


def align_tokens(texts: list[str], tokens: Iterable[Sequence[Any]]) -> tuple[np.ndarray, pa.Table]:
    """Return each text's token count, and a table of the tokens with their character spans.

    Explicit spans, and strings that concatenate to the text, are vectorized over the batch. Only
    the remaining texts are searched token by token.
    """
    token_lists = [row if isinstance(row, list | tuple) else list(row) for row in tokens]
    lengths = np.array([len(row) for row in token_lists], np.int64)
    if len(lengths) != len(texts):
        raise SaedbError(f"tokens has {len(lengths)} lists, expected one per text: {len(texts)}.")
    if not lengths.all():
        raise SaedbError(f"Row {lengths.argmin() + 1} has no tokens, expected at least one token.")
    table = _parse_tokens(list(chain.from_iterable(token_lists)))
    strings = table["token"].fill_null("").combine_chunks()
    is_special = np.asarray(table["special"].fill_null(False))
    has_span = np.asarray(table["start"].is_valid())
    offsets, rows = id_ranges.compute_offsets(lengths), np.repeat(np.arange(len(texts)), lengths)

    # First assume that the non-special tokens concatenate to the text.
    surface_forms = pc.if_else(is_special, "", strings)
    token_lengths = np.asarray(pc.utf8_length(surface_forms))
    character_offsets = id_ranges.compute_offsets(token_lengths)
    assumed_stops = character_offsets[1:] - character_offsets[offsets[rows]]
    stops = np.where(has_span, table["stop"].fill_null(-1), assumed_stops)
    starts = np.where(has_span, table["start"].fill_null(0), stops - token_lengths)

    joined = pc.binary_join(pa.LargeListArray.from_arrays(offsets, surface_forms), "").to_pylist()
    span_counts = np.add.reduceat(has_span, offsets[:-1], dtype=np.int64)
    for row in np.flatnonzero(span_counts < lengths).tolist():
        if not span_counts[row] and texts[row].startswith(joined[row]):
            continue
        # A token without a span must come next in the text, after any whitespace.
        text, cursor, first = texts[row], 0, int(offsets[row])
        for index, token in enumerate(surface_forms[first : offsets[row + 1]].to_pylist(), first):
            if has_span[index]:
                cursor = int(stops[index])
            elif (start := text.find(token, cursor)) >= 0 and not text[cursor:start].strip():
                starts[index] = start
                stops[index] = cursor = start + len(token)
            elif token.strip():
                raise SaedbError(
                    f"Row {row + 1}: the token {token!r} does not come next in the text. "
                    "Specify its start and stop, or mark it as special."
                )
            else:
                starts[index] = stops[index] = cursor

    text_lengths = np.array([len(text) for text in texts])[rows]
    if (is_invalid := (starts < 0) | (starts > stops) | (stops > text_lengths)).any():
        row, token = rows[is_invalid.argmax()], strings[is_invalid.argmax()].as_py()
        raise SaedbError(f"Row {row + 1}: the span of {token!r} is reversed or outside its text.")
    columns = [table["token_id"], strings, starts, stops, is_special]
    return lengths, pa.table(columns, schema=TOKEN_SCHEMA)


def _parse_tokens(tokens: list[Any]) -> pa.Table:
    types, struct = set(map(type, tokens)), pa.struct(TOKEN_SCHEMA)
    try:
        if types == {str}:
            nulls = {field.name: pa.nulls(len(tokens), field.type) for field in TOKEN_SCHEMA}
            return pa.table(nulls | {"token": pa.array(tokens, pa.string())})
        if types == {dict}:
            with suppress(pa.ArrowException):  # such as a token ID that is a torch scalar
                return pa.Table.from_struct_array(pa.array(tokens, struct))
        return pa.Table.from_struct_array(pa.array(list(map(_parse_token, tokens)), struct))
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise SaedbError(
            "A token must be a string, or a dictionary with any of token, token_id, start, stop "
            f"and special: {format_error(error)}."
        ) from None


def _parse_token(token: Any) -> tuple[Any, ...]:
    if not isinstance(token, Mapping):
        return None, str(token), None, None, False
    values = map(token.get, ("token_id", "start", "stop"))
    token_id, start, stop = (None if value is None else operator.index(value) for value in values)
    return token_id, str(token.get("token", "")), start, stop, bool(token.get("special"))


def _find_reusable_ids(sae_name: str, snapshot: Snapshot, sentences: list[Sentence]) -> np.ndarray:
    """Return, for each row, the ID of the first equal stored sentence without the SAE, or -1."""
    ids, manifest = np.full(len(sentences), -1), snapshot.manifest
    if (shards := manifest.get_shards(sae_name)).n_sentences == manifest.texts.n_sentences:
        return ids
    missing_ranges = id_ranges.subtract_bounds(manifest.texts.get_bounds(), shards.get_bounds())
    redacted_suffixes = set[str]()  # the `~COLUMNS` of the scanned keys

    def match_digests(input_rows: list[tuple[str, int]]) -> None:
        input_digests = pa.array({digest for digest, _ in input_rows}, pa.string())

        def scan_stored_rows() -> Iterator[tuple[str, int]]:
            for chunk_ids, digests in _iter_stored_digests(snapshot, source, missing_ranges):
                suffixes = pc.utf8_slice_codeunits(digests, DIGEST_LENGTH).unique()
                redacted_suffixes.update(suffixes.to_pylist())
                mask = np.asarray(pc.is_in(digests, input_digests)) & ~np.isin(chunk_ids, ids)
                yield from zip(digests.filter(mask).to_pylist(), chunk_ids[mask], strict=True)

        matches = match_rows(input_rows, scan_stored_rows())  # stops once every row has matched
        ids[list(matches)] = list(matches.values())

    source, candidates = sentences[0].source, enumerate(map(list_candidate_digests, sentences))
    match_digests([(digest, index) for index, digests in candidates for digest in digests])
    unmatched_indices = np.flatnonzero(ids < 0).tolist()
    if redacted_rows := [
        (redact_digest(sentences[index], columns), index)
        for columns in sort_column_sets(redacted_suffixes)
        for index in unmatched_indices
    ]:
        match_digests(sorted(redacted_rows, key=operator.itemgetter(1)))
    return ids


def _iter_stored_digests(
    snapshot: Snapshot, source: str, id_bounds: np.ndarray
) -> Iterator[tuple[np.ndarray, pa.ChunkedArray]]:
    """Yield chunks of the IDs in `id_bounds` that may be from `source`, with their digests."""
    for part in find_source_parts(snapshot, [source], id_bounds):
        part_ids = id_ranges.to_ids([part])
        part_ids = part_ids[id_ranges.is_in_bounds(id_bounds, part_ids)]
        for start in range(0, len(part_ids), _KEY_CHUNK_ROWS):
            chunk_ids = part_ids[start : start + _KEY_CHUNK_ROWS]
            keys = read_rows(snapshot, part.file, chunk_ids, ["sentence", KEY_COLUMN])[KEY_COLUMN]
            yield chunk_ids, pc.list_element(pc.split_pattern(keys, "-", max_splits=1), 0)
