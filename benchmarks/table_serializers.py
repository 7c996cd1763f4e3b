"""Serializes tables as .xlsx and Arrow IPC files, for the readers' tests and benchmarks."""

import io
import zipfile
from datetime import datetime, timedelta
from xml.sax.saxutils import escape

import pyarrow as pa

_SPREADSHEET_NS = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
_DOCUMENT_NS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"
_PACKAGE_NS = "http://schemas.openxmlformats.org/package/2006/relationships"


def _format_cell(reference, value):
    if isinstance(value, str):
        text = f'<t xml:space="preserve">{escape(value)}</t>'
        return f'<c r="{reference}" t="inlineStr"><is>{text}</is></c>'
    if isinstance(value, datetime):
        serial_number = (value - datetime(1899, 12, 30)) / timedelta(days=1)
        return f'<c r="{reference}" s="1"><v>{serial_number}</v></c>'
    return "" if value is None else f'<c r="{reference}"><v>{value}</v></c>'


def _format_row(number, values):
    cells = (
        _format_cell(f"{chr(65 + index)}{number}", value) for index, value in enumerate(values)
    )
    return f'<row r="{number}">{"".join(cells)}</row>'


def _format_relationship(relationship_id, type_name, target):
    attributes = f'Id="{relationship_id}" Type="{_DOCUMENT_NS}/{type_name}" Target="{target}"'
    return f"<Relationship {attributes}/>"


def serialize_workbook(sheets):
    """Return a minimal .xlsx file. `sheets` maps each title to rows of scalars and datetimes."""
    members, sheet_elements, sheet_relationships = {}, "", ""
    for number, (title, rows) in enumerate(sheets.items(), 1):
        target = f"worksheets/sheet{number}.xml"
        sheet_elements += f'<sheet name="{title}" sheetId="{number}" r:id="s{number}"/>'
        sheet_relationships += _format_relationship(f"s{number}", "worksheet", target)
        body = "".join(_format_row(line, values) for line, values in enumerate(rows, 1))
        members[f"xl/{target}"] = (
            f'<worksheet xmlns="{_SPREADSHEET_NS}"><sheetData>{body}</sheetData></worksheet>'
        )
    members["xl/workbook.xml"] = (
        f'<workbook xmlns="{_SPREADSHEET_NS}" xmlns:r="{_DOCUMENT_NS}">'
        f"<sheets>{sheet_elements}</sheets></workbook>"
    )
    styles = '<cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs>'  # general, date and time
    members["xl/styles.xml"] = f'<styleSheet xmlns="{_SPREADSHEET_NS}">{styles}</styleSheet>'
    sheet_relationships += _format_relationship("styles", "styles", "styles.xml")
    for name, relationships in (
        ("_rels/.rels", _format_relationship("w", "officeDocument", "xl/workbook.xml")),
        ("xl/_rels/workbook.xml.rels", sheet_relationships),
    ):
        members[name] = f'<Relationships xmlns="{_PACKAGE_NS}">{relationships}</Relationships>'
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()


def serialize_arrow_table(table):
    buffer = io.BytesIO()
    with pa.ipc.new_file(buffer, table.schema) as writer:
        writer.write_table(table, 10_000)
    return buffer.getvalue()
