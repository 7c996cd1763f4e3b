"""Downloads byte ranges of the files under a URL, and never reads more than their stated size."""

import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from typing import IO

from tqdm import tqdm

from saeml_schema.format.manifest_schema import FileEntry
from saeml_schema.progress import create_progress_bar
from saeml_schema.read.filesystems import is_http, open_filesystem, open_stream
from saeml_schema.read.retry import fetch_with_retry

_CHUNK_BYTES = 2**20
_PARTIAL_CONTENT = 206


class Downloader:
    """Thread-safe, but not fork-safe.

    A server that ignores `Range` sends whole files. They are kept in one temporary file, the spool,
    so that none is downloaded twice.
    """

    def __init__(self, url: str) -> None:
        self._url, self._lock = url, threading.Lock()
        self._filesystem, self._root = open_filesystem(url)
        self._has_ranges = not is_http(self._filesystem)  # for HTTP, set by the first range
        self._file_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._spool: IO[bytes] | None = None
        self._spool_bytes = 0
        self._spool_extents: dict[str, tuple[int, int]] = {}  # (offset, size), by path
        self._progress_bar: tqdm | None = None

    def download_file(self, path: str, max_bytes: int) -> bytes:
        """Return the file's contents, or `max_bytes + 1` bytes of a file that is larger."""

        def download_once() -> bytes:
            if not is_http(self._filesystem):
                self._filesystem.invalidate_cache()
                return self._read_range(path, 0, max_bytes + 1)
            with open_stream(self._filesystem, self._get_location(path)) as stream:
                return b"".join(self._iter_chunks(stream, max_bytes + 1))

        return fetch_with_retry(f"{path} from {self._url}", download_once)

    def download_range(self, file: FileEntry, start: int, stop: int) -> bytes:
        """Return the bytes from `start` to `stop`. The caller must verify them and their count."""
        # Until the server is known to send ranges, concurrent requests may each get the whole file.
        with nullcontext() if self._has_ranges else self._file_locks[file.path]:
            if file.path not in self._spool_extents:
                label = f"{file.path} from {self._url}"
                data = fetch_with_retry(label, lambda: self._request_range(file, start, stop))
                if data is not None:
                    return data
        offset, size = self._spool_extents[file.path]
        with self._lock:
            assert self._spool
            self._spool.seek(offset + start)
            return self._spool.read(max(min(stop, size) - start, 0))

    def is_spooled(self, file: FileEntry) -> bool:
        return file.path in self._spool_extents

    def close_progress_bar(self) -> None:
        with self._lock:
            if self._progress_bar is not None:
                self._progress_bar.close()
            self._progress_bar = None

    def _request_range(self, file: FileEntry, start: int, stop: int) -> bytes | None:
        """Return the range, or None if the server sent the whole file, which is then spooled."""
        if not is_http(self._filesystem):
            return self._read_range(file.path, start, stop)
        headers = {"Range": f"bytes={start}-{stop - 1}"}
        with open_stream(self._filesystem, self._get_location(file.path), headers=headers) as reply:
            response = reply.r  # type: ignore[attr-defined]
            # Some servers send a range with the status 200.
            is_range = response.content_length == stop - start != file.size
            if is_range or response.status == _PARTIAL_CONTENT:
                self._has_ranges = True
                return b"".join(self._iter_chunks(reply, stop - start + 1))
            self._write_to_spool(file, reply)
        return None

    def _write_to_spool(self, file: FileEntry, stream: IO[bytes]) -> None:
        with self._lock:
            if self._spool is None:
                self._spool = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._spool.close)
            offset, size = self._spool_bytes, 0
            self._spool_bytes += file.size + 1
        for chunk in self._iter_chunks(stream, file.size + 1):
            with self._lock:
                self._spool.seek(offset + size)
                size += self._spool.write(chunk)
        self._spool_extents[file.path] = offset, size

    def _read_range(self, path: str, start: int, stop: int) -> bytes:
        data: bytes = self._filesystem.cat_file(self._get_location(path), start=start, end=stop)
        self._report_progress(len(data))
        return data

    def _iter_chunks(self, stream: IO[bytes], max_bytes: int) -> Iterator[bytes]:
        while max_bytes and (chunk := stream.read(min(max_bytes, _CHUNK_BYTES))):
            max_bytes -= len(chunk)
            self._report_progress(len(chunk))
            yield chunk

    def _report_progress(self, byte_count: int) -> None:
        with self._lock:
            if self._progress_bar is None:
                self._progress_bar = create_progress_bar(None, "B", delay=1)
            self._progress_bar.update(byte_count)

    def _get_location(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{path}"
