"""Assigns each input its source name in a store.

A file's source name is its basename, such as `dev.txt`. Files with the same basename get their
shortest unique path suffix: `hr/dev.txt` and `bs/dev.txt`. A stored name is stable, whether the
file is later ingested alone or with others.
"""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path, PurePath
from typing import NamedTuple

from saeml_ingest.inputs.source_resolver import IN_MEMORY_SOURCE_NAME, Source
from saeml_schema.errors import SaedbError, format_list, option
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot, retry_on_stale_snapshot

_HASHED_COMPONENT_COUNT, _COMPONENT_HASH_LENGTH = 6, 6
PathHashesBySource = Mapping[str, Collection[str]]  # the latest path hashes of each stored name


class ResolvedInput(NamedTuple):
    name: str
    source: Source

    @property
    def is_named(self) -> bool:
        """False for in-memory rows under the shared, append-only name `python`."""
        return self.name != IN_MEMORY_SOURCE_NAME or self.source.path is not None


def hash_source_path(source: Source) -> str:
    """Hash the path's last components separately, so that a shared store does not reveal them."""
    components = _split_path(source)[-_HASHED_COMPONENT_COUNT:] if source.path else ()
    digests = (hashlib.sha256(os.fsencode(component)).hexdigest() for component in components)
    return "/".join(digest[:_COMPONENT_HASH_LENGTH] for digest in digests)


def check_not_source(path: Path, store_root: Path) -> None:
    """Raise if the output `path` would replace a file that was ingested into the store."""
    records = retry_on_stale_snapshot(
        Snapshot(store_root), lambda snapshot: read_side_table(snapshot, "sources")
    )
    names = dict(zip(records["path"].to_pylist(), records["source"].to_pylist(), strict=True))
    for file in (path.expanduser(), path.expanduser().resolve()):
        if name := names.get(hash_source_path(Source(file.name, lambda: iter(()), file))):
            raise SaedbError(
                f"{path} is the input of the store's source {name}. Choose another output, or "
                "delete the file first."
            )


def strip_absolute_path(name: object) -> str:
    """Return the basename if `name` is an absolute path, and otherwise `str(name)`."""
    path = PurePath(str(name))
    return path.name if path.is_absolute() else str(name)


def assign_source_names(
    sources: list[Source], explicit_name: str | None, stored: PathHashesBySource
) -> list[ResolvedInput]:
    if explicit_name is not None:
        return _apply_explicit_name(sources, strip_absolute_path(explicit_name).strip(), stored)
    files_by_basename, stored_by_suffix = defaultdict(list), defaultdict(list)
    for source in sources:
        if source.path:
            files_by_basename[source.name].append(source)
    for name in stored:
        for suffix in _list_suffixes(name.split("/")):
            stored_by_suffix[suffix].append(name)
    names: dict[int, str] = {}
    for basename, files in files_by_basename.items():
        names |= _assign_unique_names(files, stored_by_suffix[basename], stored)
    inputs = [ResolvedInput(names.get(id(source), source.name), source) for source in sources]
    for name, count in Counter(resolved.name for resolved in inputs if resolved.is_named).items():
        if count > 1:
            raise SaedbError(
                f"{count} inputs would be stored as {name}. "
                f"Ingest them one at a time, and name each with {option('source', 'NAME')}."
            )
    return inputs


def _apply_explicit_name(
    sources: list[Source], name: str, stored: PathHashesBySource
) -> list[ResolvedInput]:
    """Use `NAME` for a single input, else `NAME/FILE`. A stored file keeps its stored name."""
    if not name:
        raise SaedbError(f"{option('source')} is empty, expected a name.")
    prefix = f"{name}/"
    children = {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
    inputs = assign_source_names(sources, None, children)
    if len(inputs) == 1 and not (sources[0].is_from_directory or inputs[0].name in children):
        return [ResolvedInput(name, sources[0])]
    if not all(resolved.is_named for resolved in inputs):
        raise SaedbError(f"{option('source')} names one list or frame. Ingest them one at a time.")
    path_hashes = stored.get(name, ())
    return [
        ResolvedInput(name if hash_source_path(source) in path_hashes else prefix + child, source)
        for child, source in inputs
    ]


def _assign_unique_names(
    files: list[Source], stored_names: list[str], stored: PathHashesBySource
) -> dict[int, str]:
    """Return a name for each `id(file)`. `files` and `stored_names` have the same basename."""
    suffixes = {id(file): _list_suffixes(_split_path(file)) for file in files}
    candidates = defaultdict(list)
    for file in files:
        if matches := set(suffixes[id(file)]).intersection(stored_names):
            name, path_hash = max(matches, key=len), hash_source_path(file)
            if path_hash not in stored[name]:  # the file may be stored under an explicit name
                name = next((other for other in stored if path_hash in stored[other]), name)
            candidates[name].append(file)
    names = {}
    for name, candidate_files in candidates.items():
        if stored_file := _find_stored_file(name, candidate_files, stored[name]):
            names[id(stored_file)] = name

    # A new file gets the shortest path suffix that no other file or stored name has.
    counts = Counter(suffix for file in files for suffix in suffixes[id(file)])
    counts.update(suffix for name in stored_names for suffix in _list_suffixes(name.split("/")))
    for file_id, paths in suffixes.items():
        names.setdefault(file_id, next((path for path in paths if counts[path] == 1), paths[-1]))
    return names


def _find_stored_file(name: str, files: list[Source], hashes: Collection[str]) -> Source | None:
    """Return the file whose path hash has the longest common suffix with one of `hashes`."""
    if len(files) == 1:
        return files[0]
    stored_suffixes = {suffix for path in hashes for suffix in _list_suffixes(path.split("/"))}
    file_suffixes = (_list_suffixes(hash_source_path(file).split("/")) for file in files)
    lengths = [len(stored_suffixes.intersection(suffixes)) for suffixes in file_suffixes]
    if lengths.count(max_length := max(lengths)) == 1:
        return files[lengths.index(max_length)]
    if hashes and max_length <= name.count("/") + 1:  # the stored file is in another directory
        return None
    raise SaedbError(
        f"The stored source {name} could be any of {format_list(file.path for file in files)}. "
        "If it is one of them, ingest that one alone first. "
        f"Otherwise rename them with {option('source', 'NAME')}."
    )


def _split_path(file: Source) -> list[str]:
    """Return the parent directories, then the name (`DIRECTORY/SPLIT` for a saved dataset)."""
    assert file.path
    parents = file.path.absolute().parent.resolve().parts[1:]  # a symlink keeps its own name
    return [*parents[: len(parents) - file.name.count("/")], file.name]


def _list_suffixes(components: list[str]) -> list[str]:
    """Return `dev.txt`, `hr/dev.txt`, `data/hr/dev.txt` and so on."""
    return ["/".join(components[-count:]) for count in range(1, len(components) + 1)]
