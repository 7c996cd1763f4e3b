"""Column types of sheets and of typed rows, without a store."""

import csv
import io
import json
import warnings
from datetime import UTC, date, datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saeml import SaedbError, SaedbWarning
from saeml_ingest.inputs import delimited
from saeml_ingest.inputs.cell_formats import parse_scalar
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_ingest.inputs.type_registry import TypeRegistry
from table_serializers import serialize_workbook

pytestmark = [
    pytest.mark.usefixtures("cli_option_style"),
    pytest.mark.filterwarnings("error::saeml.SaedbWarning"),
]
MARCH_9, NOVEMBER_30 = date(2026, 3, 9), date(2026, 11, 30)


def write_sheet(path, delimiter=",", **columns):
    rows = zip(*columns.values(), strict=True)
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows(
        [["text", *columns], *(["A text.", *row] for row in rows)]
    )
    path.write_text(buffer.getvalue(), "utf-8")
    return path


def read_column(*inputs, name="x", stored=None, **arguments):
    registry = TypeRegistry(arguments.pop("column_types", {}))
    registry.stored = stored or {}
    sources = list(open_sources(inputs, ReadOptions(registry=registry, **arguments)))
    return registry.read_consistently(
        lambda: [row.values.get(name) for source in sources for row in source.iter_rows()],
        all(source.is_repeatable for source in sources),
    )


def assert_same_values(actual, expected):
    assert actual == expected
    for value, expected_value in zip(actual, expected, strict=True):
        assert isinstance(value, type(expected_value))


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["9.50", "10", "2.25"], [9.5, 10.0, 2.25]),
        (";", ["9,5", "10,0", "2"], [9.5, 10.0, 2.0]),
        (",", ["9,5", "10", "2,05"], [9.5, 10.0, 2.05]),
        (",", ["9", "NA", " n/a", "#DIV/0!", "-", ""], [9, None, None, None, None, None]),
        (",", ["950", "1.204"], [950.0, 1.204]),
        (",", ["950", "1,204"], [950, 1204]),
        (";", ["1.204", "0.125"], [1.204, 0.125]),
        (";", ["1.204", "1.204.000"], [1204, 1204000]),
        (",", ["1.204,50", "3"], [1204.5, 3.0]),
        (";", ["1,234.5", "12,34,567"], [1234.5, 1234567.0]),
        (";", ["1\u202f204,5", "1'000"], [1204.5, 1000.0]),
        (",", [" +5 ", "\u22123", "\uff11\uff12"], [5, -3, 12]),
        (",", [".5", "1E3", "-inf", "1", "1.0"], [0.5, 1000.0, float("-inf"), 1.0, 1.0]),
        (",", ["0.0", "-0.0"], [0.0, 0.0]),
        (",", ["$1,200.50", "-$3"], [1200.5, -3.0]),
        (";", ["50%", "7 %"], [50, 7]),
        (",", ["9007199254740993", "1"], [9007199254740993, 1]),
        (",", ["TRUE", "false", "NA"], [True, False, None]),
        (",", ["2026-03-09", "2026/11/30", "NaT"], [MARCH_9, NOVEMBER_30, None]),
        (";", ["09.03.2026", "30.11.2026"], [MARCH_9, NOVEMBER_30]),
        (",", ["3/9/2026", "11/30/2026"], [MARCH_9, NOVEMBER_30]),
        (",", ["9 Mar 2026", "November 30, 2026"], [MARCH_9, NOVEMBER_30]),
        (
            ",",
            ["2026-03-09", "2026-03-09T10:00:00.123456789", "11/30/2026 1:05pm"],
            [
                datetime(2026, 3, 9),
                datetime(2026, 3, 9, 10, 0, 0, 123456),
                datetime(2026, 11, 30, 13, 5),
            ],
        ),
        (",", ["2026-03-09T10:00:00Z", "2026-03-09 06:30-03:30"], [datetime(2026, 3, 9, 10)] * 2),
        (",", ["007", "012"], ["007", "012"]),
        (",", ["+385911234567"], ["+385911234567"]),
        (",", ["DE", "NA", "=1+1"], ["DE", "NA", "=1+1"]),
        (",", ["NA", "NA"], ["NA", "NA"]),
        (",", ["1" * 25], ["1" * 25]),
    ],
    ids=str,
)
def test_infer_types_any_notation_gives_values(tmp_path, delimiter, cells, expected):
    assert_same_values(read_column(write_sheet(tmp_path / "a.csv", delimiter, x=cells)), expected)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["9", "10", "about 2"], r"most of its values are numbers: .*line 4 has 'about 2'"),
        (["1.1", "1.10"], r"'1.1' and '1.10' would be the same number.*--column-type x=float"),
        (["0.5", "50%"], "different units"),
        (["0.5", "9007199254740993"], "more digits than a float"),
        (["9.5", "2,5"], "line 3 has '2,5'"),
        (["1.204", "1.204.000"], "--decimal ,"),
        (["5 kg", "12 kg"], "resembles numbers"),
        (["03/04/2026", "05/06/2026"], r"--date-format %d/%m/%Y .*--date-format %m/%d/%Y"),
        (["25/03/26", "26/03/26"], "resembles dates.*--date-format"),
        (["2026-03-09", "2026-02-30"], "are dates: .*'2026-02-30'"),
        (["2026-03-09 10:00Z", "2026-02-30 10:00Z"], "are dates: .*'2026-02-30 10:00Z'"),
        (["2026-03-09 10:00Z", "2026-03-09 10:00"], "has a time zone"),
    ],
    ids=str,
)
def test_infer_types_nearly_typed_column_stays_text_and_warns(tmp_path, cells, message):
    with pytest.warns(SaedbWarning, match=message):
        assert read_column(write_sheet(tmp_path / "a.csv", x=cells)) == cells


@pytest.mark.parametrize("delimiter", ";\t")
def test_infer_types_ambiguous_separator_raises_unless_settled(tmp_path, delimiter):
    cells = ["950", "1.204"]
    path = write_sheet(tmp_path / "a.csv", delimiter, x=cells)
    message = r"line 3: '1.204'.*--decimal \. for 1.204, --decimal , for 1204"
    with pytest.raises(SaedbError, match=message):
        read_column(path)
    assert read_column(path, decimal=",") == [950, 1204]
    assert read_column(path, decimal=".") == [950, 1.204]
    assert read_column(path, column_types={"X": "varchar"}) == cells
    assert read_column(write_sheet(path, delimiter, x=cells, y=["0,05", "1"])) == [950, 1204]


@pytest.mark.parametrize(
    ("cells", "arguments", "expected"),
    [
        (["09/03/2026", "2026-11-30"], {"date_format": "%d/%m/%Y"}, [MARCH_9, NOVEMBER_30]),
        (["3/9/26 10:00"], {"date_format": "%m/%d/%y"}, [datetime(2026, 3, 9, 10)]),
        (["3/9/26 10:00"], {"date_format": "%m/%d/%y %H:%M"}, [datetime(2026, 3, 9, 10)]),
        (["20260309"], {"date_format": "%Y%m%d"}, [MARCH_9]),
        (["007", "9.0", "NA"], {"column_types": {"x": "integer"}}, [7, 9, None]),
        (["1.1", "1.10", "2"], {"column_types": {"x": "float"}}, [1.1, 1.1, 2.0]),
        (["yes", "0"], {"column_types": {"x": "boolean"}}, [True, False]),
        (["2026-03-09"], {"stored": {"x": "timestamp"}}, [datetime(2026, 3, 9)]),
        (["n/a"], {"stored": {"x": "integer"}}, [None]),
        (["2"], {"stored": {"x": "float"}}, [2.0]),
    ],
    ids=str,
)
def test_convert_known_type_or_format_gives_values(tmp_path, cells, arguments, expected):
    assert_same_values(read_column(write_sheet(tmp_path / "a.csv", x=cells), **arguments), expected)


@pytest.mark.parametrize(
    ("cell", "arguments", "message"),
    [
        ("high", {"stored": {"x": "integer"}}, "line 2: x is stored as integer, but 'high'"),
        ("007", {"stored": {"x": "integer"}}, "--column-type x=text"),
        ("9.5", {"column_types": {"x": "integer"}}, "requested as integer, but '9.5'"),
        ("2026-03-09 10:00", {"stored": {"x": "date"}}, "stored as date"),
        ("03/04/2026", {"stored": {"x": "date"}}, "two ways.*--date-format"),
        ("1", {"column_types": {"y": "text"}}, "'y'. Available: text, x"),
        ("1", {"column_types": {"x": "money"}}, "Unknown column type 'money'"),
        ("1", {"date_format": "DD/MM/YYYY"}, "--date-format %d/%m/%Y"),
        ("1", {"date_format": "%Q"}, "%Q is invalid"),
        ("1", {"decimal": ";"}, "--decimal must be one of"),
    ],
    ids=str,
)
def test_convert_invalid_value_or_option_raises(tmp_path, cell, arguments, message):
    with pytest.raises(SaedbError, match=message):
        read_column(write_sheet(tmp_path / "a.csv", x=[cell]), **arguments)


@given(
    st.lists(st.none() | st.integers(-(10**9), 10**9), min_size=1, max_size=5).filter(any),
    st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), ("\u00a0", ","), ("'", ".")]),
)
def test_infer_types_formatted_numbers_round_trip(tmp_path_factory, cents, separators):
    expected = [None if value is None else value / 100 for value in cents]
    table = str.maketrans(dict(zip(",.", separators, strict=True)))
    cells = ["NA" if value is None else f"{value:,.2f}".translate(table) for value in expected]
    path = write_sheet(tmp_path_factory.getbasetemp() / "numbers.csv", ";", x=cells)
    assert read_column(path) == expected


@pytest.mark.parametrize("content", ["text,id\n{},1\n{},2\n", "dose\n{}\n{}\n"])
def test_infer_types_text_column_is_never_converted(tmp_path, content):
    (path := tmp_path / "a.csv").write_text(content.format("1e3", "NA"))
    assert read_column(path, name=content[:4], header=True) == ["1e3", "NA"]


@pytest.mark.parametrize(
    ("early_cell", "late_cell", "expected"),
    [
        ("1", "NA", (1, None)),
        ("1", "9.50", (1, 9.5)),
        ("1.10", "1.1", ("1.10", "1.1")),
        ("NA", "3", (None, 3)),
        ("TRUE", "maybe", ("TRUE", "maybe")),
        ("1.204", "0,5", (1204, 0.5)),
        ("09/03/2026", "30/11/2026", (MARCH_9, NOVEMBER_30)),
        ("1", "007", (1, "007")),  # nothing was lost, and the store reads both as text
    ],
)
def test_infer_types_late_cell_of_large_sheet_loses_nothing(
    tmp_path, monkeypatch, early_cell, late_cell, expected
):
    monkeypatch.setattr(delimited, "MAX_BUFFERED_CHARACTERS", 100)
    path = write_sheet(tmp_path / "a.csv", ";", x=[early_cell] * 2100 + [late_cell])
    with warnings.catch_warnings(record=True, action="always") as caught:
        options = ReadOptions(registry=(registry := TypeRegistry({})))
        first, *_, last = (
            row.values["x"] for row in next(open_sources([path], options)).iter_rows()
        )
        registry.emit_warnings()
    assert (first, last) == expected
    assert len(caught) == isinstance(last, str)


def test_infer_types_several_files_get_one_type(tmp_path):
    def write_files(*columns):
        return [write_sheet(tmp_path / f"{i}.csv", x=cells) for i, cells in enumerate(columns)]

    assert read_column(*write_files(["NA"], ["9.5"])) == [None, 9.5]
    days = read_column(*write_files(["2026-03-09"], ["2026-03-09 10:00"]))
    assert days == [datetime(2026, 3, 9), datetime(2026, 3, 9, 10)]
    with pytest.warns(SaedbWarning, match=r"float at .*0.csv.* text at .*1.csv"):
        assert read_column(*write_files(["9.50", "NA"], ["high"])) == ["9.50", "NA", "high"]


def test_convert_typed_rows_keeps_strings_unless_column_has_numbers(tmp_path):
    def read_values(*values, **arguments):
        lines = (json.dumps({"text": "A text.", "x": value}) for value in values)
        (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
        return read_column(path, **arguments)

    assert read_values(9, "NA", "2.5", "") == [9, None, 2.5, None]
    assert read_values(*["NA"] * 300, 9) == [None] * 300 + [9]
    assert read_values("NA", "DE", "") == ["NA", "DE", ""]
    with pytest.warns(SaedbWarning, match="numbers are strings.*--column-type x=integer"):
        assert read_values("9", "10") == ["9", "10"]
    assert read_values("9", 10, column_types={"x": "float"}) == [9.0, 10.0]
    assert read_values(9, "NA", column_types={"x": "text"}) == ["9", "NA"]
    assert read_values("2026-03-09", stored={"x": "date"}) == [MARCH_9]
    with pytest.raises(SaedbError, match="line 2: x is stored as integer"):
        read_values(9, [1], stored={"x": "integer"})
    moment = datetime(2026, 3, 9, 12, tzinfo=timezone(timedelta(hours=2)))
    assert read_column([{"text": "a", "x": moment}]) == [
        moment.astimezone(UTC).replace(tzinfo=None)
    ]


def test_infer_types_xml_and_workbook_give_numbers(tmp_path):
    (path := tmp_path / "a.xml").write_text('<a><p x="9.50">One.</p><p x="NA">Two.</p></a>')
    assert read_column(path) == [9.5, None]
    cells = [["text", "x"], ["One.", 1.204], ["Two.", "2,5"]]
    (path := tmp_path / "a.xlsx").write_bytes(serialize_workbook({"One": cells}))
    assert read_column(path, decimal=",") == [1.204, 2.5]


def test_infer_types_workbook_dates_give_dates_and_timestamps(tmp_path):
    midnight, noon = datetime(2026, 3, 9), datetime(2026, 3, 9, 12)
    cells = [["text", "x", "y"], ["One.", midnight, midnight], ["Two.", "n/a", noon]]
    (path := tmp_path / "a.xlsx").write_bytes(serialize_workbook({"One": cells}))
    assert read_column(path) == [MARCH_9, None]
    assert read_column(path, name="y") == [midnight, noon]


def test_parse_scalar_converts_only_plain_forms():
    texts = ["7", "0.50", "TRUE", "007", "NA", "1,5"]
    assert_same_values(list(map(parse_scalar, texts)), [7, 0.5, True, "007", "NA", "1,5"])


def test_infer_types_file_of_markers_keeps_other_files_integers_exact(tmp_path):
    paths = [
        write_sheet(tmp_path / f"{i}.csv", x=[cell]) for i, cell in enumerate(["NA", 2**53 + 1])
    ]
    assert_same_values(read_column(*paths), [None, 2**53 + 1])


def test_convert_large_integer_into_stored_float_column_raises(tmp_path):
    with pytest.raises(SaedbError, match="more digits than a float holds"):
        read_column(write_sheet(tmp_path / "a.csv", x=[2**53 + 1]), stored={"x": "float"})


@pytest.mark.parametrize("string_count", [1, 300])
def test_convert_typed_rows_late_number_gives_same_type(string_count):
    def read_values(*values):
        return read_column(
            [{"text": "A text.", "x": x} for x in ["9.5"] * string_count + [*values]]
        )

    assert read_values(1) == [9.5] * string_count + [1]
    with warnings.catch_warnings(action="ignore"):
        assert read_values(*["9.5"] * 100, "high", 1)[0] == "9.5"


def test_convert_requested_ambiguous_number_names_only_decimal(tmp_path):
    path = write_sheet(tmp_path / "a.csv", ";", x=["1.204"])
    with pytest.raises(SaedbError, match=r"for 1\.204, or --decimal \S+ for 1204\.$"):
        read_column(path, column_types={"x": "float"})


def test_read_csv_unquoted_carriage_return_raises_with_fix(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(b"text,x\nOne.,1\rTwo.,2\nThree.,3\n")
    with pytest.raises(SaedbError, match=r"line 2: an unquoted carriage return\. Replace it"):
        read_column(path)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("labels", ["27", "8,20"]),
        ("spans", ["5,100"]),
        ("version", ["3.10", "3.9"]),
        ("paper_id", ["2301.10000"]),
    ],
)
def test_infer_types_lists_and_identifiers_stay_text(tmp_path, name, cells):
    with pytest.warns(SaedbWarning, match=f"column {name} is text"):
        assert read_column(write_sheet(tmp_path / "a.csv", **{name: cells}), name=name) == cells


@pytest.mark.parametrize(
    ("delimiter", "cells", "numbers"),
    [
        (",", ["27", "8,20"], [27, 8.2]),
        (";", ["27", "8,20"], [27, 8.2]),
        ("\t", ["NA", " 3,7"], [None, 3.7]),
        (",", ["7", "101,205,317"], [7, 101205317]),
    ],
)
def test_infer_types_list_or_number_raises_unless_settled(tmp_path, delimiter, cells, numbers):
    path = write_sheet(tmp_path / "a.csv", delimiter, x=cells)
    message = rf"line 3: '{cells[1].strip()}' in x .* x=text for a list, or .* for {numbers[1]}"
    for stored in ({}, {"x": "integer"}):
        with pytest.raises(SaedbError, match=message):
            read_column(path, stored=stored)
    assert read_column(path, column_types={"x": "text"}) == cells
    assert read_column(path, column_types={"x": "float"}) == numbers
    assert read_column(write_sheet(path, delimiter, mean_score=cells), name="mean_score") == numbers


@pytest.mark.parametrize("arguments", [{}, {"column_types": {"y": "text"}}])
def test_infer_types_possible_list_does_not_settle_other_column(tmp_path, arguments):
    path = write_sheet(tmp_path / "a.csv", "\t", x=["1.125", "2.250"], y=["8,20", "3,14"])
    with pytest.raises(SaedbError, match=r"'1\.125' in x can be read in two ways"):
        read_column(path, **arguments)


def test_infer_types_other_column_settles_list_or_number(tmp_path):
    assert read_column(write_sheet(tmp_path / "a.csv", "\t", x=["9,5"], y=["0,05"])) == [9.5]
    with pytest.raises(SaedbError, match="for a list"):
        read_column(write_sheet(tmp_path / "a.csv", ";", x=["9,5"], y=["0.5"]))


@pytest.mark.parametrize(("delimiter", "ending"), [(",", "\n"), ("\t", "\r\n"), (";", "\r")])
def test_read_sheet_of_many_batches_keeps_cells_and_lines(tmp_path, monkeypatch, delimiter, ending):
    monkeypatch.setattr("saeml_ingest.inputs.rows._BLOCK_CHARACTERS", 61)
    texts = [f'Say "{index}"{delimiter}' if index % 7 else "Go" for index in range(1600)]
    texts[1249] = f"Two{ending}lines"  # it spans the end of a batch
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator=ending)
    writer.writerows([("text", "x"), *zip(texts[1:], range(1, 1600), strict=True)])
    (path := tmp_path / "a.csv").write_bytes(buffer.getvalue().encode())
    rows = next(open_sources([path], ReadOptions())).iter_rows()
    assert [(row.location, row.values) for row in rows] == [
        (f"{path}, line {index + 1 + (index > 1249)}", {"text": texts[index], "x": index})
        for index in range(1, 1600)
    ]


def test_infer_types_weekday_formats_give_timestamps(tmp_path):
    cells = ["Fri Sep 06 22:19:24 +0200 2024", "Fri, 06 Sept 2024 20:19:24 GMT"]
    expected = [datetime(2024, 9, 6, 20, 19, 24)] * 2
    assert read_column(write_sheet(tmp_path / "a.csv", x=cells)) == expected
