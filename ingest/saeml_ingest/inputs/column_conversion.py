"""Converts the columns of a command's inputs to their types, consistently with the store.

A sheet has no types, so all its columns are inferred. In JSON, Arrow and Python rows a string stays
a string, unless its column also has typed values, or a requested or stored type.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, repeat
from operator import attrgetter
from types import NoneType

from saeml_ingest.inputs.read_options import DecimalSeparator, ReadOptions
from saeml_ingest.inputs.rows import Row, batch_rows
from saeml_ingest.inputs.sentences import to_python_value
from saeml_ingest.inputs.type_inference import ColumnProfile, Locator
from saeml_ingest.inputs.type_registry import Outcome, TypeRegistry, format_type_option
from saeml_schema.format.column_values import infer_value_type, to_text
from saeml_schema.format.manifest_schema import ColumnType

_MAX_CACHED_CELLS, _MIN_COLUMN_CACHE_SIZE = 100_000, 500
_UNTYPED_COLUMNS = {"language", "script", "segments"}


class _Column:
    """Converts one column of one input, a batch at a time."""

    def __init__(self, profile: ColumnProfile, registry: TypeRegistry) -> None:
        self.profile, self._registry = profile, registry
        self._native_dtype: ColumnType | None = None  # of the values that are not strings
        self._keeps_strings = False
        self._unchanged_types: set[type] = {NoneType}  # Python types that need no further check
        registry.warning_sources.append((profile.name.lower(), self._describe_text_cause))
        registry.numeric_checks[profile.name.lower()].append(self._can_be_numeric)

    def _can_be_numeric(self) -> bool:
        """Return whether every string so far is a number or a marker."""
        formats = self.profile.formats
        return any(entry.dtype in ("integer", "float") for entry in formats)

    def convert_cells(
        self, cells: Sequence[str], locate: Locator, decimal: DecimalSeparator | None
    ) -> Sequence[object]:
        """Convert a batch that `profile.update` has seen."""
        profile, target = self.profile, self.profile.target
        if profile.is_tolerant and not profile.value_count:
            return _replace_empty_cells(cells)
        if selected := profile.choose_format(decimal):
            # A stored integer column is promoted to float, which loses nothing.
            is_promotable = target == "integer" and not profile.is_requested
            dtype = selected.dtype if target is None or is_promotable else target
            self._record(dtype, selected.is_lossless and not profile.has_markers)
            return profile.convert(cells, selected, dtype)
        if profile.value_count or not profile.formats:
            self._record("text", is_lossless=True, location=locate(0))
        elif profile.has_markers:
            marker_dtype = (
                target or self._native_dtype or self._registry.get_inferred_type(profile.name)
            )
            if marker_dtype not in (None, "null", "text"):
                self._record(marker_dtype or "null", is_lossless=False)
                return profile.convert(cells, None, "null")
            self._record("null", is_lossless=True)
        return _replace_empty_cells(cells)

    def _record(self, dtype: ColumnType, is_lossless: bool, location: str = "") -> None:
        profile = self.profile
        if profile.target is None:
            location = profile.mismatch_location or profile.first_location or location
            self._registry.record(profile.name, Outcome(dtype, is_lossless, location))

    def convert_records(
        self, records: list[dict[str, object]], locate: Locator, infers_strings: bool
    ) -> None:
        """Convert this column in a batch of records with typed values, in place."""
        profile, name, target = self.profile, self.profile.name, self.profile.target
        if self._unchanged_types.issuperset(map(type, map(dict.get, records, repeat(name)))):
            return
        cells = [""] * len(records)  # the values that must be parsed
        for index, record in enumerate(records):
            if (value := to_python_value(original := record.get(name))) is None:
                continue
            if isinstance(value, datetime) and value.tzinfo and target != "text":
                record[name] = value = value.astimezone(UTC).replace(tzinfo=None)
            if isinstance(value, str) or not self._accept_value(value, locate(index)):
                record[name] = text = to_text(value)
                cells[index] = text or " "  # an empty string counts as a marker
            elif record[name] is original:
                self._unchanged_types.add(type(original))
        if not any(cells):
            return
        profile.update(cells, locate)
        has_type = infers_strings or self._native_dtype or target not in (None, "text")
        if not (has_type or profile.value_count):  # only markers, which other inputs may type
            has_type = self._registry.get_inferred_type(name) not in (None, "text", "null")
        self._keeps_strings = not has_type
        if self._keeps_strings:
            self._record("text" if profile.value_count else "null", is_lossless=True)
        is_text = self._keeps_strings or target == "text"
        may_convert = self._registry.can_restart and not target and self._can_be_numeric()
        if not profile.formats or (profile.value_count and is_text and not may_convert):
            self._unchanged_types.add(str)
        if not is_text:
            values = self.convert_cells(cells, locate, None)
            for record, cell, value in zip(records, cells, values, strict=True):
                if cell and not isinstance(value, str):
                    record[name] = value

    def _accept_value(self, value: object, location: str) -> bool:
        """Return whether a value that is not a string fits the column as it is."""
        profile, dtype = self.profile, infer_value_type(value)
        if profile.target is None:
            if dtype != "json":
                self._native_dtype = None if dtype == "text" else dtype
                self._registry.record(profile.name, Outcome(dtype, True, location))
            return True
        if profile.is_requested:
            return dtype == profile.target
        return profile.target in ("text", dtype) or {dtype, profile.target} == {"integer", "float"}

    def _describe_text_cause(self) -> str | None:
        profile = self.profile
        name, fits = profile.name, profile.formats and profile.value_count
        if profile.is_requested or (self._keeps_strings and name.lower().endswith("id")):
            return None
        dtype = profile.formats[0].dtype if fits else "text"
        if self._keeps_strings:
            if dtype not in ("integer", "float"):
                return None
            fix = format_type_option(name, dtype)
            return (
                f"The column {name} is text, since its numbers are strings, as at "
                f"{profile.first_location}. To convert them, pass {fix}."
            )
        if self._registry.stored.get(name.lower()) == "text" and fits:
            return (
                f"The column {name} stays text, as it is stored, although it could be {dtype} at "
                f"{profile.first_location}. {self._registry.retype_hint}"
            )
        return None if profile.target else profile.describe_text_cause()


def _replace_empty_cells(cells: Sequence[str]) -> Sequence[object]:
    return cells if all(cells) else [cell or None for cell in cells]


class InputConverter:
    """Converts the columns of one input.

    `usual_decimal` is a point for a comma-separated file, a comma for a semicolon-separated one,
    and None if the kind of file implies neither.
    """

    def __init__(self, options: ReadOptions, usual_decimal: DecimalSeparator | None = ".") -> None:
        self._options, self._usual_decimal = options, usual_decimal
        self._registry = options.registry or TypeRegistry(options.column_types)
        self._columns: dict[str, _Column | None] = {}  # None for a column that is never converted

    def _get_columns(self, names: Sequence[str]) -> list[_Column | None]:
        if new_names := [name for name in names if name not in self._columns]:
            options, registry = self._options, self._registry
            content_columns = options.find_content_columns(names)
            cache_size = max(_MAX_CACHED_CELLS // len(names), _MIN_COLUMN_CACHE_SIZE)
            for name in new_names:
                registry.input_columns.setdefault(name.lower(), name)
                is_raw = name in content_columns or name.lower() in _UNTYPED_COLUMNS
                is_raw |= not options.infer_types
                is_raw |= not (registry.infers_types or name.lower() in registry.requested)
                self._columns[name] = None
                if not is_raw:
                    profile = ColumnProfile(
                        name, registry, options, self._usual_decimal, cache_size
                    )
                    self._columns[name] = _Column(profile, registry)
        return [self._columns[name] for name in names]

    def profile_cells(
        self, names: Sequence[str], columns: Iterable[Sequence[str]], locate: Locator
    ) -> None:
        """Update the types with a batch of a sheet, given as one sequence of cells per column."""
        for column, cells in zip(self._get_columns(names), columns, strict=True):
            if column:
                column.profile.update(cells, locate)

    @property
    def needs_all_cells(self) -> bool:
        return any(column and column.profile.needs_all_cells for column in self._columns.values())

    def convert_cells(
        self, names: Sequence[str], cell_columns: Iterable[Sequence[str]], locate: Locator
    ) -> list[Sequence[object]]:
        """Convert a batch that `profile_cells` has seen."""
        columns = self._get_columns(names)
        decimals = {column.profile.proven_decimal for column in columns if column} - {None}
        decimal = decimals.pop() if len(decimals) == 1 else None
        return [
            column.convert_cells(cells, locate, decimal) if column else _replace_empty_cells(cells)
            for column, cells in zip(columns, cell_columns, strict=True)
        ]

    def convert_rows(self, rows: list[Row], infers_strings: bool = False) -> list[Row]:
        """Convert a batch of rows with typed values, in place."""
        records = list(map(attrgetter("values"), rows))
        if not self._columns.keys() >= (names := set(chain.from_iterable(records))):
            self._get_columns(list(dict.fromkeys(chain.from_iterable(records))))
        for name, column in self._columns.items():
            if column and name in names:
                column.convert_records(records, lambda index: rows[index].location, infers_strings)
        return rows


def convert_rows(
    rows: Iterator[Row], options: ReadOptions, infers_strings: bool = False
) -> Iterator[Row]:
    """Convert rows that are not from a sheet. `infers_strings` is for formats without types."""
    if options.registry is None:
        return rows
    return convert_batches(batch_rows(rows), options, infers_strings)


def convert_batches(
    batches: Iterator[list[Row]], options: ReadOptions, infers_strings: bool = False
) -> Iterator[Row]:
    if options.registry is not None:
        batches = map(InputConverter(options).convert_rows, batches, repeat(infers_strings))
    return chain.from_iterable(batches)
