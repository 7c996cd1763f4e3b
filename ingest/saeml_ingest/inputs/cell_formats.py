"""Parsers for the ways in which text cells spell booleans, numbers and dates.

An instance parses one column, and records what it has seen so far.
"""

import math
import re
from collections.abc import Callable, Collection
from datetime import datetime, time, timedelta

import duckdb

from saeml_ingest.inputs.read_options import DecimalSeparator
from saeml_schema.database import Connection, quote_literal
from saeml_schema.errors import SaedbError, format_error, option
from saeml_schema.format.column_values import MAX_EXACT_INT, strip_zero_fraction
from saeml_schema.format.manifest_schema import ColumnType

ParsedCells = dict[str, object]  # the value of each cell that could be parsed

_BOOLEANS = {"true": True, "false": False}
_LENIENT_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True)
_LENIENT_BOOLEANS |= dict.fromkeys(("false", "f", "no", "n", "0"), False)

_INTEGER = "(?:0|-?[1-9][0-9]{0,14})"  # at most 15 digits, which float64 represents exactly
# These two search cells that are joined by NUL, which is faster than a match for each cell.
_PLAIN_INTEGERS = re.compile(rf"\0({_INTEGER})(?=\0)")
_PLAIN_DECIMALS = re.compile(rf"\0((?:{_INTEGER}|-0)\.[0-9]+)(?=\0)")
_SCALAR = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+][0-9]{1,2})?")
_NUMBER_TEMPLATE = r"""
    (?P<sign>[-+]?) (?:(?P<prefix>[$€£¥₹])\ ?(?P<inner_sign>(?<![-+].)-)?)? (?={decimal}?[0-9])
    (?P<integer>
        [0-9]*
        | [1-9][0-9]{{0,2}} (?P<group>[{group}\ ']) [0-9]{{3}} (?:(?P=group)[0-9]{{3}})*
        | [1-9][0-9]? (?:,[0-9]{{2}})+ ,[0-9]{{3}}  # lakhs and crores
    )
    (?:{decimal}(?P<fraction>[0-9]+))? (?P<exponent>[eE][-+]?[0-9]{{1,3}})?
    (?:\ ?(?P<suffix>[%$€£¥₹]))?
"""
_NUMBERS = {
    decimal: re.compile(_NUMBER_TEMPLATE.format(decimal=re.escape(decimal), group=group), re.X)
    for decimal, group in (".,", ",.")
}
_TO_ASCII = str.maketrans("０１２３４５６７８９．，−\u00a0\u202f\u2009’", "0123456789.,-   '")
_INFINITY = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_MIN_PHONE_DIGITS = 7

_TIME = re.compile(
    r"(?:,? |T)([0-9]{1,2}:[0-9]{2}(?::[0-9]{2})?)(?:[.,]([0-9]{1,6})[0-9]*)?"
    r" ?(?:([ap]m)|(Z|UTC|GMT)|([-+][01][0-9])(?::?([0-5][0-9]))?)?$",
    re.IGNORECASE,
)
# None has %z, with which DuckDB would read February 30 as March 2. `_split_time` reads offsets.
_TIME_FORMATS = ["", " %H:%M:%S", " %H:%M:%S.%f", " %H:%M", " %I:%M %p", " %I:%M:%S %p"]
_DATE = re.compile(
    r"[0-9]{4}([-/.])[0-9]{1,2}\1[0-9]{1,2}|[0-9]{1,2}([-/.])[0-9]{1,2}\2[0-9]{4}"
    r"|([0-9]{1,2}[- ][A-Za-z]{3,9}|[A-Za-z]{3,9}\.? [0-9]{1,2}),?[- ][0-9]{4}"
)
_WEEKDAY = re.compile(r"(Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? +")
_TRAILING_YEAR = re.compile(r"^(\w{3}) +([0-9]+) ([0-9]+:.*) ([0-9]{4})$")  # ctime and Twitter
_DATE_SEPARATORS = re.compile(r"[-/., ]+")
_UNAMBIGUOUS_DATE_FORMATS = ["%Y/%m/%d", "%d/%b/%Y", "%d/%B/%Y", "%b/%d/%Y", "%B/%d/%Y"]
_MAX_DATE_LENGTH = 80


class _FloatLiteral(float):
    """A float whose `str` is its source text, which is what the digests of stored rows hash."""

    raw_text: str

    def __str__(self) -> str:
        return self.raw_text


def _parse_float(text: str) -> float:
    if repr(number := float(text)) == text:
        return number
    literal = _FloatLiteral(number)
    literal.raw_text = text
    return literal


def parse_scalar(text: str) -> bool | int | float | str:
    """Convert a `--set` value. One value cannot show its format, so only plain forms convert."""
    if text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    if not (match := _SCALAR.fullmatch(text)):
        return text
    if not (match[2] or match[3]):
        return int(text) if len(match[1]) < 19 and text != "-0" else text
    return _parse_float(text) if len(match[1]) < 16 else text


class CellFormat:
    """One way to read a column's cells."""

    dtype: ColumnType
    conflict = ""  # why the cells cannot share `dtype`, although each can be parsed
    fix = ""  # the option that resolves `conflict`, if it is not the column's type
    is_lossless = True  # each value prints as its cell
    is_used = False  # a cell has depended on the convention, such as the decimal separator

    def __init__(self, is_lenient: bool) -> None:
        self._is_lenient = is_lenient  # the type is known, so accept more spellings
        self.match_count = 0
        self.mismatch: tuple[str, str] | None = None  # the first other cell, and its location

    def parse(self, cells: Collection[str]) -> ParsedCells:
        raise NotImplementedError

    def cast(self, values: ParsedCells, dtype: ColumnType) -> ParsedCells:
        """Return the `values` that fit `dtype`, converted to it."""
        return values


class BooleanFormat(CellFormat):
    dtype: ColumnType = "boolean"

    def parse(self, cells: Collection[str]) -> ParsedCells:
        literals = _LENIENT_BOOLEANS if self._is_lenient else _BOOLEANS
        pairs = ((cell, literals.get(cell.strip().lower())) for cell in cells if len(cell) < 20)
        values: ParsedCells = {cell: value for cell, value in pairs if value is not None}
        self.is_lossless &= values.keys() <= _BOOLEANS.keys()
        return values


class NumberFormat(CellFormat):
    """Numbers with the decimal separator `decimal`, optional digit groups and one optional unit.

    Unless it is lenient, it rejects a leading zero and a second spelling of any of the first
    `max_spellings` fractions. With `requires_comma`, a point groups digits only beside a comma.
    """

    dtype: ColumnType = "integer"
    keeps_trailing_zeros = False  # in an identifier, such as version 3.10, they are significant
    rejects_commas = False  # in a column of lists, such as labels, they separate integers

    def __init__(
        self, decimal: DecimalSeparator, is_lenient: bool, requires_comma: bool, max_spellings: int
    ) -> None:
        super().__init__(is_lenient)
        self.decimal, self._requires_comma = decimal, requires_comma
        self.has_comma, self._max_spellings = False, max_spellings
        self._spellings: dict[float, tuple[str, str]] = {}  # number -> (plain text, cell)
        self._cells_by_unit: dict[str, str] = {}
        self._big_integer = ""

    def parse(self, cells: Collection[str]) -> ParsedCells:
        joined = "\0" + "\0".join(cells) + "\0"
        integers = _PLAIN_INTEGERS.findall(joined)
        values: ParsedCells = dict(zip(integers, map(int, integers), strict=True))
        if self.decimal == "." and len(values) < len(cells):
            decimals = _PLAIN_DECIMALS.findall(joined)
            numbers = list(map(_parse_float, decimals))
            values.update(zip(decimals, numbers, strict=True))
            if decimals:
                self.dtype, self.is_used = "float", True
                self.is_lossless &= _FloatLiteral not in set(map(type, numbers))
            if len(self._spellings) < self._max_spellings or not self.is_lossless:
                for number, cell in zip(numbers, decimals, strict=True):
                    self._record_spelling(number, cell, cell)
        if values:
            self._cells_by_unit.setdefault("", next(iter(values)))
        if len(values) < len(cells):
            for cell in cells:
                if cell not in values and (value := self._parse_cell(cell)) is not None:
                    values[cell] = value
        if self._requires_comma and self.is_used and not self.has_comma:
            self.conflict, self.fix = "a point would group its digits", option("decimal", ",")
        elif self.rejects_commas and self.has_comma:
            self.conflict = "its commas may separate the items of a list"
            self.fix = option("decimal", self.decimal)
        elif len(self._cells_by_unit) > 1 and not self._is_lenient:
            first, second, *_ = self._cells_by_unit.values()
            self.conflict = f"{first!r} and {second!r} have different units"
        elif self._big_integer and self.dtype == "float" and not self._is_lenient:
            self.conflict = f"{self._big_integer!r} has more digits than a float holds"
        return values

    def _parse_cell(self, cell: str) -> int | float | None:
        text = (cell if cell.isascii() else cell.translate(_TO_ASCII)).strip()
        if len(text) > 400 or not (match := _NUMBERS[self.decimal].fullmatch(text)):
            if _INFINITY.fullmatch(text):
                self.dtype, self.is_lossless = "float", False
                return float(text)
            return None
        digits, fraction = re.sub("[^0-9]", "", match["integer"]) or "0", match["fraction"]
        is_phone = match["sign"] == "+" and len(digits) >= _MIN_PHONE_DIGITS and not fraction
        if (is_phone or (digits[0] == "0" and digits != "0")) and not self._is_lenient:
            return None
        plain = "-" if "-" in (match["sign"], match["inner_sign"]) else ""
        plain += digits + (f".{fraction}" if fraction else "") + (match["exponent"] or "")
        value: int | float
        if fraction or match["exponent"]:
            if math.isinf(value := _parse_float(plain)):
                return None
            self.dtype = "float"
            if not match["exponent"]:
                self._record_spelling(value, plain, cell)
        elif not -(2**63) <= (value := int(plain)) < 2**63:
            return None
        if abs(value) > MAX_EXACT_INT and not match["exponent"]:
            self._big_integer = cell
        self._cells_by_unit.setdefault(match["prefix"] or match["suffix"] or "", cell)
        self.is_used |= "." in text or "," in text
        self.has_comma |= "," in text
        self.is_lossless &= repr(value) == cell
        return value

    def _record_spelling(self, number: float, plain: str, cell: str) -> None:
        if self.keeps_trailing_zeros and "." in strip_zero_fraction(plain) and plain[-1] == "0":
            self.conflict = f"{cell!r} would lose its last zero"
        if (spelling := self._spellings.get(number)) is None:
            if len(self._spellings) < self._max_spellings:
                self._spellings[number] = plain, cell
        elif spelling[0] != plain and not self._is_lenient:
            # Programs write an integer as `1.0` or `1.00`, and zero as `-0.0` too.
            first, second = (strip_zero_fraction(text.lstrip("-")) for text in (spelling[0], plain))
            if first != second:
                self.conflict = f"{spelling[1]!r} and {cell!r} would be the same number"

    def cast(self, values: ParsedCells, dtype: ColumnType) -> ParsedCells:
        if dtype == "float":
            return values | {
                cell: _parse_float(str(value))
                for cell, value in values.items()
                if type(value) is int
            }
        if self.dtype == "integer":
            return values
        texts = ((cell, strip_zero_fraction(str(value))) for cell, value in values.items())
        return {
            cell: int(float(text)) if "e" in text.lower() else int(text)
            for cell, text in texts
            if text.lstrip("-").isdecimal() or ("e" in text.lower() and float(text).is_integer())
        }


class DateFormat(CellFormat):
    """Dates and timestamps, parsed by DuckDB. A timestamp with an offset is converted to UTC.

    Dates that start with the year or name the month are always accepted. `date_format` reads the
    others: it is the user's if `is_explicit`, and otherwise applies to any separator.
    """

    dtype: ColumnType = "date"
    is_lossless = False

    def __init__(
        self,
        date_format: str,
        is_explicit: bool,
        is_lenient: bool,
        get_connection: Callable[[], Connection],
    ) -> None:
        super().__init__(is_lenient)
        self.date_format, self._is_explicit = date_format, is_explicit
        self._get_connection = get_connection
        self._cells_by_has_offset: dict[bool, str] = {}

    def parse(self, cells: Collection[str]) -> ParsedCells:
        normalized, raw, offsets = {}, {}, {}
        for cell in cells:
            if len(cell) <= _MAX_DATE_LENGTH:
                date_text, time_text, offsets[cell] = _split_time(_normalize_names(cell.strip()))
                if self._is_explicit:
                    raw[cell] = date_text + time_text
                if match := _DATE.fullmatch(date_text):
                    normalized[cell] = _DATE_SEPARATORS.sub("/", date_text) + time_text
                    self.is_used |= bool(match[2])
        if self._is_explicit:
            values = self._run_strptime(normalized, _UNAMBIGUOUS_DATE_FORMATS)
            values |= self._run_strptime(raw, [self.date_format])
        else:
            first, *others = _UNAMBIGUOUS_DATE_FORMATS
            values = self._run_strptime(normalized, [first, self.date_format, *others])
        for cell, value in values.items():
            if (offset := offsets[cell]) and value.year < datetime.max.year:
                values[cell] = value - offset
        unparsed = {cell: cell.strip() for cell in raw if cell not in values}
        values |= self._run_strptime(unparsed, [self.date_format], [""])  # it has its own time
        for cell, value in values.items():
            if ":" in cell or value.time() != time():
                self.dtype = "timestamp"
                self._cells_by_has_offset.setdefault(offsets[cell] is not None, cell)
        if len(self._cells_by_has_offset) > 1 and not self._is_lenient:
            first, second = (self._cells_by_has_offset[has_offset] for has_offset in (True, False))
            self.conflict = f"{first!r} has a time zone and {second!r} has none"
        return dict(values)

    def _run_strptime(
        self,
        texts: dict[str, str],
        date_formats: list[str],
        time_formats: list[str] = _TIME_FORMATS,
    ) -> dict[str, datetime]:
        if not texts:
            return {}
        formats = [
            quote_literal(date_format + time_format)
            for date_format in date_formats
            for time_format in time_formats
            if not (time_format and re.search("%-?[HIXcT]", date_format))
        ]
        sql = f"""
            SELECT CASE WHEN year(value) BETWEEN 100 AND 9999 THEN value END FROM (
                SELECT try_strptime(unnest(string_split(?, chr(0))), [{", ".join(formats)}])
                    ::TIMESTAMP AS value)"""
        joined = "\0".join(text.replace("\0", "?") for text in texts.values())
        try:
            rows = self._get_connection().execute(sql, [joined]).fetchall()
        except duckdb.InvalidInputException as error:
            flag = option("date_format", self.date_format)
            raise SaedbError(f"{flag} is invalid: {format_error(error)}") from None
        return {cell: value for cell, (value,) in zip(texts, rows, strict=True) if value}

    def cast(self, values: ParsedCells, dtype: ColumnType) -> ParsedCells:
        if dtype == "timestamp":
            return values
        return {
            cell: value.date()
            for cell, value in values.items()
            if isinstance(value, datetime) and value.time() == time()
        }


def _normalize_names(text: str) -> str:
    """Remove a weekday, move a year that follows the time, and write `Sept` as `Sep`."""
    if match := _WEEKDAY.match(text):
        text = _TRAILING_YEAR.sub(r"\1 \2 \4 \3", text[match.end() :])
    return text.replace("Sept ", "Sep ")


def _split_time(text: str) -> tuple[str, str, timedelta | None]:
    """Split `text` into its date, its time of day in one of `_TIME_FORMATS`, and its UTC offset."""
    if ":" not in text or not (match := _TIME.search(text)):
        return text, "", None
    clock, fraction, meridiem, utc_name, hours, minutes = match.groups()
    offset = timedelta() if utc_name else None
    if hours:
        offset = timedelta(hours=int(hours), minutes=int(hours[0] + (minutes or "0")))
    suffix = f" {meridiem}" if meridiem else f".{fraction}" if fraction else ""
    return text[: match.start()], f" {clock}{suffix}", offset
