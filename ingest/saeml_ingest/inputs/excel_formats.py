"""Gives a workbook's numbers as the spreadsheet displays them, such as `50%` for 0.5.

calamine reads only the values. An `.xlsx` cell refers to a number format in `styles.xml`, and an
`.ods` cell stores its displayed text. The binary formats, `.xls` and `.xlsb`, give neither.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from typing import IO
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile, is_zipfile

from saeml_ingest.inputs.tabular import Record

_DisplayTexts = dict[int, dict[int, str | None]]  # row -> column index -> text, or None if unknown

# ECMA-376, part 1, section 18.8.30. The other built-in formats are dates, or depend on the locale.
_BUILTIN_FORMATS = {
    **{0: "General", 1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%"},
    **{12: "# ?/?", 13: "# ??/??", 49: "@"},
    **dict.fromkeys((37, 38), "#,##0 ;(#,##0)"),
    **dict.fromkeys((39, 40), "#,##0.00;(#,##0.00)"),
}
_FORMAT_TOKEN = re.compile(
    r"""(?P<fraction>\#\\?\ \?+/(?P<denominator>\?+))
    | (?P<integer>[#,]*0+(?:,0+)*|[#,]*\#)(?:\.(?P<decimals>0*\#*))?
    | "(?P<quoted>[^"]*)" | \\(?P<escaped>.) | \[\$(?P<currency>[^-\]]*)[^\]]*\]
    | [_*]. | \[(?:Black|Blue|Cyan|Green|Magenta|Red|White|Yellow)\]
    | (?P<literal>[-+$€£¥%() ]) | (?P<unknown>.)""",
    re.VERBOSE | re.IGNORECASE,
)
_SECTION_SEPARATOR = re.compile(r';(?=(?:[^"]*"[^"]*")*[^"]*$)')
_CELL_REFERENCE = re.compile(r"([A-Z]+)([0-9]+)")
_DECIMAL_CONTEXT = Context(prec=400, rounding=ROUND_HALF_UP)  # any float, with its decimals
_ODF_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODF_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


class UnformattedCell(str):
    """The raw value of a cell whose displayed text is unknown."""

    reference: str  # such as B2

    def __str__(self) -> str:
        return self  # so that a conversion with `str` keeps `reference`


def apply_number_formats(
    file: IO[bytes],
    sheet_name: str,
    first_column: int,
    records: Iterator[Record],
    raw_rows: Iterable[Sequence[object]],
) -> Iterator[Record]:
    """Replace each formatted number in `records` with its text, or with an `UnformattedCell`.

    `raw_rows` are the same cells with their types. In a binary workbook any number may have a
    format, so that 1 may be displayed as `100%`.
    """
    texts = _read_display_texts(file, sheet_name)
    for (line, cells), raw_row in zip(records, raw_rows, strict=True):
        for index, cell in enumerate(cells):
            if texts is None:
                text = cell if isinstance(raw_row[index], str | bool) else None
            else:
                text = texts.get(line, {}).get(first_column + index, cell)
            if text is None:
                text = UnformattedCell(cell)
                text.reference = f"{_format_column_name(first_column + index)}{line}"
            cells[index] = text
        yield line, cells


def _read_display_texts(file: IO[bytes], sheet_name: str) -> _DisplayTexts | None:
    if not is_zipfile(file):
        return None
    with ZipFile(file) as archive:
        if "content.xml" in archive.namelist():
            return _read_ods_texts(archive, sheet_name)
        is_xlsx = "xl/workbook.xml" in archive.namelist()
        return _read_xlsx_texts(archive, sheet_name) if is_xlsx else None


def _read_xlsx_texts(archive: ZipFile, sheet_name: str) -> _DisplayTexts:
    texts: _DisplayTexts = {}
    if "xl/styles.xml" not in archive.namelist():
        return texts
    styles, codes = fromstring(archive.read("xl/styles.xml")), dict(_BUILTIN_FORMATS)
    for element in styles.iterfind("{*}numFmts/*"):
        codes[int(element.attrib["numFmtId"])] = element.attrib["formatCode"]
    style_codes = [codes.get(int(xf.get("numFmtId", 0))) for xf in styles.iterfind("{*}cellXfs/*")]
    line = 0
    with archive.open(_find_sheet_path(archive, sheet_name)) as sheet:
        for _, row in iterparse(sheet):
            if not row.tag.endswith("}row"):
                continue
            line, column = int(row.get("r", line + 1)), -1
            for cell in row.iterfind("{*}c"):
                match = _CELL_REFERENCE.fullmatch(cell.get("r", ""))
                column = _parse_column_name(match[1]) if match else column + 1
                code = style_codes[int(cell.get("s", 0))] if style_codes else "General"
                value = cell.findtext("{*}v") if cell.get("t", "n") == "n" else None
                if value and str(code).lower() not in ("general", "@"):
                    texts.setdefault(line, {})[column] = code and format_number(float(value), code)
            row.clear()
    return texts


def _find_sheet_path(archive: ZipFile, sheet_name: str) -> str:
    sheets = fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/*")
    attributes = next(sheet.attrib for sheet in sheets if sheet.get("name") == sheet_name)
    sheet_id = next(value for name, value in attributes.items() if name.endswith("}id"))
    links = fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = next(link.attrib["Target"] for link in links if link.get("Id") == sheet_id)
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _read_ods_texts(archive: ZipFile, sheet_name: str) -> _DisplayTexts:
    def count_repeats(element: Element, axis: str) -> int:
        return int(element.get(f"{_ODF_TABLE}number-{axis}-repeated", 1))

    tables = fromstring(archive.read("content.xml")).iter(f"{_ODF_TABLE}table")
    table = next(table for table in tables if table.get(f"{_ODF_TABLE}name") == sheet_name)
    texts: _DisplayTexts = {}
    line = 1
    for row in table.iter(f"{_ODF_TABLE}table-row"):
        row_texts: dict[int, str | None] = {}
        column = 0
        for cell in row:
            columns = range(column, column := column + count_repeats(cell, "columns"))
            paragraph = cell.find("{*}p")
            if cell.get(_ODF_VALUE_TYPE, "string") != "string" and paragraph is not None:
                row_texts |= dict.fromkeys(columns, "".join(paragraph.itertext()))
        lines = range(line, line := line + count_repeats(row, "rows"))
        texts |= dict.fromkeys(lines if row_texts else (), row_texts)
    return texts


def format_number(value: float, code: str) -> str | None:
    """Apply a number format. Return None for dates, exponents, conditions and other rare codes."""
    sections = _SECTION_SEPARATOR.split(code)  # for positive numbers, negative numbers and zero
    index = 1 if value < 0 and sections[1:] else 2 if value == 0 and sections[2:] else 0
    tokens = list(_FORMAT_TOKEN.finditer(sections[index]))
    number_count = sum(bool(token["integer"] or token["fraction"]) for token in tokens)
    if number_count > 1 or any(token["unknown"] for token in tokens):
        return None
    number = abs(Decimal(f"{value:.15g}"))  # Excel displays 15 significant digits
    number *= 100 ** sum(token["literal"] == "%" for token in tokens)
    text = ""
    for token in tokens:
        if token["fraction"]:
            fraction = Fraction(number).limit_denominator(10 ** len(token["denominator"]) - 1)
            whole, remainder = divmod(fraction, 1)
            text += f"{whole} {remainder}" if whole and remainder else str(fraction)
        elif token["integer"]:
            text += _format_digits(number, token["integer"], token["decimals"] or "")
        else:
            text += "".join(filter(None, token.group("quoted", "escaped", "currency", "literal")))
    return ("-" if value < 0 and index == 0 else "") + text.strip()


def _format_digits(number: Decimal, integer_code: str, decimals_code: str) -> str:
    """In a code, `0` is a digit that is always shown, and `#` one that is shown if significant."""
    rounded = number.quantize(Decimal(10) ** -len(decimals_code), context=_DECIMAL_CONTEXT)
    digits, _, decimals = f"{rounded:{',' if ',' in integer_code else ''}f}".partition(".")
    digits = digits.lstrip("0").zfill(integer_code.count("0"))
    decimals = decimals.rstrip("0").ljust(decimals_code.count("0"), "0")
    return f"{digits}.{decimals}" if decimals_code else digits


def _parse_column_name(name: str) -> int:
    """Return the zero-based index of a column such as `AB`."""
    return sum((ord(letter) - 64) * 26**power for power, letter in enumerate(name[::-1])) - 1


def _format_column_name(index: int) -> str:
    prefix, letter = divmod(index, 26)
    return (_format_column_name(prefix - 1) if prefix else "") + chr(65 + letter)
