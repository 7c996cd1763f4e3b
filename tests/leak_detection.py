"""Decodes every file of a directory or a pack, and computes the hashes that could confirm a value.

The hashes follow docs/format.md, and share no code with saedb.
"""

import hashlib
import io
import json
import zipfile
from functools import lru_cache
from itertools import combinations, product
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


@lru_cache(4096)
def decode_bytes(data):
    """Return a file as text. For Parquet, include unused dictionary entries and the statistics."""
    if not (data.startswith(b"PAR1") and data.endswith(b"PAR1")):
        return data.decode("latin-1")  # Zarr arrays hold only numbers; the catalog is uncompressed
    metadata = pq.read_metadata(io.BytesIO(data))
    parquet = pq.ParquetFile(io.BytesIO(data), read_dictionary=range(metadata.num_columns))
    values = [
        chunk.dictionary.to_pylist()
        for column in parquet.read(use_threads=False).columns
        for chunk in column.chunks
        if pa.types.is_dictionary(chunk.type)
    ]
    return repr([values, metadata.to_dict()])


def decode_files(path):
    """Return the decoded contents of each file in a directory or a pack, by relative path."""
    if Path(path).is_file():
        with zipfile.ZipFile(path) as archive:
            return {name: decode_bytes(archive.read(name)) for name in archive.namelist()}
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return {file.relative_to(path).as_posix(): decode_bytes(file.read_bytes()) for file in files}


def find_leaks(path, secrets):
    """Return the (file, secret) pairs for the `secrets` that occur in a file or in its name."""
    files = decode_files(path)
    contents = repr(list(files)) + "".join(files.values())
    leaked = [secret for secret in secrets if secret in contents]
    return [(name, secret) for secret in leaked for name in files if secret in name + files[name]]


def hash_row(source, content, cells, spans=()):
    pairs = sorted([name, str(value)] for name, value in cells.items() if value is not None)
    row = json.dumps([source, content, pairs, list(spans)], ensure_ascii=False)
    return hashlib.sha256(row.encode()).hexdigest()[:24]


def hash_row_subsets(source, text, cells, spans=()):
    """Return the row's digests for every subset of its cells, with and without its spans."""
    subsets = (pairs for n in range(len(cells) + 1) for pairs in combinations(cells.items(), n))
    rows = product(map(dict, subsets), (spans, ()))
    return {hash_row(source, text, *row) for row in rows}


def hash_settings(**settings):
    return "-" + hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]


def hash_text(text):
    return hashlib.md5(text.encode()).hexdigest()[:16]


def hash_filename(name):
    return f"/{hashlib.sha256(name.encode()).hexdigest()[:6]}'"  # ends a decoded `path`
