"""Expands inputs into sources: files, directories, glob patterns, datasets and in-memory tables."""

import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from functools import partial
from os.path import isdir, isfile, lexists  # unlike pathlib, these never raise for an invalid path
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from saeml_ingest.inputs import files
from saeml_ingest.inputs.column_conversion import convert_rows
from saeml_ingest.inputs.documents import PROSE_SUFFIXES
from saeml_ingest.inputs.hub_datasets import open_hub_dataset
from saeml_ingest.inputs.read_options import InputSpec, ReadOptions, RowData
from saeml_ingest.inputs.rows import Row
from saeml_schema import errors
from saeml_schema.errors import SaedbError, format_error, format_list, require_extra
from saeml_schema.write.atomic_write import is_store

if TYPE_CHECKING:
    import pandas as pd

IN_MEMORY_SOURCE_NAME = "python"
_FRAME_CHUNK_ROWS = 16 * files.BATCH_ROWS
_PROJECT_DOCUMENT = re.compile(
    r"(readme([._-].*)?|licen[cs]e|copying|changelog|citation|contributing)\.(md|rst)", re.I
)
_NON_DATA_FILE = re.compile(
    r"(readme|licen[cs]e|copying|changelog|citation|contributing)(\.(txt|cff))?"
    r"|dataset_infos?\.json|thumbs\.db|desktop\.ini|makefile|dockerfile|manifest\.in|py\.typed"
    r"|go\.(mod|sum)|(requirements(-\w+)?|constraints|cmakelists)\.txt"
    r"|(package(-lock)?|[jt]sconfig(\.\w+)?|composer|pyrightconfig|renovate)\.json"
    r"|(pom|build|web|androidmanifest)\.xml|(gem|rake|proc|pip|just|jenkins)file"
    r"|version|authors|notice|codeowners|todo"
    r"|.*\.(ipynb|dtd|ya?ml|toml|cfg|ini|log|lock|pyc|o|svg|ico|webp|ttf|woff2?)",
    re.IGNORECASE,
)
_HIDDEN_PREFIXES = (".", "~$", "__MACOSX", "__pycache__", "_SUCCESS", "node_modules")
_MAX_BLANK_BYTES = 100
_MAX_CODE_FILES_PER_DATA_FILE = 4  # with more, a directory may be a repository with some fixtures


@dataclass(frozen=True)
class Source:
    """One lazily read input."""

    name: str  # a file name, a dataset name or IN_MEMORY_SOURCE_NAME
    iter_rows: Callable[[], Iterator[Row]]  # restarts at each call, if `is_repeatable`
    path: Path | None = None  # of a file, or of a dataset saved to disk
    size_bytes: int | None = None
    row_count: int | None = None  # if known without reading
    is_repeatable: bool = True  # False for a generator or a pipe
    is_from_directory: bool = False  # also True for a glob match: a later run may find more files
    aliases: tuple[str, ...] = ()  # every name of a Hub dataset, such as `X` and `X:train`

    def use_stored_alias(self, stored_names: Container[str]) -> "Source":
        """Return the source under the first of its aliases that a store already has."""
        name = next((alias for alias in self.aliases if alias in stored_names), self.name)
        return self if name == self.name else replace(self, name=name)


def open_sources(inputs: Iterable[InputSpec], options: ReadOptions) -> Iterator[Source]:
    """Yield a source for each input, or each file of a directory or pattern, without duplicates."""
    seen_paths: set[Path] = set()
    specs_by_dataset: dict[frozenset[str], InputSpec] = {}
    for spec in inputs:
        for source in _expand_input(spec, options):
            if source.path:
                if source.path.resolve() in seen_paths:
                    continue
                seen_paths.add(source.path.resolve())
            elif source.aliases:
                if (previous := specs_by_dataset.get(frozenset(source.aliases))) is not None:
                    if re.search(r"[@[]", f"{previous}{spec}") and previous != spec:
                        raise SaedbError(f"{previous} and {spec} are the same source. Pass one.")
                    continue
                specs_by_dataset[frozenset(source.aliases)] = spec
            yield source


def _expand_input(spec: InputSpec, options: ReadOptions) -> Iterator[Source]:
    if isinstance(spec, list | tuple) and spec and all(map(_is_file_path, spec)):
        yield from open_sources(spec, options)
    elif isinstance(spec, str) and re.match("hf:(?!//)", spec):
        dataset = open_hub_dataset(spec)
        yield Source(
            dataset.names[0],
            lambda: convert_rows(dataset.iter_rows(), options),
            aliases=dataset.names,
        )
    elif isinstance(spec, str) and re.match(r"\w\w+://", spec):
        raise SaedbError(f"{spec} is a URL, expected a path. Download the file first.")
    elif isinstance(spec, str | os.PathLike):
        pattern = Path(spec).expanduser()
        for path in _expand_path(pattern, options):
            if isdir(path):  # noqa: PTH112
                yield from _open_saved_dataset(path, options, pattern)
            else:
                size_bytes = path.stat().st_size if isfile(path) else None  # noqa: PTH113
                read = partial(files.read_rows, path, options)
                is_repeatable, is_from_directory = size_bytes is not None, path != pattern
                yield Source(
                    path.name, read, path, size_bytes, None, is_repeatable, is_from_directory
                )
    else:
        row_count = len(spec) if isinstance(spec, Sized) and not isinstance(spec, Mapping) else None
        read = partial(_read_memory_rows, spec, options, "")
        is_repeatable = not isinstance(spec, Iterator)
        yield Source(IN_MEMORY_SOURCE_NAME, read, row_count=row_count, is_repeatable=is_repeatable)


def _is_file_path(value: object) -> bool:
    """Distinguish a path from a text: a string must have a suffix and name an existing file."""
    if isinstance(value, str):
        return bool(Path(value).suffix) and isfile(value)  # noqa: PTH113
    return isinstance(value, os.PathLike)


def _expand_path(pattern: Path, options: ReadOptions) -> list[Path]:
    """Return the files and saved datasets that a path or glob pattern matches, sorted by name."""
    if isdir(pattern):  # noqa: PTH112
        matches = [pattern]
    elif lexists(pattern) or not re.search(r"[*?[]", str(pattern)):
        return [pattern]
    elif not (matches := sorted(map(Path, glob.glob(str(pattern), recursive=True)))):  # noqa: PTH207
        raise SaedbError(f"No file matches {pattern}.")
    paths = list(dict.fromkeys(path for match in matches for path in _walk_directory(match)))
    candidates = [path for path in paths if _is_readable(path, options)]
    documents = {path for path in candidates if files.is_document(path)}
    project_documents = {path for path in documents if _PROJECT_DOCUMENT.fullmatch(path.name)}
    skipped_paths = set(paths).difference(candidates)
    hint = "To read one, pass its path."
    # Beside data files, even unreadable ones, READMEs and code are not the input.
    if len(documents) < len(candidates) or (skipped_paths and documents == project_documents):
        code = {path for path in documents if files.get_format_suffix(path) not in PROSE_SUFFIXES}
        skipped_paths |= code | project_documents
        if code:
            _check_data_outweighs_code(pattern, set(candidates) - documents, code)
            hint += f" For code, pass a pattern that ends in **/*{min(code).suffix}."
    ignored_paths = skipped_paths.union(filter(_is_blank, documents))
    if not (data_paths := [path for path in candidates if path not in ignored_paths]):
        raise SaedbError(f"{pattern} contains no file in a supported format.")
    if skipped_paths:
        names = format_list((path.name for path in sorted(skipped_paths)), 5)
        errors.warn(f"Skipped non-data files in {pattern}: {names}. {hint}")
    return data_paths


def _check_data_outweighs_code(pattern: Path, data: set[Path], code: set[Path]) -> None:
    data_bytes, code_bytes = (sum(path.stat().st_size for path in paths) for paths in (data, code))
    if data and len(code) > _MAX_CODE_FILES_PER_DATA_FILE * len(data) and code_bytes > data_bytes:
        (code_suffix, _), *_ = Counter(path.suffix for path in sorted(code)).most_common()
        raise SaedbError(
            f"{pattern} has {len(code):,} files of source code, and also data such as {min(data)}. "
            f"To read the code, pass a pattern that ends in **/*{code_suffix}. To read the data, "
            "pass its path."
        )


def _is_readable(path: Path, options: ReadOptions) -> bool:
    is_unsupported = files.get_format_suffix(path) in files.UNSUPPORTED_SUFFIXES
    return not (_NON_DATA_FILE.fullmatch(path.name) or (is_unsupported and not options.read_as))


def _is_blank(path: Path) -> bool:
    """Detect a document without text, such as an empty `__init__.py`."""
    is_small = path.is_file() and path.stat().st_size < _MAX_BLANK_BYTES
    return is_small and not path.read_bytes().strip()


def _walk_directory(path: Path) -> Iterator[Path]:
    if not path.is_dir() or _is_saved_dataset(path):
        yield path
    elif not is_store(path):
        for child in sorted(path.iterdir()):
            is_cycle = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not child.name.startswith(_HIDDEN_PREFIXES) and not is_cycle:
                yield from _walk_directory(child)


def _is_saved_dataset(directory: Path) -> bool:
    is_split = all((directory / name).exists() for name in ("state.json", "dataset_info.json"))
    return is_split or (directory / "dataset_dict.json").exists()


def _open_saved_dataset(directory: Path, options: ReadOptions, pattern: Path) -> Iterator[Source]:
    """Open the output of `save_to_disk`. Yield a source for `options.rows`, or for every split."""
    require_extra("ingest", "datasets")
    from datasets import load_from_disk

    try:
        dataset = load_from_disk(str(directory), keep_in_memory=False)
    except Exception as error:  # `datasets` raises many exception types
        raise SaedbError(f"Could not load dataset {directory}: {format_error(error)}") from error
    splits = dict(dataset) if isinstance(dataset, Mapping) else {"": dataset}
    if (split := options.rows) is not None and "" not in splits:
        if split not in splits:
            raise errors.make_unknown_error("split", split, splits)
        splits = {split: splits[split]}
    for split_name, rows in splits.items():
        path = directory / split_name
        size_bytes = sum(file.stat().st_size for file in path.glob("*.arrow"))
        name = Path(directory.resolve().name, split_name).as_posix()
        read = partial(_read_memory_rows, rows.with_format(None), options, f"{path}, ")
        yield Source(name, read, path, size_bytes, len(rows), is_from_directory=path != pattern)


def _read_memory_rows(data: RowData, options: ReadOptions, location_prefix: str) -> Iterator[Row]:
    return convert_rows(iter_memory_rows(data, location_prefix), options)


def iter_memory_rows(data: RowData, location_prefix: str = "") -> Iterator[Row]:
    """Yield the rows of a table, a dataset, a dictionary of columns or any iterable."""
    library = type(data).__module__.partition(".")[0]
    if library == "pandas":
        data = _iter_frame_records(cast("pd.DataFrame | pd.Series", data))
    elif hasattr(data, "__arrow_c_stream__"):
        try:
            batches = pa.RecordBatchReader.from_stream(data)
        except pa.ArrowInvalid:  # a single column
            batches = pa.table({"text": pa.chunked_array(data)}).to_batches()
        yield from files.iter_arrow_rows(batches, "the table")
        return
    elif isinstance(data, Mapping) and type(data).__name__.endswith("DatasetDict"):
        raise SaedbError(f"Choose one split of the dataset: {', '.join(data)}.")
    elif isinstance(data, Mapping):
        names, columns = data.keys(), data.values()
        if any(isinstance(column, str) or not isinstance(column, Iterable) for column in columns):
            raise SaedbError("Expected a list of rows, or a dictionary whose values are all lists.")
        data = (dict(zip(names, values, strict=True)) for values in zip(*columns, strict=True))
    for number, value in enumerate(data, 1):
        row = Row.from_value(number, f"{location_prefix}row {number}", value)
        yield row._replace(is_null_padded=True) if library in ("pandas", "datasets") else row


def _iter_frame_records(data: "pd.DataFrame | pd.Series") -> Iterator[dict[str, Any]]:
    """Yield records, with named index levels as columns and None for every missing value."""
    frame = data if hasattr(data, "columns") else data.to_frame("text")
    index_names = [name for name in frame.index.names if name and name not in frame.columns]
    for start in range(0, len(frame), _FRAME_CHUNK_ROWS):
        chunk = frame.iloc[start : start + _FRAME_CHUNK_ROWS]
        chunk = chunk.reset_index(index_names) if index_names else chunk
        yield from chunk.astype(object).where(chunk.notna(), None).to_dict("records")
