"""Reads and writes one-dimensional Zarr v3 arrays, with the one codec pipeline the format allows.

An array is one file in the layout of Zarr's sharding codec: compressed chunks, then a chunk index
of (offset, length) pairs. Each chunk, and the index, ends with its CRC32C. Doing the I/O directly
allows streaming. The zarr library would also read a missing chunk as zeros, and let untrusted
metadata select the codecs that run.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from saeml_schema.errors import DamagedStoreError
from saeml_schema.format.checksums import CRC32C_BYTES, compute_crc32c

ZARR_CHUNK_SIZE = 2**17  # in elements; chunks a quarter of this size would take 15% more space
_BLOSC_BLOCK_BYTES = 2**19
_INDEX_ENTRY_BYTES = 16  # two uint64: the offset and the length of a chunk
_LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}

RangeReader = Callable[[int, int], bytes]  # (start, stop) -> bytes


def write_zarr_group(path: Path, attributes: dict[str, int]) -> None:
    _write_metadata(path, {"node_type": "group", "attributes": attributes})


def _write_metadata(path: Path, metadata: dict[str, Any]) -> None:
    path.mkdir(exist_ok=True)
    (path / "zarr.json").write_text(json.dumps({"zarr_format": 3, **metadata}))


def _get_chunk_size_and_count(array_size: int) -> tuple[int, int]:
    return min(max(array_size, 1), ZARR_CHUNK_SIZE), max(-(-array_size // ZARR_CHUNK_SIZE), 1)


class ZarrArrayWriter:
    """A streaming writer. The array is valid only after `finish`."""

    def __init__(self, path: Path, dtype: str) -> None:
        self._path = path
        self._buffer = np.empty(0, dtype)  # an incomplete chunk
        self._compressed_sizes: list[int] = []
        self.size = 0  # the number of appended elements

    def append(self, values: np.ndarray) -> None:
        self.size += len(values)
        values = np.ascontiguousarray(values, self._buffer.dtype)
        values = np.concatenate([self._buffer, values]) if len(self._buffer) else values
        if aligned_size := len(values) // ZARR_CHUNK_SIZE * ZARR_CHUNK_SIZE:
            self._write_chunks(values[:aligned_size].reshape(-1, ZARR_CHUNK_SIZE))
        self._buffer = values[aligned_size:].copy()

    def finish(self) -> None:
        chunk_size, chunk_count = _get_chunk_size_and_count(self.size)
        if len(self._buffer):
            self._write_chunks(np.pad(self._buffer, (0, chunk_size - len(self._buffer)))[None])
        if self.size:
            sizes = np.array(self._compressed_sizes)
            chunk_index = np.column_stack([sizes.cumsum() - sizes, sizes]).astype("<u8").tobytes()
            with (self._path / "c" / "0").open("ab") as file:
                file.write(chunk_index + compute_crc32c(chunk_index))
        _write_metadata(self._path, self._build_metadata(chunk_size, chunk_size * chunk_count))

    def _write_chunks(self, chunks: np.ndarray) -> None:
        from numcodecs import blosc

        (self._path / "c").mkdir(parents=True, exist_ok=True)
        with (self._path / "c" / "0").open("ab") as file:
            for chunk in chunks:
                data = blosc.compress(chunk, b"zstd", 1, blosc.SHUFFLE, _BLOSC_BLOCK_BYTES)
                self._compressed_sizes.append(file.write(data) + file.write(compute_crc32c(data)))

    def _build_metadata(self, chunk_size: int, padded_size: int) -> dict[str, Any]:
        blosc = {"cname": "zstd", "clevel": 1, "shuffle": "shuffle"}
        blosc |= {"blocksize": _BLOSC_BLOCK_BYTES, "typesize": self._buffer.itemsize}
        crc32c = {"name": "crc32c"}
        sharding = {
            "chunk_shape": [chunk_size],
            "codecs": [_LITTLE_ENDIAN, {"name": "blosc", "configuration": blosc}, crc32c],
            "index_codecs": [_LITTLE_ENDIAN, crc32c],
            "index_location": "end",
        }
        return {
            "node_type": "array",
            "shape": [self.size],
            "data_type": self._buffer.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [padded_size]}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": 0,
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
        }


def read_zarr_array(
    read: RangeReader, location: str, file_size: int, dtype: str, size: int, start: int, stop: int
) -> np.ndarray:
    """Return elements `[start, stop)` of an array of `size` elements. `location` is for errors."""
    from numcodecs import blosc

    chunk_size, chunk_count = _get_chunk_size_and_count(size)
    first_chunk, index_size = start // chunk_size, _INDEX_ENTRY_BYTES * chunk_count + CRC32C_BYTES
    try:
        index_data = _verify_crc32c(read(max(file_size - index_size, 0), file_size), 0, index_size)
        chunk_index = np.frombuffer(index_data, "<u8").reshape(-1, 2)
        extents = chunk_index[first_chunk : (stop - 1) // chunk_size + 1].tolist()
        byte_start, byte_stop = min(offset for offset, _ in extents), max(map(sum, extents))
        if byte_stop > file_size:
            raise ValueError(f"a chunk ends at byte {byte_stop:,}, but the file has {file_size:,}")
        data, chunks = read(byte_start, byte_stop), np.empty((len(extents), chunk_size), dtype)
        for chunk, (offset, length) in zip(chunks, extents, strict=True):
            frame = _verify_crc32c(data, offset - byte_start, length)
            # Blosc trusts header words 1 and 3, the uncompressed and compressed sizes.
            if np.frombuffer(frame, "<u4", 4)[[1, 3]].tolist() != [chunk.nbytes, len(frame)]:
                raise ValueError(f"the Blosc header at byte {offset:,} has invalid sizes")
            blosc.decompress(frame, chunk)
    except (ValueError, RuntimeError) as error:
        raise DamagedStoreError(f"{location} does not match its checksums: {error}.") from None
    return chunks.ravel()[start - first_chunk * chunk_size : stop - first_chunk * chunk_size]


def _verify_crc32c(data: bytes, offset: int, length: int) -> bytes:
    """Return the `length` bytes at `offset` without their trailing CRC32C, which must match."""
    stop = offset + length - CRC32C_BYTES
    payload = data[offset:stop]
    if not 0 <= offset < stop or compute_crc32c(payload) != data[stop : offset + length]:
        raise ValueError("a CRC32C is invalid")
    return payload
