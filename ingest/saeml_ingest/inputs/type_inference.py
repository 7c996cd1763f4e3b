"""Chooses the type of one input column from its cells, and converts them.

A column starts with every `CellFormat` as a candidate, and each cell eliminates those that cannot
parse it. It is text if none remains. If its type is requested or stored, only that type's formats
are candidates, and a cell that eliminates the last one is an error.
"""

import re
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from itertools import combinations, filterfalse
from typing import get_args

from saeml_ingest.inputs.cell_formats import (
    BooleanFormat,
    CellFormat,
    DateFormat,
    NumberFormat,
    ParsedCells,
)
from saeml_ingest.inputs.comma_lists import CommaEvidence, is_list_name
from saeml_ingest.inputs.read_options import DecimalSeparator, ReadOptions
from saeml_ingest.inputs.type_registry import TypeRegistry, format_type_option
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.column_values import MISSING_VALUES
from saeml_schema.format.manifest_schema import ColumnType

Locator = Callable[[int], str]  # from an index in a batch to its location, for messages

_MAX_MARKER_LENGTH = 16  # with padding
_ALL_INTEGERS = re.compile(r"(?:(?:0|-?[1-9][0-9]{0,14})\0)*+")
# Cells that no format accepts, but that a user would expect to compute with.
_NUMBER_LIKE = re.compile(
    r"(?!\+?[0-9]+$)\(?[-+]?[$€£¥₹]?[0-9]+([.,][0-9]+|([.,][0-9]{3})+)?(\)|-| [^\W\d]{1,3})?"
)
_DATE_LIKE = re.compile(
    r"([0-9]{1,2}/[0-9]{1,2}/|([0-9]{2}[-.]){2}|[0-9]{1,2}-[A-Za-z]{3}-)([0-9]{2}){1,2}( .*)?"
)
# In columns with these names, `3.10` is not 3.1.
_IDENTIFIER_NAME = re.compile(r"(\b|_)(id|version)$|arxiv")
_DATE_ORDERS = ["%d/%m/%Y", "%m/%d/%Y"]
_PLURALS = {"boolean": "booleans", "date": "dates", "timestamp": "dates"}


def is_missing_value(cell: str) -> bool:
    return len(cell) <= _MAX_MARKER_LENGTH and cell.strip().lower() in MISSING_VALUES


def _are_integers(cells: Sequence[str]) -> bool:
    return bool(_ALL_INTEGERS.fullmatch("\0".join(cells) + "\0"))


class ColumnProfile:
    """The formats that fit the cells of one column of one input so far.

    `usual_decimal` is the separator that the kind of file implies, if any.
    `cache_size` bounds the number of distinct cells that are kept in memory.
    """

    def __init__(
        self,
        name: str,
        registry: TypeRegistry,
        options: ReadOptions,
        usual_decimal: DecimalSeparator | None,
        cache_size: int,
    ) -> None:
        key, self.name, self._registry = name.lower(), name, registry
        target = ChainMap(registry.requested, registry.stored, registry.unified).get(key)
        self.target = target = "text" if target == "json" else target
        self.is_requested = is_requested = key in registry.requested
        self.is_tolerant = key in registry.tolerant_columns
        self.value_count = 0  # of the cells that are neither empty nor a marker
        self.has_markers = False
        self.first_location = ""
        self._is_typed = is_typed = target not in (None, "text")
        self._usual_decimal = None if options.decimal else usual_decimal
        is_known_numeric = bool(options.decimal or is_requested)
        self._commas = CommaEvidence(name, is_known_numeric or registry.stored.get(key) == "float")
        self._list_location = ""  # of `_commas.list_cell`
        numbers: list[CellFormat] = []
        for decimal in [options.decimal] if options.decimal else get_args(DecimalSeparator):
            requires_comma = self._usual_decimal == "." and decimal == ","
            number = NumberFormat(decimal, is_requested, requires_comma, cache_size)
            number.keeps_trailing_zeros = not is_typed and bool(_IDENTIFIER_NAME.search(key))
            number.rejects_commas = not is_known_numeric and is_list_name(name)
            numbers.append(number)
        date_formats = [options.date_format] if options.date_format else _DATE_ORDERS
        dates: list[CellFormat] = [
            DateFormat(
                date_format, bool(options.date_format), is_requested, lambda: registry.connection
            )
            for date_format in date_formats
        ]
        if target in ("integer", "float"):
            self.formats = numbers
            for candidate in numbers if target == "float" else ():
                candidate.dtype = target  # so that an integer beyond 2**53 is a conflict
        elif target in ("date", "timestamp"):
            self.formats = dates
        else:  # dates come first, since the user's format may be %Y%m%d
            self.formats = [BooleanFormat(is_typed), *(() if is_typed else dates + numbers)]
        self._closest: CellFormat | None = None  # the last candidate to be eliminated
        self._closest_share = 0.0  # the fraction of the cells that it had parsed
        self._lookalike: tuple[str, str, str] | None = None  # (plural noun, cell, location)
        self._ambiguous_cell: tuple[str, str] | None = None  # (cell, location)
        self._last_values: dict[CellFormat, ParsedCells] = {}  # `convert` need not parse them again
        self._cache_size = cache_size
        self._accepted_cells = {""}  # by all of `formats`
        self._converted: ParsedCells = {}
        self._conversion: tuple[CellFormat | None, ColumnType] | None = None  # of `_converted`

    def update(self, cells: Sequence[str], locate: Locator) -> None:
        """Eliminate the formats that cannot parse one of `cells`."""
        if not self.formats or (self.is_requested and self.target == "text"):
            self.formats = []
            return
        new_cells = () if self._are_plain_integers(cells) else cells
        counts = Counter(filterfalse(self._accepted_cells.__contains__, new_cells))
        if self.value_count:  # otherwise the accepted cells are all markers
            accepted_count = len(cells) - cells.count("") - counts.total()
            self.value_count += accepted_count
            for candidate in self.formats:
                candidate.match_count += accepted_count
        if not counts:
            return
        if len(self._accepted_cells) < self._cache_size:
            self._accepted_cells.update(counts)  # a format that rejects one is eliminated below
        parsed = self.formats[-1].parse(counts)  # first, since a parsed cell is not a marker
        if markers := [cell for cell in counts if cell not in parsed and is_missing_value(cell)]:
            self.has_markers = True
            self.first_location = self.first_location or locate(cells.index(markers[0]))
            for cell in markers:
                del counts[cell]
        values_by_format = {entry: entry.parse(counts) for entry in self.formats[:-1]}
        values_by_format[self.formats[-1]] = parsed
        self._last_values = values_by_format
        if self.target and (self.is_requested or self.target == "date"):
            pairs = values_by_format.items()
            values_by_format = {entry: entry.cast(values, self.target) for entry, values in pairs}
        for cell in set(counts).difference(*values_by_format.values()) if self.is_tolerant else ():
            del counts[cell]
        if not counts:
            return
        if not self.value_count:
            self.first_location = locate(cells.index(next(iter(counts))))
        self.value_count += (total := counts.total())
        for candidate, values in values_by_format.items():
            candidate.match_count += total
            if len(values) < len(counts):
                mismatches = [cell for cell in counts if cell not in values]
                candidate.match_count -= sum(map(counts.__getitem__, mismatches))
                candidate.mismatch = mismatches[0], locate(cells.index(mismatches[0]))
        previous = self.formats
        self.formats = [entry for entry in previous if not (entry.mismatch or entry.conflict)]
        if not self.formats:
            self._record_failure(previous, counts, lambda cell: locate(cells.index(cell)))
        elif isinstance(self.formats[-1], NumberFormat):
            self._commas.update(counts)
            if self._commas.list_cell and not self._list_location:
                cell = next(cell for cell in counts if cell.strip() == self._commas.list_cell)
                self._list_location = locate(cells.index(cell))
        for first, second in combinations(self.formats, 2) if not self._ambiguous_cell else ():
            values, other_values = values_by_format[first], values_by_format[second]
            if type(first) is type(second) and values != other_values:
                cell = next(cell for cell in counts if values[cell] != other_values[cell])
                self._ambiguous_cell = cell, locate(cells.index(cell))

    def _are_plain_integers(self, cells: Sequence[str]) -> bool:
        """A fast path for a batch that cannot change a column of plain integers."""
        is_plain = all(entry.dtype == "integer" and entry.is_lossless for entry in self.formats)
        return is_plain and self.value_count > 0 and _are_integers(cells)

    def _record_failure(
        self, candidates: list[CellFormat], counts: Counter[str], locate: Callable[[str], str]
    ) -> None:
        self._closest = closest = max(candidates, key=lambda candidate: candidate.match_count)
        self._closest_share = closest.match_count / self.value_count
        if self._is_typed:
            raise SaedbError(self._describe_mismatch(closest))
        for noun, pattern in (("numbers", _NUMBER_LIKE), ("dates", _DATE_LIKE)):
            cells = [cell for cell in counts if len(cell) < 40 and pattern.fullmatch(cell.strip())]
            if 2 * sum(map(counts.__getitem__, cells)) > self.value_count:
                self._lookalike = noun, cells[0], locate(cells[0])

    def _describe_mismatch(self, closest: CellFormat) -> str:
        origin = "was requested" if self.is_requested else "is stored"
        cell, location = closest.mismatch or ("", self.first_location)
        problem = f"{cell!r:.60} is not of that type" if closest.mismatch else closest.conflict
        fix = f"Pass {closest.fix}" if closest.fix else "Correct the value"
        if not (closest.mismatch or closest.fix):
            fix = f"Accept that with {format_type_option(self.name, self.target or 'text')}"
        elif isinstance(closest, DateFormat):
            fix += f", or specify {option('date_format')}"
        if not self.is_requested:
            fix += f", or change the column's type with {format_type_option(self.name, 'text')}"
        return f"{location}: {self.name} {origin} as {self.target}, but {problem}. {fix}."

    @property
    def mismatch_location(self) -> str:
        """The location of the cell that made a mostly typed column text, or an empty string."""
        mismatch = self._closest and self._closest.mismatch
        return mismatch[1] if mismatch else ""

    @property
    def is_ambiguous(self) -> bool:
        """Whether two formats of the preferred type give a cell different values."""
        same_type_formats = [
            entry for entry in self.formats if type(entry) is type(self.formats[0])
        ]
        return len(same_type_formats) > 1 and self._ambiguous_cell is not None

    @property
    def proven_decimal(self) -> DecimalSeparator | None:
        """The decimal separator, if the cells rule out the other one and cannot be lists."""
        match self.formats:
            case [NumberFormat(is_used=True, decimal=decimal)] if not self._may_be_lists(None):
                return decimal
        return None

    def _may_be_lists(self, file_decimal: DecimalSeparator | None) -> bool:
        if not (self.formats and isinstance(number := self.formats[0], NumberFormat)):
            return False
        return self._commas.may_be_lists(file_decimal if number.decimal == "," else None)

    @property
    def needs_all_cells(self) -> bool:
        """Whether converting the cells so far would lose something if a later one were text."""
        if not self.formats or self.target == "text":
            return False
        if self.is_ambiguous or self._is_typed:
            return self.is_ambiguous or self._may_be_lists(None)
        return self.has_markers or bool(self.value_count and not self.formats[0].is_lossless)

    def choose_format(self, file_decimal: DecimalSeparator | None) -> CellFormat | None:
        """Return the format to convert with, or None for text. Raise for ambiguous numbers.

        `file_decimal` is the separator that the input's other columns prove.
        """
        if self.target == "text" or not (self.formats and self.value_count):
            return None
        selected = self.formats[0]
        if isinstance(selected, NumberFormat) and self.is_ambiguous:
            if self._usual_decimal == "." and not (file_decimal == "," and selected.has_comma):
                file_decimal = "."
            if file_decimal is None:
                raise SaedbError(self._describe_ambiguity())
            selected = self.formats[".,".index(file_decimal)]
        elif self.is_ambiguous:
            if self._is_typed:
                raise SaedbError(self._describe_ambiguity())
            return None
        if self._may_be_lists(file_decimal or self._usual_decimal):
            raise SaedbError(self._describe_list_ambiguity(selected))
        if selected.is_used:  # later cells must not change the meaning of converted ones
            self.formats = [selected]
        return selected

    def convert(
        self, cells: Sequence[str], selected: CellFormat | None, dtype: ColumnType
    ) -> list[object]:
        """Convert `cells`, which `update` has seen. `selected` is None if all are markers."""
        if dtype == "integer" and _are_integers(cells):
            return list(map(int, cells))
        if self._conversion != (selected, dtype) or len(self._converted) > self._cache_size:
            self._conversion, self._converted = (selected, dtype), {}
        converted = self._converted
        new_cells = set(cells).difference(converted)
        if selected and new_cells:
            values = self._last_values.pop(selected, {})
            values = values | selected.parse(new_cells.difference(values))
            converted |= selected.cast(values, dtype)
        for cell in new_cells.difference(converted):
            if not cell.strip():
                converted[cell] = None
            elif self.is_tolerant:
                converted[cell] = cell
            elif is_missing_value(cell):
                converted[cell] = self._registry.missing_value
            else:
                raise SaedbError(f"{self.name} has {cell!r:.60}: the input changed while read.")
        return list(map(converted.__getitem__, cells))

    def _describe_list_ambiguity(self, number: CellFormat) -> str:
        cell = self._commas.list_cell
        return (
            f"{self._list_location}: {cell!r} in {self.name} can be read in two ways. Pass "
            f"{format_type_option(self.name, 'text')} for a list, or "
            f"{format_type_option(self.name, number.dtype)} for {number.parse([cell])[cell]}."
        )

    def _describe_ambiguity(self) -> str:
        assert self._ambiguous_cell
        cell, location = self._ambiguous_cell
        prefix = f"{location}: {cell!r} in {self.name} can be read in two ways. Pass"
        if isinstance(self.formats[0], NumberFormat):
            point, comma = (entry.parse([cell])[cell] for entry in self.formats)
            first, second = (
                f"{option('decimal', '.')} for {point}",
                f"{option('decimal', ',')} for {comma}",
            )
            if self.is_requested:  # as in `import labels`, which has no option for types
                return f"{prefix} {first}, or {second}."
            return f"{prefix} {first}, {second}, or {format_type_option(self.name, 'text')}."
        separator = re.sub("[0-9]", "", cell.strip())[0]
        day, month = (
            option("date_format", order.replace("/", separator)) for order in _DATE_ORDERS
        )
        return f"{prefix} {day} if the day is first, or {month} if the month is."

    def describe_text_cause(self) -> str | None:
        """Explain why a column that resembles another type is text, or return None."""
        prefix = f"The column {self.name} is text"
        if self.formats:
            is_ambiguous_date = self.is_ambiguous and isinstance(self.formats[0], DateFormat)
            return f"{prefix}. {self._describe_ambiguity()}" if is_ambiguous_date else None
        closest = self._closest
        if closest and self._closest_share >= 0.5:
            noun = _PLURALS.get(closest.dtype, "numbers")
            if closest.mismatch is None:
                fix = closest.fix or format_type_option(self.name, closest.dtype)
                return f"{prefix}, since {closest.conflict}. To read it as {noun}, pass {fix}."
            cell, location = closest.mismatch
            return f"{prefix}, although most of its values are {noun}: {location} has {cell!r:.60}."
        if self._lookalike:
            noun, cell, location = self._lookalike
            hint = f"Specify their format with {option('date_format')}."
            if noun == "numbers":
                hint = f"Remove any unit, and check {option('decimal')}."
            return f"{prefix}, although it resembles {noun}: {location} has {cell!r}. {hint}"
        return None
