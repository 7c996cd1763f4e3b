"""Verifies file hashes, checks derived files against their sources, and rebuilds derived files."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.errors import DamagedStoreError, SaedbError
from saeml_schema.format import id_ranges
from saeml_schema.format.column_types import find_common_type
from saeml_schema.format.column_values import infer_user_column_types
from saeml_schema.format.manifest import CATALOG_FILENAME, read_manifest
from saeml_schema.format.manifest_schema import (
    FileEntry,
    Part,
    Sae,
    Shard,
    list_with_checksum_files,
)
from saeml_schema.read.local_storage import LocalStorage
from saeml_schema.read.parquet_reader import open_parquet, read_table
from saeml_schema.read.snapshot import Snapshot, is_url, suppress_if_stale
from saeml_schema.write.commit import delete_files, hash_catalog
from saeml_schema.write.shard_writer import load_index_builder, rebuild_index
from saeml_schema.write.summary_builder import build_summary, compute_summary_tables
from saeml_schema.write.writer import open_writer


class IntegrityProblem(NamedTuple):
    message: str
    is_repairable: bool
    shard_path: str | None = None  # the shard whose derived files must be rebuilt
    summary_sae: str | None = None  # the SAE whose summary must be rebuilt


def format_mismatch(path: Path | str, quantity: str, actual: object, expected: object) -> str:
    return f"Corrupt file {path}: {quantity} is {actual}, expected {expected}."


def compare_values(path: str, quantity: str, actual: object, expected: object) -> str | None:
    """Return an error message if `actual` differs from `expected`, or else None."""
    return None if actual == expected else format_mismatch(path, quantity, actual, expected)


def verify_store(root: Path) -> list[IntegrityProblem]:
    if is_url(root):
        raise SaedbError(
            "A store that is read in place is checked block by block as it is read. "
            "To check all of it, download it with: saedb pull URL STORE"
        )
    while True:
        with suppress_if_stale(snapshot := Snapshot(root)):
            if not ((problems := _find_problems(snapshot)) and snapshot.is_stale()):
                return problems


def repair_store(root: Path, problems: list[IntegrityProblem]) -> None:
    shard_paths = {problem.shard_path for problem in problems}
    with open_writer(root) as writer, writer.transaction(allow_empty=True) as transaction:
        manifest, directory = transaction.manifest, writer.staging_directory
        shards = [shard for shard in manifest.shards if shard.path in shard_paths]
        rebuilt_shards = [rebuild_index(directory, transaction.base, shard) for shard in shards]
        manifest.update_parts(rebuilt_shards, shards)
        sae_names = {problem.summary_sae for problem in problems} | {shard.sae for shard in shards}
        for sae in [manifest.saes[name] for name in manifest.summaries if name in sae_names]:
            del manifest.summaries[sae.name]  # so that it is rebuilt from the shards alone
            manifest.summaries[sae.name] = build_summary(directory, transaction.pending, sae)
        # The catalog opens every file in a directory, so corrupt files cannot stay as tombstones.
        delete_files(writer.root, (file.path for shard in shards for file in shard.derived_files))


def _find_problems(snapshot: Snapshot) -> list[IntegrityProblem]:
    root, manifest, storage = Path(snapshot.root), snapshot.manifest, snapshot.storage
    assert isinstance(storage, LocalStorage)
    error_by_path = {file.path: storage.find_corruption(file) for file in manifest.list_files()}

    def list_corruption(files: list[FileEntry]) -> list[str]:
        messages = (error_by_path.get(file.path) for file in list_with_checksum_files(files))
        return list(dict.fromkeys(filter(None, messages)))

    primary_corruption = list_corruption(manifest.list_primary_files())
    messages = primary_corruption or find_table_problems(snapshot)
    problems = [IntegrityProblem(message, is_repairable=False) for message in messages]
    for shard in manifest.shards:
        messages = list_corruption(shard.derived_files)
        if not (shard.index and shard.stats):
            messages.append(f"{root / shard.path} has no index.")
        try:
            if not (primary_corruption or messages):
                messages = _find_index_problems(snapshot, shard)
        except DamagedStoreError as error:
            problems.append(IntegrityProblem(str(error), is_repairable=False))
        problems += [IntegrityProblem(message, True, shard_path=shard.path) for message in messages]
    are_shards_valid = not problems
    for name, summary in manifest.summaries.items():
        messages = list_corruption(summary.files)
        if are_shards_valid and not (messages or _is_summary_valid(snapshot, manifest.saes[name])):
            messages = [f"{root / summary.examples.path} does not match its shards."]
        problems += [IntegrityProblem(message, True, summary_sae=name) for message in messages]

    if not (catalog := root / CATALOG_FILENAME).is_file():
        problems.append(IntegrityProblem(f"{catalog} is missing.", is_repairable=True))
    elif not _is_catalog_valid(root):
        problems.append(IntegrityProblem(f"{catalog} does not match its hash.", is_repairable=True))
    return problems


def _is_catalog_valid(root: Path) -> bool:
    """Compare the catalog's hash with the manifest's, retrying if a commit intervenes."""
    while True:
        before, digest, after = read_manifest(root), hash_catalog(root), read_manifest(root)
        if digest in after.catalog_hashes or before.commit == after.commit:
            return digest in after.catalog_hashes


def find_table_problems(snapshot: Snapshot) -> list[str]:
    """Return one message for each text or token file that does not match the manifest."""
    manifest = snapshot.manifest
    for tree in manifest.list_trees():
        tree.get_bounds()  # raises if a sentence is listed twice
    messages = []
    for text_part in manifest.texts:
        path, table = f"{snapshot.root}/{text_part.file.path}", read_table(snapshot, text_part.file)
        actual, expected = (
            {name: find_common_type([column_type]) for name, column_type in columns.items()}
            for columns in (infer_user_column_types(table), text_part.columns)
        )
        message = _compare_ids(path, table["sentence"].to_numpy(), text_part)
        messages.append(message or compare_values(path, "the schema", actual, expected))
    text_bounds = manifest.texts.get_bounds()
    for part in manifest.token_parts:
        path = f"{snapshot.root}/{part.file.path}"
        ids = read_table(snapshot, part.file, ["sentence"])["sentence"].to_numpy()
        orphan_count = np.count_nonzero(~id_ranges.is_in_bounds(text_bounds, ids))
        messages.append(
            compare_values(path, "the token count", len(ids), part.n_tokens)
            or _compare_ids(path, id_ranges.sort_unique(ids), part)
            or compare_values(path, "the number of tokens without a text", orphan_count, 0)
        )
    return list(filter(None, messages))


def _compare_ids(path: str, ids: np.ndarray, part: Part) -> str | None:
    # The count comes first, because an untrusted manifest's ranges may be too large to expand.
    if len(ids) != (expected_count := id_ranges.count_sentences([part])):
        return format_mismatch(path, "the sentence count", len(ids), expected_count)
    expected_ids = id_ranges.to_ids([part])
    row = np.argmax(ids != expected_ids)
    return compare_values(path, f"the sentence ID at index {row}", ids[row], expected_ids[row])


def _find_index_problems(snapshot: Snapshot, shard: Shard) -> list[str]:
    builder, invalid_files = load_index_builder(snapshot, shard), []
    index_file, stats_file = shard.derived_files
    with open_parquet(snapshot, index_file, ["segment"]) as index:
        if _hash_columns(index.iter_batches(2**20)) != _hash_columns(builder.iter_tables()):
            invalid_files.append(index_file)
    stats = builder.get_statistics()
    activation_count = pc.sum(stats["n_tokens"], min_count=0).as_py()
    for quantity, actual, expected in [
        ("the non-special activation count", activation_count, shard.n_non_special_activations),
        ("the minimum value", builder.min_value, shard.min_value),
    ]:
        if expected not in (None, actual):  # format 1 recorded neither
            path = Path(snapshot.root, shard.path)
            raise DamagedStoreError(format_mismatch(path, quantity, actual, expected))
    if not read_table(snapshot, stats_file).equals(stats):
        invalid_files.append(stats_file)
    return [f"{Path(snapshot.root, file.path)} does not match its shard." for file in invalid_files]


def _hash_columns(tables: Iterable[pa.Table | pa.RecordBatch]) -> dict[str, bytes]:
    """Return a hash of each column that does not depend on how the rows are split into `tables`."""
    hashes: dict[str, hashlib._Hash] = {}
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
                if pa.types.is_dictionary(chunk.type):
                    codes = np.array([hash(value) for value in chunk.dictionary.to_pylist()], int)
                    chunk = pc.take(codes, chunk.indices)
                hashes.setdefault(name, hashlib.sha256()).update(np.asarray(chunk).data)
    return {name: sha256.digest() for name, sha256 in hashes.items()}


def _is_summary_valid(snapshot: Snapshot, sae: Sae) -> bool:
    """Return whether the summary plus its pending shards equals a full scan of the shards."""
    manifest = snapshot.manifest.clone()
    del manifest.summaries[sae.name]
    stats, examples = compute_summary_tables(snapshot, sae)
    scan_stats, scan_examples = compute_summary_tables(Snapshot(snapshot.root, manifest), sae)
    return bool(
        stats.drop_columns("sum").equals(scan_stats.drop_columns("sum"))
        and np.allclose(stats["sum"].to_numpy(), scan_stats["sum"].to_numpy(), rtol=1e-9)
        and examples.drop_columns("context").equals(scan_examples.drop_columns("context"))
        # NULL contexts are ignored: whether they are stored depends on the store's past sizes.
        and pc.all(pc.equal(examples["context"], scan_examples["context"]), min_count=0).as_py()
    )
