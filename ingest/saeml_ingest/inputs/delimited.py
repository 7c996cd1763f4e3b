"""CSV and TSV reader. Python's parser splits the records; this module detects the dialect.

Some programs quote TSV values and others never do, so a TSV's quoting is detected too.
"""

import importlib.util
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain, compress, islice
from operator import not_
from types import ModuleType

from saeml_ingest.inputs.read_options import DecimalSeparator, ReadOptions
from saeml_ingest.inputs.rows import MAX_ROW_CHARACTERS, Row, take_lines
from saeml_ingest.inputs.tabular import (
    Record,
    RecordBatch,
    Sheet,
    TableStart,
    batch_records,
    detect_table_start,
    iter_batch_sizes,
)
from saeml_schema.errors import SaedbError, option

MAX_BUFFERED_CHARACTERS = 16_000_000  # up to this size, type inference sees every row
_MAX_REREAD_BYTES = 1_000_000_000  # a larger file never gets an extra pass for type inference
_DIALECT_SAMPLE_CHARACTERS = 500_000
_MAX_RECORD_LINES = 100_000
_INNER_CARRIAGE_RETURN = re.compile(r"\r(?![\r\n]*$)")  # `csv` rejects it outside quotes
_NO_DELIMITER = "\0"  # never occurs in a line, so each record is a single cell
_USUAL_DECIMALS: dict[str, DecimalSeparator] = {",": ".", ";": ","}  # by delimiter


@cache
def _load_csv_module() -> ModuleType:
    """Load a private instance of `_csv`, because `csv.field_size_limit` is process-wide."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(MAX_ROW_CHARACTERS)
    return module


@dataclass
class _Dialect:
    filename: str
    delimiter: str
    column_count: int = 0  # 0 during header detection, which tolerates invalid quoting
    skip_space: bool = False  # a space follows each delimiter
    keep_quotes: bool = False  # quotes around a cell that needs no quoting are part of its text

    def iter_records(self, lines: Iterable[str], first_line: int = 1) -> Iterator[Record]:
        if self.delimiter not in ("\t", _NO_DELIMITER):
            return self._parse_csv(lines, first_line)
        return ((line, cells) for line, cells, _ in self.parse_tsv(iter(lines), first_line))

    def iter_batches(self, lines: Iterator[str]) -> Iterator[RecordBatch]:
        """Like `iter_records`, but faster while each line is one record."""
        first_line = 1
        for batch_size in iter_batch_sizes():
            if not (batch := list(islice(lines, batch_size))):
                return
            if (rows := self._split_lines(batch)) is None:
                yield from batch_records(self.iter_records(chain(batch, lines), first_line))
                return
            yield range(first_line, first_line := first_line + len(batch)), rows

    def _split_lines(self, lines: list[str]) -> list[list[str]] | None:
        """Return the cells of each line, or None if a record may be invalid or span lines."""
        delimiter, stripped_lines = self.delimiter, [line.rstrip("\r\n") for line in lines]
        if self.skip_space or "\r" in "".join(stripped_lines):
            return None
        rows = [None if '"' in line else line.split(delimiter) for line in stripped_lines]
        quoted_lines = list(compress(lines, map(not_, rows)))
        try:
            parsed = list(self._create_reader(quoted_lines, strict=True))
        except _load_csv_module().Error:
            return None
        if len(parsed) < len(quoted_lines):
            return None
        if delimiter in ("\t", _NO_DELIMITER):  # which has rules of its own for quotes
            parsed = [cells for _, cells, _ in self.parse_tsv(iter(quoted_lines))]
        parsed.reverse()
        return [cells or parsed.pop() for cells in rows]

    def _create_reader(self, lines: Iterable[str], strict: bool) -> Iterator[list[str]]:
        return _load_csv_module().reader(
            lines, delimiter=self.delimiter, skipinitialspace=self.skip_space, strict=strict
        )

    def _parse_csv(self, lines: Iterable[str], first_line: int) -> Iterator[Record]:
        reader, line = self._create_reader(lines, strict=bool(self.column_count)), first_line
        try:
            for cells in reader:
                yield line, cells
                line = reader.line_num + first_line  # type: ignore[attr-defined]
        except _load_csv_module().Error as error:
            problem = f"invalid quoting ({error})."
            if "new-line" in str(error):
                problem = (
                    "an unquoted carriage return. Replace it with a line feed if it ends a row, "
                    "or else quote its cell."
                )
            raise SaedbError(f"{self.filename}, line {line}: {problem}") from None

    def parse_tsv(
        self, lines: Iterator[str], line_number: int = 1
    ) -> Iterator[tuple[int, list[str], list[int]]]:
        """Yield each record's line number, its cells, and the indices of its quoted cells.

        A line with a quote is first parsed as a quoted record, which may consume further lines. If
        that fails, the line is split at the delimiter and the further lines are pushed back.
        """
        pushback: deque[str] = deque()

        def iter_record_lines(consumed: list[str]) -> Iterator[str]:
            yield consumed[0]
            tab_count = consumed[0].count("\t")
            is_full_row = tab_count > 0 and self.column_count in (0, tab_count + 1)
            while len(consumed) < _MAX_RECORD_LINES:
                consumed.append(pushback.popleft() if pushback else next(lines, ""))
                # Two full-width rows are separate records, even if the first has an open quote.
                if not consumed[-1] or (is_full_row and consumed[-1].count("\t") == tab_count):
                    return
                yield consumed[-1]

        while line := pushback.popleft() if pushback else next(lines, ""):
            cells, quoted, consumed = line.rstrip("\r\n").split(self.delimiter), [], [line]
            if self.skip_space or '"' in line:
                try:
                    parsed = next(self._create_reader(iter_record_lines(consumed), strict=True))
                except _load_csv_module().Error:
                    parsed = None
                # A quotation may open in one cell of a full-width row and close in another.
                if parsed is None or len(parsed) < len(cells) == self.column_count:
                    pushback.extendleft(reversed(consumed[1:]))
                    del consumed[1:]
                else:
                    cells = parsed
                    quoted = [] if self.skip_space else _find_quoted_cells("".join(consumed), cells)
            for index in quoted if self.keep_quotes else ():
                if not _needs_quoting(cells[index]):
                    cells[index] = f'"{cells[index]}"'
            yield line_number, cells, quoted
            line_number += len(consumed)


def _find_quoted_cells(record: str, cells: list[str]) -> list[int]:
    indices, offset = [], 0
    for index, cell in enumerate(cells):
        if record.startswith('"', offset):
            indices.append(index)
            offset += cell.count('"') + 2  # the escaped quotes and the enclosing pair
        offset += len(cell) + 1
    return indices


def _needs_quoting(cell: str) -> bool:
    return not cell or any(character in cell for character in '"\t\r\n')


def read_delimited(
    lines: Iterator[str],
    filename: str,
    is_tsv: bool,
    size_bytes: int,
    options: ReadOptions,
    reopen: Callable[[], Iterator[str]] | None,
) -> Iterator[Row]:
    """Parse `lines`, which keep their line endings. `reopen` rereads them; None for a pipe."""
    head = take_lines(lines, _DIALECT_SAMPLE_CHARACTERS)
    delimiter, start = _detect_delimiter(head, filename, is_tsv, options)
    if start is None:
        return
    column_count = start.count_columns(options)
    hint = f" Quote any text that contains {delimiter!r}."
    if start.may_have_row_names(options):
        raise SaedbError(
            f"{filename}, line {start.line + 1} has {column_count + 1} cells, but the header has "
            f"{column_count}. If rows begin with a row name, as R writes them, add a name at the "
            f"start of the header. If they end in {delimiter!r}, end the header with it too.{hint}"
        )
    dialect = _Dialect(filename, delimiter if column_count > 1 else _NO_DELIMITER, column_count)
    dialect.skip_space = column_count > 1 and all(cell.startswith(" ") for cell in start.cells[1:])
    if is_tsv and dialect.delimiter in ("\t", _NO_DELIMITER):
        dialect.keep_quotes = _are_quotes_literal(dialect, head, start, options)

    is_buffered = size_bytes <= MAX_BUFFERED_CHARACTERS
    if is_buffered:  # a compressed file or a pipe may still exceed the limit
        head += take_lines(lines, MAX_BUFFERED_CHARACTERS)
        is_buffered = sum(map(len, head)) <= MAX_BUFFERED_CHARACTERS
    sheet = Sheet(filename, start, options, lambda: dialect.iter_batches(chain(head, lines)), hint)
    sheet.is_buffered, sheet.usual_decimal = is_buffered, _USUAL_DECIMALS.get(dialect.delimiter)
    if reopen and size_bytes <= _MAX_REREAD_BYTES:
        sheet.reread_records = lambda: dialect.iter_batches(reopen())
    yield from sheet.iter_rows()


def _detect_delimiter(
    head: list[str], filename: str, is_tsv: bool, options: ReadOptions
) -> tuple[str, TableStart | None]:
    """Choose the delimiter that yields the most known column names, then the most uniform rows.

    `csv.Sniffer` and DuckDB's sniffer ignore the names, and split a TSV at the commas in its texts.
    """
    # The texts in a TSV often contain commas, so any delimiter other than a tab needs evidence.
    expects_columns = options.header is False and str(options.text_column) not in ("None", "1")
    allows_any_delimiter = not is_tsv or (expects_columns and "\t" not in "".join(head))
    starts, scores = {}, {}
    head = [_INNER_CARRIAGE_RETURN.sub(" ", line) if "\r" in line[:-2] else line for line in head]
    for delimiter in "\t,;|" if is_tsv else ",;\t|":
        start = detect_table_start(_Dialect(filename, delimiter).iter_records(head), options)
        if start and (allows_any_delimiter or delimiter == "\t" or start.known_name_count):
            starts[delimiter] = start
            scores[delimiter] = start.known_name_count, start.width_consistency, len(start.cells)
    delimiter = max(scores, key=scores.__getitem__, default=_NO_DELIMITER)
    return delimiter, starts.get(delimiter)


def _are_quotes_literal(
    dialect: _Dialect, head: list[str], start: TableStart, options: ReadOptions
) -> bool:
    """Infer from `head` whether the quotes in a TSV cell such as `"Go."` are part of the text."""
    unquoted_cells, quoted_cells = list[str](), list[str]()
    for line, cells, quoted_indices in dialect.parse_tsv(iter(head)):
        if line == start.line and quoted_indices and options.header is not False:
            return False  # a program that quotes the header quotes every text
        if line >= start.line:
            for index, cell in enumerate(cells):
                (quoted_cells if index in quoted_indices else unquoted_cells).append(cell)
    quoted_cells = [cell for cell in quoted_cells if cell]
    if not quoted_cells or any('"' in cell for cell in unquoted_cells):
        return True  # a program that uses quoting would have quoted a cell that contains a quote
    if any(map(_needs_quoting, quoted_cells)):
        return False
    if len(quoted_cells) > 2 and not any(map(str.isalpha, "".join(unquoted_cells))):
        return False  # every text is quoted
    # Excel quotes exactly the cells that contain a comma. Up to two may match by coincidence.
    if all("," in cell for cell in quoted_cells) and "," not in "".join(unquoted_cells):
        if len(quoted_cells) <= 2 and options.read_as is None:
            raise SaedbError(
                f"The quotes around {quoted_cells[0][:40]!r} in {dialect.filename} could be part "
                f"of the text, or CSV quoting. Pass {option('read_as', 'tsv')} to keep them, or "
                f"{option('read_as', 'csv')} to strip them."
            )
        return len(quoted_cells) <= 2
    return True
