"""A read-only snapshot of one commit of a store. It takes no lock and never writes to the store."""

import glob
import os
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import duckdb
import msgspec
import numpy as np

from saeml_schema.database import Connection, connect, make_fork_safe, quote_literal
from saeml_schema.errors import DamagedStoreError, SaedbError
from saeml_schema.format.manifest import MANIFEST_FILENAME, Manifest, parse_manifest
from saeml_schema.format.manifest_schema import FileEntry, Sae, TokenPart
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT
from saeml_schema.read.local_storage import LocalStorage, Storage
from saeml_schema.read.sql_parser import find_table_predicates
from saeml_schema.read.views import Features, ViewBuilder

T = TypeVar("T")

_PARQUET_TRAILER_BYTES = 8  # the footer's size as a uint32, then the magic number
# The byte range and the feature range of each row group of a Parquet file.
_ROW_GROUPS_SQL = """
    SELECT min(coalesce(nullif(dictionary_page_offset, 0), data_page_offset)) AS start,
        max(coalesce(nullif(dictionary_page_offset, 0), data_page_offset) + total_compressed_size),
        any_value(stats_min_value) FILTER (path_in_schema = 'feature')::BIGINT,
        any_value(stats_max_value) FILTER (path_in_schema = 'feature')::BIGINT
    FROM parquet_metadata({path}) GROUP BY row_group_id"""


def is_url(location: object) -> bool:
    """Return whether `location` is a URL, even if `Path` has collapsed its double slash."""
    return bool(re.match(r"[a-z][a-z0-9+]+:(//|/(?!/))", str(location)))


@dataclass
class _ProcessState:
    """The state that is recreated after a fork."""

    pid: int = field(default_factory=os.getpid)
    lock: threading.RLock = field(default_factory=threading.RLock)
    database: Connection | None = None
    files_by_view: dict[str, list[FileEntry]] = field(default_factory=dict)


class Snapshot:
    """One commit of a store. `root` is a local `Path`, or the URL string of a remote store.

    A writer passes its uncommitted `manifest`, whose new files are in `staging_directory`.
    """

    def __init__(
        self,
        root: Path | str,
        manifest: Manifest | None = None,
        staging_directory: Path | None = None,
    ) -> None:
        self.root: Path | str
        self.storage: Storage
        if isinstance(root, str) and is_url(root):
            from saeml_schema.read.remote_storage import RemoteStorage

            self.root, self.storage = root.rstrip("/"), RemoteStorage(root.rstrip("/"))
        else:
            self.root = Path(root).expanduser().resolve()
            self.storage = LocalStorage(self.root, staging_directory)
        self._manifest_bytes = b""
        self.manifest = manifest or self._load_manifest(self.storage.read_manifest_bytes())
        self._process_state = _ProcessState()
        self._row_groups: dict[str, list[tuple[int, int, int | None, int | None]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the root and manifest. The receiving process opens its own database."""
        return _restore_snapshot, (self.root, self._manifest_bytes)

    @property
    def views(self) -> ViewBuilder:
        return ViewBuilder(self.manifest, self._resolve_paths)

    def open_cursor(self) -> Connection:
        """Open a cursor with private temporary tables. `create_view` adds the store's tables."""
        with (state := self._get_process_state()).lock:
            if state.database is None:
                state.database = self._connect()
            return make_fork_safe(state.database.cursor())

    def create_views_for_query(self, sql: str) -> None:
        """Create only the views that `sql` uses, so that no other file is verified or opened."""
        with self.open_cursor() as cursor:
            for name in find_table_predicates(cursor, sql):
                self.create_view(name)

    def create_view(self, name: str) -> None:
        """Verify the files of table `name`, and create its view unless it exists."""
        with (state := self._get_process_state()).lock:
            if name in state.files_by_view:
                self._resolve_paths(state.files_by_view[name])
                return
            view_files: list[FileEntry] = []

            def resolve_and_record(files: list[FileEntry], _: Features) -> list[str]:
                view_files.extend(files)
                return self._resolve_paths(files)

            view_sql = ViewBuilder(self.manifest, resolve_and_record).select_table(name)
            self.open_cursor().execute(f"CREATE OR REPLACE VIEW {name} AS {view_sql}")
            state.files_by_view[name] = view_files

    def is_stale(self) -> bool:
        """Return whether a needed file is missing, and a later commit may have deleted it."""
        return self.storage.has_missing_files() and not self.is_latest()

    def is_latest(self) -> bool:
        return self.storage.read_manifest_bytes() == self._manifest_bytes

    def require_token_parts(self, model: str, sorted_ids: np.ndarray) -> list[TokenPart]:
        if parts := self.manifest.get_token_parts(model).find_parts(sorted_ids):
            return parts
        raise DamagedStoreError(f"{self.root} has no {model} tokens for sentence {sorted_ids[0]}.")

    def get_value_counts(self, column: str) -> dict[str, int]:
        """Count the sentences by `language`, `script` or `source`, in descending order of count."""
        stored = msgspec.structs.asdict(self.manifest.texts.stats.value_counts)[column]
        counts = self._load_counts(stored, f"{column}, count(*)", self.views.select_sentences)
        return dict(sorted(counts.items(), key=lambda entry: (-entry[1], entry[0])))

    def list_segment_names(self) -> list[str]:
        stored = self.manifest.texts.stats.value_counts.segment
        counts = self._load_counts(stored, "segment, count(*)", self.views.select_segments)
        return list(dict.fromkeys([*sorted(counts), DEFAULT_SEGMENT, SPECIAL_SEGMENT]))

    def get_last_line(self, source: str) -> int:
        """Return the highest `line` of `source`, or 0 if it has no sentences."""
        stored = self.manifest.texts.stats.value_counts.last_line
        last_lines = self._load_counts(stored, "source, max(line)", self.views.select_sentences)
        return last_lines.get(source, 0)

    def _load_counts(
        self, stored: dict[str, int] | None, select_list: str, build_view_sql: Callable[[], str]
    ) -> dict[str, int]:
        """Return the manifest's `stored` counts, or aggregate the view if the manifest has none."""
        if stored is not None:
            return stored
        with self.open_cursor() as cursor:
            sql = f"SELECT {select_list} FROM ({build_view_sql()}) GROUP BY 1"
            rows = cursor.execute(sql).fetchall()
        return {value: count for value, count in rows if value is not None}

    def _load_manifest(self, data: bytes) -> Manifest:
        self._manifest_bytes = data
        return parse_manifest(data, f"{self.root}/{MANIFEST_FILENAME}", self.storage.read)

    def _resolve_paths(self, files: list[FileEntry], features: Features = None) -> list[str]:
        with add_repair_hint():
            return [self._resolve_path(file, features) for file in files]

    def _resolve_path(self, file: FileEntry, features: Features) -> str:
        """Verify a Parquet file, or only the row groups of `features`. Return its DuckDB path."""
        if features is None or not self.storage.needs_byte_ranges(file):
            return self.storage.get_duckdb_path(file)
        footer_stop = file.size - _PARQUET_TRAILER_BYTES
        footer_size = int.from_bytes(self.storage.read(file, footer_stop)[:4], "little")
        byte_ranges = [(footer_stop - footer_size, file.size)]
        if file.path not in self._row_groups:
            path = quote_literal(glob.escape(self.storage.get_duckdb_path(file, byte_ranges)))
            sql = _ROW_GROUPS_SQL.format(path=path)
            self._row_groups[file.path] = self.open_cursor().execute(sql).fetchall()
        min_feature, max_feature = min(features), max(features)
        for start, stop, first, last in self._row_groups[file.path]:
            if first is None or last is None or (first <= max_feature and min_feature <= last):
                byte_ranges.append((start, stop))
        return self.storage.get_duckdb_path(file, byte_ranges)

    def _get_process_state(self) -> _ProcessState:
        if self._process_state.pid != os.getpid():
            self._process_state = _ProcessState()
        return self._process_state

    def _connect(self) -> Connection:
        database = connect()
        database.execute("SET GLOBAL parquet_metadata_cache = true")  # store files are immutable
        # The page cache already holds the files, and does not count toward the process's memory.
        database.execute("SET GLOBAL enable_external_file_cache = false")
        self.storage.register_filesystem(database)
        return database


def _restore_snapshot(root: Path | str, manifest_bytes: bytes) -> Snapshot:
    snapshot = Snapshot(root, Manifest())
    snapshot.manifest = snapshot._load_manifest(manifest_bytes)
    return snapshot


@contextmanager
def add_repair_hint() -> Iterator[None]:
    try:
        yield
    except DamagedStoreError as error:
        raise DamagedStoreError(f"{error} Run: saedb verify --repair STORE") from None


@contextmanager
def suppress_if_stale(*snapshots: Snapshot) -> Iterator[None]:
    """Suppress a read error if a later commit has deleted a file of one of `snapshots`.

    Readers take no lock, so compaction can delete files that they need. The caller then retries on
    the latest commit, or discards its work.
    """
    try:
        yield
    except (SaedbError, OSError, duckdb.Error):
        if not any(snapshot.is_stale() for snapshot in snapshots):
            raise


def retry_on_stale_snapshot(snapshot: Snapshot, read: Callable[[Snapshot], T]) -> T:
    """Return `read(snapshot)`, retrying on the latest commit while the snapshot is stale."""
    while True:
        with suppress_if_stale(snapshot), snapshot.storage.track_reads():
            return read(snapshot)
        snapshot = type(snapshot)(snapshot.root)


def has_long_prompts(snapshot: Snapshot, sae: Sae) -> bool:
    """Return whether `sae.whole_context` matters: a chat or segmented text exceeds `context`."""
    manifest, views = snapshot.manifest, snapshot.views
    tokens_sql = views.select_token_parts(manifest.get_token_parts(sae.model))
    sql = f"SELECT sentence FROM ({tokens_sql}) WHERE position = {sae.context}"
    if not manifest.models[sae.model].chat_template:
        sql += f" AND sentence IN (SELECT sentence FROM ({views.select_segments()}))"
    with snapshot.open_cursor() as cursor:
        long_ids = np.asarray(cursor.execute(sql).fetchnumpy()["sentence"])
    return bool(manifest.get_shards(sae.name).contains(long_ids).any())
