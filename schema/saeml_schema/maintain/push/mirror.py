"""Reads the state of a destination, and checks that it is an earlier state of the store.

Beside the store's files, a mirror has one record, which a push replaces before it uploads anything.
The record marks the files of an unfinished push as this store's, and makes concurrent pushes claim
the mirror in the order of their commits, so that none deletes a file that a later one needs.
"""

import hashlib
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from saeml_schema.errors import SaedbError, cli_or_python, format_list
from saeml_schema.format.checksums import is_managed_path
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.manifest import (
    CATALOG_FILENAME,
    MANIFEST_FILENAME,
    Manifest,
    parse_manifest,
)
from saeml_schema.format.manifest_schema import STORE_DIRECTORIES
from saeml_schema.maintain.push.destination import Destination
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.history import find_ancestor

RECORD_FILENAME = ".saedb-mirror.json"
_DOCUMENT_PATTERN = re.compile(r"(README|LICENSE|CITATION)[^/]*")


class MirrorRecord(msgspec.Struct, frozen=True):
    source: str  # the checksum of the store's commit that the last push sent, or began to send
    # The checksums of the manifests that the mirror may have, or "" for none. Each is derived from
    # `source` or an ancestor, and the last from `source`.
    manifests: list[str]
    dropped_columns: list[str]  # hashes of their names
    needs_purge: bool  # whether the destination's history may hold deleted data


@dataclass
class Mirror:
    name: str
    sizes: dict[str, int]  # of every file, by path
    record_bytes: bytes | None
    record: MirrorRecord | None
    manifest_bytes: bytes | None
    manifest: Manifest | None  # only its root is readable

    @property
    def checksum(self) -> str:
        return self.manifest.checksum if self.manifest else ""

    @property
    def is_unfinished(self) -> bool:
        """Whether a push has claimed the mirror, and has not written its manifest."""
        checksums = self.record.manifests if self.record else []
        return self.checksum in checksums and self.checksum != checksums[-1]


def is_store_file(path: str) -> bool:
    return path.partition("/")[0] in STORE_DIRECTORIES and is_managed_path(path)


def read_mirror(destination: Destination) -> Mirror:
    """Read `destination`. Raise if it has files of anything but a store."""
    name, sizes = destination.name, {}

    def make_error(path: str) -> SaedbError:
        return SaedbError(
            f"{name} has the file {path}, which is not part of this store, so nothing was pushed. "
            "Choose a new or empty destination."
        )

    for path, size in destination.iter_files():
        is_root_file = path in (MANIFEST_FILENAME, CATALOG_FILENAME)
        is_ignored = path.startswith(".") or _DOCUMENT_PATTERN.fullmatch(path)
        if not (is_store_file(path) or is_root_file or is_ignored):
            raise make_error(path)
        sizes[path] = size
    # Read the record after the listing, so that it accounts for every listed file.
    record_bytes, manifest_bytes = map(destination.read_file, (RECORD_FILENAME, MANIFEST_FILENAME))
    record = manifest = None
    if record_bytes is not None:
        try:
            record = msgspec.json.decode(record_bytes, type=MirrorRecord)
        except ValueError as error:
            raise SaedbError(f"{name}/{RECORD_FILENAME} is damaged: {error}.") from None
    if manifest_bytes is not None:
        manifest = parse_manifest(manifest_bytes, f"{name}/{MANIFEST_FILENAME}", lambda _: b"")
    elif record is None:
        for path in sizes:
            is_card = destination.has_dataset_card and _DOCUMENT_PATTERN.fullmatch(path)
            if not (is_card or path.startswith(".")):
                raise make_error(path)
    return Mirror(name, sizes, record_bytes, record, manifest_bytes, manifest)


def check_is_ancestor(mirror: Mirror, snapshot: Snapshot) -> None:
    """Raise unless `mirror` is empty, or holds `snapshot` or an earlier state of its store."""
    record = mirror.record
    if record and mirror.checksum in ("", *record.manifests):
        if _find_commit(snapshot, record.source) is not None:
            return
        if mirror.is_unfinished or not mirror.manifest:
            leftovers = RECORD_FILENAME if mirror.manifest else "every file"
            raise SaedbError(
                f"{mirror.name} holds an unfinished push of another store or copy, so nothing was "
                f"pushed. Finish that push, or if it was abandoned, delete {leftovers} there."
            )
    if mirror.manifest and _find_commit(snapshot, mirror.checksum) is None:
        raise SaedbError(
            f"{mirror.name} is not an earlier state of this store: it holds another store, a later "
            "state or a diverged copy, so nothing was pushed. Choose a new destination. Or if "
            "it is a copy of this store, pull it into a new store, merge this store into that one, "
            "and push that. A merge in the other direction does not make it an earlier state."
        )


def check_columns_stay_dropped(mirror: Mirror, published_columns: Iterable[str]) -> None:
    hashes = mirror.record.dropped_columns if mirror.record else []
    if names := [name for name in published_columns if _hash_column_name(name) in hashes]:
        flags = " ".join(f"--drop-column {name}" for name in names)
        raise SaedbError(
            f"An earlier push to {mirror.name} left out the columns {format_list(names)}, so "
            f"nothing was pushed. Pass {cli_or_python(flags, f'drop_column={names}')} again, or "
            "publish them to a new destination."
        )


def filter_dropped_columns(mirror: Mirror, manifest: Manifest, names: Iterable[str]) -> list[str]:
    """Omit the `names` that an earlier push dropped, and that the store has lost since."""
    hashes = mirror.record.dropped_columns if mirror.record else []
    lost_hashes = set(hashes).difference(map(_hash_column_name, get_user_column_types(manifest)))
    return [name for name in names if _hash_column_name(name) not in lost_hashes]


def count_deleted_sentences(mirror: Mirror, manifest: Manifest) -> int:
    """Count the sentences of `mirror` that its descendant `manifest` lacks. No ID is reused."""
    if not (old_manifest := mirror.manifest):
        return 0
    bounds = manifest.texts.get_bounds().clip(max=old_manifest.next_sentence)
    return max(old_manifest.texts.n_sentences - int((bounds[:, 1] - bounds[:, 0]).sum()), 0)


def build_record(
    mirror: Mirror, snapshot: Snapshot, checksum: str, dropped_columns: Collection[str]
) -> MirrorRecord:
    """Return the record of a push of `snapshot`, as the manifest `checksum`, to `mirror`."""
    manifest, hashes = snapshot.manifest, set(map(_hash_column_name, dropped_columns))
    if not (old := mirror.record):
        # A store that was uploaded by other means has an unknown history.
        checksums = [mirror.checksum, checksum]
        return MirrorRecord(manifest.checksum, checksums, sorted(hashes), bool(mirror.manifest))
    checksums = old.manifests if mirror.checksum in old.manifests else [mirror.checksum]
    if checksums[-1] != checksum:
        checksums = [*(checksums if mirror.is_unfinished else [mirror.checksum]), checksum]
    old_commit = _find_commit(snapshot, old.source)
    has_deletion = (
        old_commit is None
        or manifest.last_deletion > old_commit
        or (old.source != manifest.checksum and not manifest.is_purged)  # 0.2.0 records none
        or not hashes.issubset(old.dropped_columns)
    )
    all_hashes = sorted(hashes.union(old.dropped_columns))
    return MirrorRecord(manifest.checksum, checksums, all_hashes, old.needs_purge or has_deletion)


def _find_commit(snapshot: Snapshot, checksum: str) -> int | None:
    return find_ancestor(Path(snapshot.root), snapshot.manifest, checksum)


def _hash_column_name(name: str) -> str:
    return hashlib.sha256(f"column {name.lower()}".encode()).hexdigest()[:16]
