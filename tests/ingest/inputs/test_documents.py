"""Text units, directories of documents, CoNLL entities and translation files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from saeml import SaedbError, SaedbWarning
from saeml_ingest.inputs import documents
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.sentences import parse_sentences
from saeml_ingest.inputs.source_resolver import open_sources

MARKDOWN = "# Looms\n\nA loom holds\nthe warp.\n\n```py\na = 1\n\nb = 2\n```\n \nEnd."
TMX = """<tmx version="1.4"><header srclang="en"/><body>
<tu tuid="a"><prop type="domain">farm</prop>
<tuv xml:lang="en"><seg>Feed <bpt i="1">&lt;b&gt;</bpt>the <hi>hens</hi><ept i="1">&lt;/b&gt;</ept>.</seg></tuv>
<tuv lang="fr"><seg>Nourris-les<ph>{1}</ph>.</seg></tuv></tu></body></tmx>"""  # noqa: E501
XLIFF = """<xliff xmlns="urn:oasis:names:tc:xliff:document:1.2">
<file source-language="en" target-language="fr"><body><trans-unit id="a">
<source>Feed <g id="1">the hens</g>.</source><target>Nourris-les<ph>{1}</ph>.</target>
</trans-unit></body></file></xliff>"""


def read_sentences(path, content=None, **options):
    if content is not None:
        path.write_bytes(content.encode())
    return [
        sentence
        for source in open_sources([path], ReadOptions(**options))
        for sentence in parse_sentences(
            source.iter_rows(), source.name, options.get("text_column"), {}
        )
        if sentence
    ]


def read_texts(path, content=None, **options):
    return [(row.line, row.text) for row in read_sentences(path, content, **options)]


def get_entities(sentence):
    return [(name, sentence.text[start:stop]) for name, start, stop in sentence.spans]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_markdown_each_unit_gives_texts(tmp_path, newline):
    path, content = tmp_path / "a.md", f"{MARKDOWN}\n".replace("\n", newline)
    assert read_texts(path, content) == [(1, MARKDOWN)]
    assert read_texts(path, text_unit="paragraph") == [
        (1, "# Looms"),
        (3, "A loom holds\nthe warp."),
        (6, "```py\na = 1\n\nb = 2\n```"),
        (12, "End."),
    ]
    assert read_texts(path, text_unit="line")[1:3] == [(3, "A loom holds"), (4, "the warp.")]


@pytest.mark.parametrize(
    ("name", "content", "text_count"),
    [
        ("a.go", "func f() {\n\ta()\n\tb()\n\tc()\n}", 1),
        ("a.cs", "using System;\nclass A {\n}", 1),
        ("news.cs", "Trajekt odplul.\nPršelo.", 2),
    ],
)
def test_read_default_unit_is_file_only_for_code(tmp_path, name, content, text_count):
    assert len(read_texts(tmp_path / name, content)) == text_count


def test_read_oversized_document_raises_with_smaller_unit(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_TEXT_CHARACTERS", 30)
    with pytest.raises(SaedbError, match=r"over 30 characters.*text_unit='paragraph'"):
        read_texts(tmp_path / "a.md", MARKDOWN)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "One.\nTwo.\r And more.\nThree.\n"),
        ("a.tsv", "id\ttext\r\n1\tOne.\r\n2\tTwo.\r And more.\r\n3\tThree.\r\n"),
        ("a.csv", 'id,text\n1,One.\n2,"Two.\r And more."\n3,Three.\n'),
    ],
)
def test_read_stray_carriage_return_keeps_rows_aligned(tmp_path, name, content):
    expected = ["One.", "Two.\r And more.", "Three."]
    assert read_texts(tmp_path / name, content) == list(enumerate(expected, 1))


def test_open_directory_reads_code_only_without_data_files(tmp_path):
    contents = {"README.md": "About.", "guide.md": MARKDOWN, "main.py": "a = 1\nb = 2"}
    for name, content in (contents | {"__init__.py": "\n", "package.json": "{}"}).items():
        (tmp_path / name).write_text(content)
    with pytest.warns(SaedbWarning, match=r": package\.json\."):
        assert {row.source: row.text for row in read_sentences(tmp_path)} == contents
    (tmp_path / "data.csv").write_text("text\nA row.")
    with pytest.warns(SaedbWarning, match="README.md, __init__.py, main.py"):
        assert [row.source for row in read_sentences(tmp_path)] == ["data.csv", "guide.md"]
    assert read_texts(tmp_path / "*.py") == [(1, contents["main.py"])]


def test_open_repository_ignores_build_files_and_stops_at_fixtures(tmp_path):
    contents = {f"{name}.py": "a = 1\nb = 2" for name in "abcd"} | {"run": "#!/bin/sh\nls"}
    for name, content in (contents | {"VERSION": "1.0", "pom.xml": "<a><b>x</b></a>"}).items():
        (tmp_path / name).write_text(content)
    with pytest.warns(SaedbWarning, match="VERSION, pom.xml"):
        assert {row.source: row.text for row in read_sentences(tmp_path)} == contents
    (tmp_path / "fixture.json").write_text('["A row."]')
    with pytest.raises(SaedbError, match=r"5 files of source code.*fixture\.json.* \*\*/\*\.py"):
        read_sentences(tmp_path)


def test_open_directory_of_readme_and_archive_raises(tmp_path):
    (tmp_path / "README.md").write_text("About.")
    (tmp_path / "data.zip").write_text("PK")
    with pytest.raises(SaedbError, match="no file in a supported format"):
        read_sentences(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "Ann\tB-PER\nLee\tI-PER\nsaw\tO\n#5\tO\nOslo\tB-LOC\n\nGo\tO\n"),
        ("a.conll", "Ann\tPER\nLee\tPER\nsaw\tO\n#5\tO\nOslo\tLOC\n\nGo\tO\n"),
        ("a.bio", "B-PER\tAnn\nL-PER\tLee\nO\tsaw\nO\t#5\nU-LOC\tOslo\n\nO\tGo"),
        (
            "a.txt",
            "-DOCSTART- -X- -X- O\n\nAnn NNP B-NP I-PER\nLee NNP I-NP I-PER\nsaw VBD B-VP O\n"
            "#5 CD B-NP O\nOslo NNP B-NP I-LOC\n\n\nGo VB B-VP O\r\n",
        ),
        (
            "a.iob2",
            "# sent_id = 1\n1\tAnn\tB-PER\t-\n2\tLee\tE-PER\t-\n3\tsaw\tO\t-\n4\t#5\tO\t-\n"
            "5\tOslo\tS-LOC\t-\n\n# text = Go\n1\tGo\tO\t-\n",
        ),
    ],
    ids=lambda value: value[:10],
)
def test_read_conll_any_layout_gives_entity_segments(tmp_path, name, content):
    first, second = read_sentences(tmp_path / name, content)
    assert (first.text, second.text, second.spans) == ("Ann Lee saw #5 Oslo", "Go", [])
    assert get_entities(first) == [("PER", "Ann Lee"), ("LOC", "Oslo")]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["A", "B", None]), st.lists(st.text("xé.", min_size=1), min_size=1)
        ),
        min_size=1,
        max_size=5,
    )
)
def test_read_conll_any_entities_round_trip(tmp_path_factory, phrases):
    content = "".join(
        f"{word}\t{'O' if name is None else ('I-' if index else 'B-') + name}\n"
        for name, words in phrases
        for index, word in enumerate(words)
    )
    (sentence,) = read_sentences(tmp_path_factory.getbasetemp() / "any.conll", content)
    assert get_entities(sentence) == [(name, " ".join(words)) for name, words in phrases if name]


def test_read_conll_keeps_original_spacing(tmp_path):
    content = "# text = To Oslo.\nTo O\nOslo B-LOC\n. O\n\n去 O\n北 B-LOC\n京 I-LOC\n"
    sentences = read_sentences(tmp_path / "a.conll", content)
    assert [(row.text, row.spans) for row in sentences] == [
        ("To Oslo.", [("LOC", 3, 7)]),
        ("去北京", [("LOC", 1, 3)]),
    ]


def test_read_conll_ragged_line_raises(tmp_path):
    with pytest.raises(SaedbError, match="line 201 has 1 columns, expected 2"):
        read_sentences(tmp_path / "a.conll", "Go O\n\n" * 100 + "Oslo\n")


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.tmx", TMX, {}),
        ("a.xml", TMX, {"rows": "tuv", "text_column": "seg"}),
        ("a.xlf", XLIFF, {}),
    ],
    ids=["tmx", "xml", "xliff"],
)
def test_read_translations_gives_plain_paired_texts(tmp_path, name, content, options):
    sentences = read_sentences(tmp_path / name, content, **options)
    assert [(row.text, row.language, row.columns["item"]) for row in sentences] == [
        ("Feed the hens.", "en", 1),
        ("Nourris-les.", "fr", 1),
    ]


def test_read_conll_id_comment_gives_two_columns(tmp_path):
    (sentence,) = read_sentences(tmp_path / "a.conll", "# id 5a\tdomain=en\nOslo _ _ B-LOC\n")
    assert sentence.columns == {"id": "5a", "domain": "en"}


def test_read_tmx_line_break_code_separates_words(tmp_path):
    content = TMX.replace("-les<ph>{1}</ph>", "<ph>&lt;br/&gt;</ph>les")
    assert read_texts(tmp_path / "a.tmx", content)[1] == (2, "Nourris les.")
