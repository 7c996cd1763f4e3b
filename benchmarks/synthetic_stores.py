"""Builds large stores of random words and activations, with no Python loop over the sentences."""

import shutil
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import saeml
from saeml_schema.format.id_ranges import compute_offsets
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.format.spans import SPAN_SCHEMA
from saeml_schema.format.table_schemas import KEY_COLUMN
from saeml_schema.write.batch import TOKEN_SCHEMA, Batch
from saeml_schema.write.writer import open_writer

_VOCABULARY = pa.array([f" w{index:04}" for index in range(10_000)])
_TOKEN_CHARS = 6


@contextmanager
def create_staged_store(path):
    """Yield a new store, which is renamed to `path` on success, so a cached store is complete."""
    shutil.rmtree(staging_path := path.with_suffix(".unfinished"), ignore_errors=True)
    yield saeml.create(staging_path)
    staging_path.rename(path)


def build_batch(ids, lengths, columns, matrices, rng, with_segments=False):
    """Return sentences of `lengths` tokens, with the user `columns` and a matrix per SAE name.

    With `with_segments`, each text's first token is its instruction, and its last is its heading.
    """
    offsets, count = compute_offsets(lengths), len(ids)
    token_ids = rng.integers(len(_VOCABULARY), size=offsets[-1], dtype=np.int32)
    words = _VOCABULARY.take(token_ids)
    starts = _TOKEN_CHARS * (np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths))
    arrays = [token_ids, words, starts, starts + _TOKEN_CHARS, np.zeros(len(words), bool)]
    texts = {
        KEY_COLUMN: pa.array(ids).cast(pa.string()),
        "text": pc.binary_join(pa.LargeListArray.from_arrays(offsets, words), ""),
        "language": pa.repeat("en", count),
        "script": pa.repeat("Latn", count),
        "source": pa.repeat("synthetic", count),
        "line": ids + 1,
    }
    spans = SPAN_SCHEMA.empty_table()
    if with_segments:
        span_starts = np.column_stack([starts[offsets[:-1]], starts[offsets[1:] - 1]]).ravel()
        span_columns = {
            "sentence": np.arange(count).repeat(2),
            "segment": pa.array(["instruction", "heading"]).take(np.tile([0, 1], count)),
            "start": span_starts,
            "stop": span_starts + _TOKEN_CHARS,
        }
        spans = pa.table(span_columns, schema=SPAN_SCHEMA)
    saes = [
        Sae(name=name, model="model", hook="", layer=layer, width=matrix.shape[1])
        for layer, (name, matrix) in enumerate(matrices.items())
    ]
    tokens = pa.table(arrays, schema=TOKEN_SCHEMA)
    return Batch(pa.table(texts | columns), spans, Model("model"), lengths, tokens, saes, matrices)


def append_batches(store, batches):
    """Append `batches` in one session, so that the summaries are built once."""
    with open_writer(store.path) as writer:
        for batch in batches:
            with writer.transaction() as transaction:
                transaction.append_batch(batch, batch.texts["line"].to_numpy() - 1)
    store.refresh()
