"""A dataset repository of the Hugging Face Hub as the destination of a push."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import disable_progress_bars

from saeml_schema.errors import SaedbError, format_list, option, warn
from saeml_schema.format.checksums import is_managed_path
from saeml_schema.format.manifest import CATALOG_FILENAME, MAX_MANIFEST_BYTES
from saeml_schema.maintain.push.destination import Destination, ProgressCallback, check_unchanged
from saeml_schema.read.downloader import Downloader
from saeml_schema.read.filesystems import parse_hub_url
from saeml_schema.read.retry import RemoteConflictError, RemoteFileNotFoundError, request_with_retry

T = TypeVar("T")
# A killed push repeats at most one commit. Smaller commits would exhaust the Hub's hourly limit,
# and larger ones risk its request timeout.
MAX_COMMIT_FILES = 250
_MAX_COMMIT_BYTES = 10**9


class HubDestination(Destination):
    """Reads one revision, and makes each commit conditional on it, so others' commits conflict."""

    has_dataset_card = True
    max_directory_entries = 10_000

    def __init__(self, url: str, *, public: bool) -> None:
        uri = parse_hub_url(url)
        if uri.type != "dataset" or uri.revision or uri.path_in_repo:
            raise SaedbError(
                f"A push needs a whole dataset repository, because it may squash its history. "
                f"Expected hf://datasets/{uri.id}, got {url}."
            )
        self.name, self._public, self._api = url, public, HfApi()
        self._repo_id = uri.id
        self._head, self._is_private = self._fetch_state()
        if not (self._is_private or public):
            raise SaedbError(
                f"{url} is public, so nothing was pushed. To publish the store to everyone, pass "
                f"{option('public', True)}. Otherwise, make the repository private first."
            )

    def iter_files(self) -> Iterator[tuple[str, int]]:
        return ((file.path, file.size) for file in self._list_tree(self._head))

    def read_file(self, path: str) -> bytes | None:
        if self._head is not None:
            with suppress(RemoteFileNotFoundError):
                downloader = Downloader(f"hf://datasets/{self._repo_id}@{self._head}")
                return downloader.download_file(path, MAX_MANIFEST_BYTES)
        return None

    def replace_file(
        self, path: str, *, expected: bytes | None, data: bytes, companions: Mapping[str, bytes]
    ) -> None:
        if self._head is None:  # it stays private until `finish_push`
            self._call_api("create", self._api.create_repo, private=True)
            self._head, self._is_private = self._fetch_state()
        check_unchanged(self.name, actual=self.read_file(path), expected=expected)
        self._commit(f"Update {path}", {path: data, **companions})

    def upload_files(self, sources: Mapping[str, Path], on_progress: ProgressCallback) -> None:
        batch: dict[str, Path] = {}
        batch_bytes = 0
        for count, (path, source) in enumerate(sources.items(), 1):
            batch[path] = source
            batch_bytes += source.stat().st_size
            is_full = len(batch) == MAX_COMMIT_FILES or batch_bytes >= _MAX_COMMIT_BYTES
            if is_full or count == len(sources):
                self._commit("Add store files", batch)
                on_progress(batch_bytes)
                batch, batch_bytes = {}, 0

    def delete_files(self, paths: Collection[str]) -> None:
        for start in range(0, len(ordered_paths := list(paths)), MAX_COMMIT_FILES):
            batch = ordered_paths[start : start + MAX_COMMIT_FILES]
            self._commit("Delete unlisted store files", dict.fromkeys(batch))

    def purge_history(self) -> bool:
        """Squash the branch, and delete the store's old LFS objects, which outlive a squash.

        The objects of tags and of other branches stay, since deleting them would corrupt those.
        """
        api = self._api
        lfs_files = self._call_api("list the LFS files of", _collect(api.list_lfs_files))
        live_files = self._list_tree(self._head)
        main_paths, retaining_refs = {file.path for file in live_files}, []
        refs = self._call_api("list the refs of", api.list_repo_refs, include_pull_requests=True)
        for ref in (*refs.branches, *refs.tags):
            if ref.ref != "refs/heads/main":
                live_files += (files := self._list_tree(ref.target_commit))
                if any(
                    is_managed_path(file.path) and file.path not in main_paths for file in files
                ):
                    retaining_refs.append(ref.ref)
        # Another push commits before it uploads, so no object of one is in `lfs_files`.
        if self._fetch_state()[0] != self._head:
            raise RemoteConflictError(f"Another process changed {self.name} during the push.")
        # Files with equal contents share an object, whose `filename` is any one of their paths.
        live_hashes = {file.lfs.sha256 if file.lfs else file.xet_hash for file in live_files}
        live_paths = {file.path for file in live_files} - {CATALOG_FILENAME}
        dead_files = [
            file
            for file in lfs_files
            if file.file_oid not in live_hashes
            and file.filename not in live_paths
            and (is_managed_path(file.filename) or file.filename == CATALOG_FILENAME)
        ]
        self._call_api("squash the history of", api.super_squash_history)
        self._call_api("delete LFS files of", api.permanently_delete_lfs_files, dead_files)
        self._head = self._fetch_state()[0]
        self.retaining_refs = retaining_refs
        other_refs = [*refs.converts, *(refs.pull_requests or [])]
        if names := [*retaining_refs, *(ref.ref for ref in other_refs)]:
            warn(
                f"The history of {self.name} was squashed, but these refs may still hold removed "
                f"data: {format_list(names)}. To erase it, delete them on the Hub and push again."
            )
        return True

    def finish_push(self) -> None:
        if not (self._public and self._is_private):
            return
        if self.retaining_refs:
            raise SaedbError(
                f"{self.name} is up to date but stays private, because removed data is still in "
                f"{format_list(self.retaining_refs)}. Delete those on the Hub, and push again."
            )
        self._call_api("publish", self._api.update_repo_settings, private=False)

    def _fetch_state(self) -> tuple[str | None, bool]:
        """Return the head commit, or None without a repository, and whether it is private."""

        def fetch_once() -> tuple[str | None, bool]:
            try:
                info = self._api.dataset_info(self._repo_id, expand=["sha", "private"])
            except RepositoryNotFoundError:
                return None, True
            return info.sha, bool(info.private)

        return request_with_retry(f"open {self.name}", fetch_once)

    def _list_tree(self, revision: str | None) -> list[RepoFile]:
        if revision is None:
            return []
        list_tree = _collect(self._api.list_repo_tree)
        entries = self._call_api("list", list_tree, recursive=True, revision=revision)
        return [entry for entry in entries if isinstance(entry, RepoFile)]

    def _commit(self, message: str, changes: Mapping[str, Path | bytes | None]) -> None:
        """Commit the new contents of each path in `changes`. None deletes the path."""
        operations = [
            CommitOperationDelete(path) if contents is None else CommitOperationAdd(path, contents)
            for path, contents in changes.items()
        ]
        create_commit = partial(self._api.create_commit, parent_commit=self._head)
        with disable_progress_bars():  # it draws one for each file, even without a terminal
            commit = self._call_api("commit to", create_commit, operations, commit_message=message)
        self._head = commit.oid

    def _call_api(
        self, action: str, method: Callable[..., T], *arguments: object, **options: object
    ) -> T:
        call = partial(method, self._repo_id, *arguments, repo_type="dataset", **options)
        return request_with_retry(f"{action} {self.name}", call)


def _collect(paginate: Callable[..., Iterable[T]]) -> Callable[..., list[T]]:
    """Make a lazy listing eager, so that its requests are inside the caller's retry."""
    return lambda *arguments, **options: list(paginate(*arguments, **options))
