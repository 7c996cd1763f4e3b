"""A prefix of an S3 bucket as the destination of a push."""

from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TypeVar

from saeml_schema.errors import SaedbError, warn
from saeml_schema.format.manifest import MAX_MANIFEST_BYTES
from saeml_schema.maintain.push.destination import Destination, ProgressCallback, check_unchanged
from saeml_schema.read.filesystems import open_filesystem
from saeml_schema.read.retry import RemoteFileNotFoundError, request_with_retry

T = TypeVar("T")
_UPLOAD_THREADS = 8
_MAX_KEYS_PER_DELETION = 1000


class S3Destination(Destination):
    def __init__(self, url: str) -> None:
        self.name = url
        self._filesystem, root = open_filesystem(url)
        if self._filesystem.anon:
            raise SaedbError(f"Could not push to {url}: no AWS credentials were found.")
        self._bucket, _, prefix = root.partition("/")
        self._prefix = f"{prefix.rstrip('/')}/" if prefix else ""

    def iter_files(self) -> Iterator[tuple[str, int]]:
        # `find` would list all of an unrelated bucket before the caller could refuse it.
        options = {"Prefix": self._prefix}
        while True:
            list_page = partial(self._filesystem.call_s3, "list_objects_v2", Bucket=self._bucket)
            page = self._send_request("list the bucket of", partial(list_page, **options))
            for entry in page.get("Contents", []):
                if entry["Size"] or not entry["Key"].endswith("/"):  # not a directory marker
                    yield entry["Key"].removeprefix(self._prefix), entry["Size"]
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    def read_file(self, path: str) -> bytes | None:
        read = partial(self._filesystem.cat_file, self._get_location(path), start=0)
        with suppress(RemoteFileNotFoundError):
            data: bytes = self._send_request(
                f"read {path} in", lambda: read(end=MAX_MANIFEST_BYTES)
            )
            return data
        return None

    def replace_file(
        self, path: str, *, expected: bytes | None, data: bytes, companions: Mapping[str, bytes]
    ) -> None:
        condition = {"IfNoneMatch": "*"}
        if expected is not None:
            get_info = partial(self._filesystem.info, self._get_location(path), refresh=True)
            condition = {"IfMatch": self._send_request(f"read {path} in", get_info)["ETag"]}
        # Compare after reading the ETag, so that the condition covers any later change.
        check_unchanged(self.name, actual=self.read_file(path), expected=expected)
        for name, contents in {path: data, **companions}.items():
            write = partial(self._filesystem.pipe_file, self._get_location(name), contents)
            options = condition if name == path else {}
            # These files change, so a CDN in front of the bucket must revalidate them.
            self._send_request(
                f"write {name} to", partial(write, CacheControl="no-cache", **options)
            )

    def upload_files(self, sources: Mapping[str, Path], on_progress: ProgressCallback) -> None:
        def upload_file(path: str) -> int:
            upload = partial(self._filesystem.put_file, sources[path], self._get_location(path))
            self._send_request(f"upload {path} to", upload)
            return sources[path].stat().st_size

        with ThreadPoolExecutor(_UPLOAD_THREADS) as executor:
            for byte_count in executor.map(upload_file, sources):
                on_progress(byte_count)

    def delete_files(self, paths: Collection[str]) -> None:
        # `rm` would ignore the keys that S3 refuses to delete.
        keys = ({"Key": self._prefix + path} for path in paths)
        delete = partial(self._filesystem.call_s3, "delete_objects", Bucket=self._bucket)
        while batch := list(islice(keys, _MAX_KEYS_PER_DELETION)):
            reply = self._send_request(
                "delete files in", partial(delete, Delete={"Objects": batch})
            )
            for error in reply.get("Errors", []):
                raise SaedbError(
                    f"Could not delete {error['Key']} in {self.name}: {error['Code']}. The mirror "
                    "is complete, but keeps its old files until a push can delete them."
                )

    def purge_history(self) -> bool:
        with suppress(OSError):  # reading this setting needs a permission of its own
            if self._filesystem.call_s3("get_bucket_versioning", Bucket=self._bucket).get("Status"):
                warn(
                    f"The bucket {self._bucket} is versioned, so its noncurrent object versions "
                    "still hold the removed data. Delete them, for example by a lifecycle rule."
                )
        return False

    def _send_request(self, action: str, send: Callable[[], T]) -> T:
        return request_with_retry(f"{action} {self.name}", send)

    def _get_location(self, path: str) -> str:
        return f"{self._bucket}/{self._prefix}{path}"
