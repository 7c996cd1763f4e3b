"""The file readers: format, dialect and header detection, type inference and streaming."""

import csv
import gzip
import io
import json
import re
import tracemalloc
import zipfile
from itertools import islice

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from saeml import SaedbError
from saeml_ingest.inputs import delimited, json_files
from saeml_ingest.inputs.files import read_rows
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.rows import Row
from saeml_ingest.inputs.sentences import parse_sentence, parse_sentences
from table_serializers import serialize_arrow_table, serialize_workbook

TEXTS = ["NA", "null", "1990", "=1+1", 'He said "yes, no; maybe".', "two\nlines", "Љубав"]
ROWS = [{"id": f"00{index}", "text": text, "n": index} for index, text in enumerate(TEXTS)]
CELLS = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]


def read_sentences(path, content, text_column=None, **options):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    rows = read_rows(path, ReadOptions(text_column=text_column, **options))
    return [sentence for sentence in parse_sentences(rows, "file", text_column, {}) if sentence]


def format_csv(header=("id", "text", "n"), rows=ROWS, **dialect):
    buffer = io.StringIO()
    csv.writer(buffer, **dialect).writerows([header, *(row.values() for row in rows)])
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", format_csv()),
        ("a.CSV", "\ufeff" + format_csv(lineterminator="\n")),
        ("a.csv", format_csv(delimiter=";")),
        ("a.csv", "sep=;\r\n" + format_csv(delimiter=";")),
        ("a.csv", format_csv(delimiter="\t")),
        ("a.csv", format_csv().replace("\r\n", ",\r\n")),
        ("a.csv", re.sub(r"(?m)^(\w+),|,(\w+\r)", lambda m: m[0].replace(",", ", "), format_csv())),
        ("a.jsonl", json.dumps(ROWS)),
        ("a.tsv", format_csv(delimiter="\t")),
        ("a.csv", format_csv(("id", " Text ", "n"), quoting=csv.QUOTE_ALL)),
        ("a.csv", "My sentences, 2027\n\n" + format_csv() + ",,\n\n"),
        ("a.csv", "Text,,\n,,\n" + format_csv().replace("\r\n003", "\r\n,,\r\n\r\n003")),
        ("a.csv.gz", gzip.compress(format_csv().encode(), mtime=0)),
        ("a.jsonl", "\r\n".join(map(json.dumps, ROWS)) + "\n\n"),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("a.parquet", pd.DataFrame(ROWS).to_parquet()),
        ("a.arrow", serialize_arrow_table(pa.Table.from_pylist(ROWS))),
        ("a.jsonl.zst", pa.compress("\n".join(map(json.dumps, ROWS)).encode(), "zstd", True)),
        ("a.csv.zst", pa.compress(format_csv().encode(), "zstd", True)),
        ("a.json", json.dumps({"version": 1, "data": ROWS, "tags": ["a"]}, indent=1)),
        ("a.json", pd.DataFrame(ROWS).to_json()),
        ("a.json", json.dumps(pd.DataFrame(ROWS).to_dict("list"))),
        ("a.xlsx", serialize_workbook({"One": CELLS, "Empty": []})),
        (
            "a.xlsx",
            serialize_workbook({"One": [["A title"], [], *([None, *row] for row in CELLS)]}),
        ),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_read_any_format_gives_same_sentences(tmp_path, name, content):
    expected = [
        parse_sentence(Row(index, "", row), "file", None, {}) for index, row in enumerate(ROWS, 1)
    ]
    assert read_sentences(tmp_path / name, content) == expected


def test_read_blank_line_keeps_line_numbers(tmp_path):
    for name, header in (("a.txt", ""), ("a.csv", "text\r\n")):
        sentences = read_sentences(tmp_path / name, header + "one, two\r\n\r\nthree\u2028four\r\n")
        assert [(sentence.line, sentence.text) for sentence in sentences] == [
            (1, "one, two"),
            (3, "three\u2028four"),
        ]


def test_infer_types_lossy_column_stays_text(tmp_path):
    sentences = read_sentences(
        tmp_path / "a.csv", "text,a,b,c,d,e\nx,1,0.50,1.1,TRUE,7\ny,,1.25,1.10,false,007\n"
    )
    assert [sentence.columns for sentence in sentences] == [
        {"a": 1, "b": 0.5, "c": "1.1", "d": True, "e": "7"},
        {"a": None, "b": 1.25, "c": "1.10", "d": False, "e": "007"},
    ]


def test_digest_column_type_change_is_stable(tmp_path):
    prefix = "text,a,b,c\nx,1,0.50,TRUE\n"
    assert (
        read_sentences(tmp_path / "a.csv", prefix)[0].digest
        == read_sentences(tmp_path / "a.csv", prefix + "y,?,?,?\n")[0].digest
    )


def test_read_unquoted_tsv_keeps_quotes(tmp_path):
    sentences = read_sentences(
        tmp_path / "a.tsv", 'id\ttext\n1\t"Go," he said.\n2\t"Unclosed\n3\tend\n'
    )
    assert [sentence.text for sentence in sentences] == ['"Go," he said.', '"Unclosed', "end"]
    sentences = read_sentences(
        tmp_path / "a.tsv", 'id\ttext\n1\t"We go.\n2\tCome."\n3\t"Quoted\ncell"\n'
    )
    assert [sentence.text for sentence in sentences] == ['"We go.', 'Come."', "Quoted\ncell"]


def test_read_reserved_column_names_get_prefix(tmp_path):
    row = {
        "premise": "a",
        "text": "b",
        "Line": 9,
        "sentence": "c",
        "Language": "sr",
        "script": "Cyrl",
    }
    (sentence,) = read_sentences(tmp_path / "a.jsonl", json.dumps(row), "Premise")
    assert (sentence.text, sentence.language, sentence.script) == ("a", "sr", "Cyrl")
    assert sentence.columns == {"input_text": "b", "input_Line": 9, "input_sentence": "c"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\nčaša".encode("cp1250"), "--encoding"),
        ("a.txt", "abc".encode("utf-16-le"), "--encoding"),
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3 has 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "line 2: invalid quoting"),
        ("a.csv", "The first sentence.\nThe second.\n", "header or a text"),
        ("a.csv", "id,body\n1,a\n", "--text-column from: id, body"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2 is not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n{"txet": "b"}\n{"id": 1, "x": 2}', "line 2: no column"),
        ("a.json", '[{"text": "a"},\n{"text": "b"', "line 2 is not valid JSON"),
        ("a.json", '[{"text": "a"}', "not valid JSON"),
        ("a.jsonl", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"text": "\\ud83d"}', "surrogate"),
        ("a.jsonl", '{"text": ["a"]}', "is a list, expected a string"),
        ("a.jsonl", '{"text": "a", "segments": [[0, 1]]}', "segments must be"),
        ("a.parquet", "text", "Could not read"),
        ("a.xlsx", "PK", "save it as CSV"),
        ("a.html", "<p>a</p>", "does not read .html"),
        ("a.jsonl.zst", pa.compress(b'{"text": "a"}\n' * 999, "zstd", True)[:-4], "Could not read"),
        ("a.xml", "<a><b>text</a>", "not valid XML"),
        ("a.conllu", "Just a sentence.\n", "line 1 is not CoNLL-U"),
        ("a.csv", "good,Fine film\nbad,Dull film\n", "--text-column from.*--no-header"),
        ("a.csv", "id,tokens\n1,5\n", "no column named text"),
        ("a.jsonl", '{"pair": {"en": "a", "de": "b"}}', "--text-column from: pair.en, pair.de"),
        ("a.jsonl", '{"v": 1, "data": [{"text": "a"}]}', "--rows data"),
        # Ambiguous files.
        ("a.txt", "1\tOne.\tUno.\n0\tTwo.\tTres.\n", "--read-as tsv.*--read-as text"),
        ("a.txt", "id,text\n1,One.\n", "--read-as csv.*--read-as text"),
        ("a.txt", '{"text": "a"}\n{"text": "b"}\n', "--read-as jsonl"),
        ("a.txt", json.dumps(ROWS * 20, indent=1), "--read-as json "),
        ("a.csv", '{"text": "a", "n": 1}\n', "--read-as jsonl"),
        ("a.en", '<doc>\n<seg id="1">One.</seg>\n</doc>\n', "--read-as xml"),
        ("a.txt", "# text = Go\n1\tGo" + "\t_" * 8, "--read-as conllu"),
        ("a.tsv", "a1\tyes\tThe ferry left.\na2\tno\tIt sank.\n", "--no-header.*is 3.*--header"),
        ("a.csv", "apple\npear\nplum\n", "--no-header.*--header"),
        ("a.tsv", 'id\ttext\n1\t"Go, now."\n2\tStay.\n', "--read-as tsv.*--read-as csv"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "--rows from: train, test"),
        ("a.xml", "<a><h>Title</h><p>One.</p></a>", "--rows from: a, h, p"),
        ("a.xlsx", serialize_workbook({"One": CELLS, "Two": CELLS}), "--rows from: One, Two"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_invalid_file_raises_with_cause(tmp_path, cli_option_style, name, content, message):
    with pytest.raises(SaedbError, match=message):
        read_sentences(tmp_path / name, content)


def test_read_explicit_encoding_decodes_text(tmp_path):
    assert (
        read_sentences(tmp_path / "a.csv", "text\nčaša".encode("cp1250"), encoding="cp1250")[0].text
        == "čaša"
    )


def test_read_json_array_larger_than_buffer_keeps_texts(tmp_path):
    texts = ["x" * length for length in (10, 70_000, 3, 200_000, 65_536)] * 3
    assert [
        sentence.text for sentence in read_sentences(tmp_path / "a.json", json.dumps(texts))
    ] == texts


@given(
    st.lists(st.text(',;|\t"\n aЉ', min_size=1).filter(str.strip), min_size=1, max_size=6),
    st.sampled_from(",;\t|"),
)
def test_read_csv_any_text_round_trips(tmp_path_factory, texts, delimiter):
    texts = [text.replace("\t", " ") if delimiter == "\t" else text for text in texts]
    rows = [{"id": index, "text": text} for index, text in enumerate(texts)]
    sentences = read_sentences(
        tmp_path_factory.getbasetemp() / "any.csv",
        format_csv(("id", "text"), rows, delimiter=delimiter),
    )
    assert [sentence.text for sentence in sentences] == texts


TWO_TEXTS = ["One, two.", "Three."]
CONLLU_WORDS = "\n".join(
    "\t".join([word_id, form, *"_" * 7, misc])
    for word_id, form, misc in [
        ("1", "Viens", "_"),
        ("2-3", "du", "_"),
        ("2", "de", "_"),
        ("3", "le", "_"),
        ("3.1", "petit", "_"),
        ("4", "lac", "SpaceAfter=No"),
        ("5", ".", "_"),
    ]
)


@pytest.mark.parametrize(
    ("name", "content", "options", "texts"),
    [
        (
            "a.tsv",
            "3\tx\tOne, two.\n3\t3\tThree.\n",
            {"header": False, "text_column": 3},
            TWO_TEXTS,
        ),
        ("a.tsv", "One, two.\nThree.\n", {"header": False}, TWO_TEXTS),
        (
            "a.tsv",
            "1\ta, b, c\n0\td, e, f",
            {"header": False, "text_column": "2"},
            ["a, b, c", "d, e, f"],
        ),
        ("a.csv", 'Title\n,"One, two."\n1,Three.', {"header": False, "text_column": 2}, TWO_TEXTS),
        ("a.csv", 'id,body\n1,"One, two."\n2,Three.', {"text_column": 2}, TWO_TEXTS),
        (
            "a.tsv",
            "One, two.\t1\nThree.\t0\n \n4\n",
            {"header": False, "text_column": 1},
            [*TWO_TEXTS, "4"],
        ),
        ("a.tsv", "1;One, two.\n0;Three.\n", {"header": False, "text_column": 2}, TWO_TEXTS),
        ("a.csv", "apple\npear\n", {"header": True}, ["pear"]),
        ("a.txt", "1\tOne, two.\n0\tThree.\n", {"header": False, "text_column": 2}, TWO_TEXTS),
        ("a.txt", "1\tOne.\n", {"read_as": "text"}, ["1\tOne."]),
        ("a.txt", "<unk> a <unk>\n\tIndented.\n", {}, ["<unk> a <unk>", "\tIndented."]),
        ("a.dat", json.dumps(TWO_TEXTS), {"read_as": "json"}, TWO_TEXTS),
        ("a.json", json.dumps({"version": "1", "lines": TWO_TEXTS}), {}, TWO_TEXTS),
        (
            "a.json",
            json.dumps({"q1": {"text": TWO_TEXTS[0]}, "q2": {"text": TWO_TEXTS[1]}}),
            {},
            TWO_TEXTS,
        ),
        ("a.json", json.dumps({"text": "One.", "notes": [{"text": "no"}]}), {}, ["One."]),
        ("a.json", json.dumps({"train": ROWS, "test": TWO_TEXTS}), {"rows": "Test"}, TWO_TEXTS),
        (
            "a.json",
            json.dumps({"a": [{"b": TWO_TEXTS[:1]}, {"b": TWO_TEXTS[1:]}]}),
            {"rows": "a.b"},
            TWO_TEXTS,
        ),
        ("a.jsonl", '{"b": ["One, two."]}\n{"b": ["Three."]}', {"rows": "b"}, TWO_TEXTS),
        ("a.jsonl", '{"a": [{"b.c": "One."}]}\n{"a": null}', {"text_column": "a.0.b.c"}, ["One."]),
        ("a.jsonl", '{"text": "One.", "score": NaN}', {}, ["One."]),
        ("a.xml", "<a><p>One, <b>two</b>.</p><p n='2'>Three.</p></a>", {}, TWO_TEXTS),
        (
            "a.xml",
            "<a xmlns='x'><h>No</h><c><s>One, two.</s></c><s>Three.</s></a>",
            {"rows": "s"},
            TWO_TEXTS,
        ),
        (
            "a.xml",
            "<a><item id='1'><p>One.</p><q>No</q></item></a>",
            {"text_column": "p"},
            ["One."],
        ),
        (
            "a.xlsx",
            serialize_workbook({"A": CELLS, "B": [["text"], ["One."]]}),
            {"rows": "b"},
            ["One."],
        ),
        (
            "a.conllu",
            f"# text = As = written\n{CONLLU_WORDS}\n\n{CONLLU_WORDS}",
            {},
            ["As = written", "Viens du lac."],
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_read_with_options_selects_texts(tmp_path, name, content, options, texts):
    sentences = read_sentences(tmp_path / name, content, **options)
    assert [(sentence.line, sentence.text) for sentence in sentences] == list(enumerate(texts, 1))


@pytest.mark.parametrize(
    ("content", "header", "message"),
    [
        ("good,Fine film\nbad,Dull film\n", None, "header or a text"),
        ("1,One, two.\n0,Three, four.\n1,Five.\n", False, "line 1 has 3 cells"),
    ],
)
def test_read_numbered_column_ambiguous_file_raises(tmp_path, content, header, message):
    with pytest.raises(SaedbError, match=message):
        read_sentences(tmp_path / "a.csv", content, 2, header=header)


def test_read_nested_text_keeps_sibling_values(tmp_path):
    (sentence,) = read_sentences(
        tmp_path / "a.jsonl", '{"id": 1, "pair": {"en": "a", "de": "b"}}', "pair.en"
    )
    assert (sentence.text, sentence.columns) == ("a", {"id": 1, "pair": {"de": "b"}})


@pytest.mark.parametrize(
    ("cells", "texts"),
    [
        (['"Go."', "Stay."], ['"Go."', "Stay."]),
        (['"Go, now."', 'He said "no".'], ['"Go, now."', 'He said "no".']),
        (['"""Go."""', '"Stay, now."'], ['"Go."', "Stay, now."]),
        (['"a, b"', '"c, d"', '"e, f"', "g"], ["a, b", "c, d", "e, f", "g"]),
    ],
)
def test_read_tsv_quotes_are_literal_unless_dialect_quotes(tmp_path, cells, texts):
    content = "id\ttext\n" + "".join(f"1\t{cell}\n" for cell in cells)
    assert [sentence.text for sentence in read_sentences(tmp_path / "a.tsv", content)] == texts


def test_read_tsv_quotation_across_cells_keeps_both(tmp_path):
    (sentence,) = read_sentences(tmp_path / "a.tsv", 'text\treply\n"We go.\tCome."\n')
    assert (sentence.text, sentence.columns) == ('"We go.', {"reply": 'Come."'})


def test_read_long_cell_keeps_global_field_size_limit(tmp_path):
    limit = csv.field_size_limit()
    (sentence,) = read_sentences(tmp_path / "a.csv", f"id,text\n1,{'x' * 200_000}")
    assert (len(sentence.text), csv.field_size_limit()) == (200_000, limit)


@pytest.mark.parametrize(
    ("name", "prefix", "row_template"),
    [
        ("a.csv", "id,text\n", "1,{}\n"),
        ("a.tsv", "id\ttext\n", "1\t{}\n"),
        ("a.txt", "", "{}\n"),
        ("a.jsonl", "", '"{}"\n'),
        ("a.json", '{"version": 1, "data": [', '"{}",'),
        ("a.xml", "<a>", "<p>{}</p>"),
        ("a.conllu", "", "# text = {}\n\n"),
    ],
)
def test_read_large_file_streams_in_bounded_memory(
    tmp_path, monkeypatch, name, prefix, row_template
):
    monkeypatch.setattr(json_files, "_MAX_BUFFERED_CHARACTERS", 100_000)
    text = "word " * 40 + "end."
    # The last byte is invalid UTF-8, so reading to the end would raise.
    (tmp_path / name).write_bytes((prefix + row_template.format(text) * 90_000).encode() + b"\xff")
    tracemalloc.start()
    rows = islice(read_rows(tmp_path / name, ReadOptions()), 3000)
    assert sum(row.get("text") == text for row in rows) == 3000
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 4_000_000


_JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | st.text('"\\]}a,\n'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab"), inner, max_size=3),
    max_leaves=6,
)


@given(
    st.lists(_JSON_VALUES, max_size=4), _JSON_VALUES, st.integers(1, 9), st.sampled_from([None, 1])
)
def test_read_json_any_chunk_size_gives_same_rows(values, sibling, chunk_size, indent):
    rows = [{"value": value} for value in values]
    document = json.dumps({"before": sibling, "data": rows, "after": sibling}, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK_CHARACTERS", chunk_size)
        parsed_rows = json_files.read_json(io.StringIO(document), "file", ReadOptions(rows="data"))
        assert [row.values for row in parsed_rows] == rows


@pytest.mark.parametrize("name", ["a.csv", "a.tsv.gz"])
def test_infer_types_trailing_zeros_same_when_sampled(tmp_path, monkeypatch, name):
    content = "text,a,b,c\n" + "x,0.50,1.50E-05,1.10\nx,0.25,2.5,1.25\n" * 600 + "y,0.10,1,other\n"
    content = content if name == "a.csv" else gzip.compress(content.replace(",", "\t").encode())
    buffered = read_sentences(tmp_path / name, content)
    assert buffered[0].columns == {"a": 0.5, "b": 1.5e-05, "c": "1.10"}
    monkeypatch.setattr(delimited, "MAX_BUFFERED_CHARACTERS", 100)
    assert read_sentences(tmp_path / name, content) == buffered
    monkeypatch.setattr(delimited, "_MAX_REREAD_BYTES", 10)
    with pytest.raises(SaedbError, match=r"c would be float at .*line 2 but text at .*line 1202"):
        read_sentences(tmp_path / name, content)


def test_read_excel_merged_cell_fills_its_rows(tmp_path):
    cells = [
        [],
        [None, "item", "text", "note"],
        [None, None, None, None],
        [None, 1, "One.", "first"],
        [None, None, "Two.", None],
        [None, None, "Three.", None],
        [None, 2, "Tall.", None],
        [None, None, None, None],
        [None, 3, "Last.", None],
    ]
    ranges = "".join(f'<mergeCell ref="{ref}"/>' for ref in ("B2:B3", "B4:B5", "B7:B8", "C7:C8"))
    closing_xml = f"<mergeCells>{ranges}</mergeCells></worksheet>".encode()
    original, merged = zipfile.ZipFile(io.BytesIO(serialize_workbook({"One": cells}))), io.BytesIO()
    with zipfile.ZipFile(merged, "w") as archive:
        for part in original.namelist():
            archive.writestr(part, original.read(part).replace(b"</worksheet>", closing_xml))
    sentences = read_sentences(tmp_path / "a.xlsx", merged.getvalue())
    assert [(sentence.text, *sentence.columns.values()) for sentence in sentences] == [
        ("One.", 1, "first"),
        ("Two.", 1, None),
        ("Three.", None, None),
        ("Tall.", 2, None),
        ("Last.", 3, None),
    ]


@pytest.mark.parametrize("max_characters", [1000, 4_000_000])
def test_read_json_pandas_split_layout_gives_rows(tmp_path, monkeypatch, max_characters):
    monkeypatch.setattr(json_files, "_MAX_BUFFERED_CHARACTERS", max_characters)
    sentences = read_sentences(
        tmp_path / "a.json", pd.DataFrame(ROWS * 1000).to_json(orient="split")
    )
    assert [{"text": sentence.text, **sentence.columns} for sentence in sentences] == ROWS * 1000


def test_read_json_nested_rows_error_suggests_valid_key(tmp_path, cli_option_style):
    squad = json.dumps({"version": 1, "data": [{"title": "T", "paragraphs": [{"context": "A."}]}]})
    with pytest.raises(SaedbError, match=r"--rows data\.paragraphs\."):
        read_sentences(tmp_path / "a.json", squad)
    assert (
        read_sentences(tmp_path / "a.json", squad, "context", rows="data.paragraphs")[0].text
        == "A."
    )


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", '"text"\t"note"\n"1"\t"One."\t\n"2"\t"Two."\t\n'),
        ("a.tsv", '"text"\t"note"\n"1"\t"One."\tNA\n"2"\t"Two."\tNA\n'),
        ("a.csv", "id,text,note\nMazda RX4,7,One.,\nValiant,8,Two.,\n"),
        ("a.tsv", '"text"\n"1"\t"One."\n"2"\t"Two."\n'),
    ],
)
def test_read_r_row_names_raises_with_fix(tmp_path, name, content):
    with pytest.raises(SaedbError, match="as R writes them, add a name at the start of the header"):
        read_sentences(tmp_path / name, content)
    fixed_content = ("row," if name == "a.csv" else '"row"\t') + content
    assert [sentence.text for sentence in read_sentences(tmp_path / name, fixed_content)] == [
        "One.",
        "Two.",
    ]


@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,It is one.,\n2,It is two.,\n",
        "text,id\nIt is one.,1,\nIt is two.,2,\n",
        "kind,text,id\na,It is one.,1,\na,It is two.,2,\n",
    ],
)
def test_read_trailing_delimiter_without_row_names_succeeds(tmp_path, content):
    assert [sentence.text for sentence in read_sentences(tmp_path / "a.csv", content)] == [
        "It is one.",
        "It is two.",
    ]
