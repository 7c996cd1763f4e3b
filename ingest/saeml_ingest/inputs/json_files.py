"""JSON and JSON Lines readers. They stream top-level arrays, and large arrays inside objects."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice, repeat
from operator import contains
from typing import IO, Any

import msgspec

from saeml_ingest.inputs.inspect_logs import simplify_sample
from saeml_ingest.inputs.read_options import CONTENT_COLUMNS, ReadOptions
from saeml_ingest.inputs.rows import (
    MAX_ROW_CHARACTERS,
    Row,
    batch_rows,
    build_rows,
    format_locations,
    iter_line_batches,
)
from saeml_ingest.inputs.transcript_layouts import is_transcript_object, merge_log_entry
from saeml_schema.errors import SaedbError, format_error, format_list, option

_CHUNK_CHARACTERS = 2**16
_MAX_BUFFERED_CHARACTERS = 4_000_000  # a longer array inside an object is streamed
_MAX_SUGGESTED_KEYS = 100
_MAX_LOG_ENTRY_LENGTH = 3  # a request, its response and metadata
_SEPARATORS = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder()
_decode_object = msgspec.json.Decoder(dict).decode

RowValue = tuple[int, Any]  # (first line number, decoded value)


def read_json_lines(file: IO[str], filename: str, options: ReadOptions) -> Iterator[list[Row]]:
    """Yield batches of rows."""
    # A leading array contains the rows, unless each line is a separate array.
    prefix, is_array = file.read(1), False
    if prefix == "[":
        prefix += file.readline(_MAX_BUFFERED_CHARACTERS)
        is_one_line = prefix.rstrip().endswith("]") and prefix.endswith("\n")
        prefix += file.read(1)
        is_array = not (is_one_line and prefix.endswith("["))
    if is_array or options.rows is not None:
        yield from batch_rows(read_json(file, filename, options, prefix))
        return
    stop = 1
    for lines in iter_line_batches(file, filename, prefix=prefix):
        numbers = range(stop, stop := stop + len(lines))
        locations = format_locations(f"{filename}, line ", numbers)
        try:
            records = list(map(_decode_object, lines))
        except (ValueError, RecursionError):
            yield list(filter(None, map(_parse_line, numbers, locations, lines)))
            continue
        if any(map(contains, records, repeat("epoch"))):
            records = list(map(simplify_sample, records))
        yield list(build_rows(numbers, locations, records))


def _parse_line(number: int, location: str, line: str) -> Row | None:
    """Parse a line that may be blank, or have any JSON value."""
    if not line.strip():
        return None
    try:
        value = msgspec.json.decode(line)
    except (ValueError, RecursionError):
        try:
            value = json.loads(line)  # accepts NaN, which Python writes although JSON lacks it
        except (ValueError, RecursionError) as error:
            hint = f" If a value spans lines, pass {option('read_as', 'json')}."
            raise _build_syntax_error(location, error, hint if number == 1 else "") from None
    return _build_row(number, location, value)


def _build_row(number: int, location: str, value: object) -> Row:
    if type(value) is dict:
        return Row(number, location, simplify_sample(value) if "epoch" in value else value)
    return Row.from_value(number, location, merge_log_entry(value))


def read_json(
    file: IO[str], filename: str, options: ReadOptions, prefix: str = ""
) -> Iterator[Row]:
    """Read an array, a wrapper object or concatenated values. `prefix` was already consumed."""
    parser = _PullParser(file, filename, prefix)
    path = options.rows
    values = _iter_root_rows(parser, options) if path is None else _iter_nested_rows(parser, path)
    for number, (line, value) in enumerate(values, 1):
        row = _build_row(number, f"{filename}, line {line}", value)
        yield Row(*row[:3], key) if (key := path or parser.rows_key) else row


class _ValueTooLongError(SaedbError):
    """A value exceeds `max_length`. The parser is still at its start, so it can be streamed."""


class _PullParser:
    """A pull parser for the brackets and keys of a document; `json` decodes the values.

    ijson is unsuitable: it rejects NaN and integers over 63 bits, replaces a lone surrogate
    with "?", and reports no line numbers.
    """

    def __init__(self, file: IO[str], filename: str, prefix: str) -> None:
        self.filename, self.line = filename, 1
        self.rows_key = ""  # the key of the wrapper object that contains the rows, once detected
        self._file, self._buffer, self._offset = file, prefix, 0

    def _fill_buffer(self) -> bool:
        chunk = self._file.read(max(_CHUNK_CHARACTERS, len(self._buffer) - self._offset))
        self._buffer, self._offset = self._buffer[self._offset :] + chunk, 0
        return bool(chunk)

    def _advance_to(self, offset: int) -> None:
        self.line += self._buffer.count("\n", self._offset, offset)
        self._offset = offset

    def peek(self) -> str:
        """Skip whitespace and commas, and return the next character, or "" at end of file."""
        while True:
            self._advance_to(_SEPARATORS.match(self._buffer, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._buffer) or not self._fill_buffer():
                return self._buffer[self._offset : self._offset + 1]

    def read_value(self, max_length: int = MAX_ROW_CHARACTERS) -> Any:
        """Decode the next value, extending the buffer while the value may be incomplete."""
        while True:
            try:
                value, stop = _DECODER.raw_decode(self._buffer, self._offset)
            except (ValueError, RecursionError) as error:
                if len(self._buffer) - self._offset > max_length:
                    raise _ValueTooLongError(
                        f"{self.filename}, line {self.line}: a value is invalid, or has over "
                        f"{max_length:,} characters. If it contains the rows, specify their key "
                        f"with {option('rows')}."
                    ) from None
                error_offset = getattr(error, "pos", self._offset)
                line = self.line + self._buffer.count("\n", self._offset, error_offset)
                if self._fill_buffer():
                    continue
                raise _build_syntax_error(f"{self.filename}, line {line}", error) from None
            length = stop - self._offset
            # A number may continue in the next chunk, after at most 2 characters such as `e+`.
            if len(self._buffer) - stop > 2 or not self._fill_buffer():
                self._advance_to(self._offset + length)
                return value

    def iter_container(self, closing_bracket: str) -> Iterator[None]:
        """Enter an array or object, and yield before each element, which the caller must read."""
        self._offset += 1
        while self.peek() != closing_bracket:
            yield
        self._offset += 1

    def iter_array(self) -> Iterator[RowValue]:
        return ((self.line, self.read_value()) for _ in self.iter_container("]"))

    def iter_keys(self) -> Iterator[str]:
        """Yield each key of an object. The caller must read or skip its value."""
        for _ in self.iter_container("}"):
            key = self.read_value()
            if not isinstance(key, str) or self.peek() != ":":
                location = f"{self.filename}, line {self.line}"
                raise _build_syntax_error(location, ValueError("Expecting a key"))
            self._offset += 1
            self.peek()
            yield key

    def skip_value(self) -> None:
        if self.peek() == "{":
            for _ in self.iter_keys():
                self.skip_value()
        elif self.peek() == "[":
            for _ in self.iter_array():
                pass
        else:
            self.read_value()


def _iter_root_rows(parser: _PullParser, options: ReadOptions) -> Iterator[RowValue]:
    if parser.peek() == "[":
        line, elements = parser.line, parser.iter_array()
        head = list(islice(elements, _MAX_LOG_ENTRY_LENGTH + 1))
        is_log_entry = isinstance(entry := merge_log_entry([value for _, value in head]), dict)
        yield from [(line, entry)] if is_log_entry else chain(head, elements)
        if parser.peek() and not is_log_entry:
            location = f"{parser.filename}, line {parser.line}"
            raise SaedbError(f"{location} has extra data after its top-level array.")
    elif parser.peek() == "{":
        yield from _iter_object_rows(parser, options.known_columns)
    while parser.peek():
        yield parser.line, parser.read_value()


def _iter_object_rows(parser: _PullParser, known_columns: set[str]) -> Iterator[RowValue]:
    """Yield the first object as a row, or the rows that it wraps if it is the only value."""
    line, members, streamed_keys = parser.line, dict[str, Any](), list[str]()
    is_inspect_log = False

    def check_single_key(keys: list[str]) -> None:
        if len(keys) > 1:
            raise SaedbError(
                f"{parser.filename} has rows under several keys. Choose with {option('rows')} "
                f"from: {format_list(keys)}."
            )

    def is_row(value: object) -> bool:
        keys = value if isinstance(value, dict) else ()
        return any(key.strip().lower() in known_columns for key in keys)

    for key in parser.iter_keys():
        if key == "samples" and "eval" in members and parser.peek() == "[":  # an Inspect log
            parser.rows_key = key
            yield from parser.iter_array()
            is_inspect_log = True
            continue
        if is_inspect_log:
            parser.skip_value()
            continue
        is_index = key == "index" and "columns" in members  # pandas row labels
        can_stream = parser.peek() == "[" and key.lower() not in known_columns and not is_index
        max_length = _MAX_BUFFERED_CHARACTERS if can_stream else MAX_ROW_CHARACTERS
        try:
            members[key] = parser.read_value(max_length)
        except _ValueTooLongError:
            if not can_stream:
                raise
            streamed_keys.append(key)
            parser.rows_key = key
            check_single_key([*_find_list_keys(members, dict), *streamed_keys])
            names = members.get("columns") if key == "data" else None
            yield from ((line, _zip_columns(names, row)) for line, row in parser.iter_array())
    if is_inspect_log:
        return
    if streamed_keys:
        check_single_key([*streamed_keys, *_find_list_keys(members, dict)])
        return
    if parser.peek():
        rows = [members]
    elif isinstance(members.get("columns"), list) and isinstance(members.get("data"), list):
        rows = [_zip_columns(members["columns"], row) for row in members["data"]]
    elif is_row(members):
        rows = _transpose_columns(members, known_columns) or [members]
    elif is_transcript_object(members):
        rows = [members]
    elif keys := _find_list_keys(members, dict) or _find_text_list_keys(members):
        check_single_key(keys)
        parser.rows_key = keys[0]
        rows = members[keys[0]]
    elif members and all(map(is_row, members.values())):
        rows = [{"key": key, **row} for key, row in members.items()]
    else:
        rows = [members]
    yield from ((line, row) for row in rows)


def _find_list_keys(members: dict[str, Any], item_type: type) -> list[str]:
    """Return the keys whose value is a list that starts with an `item_type`."""
    lists = {key: value for key, value in members.items() if isinstance(value, list) and value}
    return [key for key, value in lists.items() if isinstance(value[0], item_type)]


def _find_text_list_keys(members: dict[str, Any]) -> list[str]:
    """Return the keys of string lists, or [] if a multi-word string makes `members` a row."""
    has_text = any(isinstance(value, str) and " " in value for value in members.values())
    return [] if has_text else _find_list_keys(members, str)


def _zip_columns(names: object, row: Any) -> Any:
    """Convert a row in the pandas `orient="split"` layout to a dictionary."""
    if isinstance(row, list) and isinstance(names, list) and len(row) == len(names):
        return dict(zip(names, row, strict=True))
    return row


def _transpose_columns(members: dict[str, Any], known_columns: set[str]) -> list[dict[str, Any]]:
    """Return rows if every member is a column: a list, or a pandas mapping from row numbers."""
    columns: list[list[Any]] = []
    for column in members.values():
        if isinstance(column, dict) and all(map(str.isdecimal, column)):
            column = list(column.values())
        if not isinstance(column, list) or (columns and len(column) != len(columns[0])):
            return []
        columns.append(column)
    rows = [dict(zip(members, values, strict=True)) for values in zip(*columns, strict=True)]
    # A single row of turns or token IDs has this shape too, but its items are not texts or lists.
    for key, value in rows[0].items() if rows else ():
        is_content = key.lower() in known_columns and key.lower() in CONTENT_COLUMNS
        if is_content and not isinstance(value, str | list):
            return []
    return rows


def _iter_nested_rows(parser: _PullParser, path: str) -> Iterator[RowValue]:
    """Yield the values at a key path such as `data.paragraphs`, flattening the arrays on it."""
    skipped_paths: dict[str, None] = {}
    has_match = False

    def iter_values_at(subpath: str) -> Iterator[RowValue]:
        nonlocal has_match
        token = parser.peek()
        if not subpath:
            has_match = True
            yield from parser.iter_array() if token == "[" else [(parser.line, parser.read_value())]
        elif token == "[":
            for _ in parser.iter_container("]"):
                yield from iter_values_at(subpath)
        elif token == "{":
            for key in parser.iter_keys():
                if f"{subpath}.".startswith(f"{key.lower()}."):
                    yield from iter_values_at(subpath[len(key) + 1 :])
                else:
                    if len(skipped_paths) < _MAX_SUGGESTED_KEYS:
                        skipped_paths[path[: len(path) - len(subpath)] + key] = None
                    parser.skip_value()
        else:
            parser.read_value()

    try:
        while parser.peek():
            yield from iter_values_at(path.lower())
    except RecursionError as error:
        raise _build_syntax_error(parser.filename, error) from None
    if not has_match:
        raise SaedbError(
            f"{parser.filename} has no key {path!r}. Choose with {option('rows')} from: "
            f"{format_list(skipped_paths)}."
        )


def _build_syntax_error(location: str, error: Exception, hint: str = "") -> SaedbError:
    reason = "nested too deeply" if isinstance(error, RecursionError) else format_error(error)
    return SaedbError(f"{location} is not valid JSON: {getattr(error, 'msg', reason)}.{hint}")
