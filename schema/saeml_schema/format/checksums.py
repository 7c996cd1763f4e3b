"""Generates the paths of new store files, and computes their checksums."""

import hashlib
import os
import re
from pathlib import Path

from saeml_schema.format.manifest_schema import FileEntry

CHECKSUM_BLOCK_BYTES = 2**16
CRC32C_BYTES = 4
MAX_SMALL_FILE_BYTES = 4 * CHECKSUM_BLOCK_BYTES  # a larger file has one checksum per block


def create_unique_path(root: Path, directory: str, suffix: str, group: str | None = None) -> Path:
    """Return a path that is never reused, so that no cache entry can refer to an older file.

    The files of one `group`, such as an SAE, share a subdirectory, which the catalog globs.
    """
    parent = root / directory
    if group is not None:
        parent /= hashlib.sha256(group.encode()).hexdigest()[:12]
    parent.mkdir(parents=True, exist_ok=True)
    return parent / f"{os.urandom(10).hex()}.{suffix}"


def is_managed_path(path: str) -> bool:
    """Return whether `create_unique_path` could have generated this store-relative path."""
    return bool(re.fullmatch(r"\w+/(\w{12}/)?[0-9a-f]{20}\.(parquet|json|crc|zarr/.*)", path))


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_crc32c(block: bytes) -> bytes:
    import google_crc32c

    return int(google_crc32c.value(block)).to_bytes(CRC32C_BYTES, "little")


def create_file_entry(root: Path, path: Path) -> FileEntry:
    """Return a new file's manifest entry. For a large file, also write its block checksums."""
    relative_path, size = path.relative_to(root).as_posix(), path.stat().st_size
    if size <= MAX_SMALL_FILE_BYTES or path.suffix in (".crc", ".json"):  # always read in full
        return FileEntry(relative_path, size, hash_file(path))
    digest, checksums = hashlib.sha256(), []
    with path.open("rb", buffering=2**20) as file:
        while block := file.read(CHECKSUM_BLOCK_BYTES):
            digest.update(block)
            checksums.append(compute_crc32c(block))
    # 256 subdirectories, since the Hugging Face Hub limits a directory to 10,000 entries.
    crc_path = create_unique_path(root, "checksums", "crc", group=digest.hexdigest()[:2])
    crc_path.write_bytes(b"".join(checksums))
    return FileEntry(relative_path, size, digest.hexdigest(), create_file_entry(root, crc_path))


def rename_by_content(root: Path, file: FileEntry) -> FileEntry:
    """Name a new file and its block checksums after their hashes, so that the paths reproduce."""
    path = (root / file.path).with_stem(file.sha256[:20])
    (root / file.path).replace(path)
    checksum_file = file.checksum_file and rename_by_content(root, file.checksum_file)
    return FileEntry(path.relative_to(root).as_posix(), file.size, file.sha256, checksum_file)
