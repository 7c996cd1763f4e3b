"""Streams chunks of activations into a shard, and writes its inverted index and statistics."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from saeml_schema.format.checksums import create_file_entry, create_unique_path
from saeml_schema.format.csr_block import CsrBlock, get_index_dtype
from saeml_schema.format.id_ranges import encode_ranges
from saeml_schema.format.manifest_schema import Sae, Shard
from saeml_schema.format.zarr_codec import ZarrArrayWriter, write_zarr_group
from saeml_schema.read.parquet_reader import is_special, read_row_segments
from saeml_schema.read.shard_reader import iter_sorted_blocks
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.index_builder import INDEX_SCHEMA, IndexBuilder
from saeml_schema.write.parquet_writer import INDEX_ENCODINGS, STATS_ENCODINGS, write_parquet

if TYPE_CHECKING:
    from scipy.sparse import csc_array


class ShardChunk(NamedTuple):
    block: CsrBlock
    segments: pa.DictionaryArray  # the segment name of each token
    activations_csc: "csc_array | None" = None


def read_shard_chunks(
    snapshot: Snapshot, shards: list[Shard], sorted_ids: np.ndarray | None = None
) -> Iterator[ShardChunk]:
    """Yield the sentences of one SAE's `shards`, or only those in `sorted_ids`, in ID order."""
    for block in iter_sorted_blocks(snapshot, shards, sorted_ids):
        yield ShardChunk(block, read_row_segments(snapshot, shards[0].sae, block))


def write_shard(
    directory: Path, sae: Sae, chunks: Iterable[ShardChunk], build_index: bool = True
) -> Shard:
    """Write `chunks`, which must be in sentence ID order. A pack's shards have no index."""
    path = create_unique_path(directory, "shards", "zarr", sae.name)
    write_zarr_group(path, {"width": sae.width})
    dtypes = {"sentences": "<i8", "lengths": "<i4", "indptr": "<i4", "data": "<f4"}
    dtypes["indices"] = get_index_dtype(sae.width)
    arrays = {name: ZarrArrayWriter(path / name, dtype) for name, dtype in dtypes.items()}
    arrays["indptr"].append(np.zeros(1))
    builder, ids, min_values = IndexBuilder(directory), [], []
    n_special = n_non_special_activations = 0
    for chunk in chunks:
        block = chunk.block
        arrays["indptr"].append(block.indptr[1:] + arrays["data"].size)
        arrays["sentences"].append(block.sentences)
        arrays["lengths"].append(block.lengths)
        arrays["indices"].append(block.indices)
        arrays["data"].append(block.data)
        ids.append(block.sentences)
        special_mask = is_special(chunk.segments)
        n_special += int(special_mask.sum())
        n_non_special_activations += int(np.diff(block.indptr)[~special_mask].sum())
        if len(block.data):
            min_values.append(float(block.data.min()))
        if build_index:
            builder.add_block(*chunk)
    for array in arrays.values():
        array.finish()
    files = sorted(filter(Path.is_file, path.rglob("*")))
    shard = Shard(
        sae=sae.name,
        ranges_json=encode_ranges(np.concatenate(ids)),
        n_tokens=arrays["indptr"].size - 1,
        n_special=n_special,
        n_activations=arrays["data"].size,
        path=path.relative_to(directory).as_posix(),
        files=[create_file_entry(directory, file) for file in files],
        n_non_special_activations=n_non_special_activations,
        min_value=min(min_values, default=None),
    )
    return _write_index(directory, shard, builder) if build_index else shard


def load_index_builder(
    snapshot: Snapshot, shard: Shard, spill_directory: Path | None = None
) -> IndexBuilder:
    builder = IndexBuilder(spill_directory)
    for chunk in read_shard_chunks(snapshot, [shard]):
        builder.add_block(*chunk)
    return builder


def rebuild_index(directory: Path, snapshot: Snapshot, shard: Shard) -> Shard:
    """Return `shard` with an index and statistics recomputed from its activations and tokens."""
    return _write_index(directory, shard, load_index_builder(snapshot, shard, directory))


def _write_index(directory: Path, shard: Shard, builder: IndexBuilder) -> Shard:
    rows = builder.iter_tables()
    index = write_parquet(directory, "index", rows, INDEX_ENCODINGS, shard.sae, schema=INDEX_SCHEMA)
    stats = write_parquet(directory, "stats", builder.get_statistics(), STATS_ENCODINGS, shard.sae)
    return msgspec.structs.replace(shard, index=index, stats=stats)
