"""Excel and OpenDocument reader.

A sheet yields the same rows as its CSV export, except that a vertically merged cell is repeated in
each of its rows: such a cell usually has an item number or a condition that applies to all of them.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

import python_calamine as calamine
from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from saeml_ingest.inputs.excel_formats import apply_number_formats
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.rows import Row, find_column
from saeml_ingest.inputs.tabular import Record, Sheet, batch_records, detect_table_start
from saeml_schema.errors import SaedbError, format_error, format_list, make_unknown_error, option

_MergedCells = dict[int, dict[int, int]]  # first line -> column index -> last line


def read_excel(file: IO[bytes], filename: str, options: ReadOptions) -> Iterator[Row]:
    try:
        with CalamineWorkbook.from_filelike(file) as workbook:
            sheets = [sheet for sheet in _load_sheets(workbook, options.rows) if sheet.height]
    except calamine.CalamineError as error:
        raise SaedbError(
            f"Could not read {filename} as a workbook ({format_error(error)}). Open it and save it "
            f"as CSV, or specify its format with {option('read_as')}."
        ) from None
    if len(sheets) > 1:
        raise SaedbError(
            f"{filename} has several sheets. Choose with {option('rows')} from: "
            f"{format_list(sheet.name for sheet in sheets)}."
        )

    def iter_records() -> Iterator[Record]:
        format_cell = _format_cell_with_comma if options.decimal == "," else _format_cell
        return enumerate((list(map(format_cell, row)) for row in sheets[0].iter_rows()), 1)

    def iter_displayed_records() -> Iterator[Record]:
        (sheet,) = sheets
        assert sheet.start  # None only for an empty sheet
        return apply_number_formats(
            file, sheet.name, sheet.start[1], iter_records(), sheet.iter_rows()
        )

    if sheets and (start := detect_table_start(iter_records(), options)):
        merges = _find_merged_cells(sheets[0], start.line - (options.header is False))
        read = iter_displayed_records if options.display_values else iter_records
        sheet = Sheet(
            filename, start, options, lambda: batch_records(_fill_merged_cells(read(), merges))
        )
        yield from sheet.iter_rows()


def _load_sheets(workbook: CalamineWorkbook, sheet_name: str | None) -> Iterator[CalamineSheet]:
    """Yield the sheet `sheet_name`, or every visible worksheet if it is None."""
    if sheet_name is None:
        titles = [
            sheet.name
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible
        ]
    elif title := find_column(workbook.sheet_names, sheet_name):
        titles = [title]
    else:
        raise make_unknown_error("sheet", sheet_name, workbook.sheet_names)
    for title in titles:
        try:
            yield workbook.get_sheet_by_name(title, load_merged_cells=True)
        except calamine.MergedCellsNotSupported:  # OpenDocument
            yield workbook.get_sheet_by_name(title, load_merged_cells=False)


def _find_merged_cells(sheet: CalamineSheet, header_line: int) -> _MergedCells:
    """Find the vertically merged cells below `header_line`."""
    merges: _MergedCells = defaultdict(dict)
    assert sheet.start  # None only for an empty sheet
    with suppress(calamine.MergedCellsNotLoaded, calamine.MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            if header_line <= top < bottom:
                merges[top + 1][left - sheet.start[1]] = bottom + 1
    return merges


def _fill_merged_cells(records: Iterator[Record], merges: _MergedCells) -> Iterator[Record]:
    """Forward-fill merged cells. An empty row stays empty, so a merged row is not duplicated."""
    fill_values: dict[int, tuple[str, int]] = {}  # column index -> (value, last line)
    for line, cells in records:
        if fill_values and any(cells):
            for index, (cell, last_line) in fill_values.items():
                if line <= last_line:
                    cells[index] = cell
        for index, last_line in merges.get(line, {}).items():
            if 0 <= index < len(cells):
                fill_values[index] = cells[index], last_line
        yield line, cells


def _format_cell(cell: object) -> str:
    if type(cell) is float and cell.is_integer() and abs(cell) < 1e16:  # printed without exponent
        return str(int(cell))  # a workbook stores every number as a float
    return str(cell).upper() if type(cell) is bool else str(cell)


def _format_cell_with_comma(cell: object) -> str:
    """Write a number as the sheet's text cells do, which have decimal commas."""
    return _format_cell(cell).replace(".", ",") if type(cell) is float else _format_cell(cell)
