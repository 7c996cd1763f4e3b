"""Header detection and row construction for spreadsheets: CSV, TSV and Excel."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, compress, count, islice, repeat, takewhile
from typing import NamedTuple

from saeml_ingest.inputs.column_conversion import InputConverter
from saeml_ingest.inputs.read_options import DecimalSeparator, ReadOptions
from saeml_ingest.inputs.rows import Row, build_rows, format_locations
from saeml_schema.errors import SaedbError, option

Record = tuple[int, list[str]]  # (first line number, cells)
RecordBatch = tuple[Sequence[int], Sequence[list[str]]]  # the same, transposed
RecordReader = Callable[[], Iterator[RecordBatch]]

_HEADER_SAMPLE_RECORDS = 50
_HEADER_SEARCH_RECORDS = 4  # counted from the first table-like record
_BATCH_RECORDS = 250  # more live records cost garbage collections
_FIRST_BATCH_RECORDS = 1000
_SINGLE_WORD = re.compile(r"\s*[\w-]+\s*")
_NUMBER = re.compile(r"\s*[-+]?[0-9]+([.,][0-9]+)?\s*")
_PROSE = re.compile(r"\S \S.*[.!?]\W*$|(\S+ ){4}|[。！？]")
_WORD_LIST_HEADERS = {"word", "words", "term", "token", "lemma", "name", "prompt", "content"}


class TableStart(NamedTuple):
    """The first record of a sheet's table: its header, or its first row if it has none."""

    line: int
    cells: list[str]
    known_name_count: int  # the number of cells that are in `ReadOptions.known_columns`
    width_consistency: float  # the fraction of `body` with as many cells; 0 for a single column
    body: list[list[str]]  # the sampled records that follow

    def count_columns(self, options: ReadOptions) -> int:
        """Return the header's cell count, or without a header the minimum of any delimited row.

        A longer row is then rejected, so that a text with an unquoted comma is never truncated.
        """
        if options.header is not False:
            return len(self.cells)
        cell_counts = [len(cells) for cells in (self.cells, *self.body) if len(cells) > 1]
        return min(cell_counts) if 2 * len(cell_counts) > 1 + len(self.body) else 1

    def may_have_row_names(self, options: ReadOptions) -> bool:
        """Detect R's layout, in which the first column has row names and no header cell."""
        column_count = len(self.cells)
        if options.header is False or {len(cells) for cells in self.body} != {column_count + 1}:
            return False
        names = [cells[0] for cells in self.body]
        if column_count == 1:  # texts may contain the delimiter, so accept only R's default names
            return len(names) > 1 and names == [str(index + 1) for index in range(len(names))]
        # With row names, a trailing delimiter would imply that a known last column is empty.
        has_trailing_delimiter = not _count_nonblank([cells[-1] for cells in self.body])
        if has_trailing_delimiter and self.cells[-1].strip().lower() in options.known_columns:
            return False
        is_unique = len(set(names)) == len(names)
        return is_unique and all(name and not _is_prose(name) for name in names)

    def is_data_like(self, text_column: str | int | None) -> bool:
        """Return whether `cells` resembles `body` more than it resembles column names."""
        text_column = "1" if len(self.cells) == 1 else str(text_column)
        for index, cell in enumerate(self.cells):
            column = [cells[index] for cells in self.body if index < len(cells)]
            is_repeated = cell.strip() and cell in column
            if _NUMBER.fullmatch(cell) or _is_prose(cell) or is_repeated:
                return True
            # The header of the text column must be a single word, unlike most of its texts.
            if str(index + 1) == text_column and cell.strip().lower() not in _WORD_LIST_HEADERS:
                word_count = sum(bool(_SINGLE_WORD.fullmatch(text)) for text in column)
                if not _SINGLE_WORD.fullmatch(cell) or 2 * word_count > len(column):
                    return True
        return False

    def is_title_like(self) -> bool:
        return not _count_nonblank(self.cells[1:]) and not _NUMBER.fullmatch(self.cells[0])

    def is_table_like(self) -> bool:
        is_named_pair = len(self.cells) == 2 and self.known_name_count > 0
        return (_count_nonblank(self.cells) > 1 or is_named_pair) and self.width_consistency > 0.5


def detect_table_start(records: Iterator[Record], options: ReadOptions) -> TableStart | None:
    """Return the first record with a known column name, or else the first that begins a table.

    This skips a preamble: `sep=;`, titles and comments.
    """
    sample = [
        (line, cells)
        for line, cells in islice(records, _HEADER_SAMPLE_RECORDS)
        if _count_nonblank(cells) and not cells[0].lower().startswith("sep=")
    ]
    if not sample:
        return None
    has_header = options.header is not False
    known_columns = options.known_columns if has_header or options.expected_columns else set()
    starts = []
    for index, (line, cells) in enumerate(sample):
        body = [row for _, row in sample[index + 1 :]]
        consistency = sum(len(row) == len(cells) for row in body) / len(body) if body else 1
        name_count = len(known_columns.intersection(cell.strip().lower() for cell in cells))
        starts.append(
            TableStart(line, cells, name_count, consistency if len(cells) > 1 else 0, body)
        )

    table_index = next((index for index, start in enumerate(starts) if start.is_table_like()), None)
    search_stop = None if table_index is None else table_index + _HEADER_SEARCH_RECORDS
    if header := next((start for start in starts[:search_stop] if start.known_name_count), None):
        # A title may equal a column name, but has only one non-blank cell.
        if table_index is None or _count_nonblank(header.cells) != 1:
            return header
        return starts[table_index] if starts[table_index].known_name_count else header
    if has_header:
        return starts[table_index or 0]
    # Without a header, skip only the records that cannot be rows with a text.
    title_count = len(list(takewhile(TableStart.is_title_like, starts[: table_index or 0])))
    skips_titles = str(options.text_column) != "1" and 2 * title_count <= len(starts)
    return starts[title_count if skips_titles else 0]


def _is_prose(cell: str) -> bool:
    return bool(_PROSE.search(cell[:200]))  # the prefix bounds the backtracking on a long cell


def _count_nonblank(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


class _Batch(NamedTuple):
    filename: str
    lines: Sequence[int]  # of each row
    columns: list[Sequence[str]]

    def get_location(self, index: int) -> str:
        return f"{self.filename}, line {self.lines[index]}"


@dataclass
class Sheet:
    filename: str
    start: TableStart
    options: ReadOptions
    iter_records: RecordReader
    width_hint: str = ""  # appended to the error for a row with too many cells
    usual_decimal: DecimalSeparator | None = "."  # see `InputConverter`
    is_buffered: bool = True  # `iter_records` may be called again, for type inference
    reread_records: RecordReader | None = None  # reopens an unbuffered sheet

    def iter_rows(self) -> Iterator[Row]:
        """Yield rows numbered from 1. An empty row counts only in a single-column sheet."""
        return chain.from_iterable(self._iter_row_batches())

    def _iter_row_batches(self) -> Iterator[Iterator[Row]]:
        start, options = self.start, self.options
        names = self._get_column_names(column_count := start.count_columns(options))
        batches = self._iter_batches(self.iter_records, column_count)
        if (first_batch := next(batches, None)) is None:
            return
        # A trailing delimiter creates an empty, unnamed column. Rows omit it where it is empty.
        is_defined = [
            any(cells) or (i < column_count - 1 if options.header is False else name.strip() != "")
            for i, (name, cells) in enumerate(zip(start.cells, first_batch.columns, strict=False))
        ]
        is_defined += [True] * (column_count - len(is_defined))
        defined_names = list(compress(names, is_defined))
        optional_columns = [(i, name) for i, name in enumerate(names) if not is_defined[i]]
        converter = InputConverter(options, self.usual_decimal)

        def profile_batch(batch: _Batch) -> None:
            columns = compress(batch.columns, is_defined)
            converter.profile_cells(defined_names, columns, batch.get_location)

        # Types come from all the rows if they are buffered. Otherwise a second pass is made only
        # once a conversion would lose something, should a later cell make its column text.
        reread = self.iter_records if self.is_buffered else self.reread_records
        is_profiled, row_number = False, 0
        for batch_index, batch in enumerate(chain([first_batch], batches)):
            if not is_profiled:
                profile_batch(batch)
                needs_pass = options.infer_types and (self.is_buffered or converter.needs_all_cells)
                if reread and needs_pass:
                    all_batches = self._iter_batches(reread, column_count)
                    for later_batch in islice(all_batches, batch_index + 1, None):
                        profile_batch(later_batch)
                    is_profiled = True
            columns = compress(batch.columns, is_defined)
            converted = converter.convert_cells(defined_names, columns, batch.get_location)
            records = list(map(dict, map(zip, repeat(defined_names), zip(*converted, strict=True))))
            for index, name in optional_columns:
                for record, cell in zip(records, batch.columns[index], strict=True):
                    if cell:
                        record[name] = cell
            locations = format_locations(f"{self.filename}, line ", batch.lines)
            yield build_rows(count(row_number + 1), locations, records)
            row_number += len(records)

    def _iter_batches(self, read: RecordReader, column_count: int) -> Iterator[_Batch]:
        """Yield the records below the header, padded or trimmed to `column_count` cells."""
        has_header = self.options.header is not False
        # In a single column without a header, a blank first line counts, as in plain text.
        first_line = self.start.line + has_header if has_header or column_count != 1 else 1
        for lines, rows in read():
            if lines[0] >= first_line and set(map(len, rows)) == {column_count}:
                columns: list[Sequence[str]] = list(zip(*rows, strict=True))
                if any(all(map(str.strip, cells)) for cells in columns):  # no row is blank
                    yield _Batch(self.filename, lines, columns)
                    continue
            records = [
                (line, *self._resize_record(line, cells, column_count))
                for line, cells in zip(lines, rows, strict=True)
                if line >= first_line and (column_count == 1 or any(map(str.strip, cells)))
            ]
            if records:
                kept_lines, *kept_columns = zip(*records, strict=True)
                yield _Batch(self.filename, kept_lines, list(kept_columns))

    def _get_column_names(self, column_count: int) -> list[str]:
        start, options = self.start, self.options
        if options.header is False:
            return [str(number) for number in range(1, column_count + 1)]
        is_ambiguous = options.header is None and not start.known_name_count
        if is_ambiguous and start.is_data_like(options.text_column):
            longest = max(start.cells, key=len)
            number = start.cells.index(longest) + 1
            hint = f" (the columns are then 1 to {column_count}; this cell's column is {number})"
            raise SaedbError(
                f"{self.filename} starts with {longest[:40]!r}, which could be a header or a text. "
                f"Pass {option('header', False)} if the first row is data"
                f"{hint if start.cells[1:] else ''}, or {option('header', True)} if it is a header."
            )
        names: dict[str, str] = {}
        for number, name in enumerate(start.cells, 1):
            name = name.strip() or f"column_{number}"
            while name.lower() in names:
                name = f"{name}_{number}"
            names[name.lower()] = name
        return list(names.values())

    def _resize_record(self, line: int, cells: list[str], column_count: int) -> list[str]:
        if len(cells) == column_count:
            return cells
        if _count_nonblank(cells[column_count:]):
            subject = "other rows have" if self.options.header is False else "the header has"
            raise SaedbError(
                f"{self.filename}, line {line} has {len(cells)} cells, but {subject} "
                f"{column_count}.{self.width_hint}"
            )
        return (cells + [""] * column_count)[:column_count]


def iter_batch_sizes() -> Iterator[int]:
    """The first batch is larger, since it decides which unnamed columns exist."""
    return chain([_FIRST_BATCH_RECORDS], repeat(_BATCH_RECORDS))


def batch_records(records: Iterator[Record]) -> Iterator[RecordBatch]:
    for batch in takewhile(bool, (list(islice(records, size)) for size in iter_batch_sizes())):
        lines, rows = zip(*batch, strict=True)
        yield lines, rows
