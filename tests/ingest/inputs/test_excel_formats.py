"""Number formats of workbook cells, as `prompts` shows them."""

import io
from zipfile import ZipFile

import pytest

import saeml
from saeml_ingest.inputs.excel_formats import apply_number_formats, format_number

XLSX_NAMESPACE = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
LINK_TYPE = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def write_workbook(path, option_cells):
    """Write a question at B3, whose options are (style index, value) pairs."""

    def format_text_cells(line, **texts):
        cells = (f'<c r="{c}{line}" t="inlineStr"><is><t>{texts[c]}</t></is></c>' for c in texts)
        return "".join(cells)

    options = "".join(
        f'<c r="{column}3" s="{style}"><v>{value}</v></c>'
        for column, (style, value) in zip("CDE", option_cells, strict=True)
    )
    header = format_text_cells(2, B="question", C="A", D="B", E="answer")
    rows = f'<row r="2">{header}</row><row r="3">{format_text_cells(3, B="Half?")}{options}</row>'
    styles = "".join(f'<xf numFmtId="{format_id}"/>' for format_id in (0, 9, 164, 16, 2))
    members = {
        "_rels/.rels": f'<Relationships><Relationship Type="{LINK_TYPE}/officeDocument" '
        'Target="xl/workbook.xml"/></Relationships>',
        "xl/workbook.xml": (
            f'<workbook {XLSX_NAMESPACE} xmlns:r="{LINK_TYPE}"><sheets>'
            '<sheet name="Quiz" sheetId="1" r:id="a"/></sheets></workbook>'
        ),
        "xl/_rels/workbook.xml.rels": (
            f'<Relationships><Relationship Id="a" Type="{LINK_TYPE}/worksheet" '
            'Target="worksheets/q.xml"/></Relationships>'
        ),
        "xl/styles.xml": (
            f'<styleSheet {XLSX_NAMESPACE}><numFmts><numFmt numFmtId="164" formatCode="$0.00"/>'
            f"</numFmts><cellXfs>{styles}</cellXfs></styleSheet>"
        ),
        "xl/worksheets/q.xml": (
            f"<worksheet {XLSX_NAMESPACE}><sheetData>{rows}</sheetData></worksheet>"
        ),
    }
    with ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def test_prompts_formatted_cells_use_displayed_text(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [(1, 0.5), (2, 0.5), (4, 2)])
    (row,) = saeml.prompts(path, language="en")
    assert (row["answer"], "A: 50%\nB: $0.50\n" in row["text"]) == ("B", True)


def test_prompts_date_cell_raises_with_reference(tmp_path):
    path = write_workbook(tmp_path / "a.xlsx", [(0, 0.5), (3, 45293), (0, 2)])
    with pytest.raises(saeml.SaedbError, match=r"displays the numbers or dates in D3\."):
        saeml.prompts(path, language="en")


@pytest.mark.parametrize(
    ("value", "code", "expected"),
    [
        (0.145, "0%", "15%"),
        (1, "0.0%", "100.0%"),
        (1234.5, "#,##0.00", "1,234.50"),
        (-1234.5, '"$"#,##0_);[Red]\\("$"#,##0\\)', "($1,235)"),
        (-2.5, "0.0\\ [$€-407]", "-2.5 €"),
        (7, "000", "007"),
        (0.5, "#.##", ".5"),
        (0, '0;-0;"none; zero"', "none; zero"),
        (1.75, "# ?/?", "1 3/4"),
        (1 / 3, "#\\ ??/??", "1/3"),
        (1234.5, "0.00E+00", None),
        (5000, "0,", None),
        (5, "[>3]0.0;0", None),
        (45293, "d-mmm", None),
    ],
)
def test_format_number_matches_spreadsheet(value, code, expected):
    assert format_number(value, code) == expected


def test_apply_number_formats_ods_uses_stored_text():
    namespaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    content = (
        f'<a {namespaces}><table:table table:name="Quiz">'
        '<table:table-row table:number-rows-repeated="2"/><table:table-row><table:table-cell/>'
        '<table:table-cell table:number-columns-repeated="2" office:value-type="percentage">'
        "<text:p>50 %</text:p></table:table-cell></table:table-row></table:table></a>"
    )
    with ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("content.xml", content)
    records = apply_number_formats(
        file, "Quiz", 1, iter([(3, ["0.5", "0.5", "A"])]), [[0.5, 0.5, "A"]]
    )
    assert list(records) == [(3, ["50 %", "50 %", "A"])]


def test_apply_number_formats_binary_workbook_marks_every_number():
    records, raw_rows = iter([(2, ["0.5", "1", "0.5", "TRUE"])]), [["0.5", 1.0, 0.5, True]]
    ((_, cells),) = apply_number_formats(io.BytesIO(b"xls"), "", 25, records, raw_rows)
    assert [getattr(cell, "reference", None) for cell in cells] == [None, "AA2", "AB2", None]
