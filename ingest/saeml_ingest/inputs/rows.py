"""The format-independent input row, column lookup, and bounded line reading."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice, repeat
from typing import IO, Any, NamedTuple

from saeml_schema.errors import SaedbError, option

MAX_ROW_CHARACTERS = 50_000_000
_ROW_BATCH_SIZE = 64  # a row may be a whole book, and more live rows cost garbage collections
_BLOCK_CHARACTERS = 2**14  # small enough that a block's rows rarely trigger a garbage collection


class Row(NamedTuple):
    line: int  # 1-based: the line number in plain text and JSON Lines, otherwise the row number
    location: str  # for error messages
    values: dict[str, Any]
    parent_key: str = ""  # the JSON key that contains the row, for error messages
    is_null_padded: bool = False  # columnar formats fill an object's missing keys with null

    @classmethod
    def from_value(cls, line: int, location: str, value: object) -> "Row":
        """Build a row from a mapping, a string, a list of turns or a list of token IDs."""
        if isinstance(value, Mapping):
            return cls(line, location, {str(name): member for name, member in value.items()})
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None or isinstance(value, str):
            return cls(line, location, {"text": value})
        if isinstance(value, list) and value:
            if isinstance(value[0], Mapping):
                return cls(line, location, {"messages": value})
            if all(type(token_id) is int for token_id in value):
                return cls(line, location, {"input_ids": value})
        raise SaedbError(f"{location}: expected an object or a string, not {type(value).__name__}.")

    @property
    def is_empty(self) -> bool:
        return all(value is None for value in self.values.values())

    def get(self, *names: str) -> Any:
        """Return the value of the first of `names` that the row has, ignoring case."""
        column = find_column(self.values, *names)
        return None if column is None else self.values[column]

    def build_error(self, problem: str) -> SaedbError:
        return SaedbError(f"{self.location}: {problem}")


def build_rows(
    lines: Iterable[int],
    locations: Iterable[str],
    records: Iterable[dict[str, Any]],
    is_null_padded: bool = False,
) -> Iterator[Row]:
    """Build rows without calling Python code, which is three times as fast as `Row()`."""
    fields = zip(lines, locations, records, repeat(""), repeat(is_null_padded), strict=False)
    return map(tuple.__new__, repeat(Row), fields)


def batch_rows(rows: Iterator[Row]) -> Iterator[list[Row]]:
    return iter(lambda: list(islice(rows, _ROW_BATCH_SIZE)), [])


def format_locations(prefix: str, numbers: Iterable[int]) -> list[str]:
    return [f"{prefix}{number}" for number in numbers]


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """Return the column that matches the earliest of `names`, ignoring case and outer spaces."""
    columns = list(columns)
    for name in names:
        if name in columns:
            return name
        for column in columns:
            if column.strip().lower() == name.lower():
                return column
    return None


@lru_cache(256)
def find_cached_column(columns: tuple[str, ...], *names: str) -> str | None:
    """Like `find_column`, for the keys that repeat in every row or turn."""
    return find_column(columns, *names)


def find_key_path(value: Any, name: str) -> list[str | int] | None:
    """Resolve a dotted name in `value`: `choices.0.text` gives ["choices", 0, "text"].

    A key may itself contain dots. The path ends early at a null, whose members count as null too.
    """
    components = name.split(".")
    for count in range(len(components), 0, -1):
        head, tail = ".".join(components[:count]), ".".join(components[count:])
        key: str | int | None = None
        if isinstance(value, dict):
            key = find_column(map(str, value), head)
        elif isinstance(value, list) and head.isdecimal() and int(head) < len(value):
            key = int(head)
        if key is None or (isinstance(value, dict) and key not in value):
            continue
        if not tail or value[key] is None:
            return [key]
        if subpath := find_key_path(value[key], tail):
            return [key, *subpath]
    return None


def get_nested_value(values: dict[str, Any], name: str) -> Any:
    """Return the value of a column name or dotted name, or None if it is missing."""
    value: Any = values
    for key in find_key_path(values, name) or ():
        value = value[key]
    return None if value is values else value


def pop_nested_value(values: Any, path: Sequence[Any]) -> Any:
    """Pop the value at `path`. Nested containers belong to the caller, so copy them first."""
    key, *subpath = path
    if not subpath:
        return values.pop(key) if isinstance(values, dict) else values[key]
    values[key] = values[key].copy()
    return pop_nested_value(values[key], subpath)


def iter_line_batches(
    file: IO[str], filename: str, newline: str = "\n", prefix: str = ""
) -> Iterator[list[str]]:
    """Yield lists of lines, with their endings. Reject one over `MAX_ROW_CHARACTERS` or with a NUL.

    `newline` is as in `open`, and `prefix` was already read from `file`.
    """
    line_count = 0
    while block := prefix + file.read(_BLOCK_CHARACTERS):
        lines, prefix = _split_lines(block, newline), ""
        remainder = "" if block[-1] == "\n" else file.readline(MAX_ROW_CHARACTERS + 1)
        if block[-1] == "\r" and not newline and remainder != "\n":  # the last line was complete
            lines += [remainder] if remainder else []
        else:
            lines[-1] += remainder
        is_suspect = len(lines[-1]) > MAX_ROW_CHARACTERS or "\0" in block or "\0" in remainder
        for number, line in enumerate(lines if is_suspect else (), line_count + 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise SaedbError(
                    f"{filename}, line {number}: over {MAX_ROW_CHARACTERS:,} characters."
                )
            if "\0" in line:
                raise SaedbError(
                    f"{filename}, line {number} contains a NUL character. If the file is text, "
                    f"specify its encoding, such as {option('encoding', 'utf-16-le')}."
                )
        line_count += len(lines)
        yield lines


def _split_lines(block: str, newline: str) -> list[str]:
    if not newline:
        return io.StringIO(block, newline).readlines()
    *lines, last_line = block.split(newline)
    return [line + newline for line in lines] + ([last_line] if last_line else [])


def take_lines(lines: Iterator[str], character_budget: int) -> list[str]:
    """Consume and return `lines` until their total length has exceeded `character_budget`."""
    head = []
    for line in lines:
        head.append(line)
        if (character_budget := character_budget - len(line)) < 0:
            break
    return head
