"""Parse multiple-choice questions from the column layouts of common benchmarks, and filter them.

A layout parser pops its columns from a row, and raises KeyError if one is missing. The remaining
columns are copied to the prompt.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

from saeml.experiments.multiple_choice.answer_keys import (
    KeyResolver,
    Options,
    RawQuestion,
    decode_json,
    decode_list_key,
    format_value,
    strip_option_labels,
)
from saeml.experiments.multiple_choice.answer_parser import OPTION_LETTERS
from saeml_ingest.inputs.excel_formats import UnformattedCell
from saeml_ingest.inputs.files import infer_file_format, read_rows
from saeml_ingest.inputs.read_options import InputSpec, ReadOptions
from saeml_ingest.inputs.rows import Row, find_column, find_key_path, get_nested_value
from saeml_ingest.inputs.sentences import to_python_value
from saeml_ingest.inputs.source_resolver import Source, open_sources
from saeml_schema.errors import SaedbError, format_count, format_list, option, warn

STEM_SUBJECTS = frozenset(
    """abstract_algebra astronomy college_biology college_chemistry college_computer_science
    college_mathematics college_physics computer_security conceptual_physics electrical_engineering
    elementary_mathematics high_school_biology high_school_chemistry high_school_computer_science
    high_school_mathematics high_school_physics high_school_statistics machine_learning""".split()  # noqa: SIM905
)
CUSTOM_LAYOUT_FLAGS = ", ".join(map(option, ["question_column", "option_column", "answer_column"]))
_HEADERS = ("question", "instruction", "premise", "answer", "answerkey")
_PASSAGE_COLUMNS = ("passage", "context", "article", "paragraph", "story")
_KEY_COLUMNS = ("label", "gold", "target", "correct", "correct_option")  # after answer, answerKey
_NUMBERED_COLUMN = re.compile(r"(?:choice|option)[ _]?([0-9]{1,2}|[a-z])")


class Question(NamedTuple):
    id: Any
    text: str
    options: list[str]
    answer: str  # an option letter
    columns: dict[str, Any]
    causal_relation: str | None = None  # cause or effect, in COPA

    @property
    def content_hash(self) -> str:
        """A hash that is invariant to the ID, case, whitespace and option order."""
        text, *options = (" ".join(part.lower().split()) for part in (self.text, *self.options))
        return hashlib.sha256(json.dumps([text, sorted(options)]).encode()).hexdigest()[:16]


class _Columns(dict[str, Any]):
    def take(self, *names: str) -> Any:
        """Pop the first column that matches one of `names`, ignoring case."""
        return self.pop(find_column(self, *names) or names[0])

    def take_path(self, path: str) -> Any:
        """Pop the column `path`, or else read `path` as a dotted path into a nested value."""
        if find_column(self, path) is not None or "." not in path:
            return self.take(path)
        if find_key_path(self, path):
            return get_nested_value(self, path)
        parent, _, field = path.rpartition(".")
        if isinstance(elements := get_nested_value(self, parent), list):  # such as choices.text
            return [element[field] for element in elements]
        raise KeyError(path)

    def take_key(self, *names: str) -> Any:
        """Pop the answer key. AGIEval has a null `answer`, and the letter in `label`."""
        column = find_column(self, *names, *_KEY_COLUMNS) or names[0]
        labels = label if isinstance(label := self.get("label"), list) else [label]
        has_letters = labels and all(format_value(label) in [*OPTION_LETTERS] for label in labels)
        return self.pop("label" if self[column] is None and has_letters else column)

    def take_passage(self) -> Any:
        """Pop the passage, which is a text or a list of paragraphs."""
        for column in filter(None, (find_column(self, name) for name in _PASSAGE_COLUMNS)):
            value = self[column]
            value = value.get("contexts") if isinstance(value, dict) else value  # PubMedQA
            paragraphs: list[Any] = value if isinstance(value, list) else [value]
            if all(isinstance(paragraph, str) for paragraph in paragraphs) and any(paragraphs):
                del self[column]
                return value if isinstance(value, str) else "\n".join(paragraphs)
        return None

    def take_question(self, options: Options, key: Any) -> RawQuestion:
        question = self.take("question", "instruction", "query", "question_stem")
        passage = self.take_passage()
        # LogiQA 2 has the passage in `text`. Elsewhere that is a prompt, which has the question.
        text = self.get(find_column(self, "text") or "")
        if passage is None and isinstance(text, str) and format_value(question) not in text:
            passage = self.take("text")
        return RawQuestion([passage, question], options, key)


class CustomLayout(NamedTuple):
    """A layout parser for user-specified column names or dotted paths."""

    question: Sequence[str]
    options: Sequence[str]
    answer: str

    def __call__(self, row: _Columns) -> RawQuestion:
        texts = [row.take_path(name) for name in self.question]
        values = [row.take_path(name) for name in self.options]
        unlabeled = [(None, value) for value in values]
        options = _parse_options(values[0]) if len(values) == 1 else unlabeled
        return RawQuestion(texts, options, row.take_path(self.answer))


def _parse_options(value: Any) -> Options:
    """Parse a list of texts, a list of {label, text}, {label: [], text: []}, or {LABEL: TEXT}."""
    choices = decode_json(value)
    if isinstance(choices, dict):
        if "text" in choices:
            return list(zip(choices["label"], choices["text"], strict=True))
        return list(choices.items())
    return [
        (choice["label"], choice["text"]) if isinstance(choice, dict) else (None, choice)
        for choice in choices
    ]


def _parse_arc(row: _Columns) -> RawQuestion:
    """Parse the original ARC release, and EXAMS."""
    question = decode_json(row.take("question"))
    options = _parse_options(question["choices"])
    return RawQuestion([row.take_passage(), question["stem"]], options, row.take("answerKey"))


def _parse_option_list(row: _Columns) -> RawQuestion:
    """Parse Hugging Face's ARC and MMLU. A numeric key into an unlabeled list is zero-based."""
    options = _parse_options(row.take("choices", "options", "answers"))
    key = row.take_key("answerKey", "answer")
    if format_value(key)[:1].isdecimal():
        options = [(i if label is None else label, text) for i, (label, text) in enumerate(options)]
    return row.take_question(options, key)


def _parse_truthful_qa(row: _Columns) -> RawQuestion:
    """Parse TruthfulQA, whose key is one-hot: {choices, labels}, or {TEXT: 0 or 1}."""
    targets = decode_json(row.take("mc1_targets"))
    pairs = (targets["choices"], targets["labels"]) if "labels" in targets else None
    texts, key = pairs or (list(targets), list(targets.values()))
    return row.take_question([(None, text) for text in texts], key)


def _parse_label_columns(row: _Columns) -> RawQuestion:
    """Parse a row whose `label` column lists the names of its option columns."""
    if not isinstance(labels := decode_json(row.take("label")), list):
        raise TypeError
    options = [(label, row.take(str(label))) for label in labels]
    for name in [name for name in row if len(name) == 1 and row[name] is None]:
        del row[name]  # an option column that only other rows use
    return row.take_question(options, row.take_key("answer", "answerKey"))


def _parse_letter_columns(row: _Columns) -> RawQuestion:
    """Parse MMMLU, which has a column per option letter."""
    letters = ["A", "B"]
    for previous, letter in pairwise(OPTION_LETTERS[1:]):
        # After F, a column that does not continue the alphabet is data, such as N.
        if (letter <= "F" or previous in letters) and find_column(row, letter):
            letters.append(letter)
    options = [(letter, row.take(letter)) for letter in letters]
    return row.take_question(options, row.take_key("answer", "answerKey"))


def _parse_numbered_columns(row: _Columns) -> RawQuestion:
    """Parse option_a, option_b (m-ARC, Global-MMLU), or choice0, choice1."""
    matches = {name: _NUMBERED_COLUMN.fullmatch(name.strip().lower()) for name in row}
    names = {match[1]: name for name, match in matches.items() if match}
    if len(names) < 2:
        raise KeyError
    # If the columns start at choice1, a key of 1 may be zero-based or one-based.
    has_labels = "0" in names or "a" in names
    labels = sorted(names, key=lambda label: label.zfill(2))
    options = [(label if has_labels else None, row.take(names[label])) for label in labels]
    return row.take_question(options, row.take_key("answer", "answerKey"))


def _parse_belebele(row: _Columns) -> RawQuestion:
    options = [(number, row.take(f"mc_answer{number}")) for number in range(1, 5)]
    texts = [row.take("flores_passage"), row.take("question")]
    return RawQuestion(texts, options, row.take("correct_answer_num"))


def _parse_copa(row: _Columns) -> RawQuestion:
    options = [(0, row.take("choice1")), (1, row.take("choice2"))]
    relation = format_value(row.take("question"))
    return RawQuestion([row.take("premise")], options, row.take("label"), relation)


def _parse_copa_xml(row: _Columns) -> RawQuestion:
    options = [(1, row.take("a1")), (2, row.take("a2"))]
    relation = format_value(row.take("asks-for"))
    return RawQuestion([row.take("p")], options, row.take("most-plausible-alternative"), relation)


_LAYOUT_PARSERS = (
    _parse_arc,
    _parse_option_list,
    _parse_truthful_qa,
    _parse_label_columns,
    _parse_letter_columns,
    _parse_copa,
    _parse_numbered_columns,
    _parse_belebele,
    _parse_copa_xml,
)


def _parse_row(row: Row, layout: CustomLayout | None) -> tuple[RawQuestion, _Columns]:
    """Return the question and the remaining columns, from the first layout that matches."""
    problem = "unknown layout"
    for parse in [layout] if layout else _LAYOUT_PARSERS:
        columns = _Columns({name: to_python_value(value) for name, value in row.values.items()})
        try:
            return parse(columns), columns
        except (LookupError, TypeError, ValueError) as error:
            if layout:
                is_missing = isinstance(error, KeyError)
                problem = f"no column {error}" if is_missing else "the options are not a list"
    raise row.build_error(
        f"{problem}, with the columns: {format_list(row.values)}. The simplest supported layout is "
        f"question, A, B, C, D, answer. For a custom layout, pass {CUSTOM_LAYOUT_FLAGS}."
    )


def read_questions(
    inputs: Iterable[InputSpec],
    options: ReadOptions,
    layout: CustomLayout | None,
    count_from: int | None,
) -> Iterator[Question]:
    """Yield the valid questions of `inputs`, and warn about each skipped row."""
    headers = [*layout.question, *layout.options, layout.answer] if layout else _HEADERS
    expected_names = [name.partition(".")[0] for name in headers if not name.isdecimal()]
    options = replace(
        options, expected_columns=expected_names, infer_types=False, display_values=True
    )
    for source in open_sources(inputs, options):
        rows = source.iter_rows() if layout else _iter_rows(source, options)
        parsed_rows = [(row, *_parse_row(row, layout)) for row in rows if not row.is_empty]
        if not parsed_rows:
            raise SaedbError(f"{source.name} contains no questions.")
        raw_questions = [raw for _, raw, _ in parsed_rows]
        _check_cell_formats(raw_questions, source.name)
        raw_questions = list(map(decode_list_key, strip_option_labels(raw_questions)))
        resolver = KeyResolver(raw_questions, source.name, count_from)
        for (row, _, columns), raw in zip(parsed_rows, raw_questions, strict=True):
            text_parts, answer_index = (
                list(map(format_value, raw.texts)),
                resolver.resolve_index(raw),
            )
            text = "\n".join(filter(None, text_parts))
            texts = [format_value(option_text) for _, option_text in raw.options]
            indices = [index for index, option_text in enumerate(texts) if option_text]
            if not (text if layout else text_parts[-1]):
                warn(f"Skipped {row.location}: the question is empty.")
            elif len(indices) < 2 or indices[-1] >= len(OPTION_LETTERS):
                warn(f"Skipped {row.location}: expected 2 to 26 options, got {len(indices)}.")
            elif answer_index is None or answer_index not in indices:
                labels = format_list(raw.labels[index] for index in indices)
                warn(f"Skipped {row.location}: answer key {raw.key!r} matches none of {labels}.")
            else:
                question_id = _resolve_id(columns, f"{Path(source.name).stem}/{row.line}")
                choices = [texts[index] for index in indices]
                answer = OPTION_LETTERS[indices.index(answer_index)]
                yield Question(question_id, text, choices, answer, columns, raw.causal_relation)


def _check_cell_formats(questions: list[RawQuestion], source_name: str) -> None:
    """Raise if a prompt would have a workbook's raw value, such as a date for the fraction 1/2."""
    values = (
        value
        for question in questions
        for value in (*question.texts, *(text for _, text in question.options))
    )
    if cells := [value.reference for value in values if isinstance(value, UnformattedCell)]:
        raise SaedbError(
            f"Cannot tell how {source_name} displays the numbers or dates in {format_list(cells)}. "
            "Enter those cells as text, or save the sheet as CSV, which has the displayed values. "
            "The number formats of .xlsx and .ods are read, but not those of .xls and .xlsb."
        )


def _resolve_id(columns: _Columns, default: str) -> Any:
    if name := find_column(columns, "id", "sample_id", "idx", "column_1", "Unnamed: 0"):
        return columns[name] if name.lower() in ("sample_id", "idx") else columns.pop(name)
    if {"link", "question_number"} <= set(columns):  # Belebele
        return f"{columns['link']}#{columns['question_number']}"
    return default


def _iter_rows(source: Source, options: ReadOptions) -> Iterator[Row]:
    """Yield rows. The original MMLU files have no header, and their names give the subject."""
    path, headerless, first_values = source.path, replace(options, header=False), []
    file_format = path and (options.read_as or infer_file_format(path))
    may_be_mmlu = source.is_repeatable and not options.header
    if path and may_be_mmlu and file_format in ("csv", "tsv", "excel"):
        for row in islice(read_rows(path, headerless), 1):
            first_values = [format_value(value).lower() for value in row.values.values()]
    # An MMLU row has a question, its options and an answer key.
    option_count = len(first_values) - 2
    max_key = max(option_count, 5)
    keys = [*OPTION_LETTERS[:max_key].lower(), *map(str, range(max_key + 1))]
    ends_with_key = 2 <= option_count <= len(OPTION_LETTERS) and first_values[-1] in keys
    if not path or not ends_with_key or {*first_values} & {*_HEADERS}:
        yield from source.iter_rows()
        return
    subject = re.sub(r"_(test|dev|val)$", "", path.name.partition(".")[0])
    for row in read_rows(path, headerless):
        question, *choices, key = row.values.values()
        values = {"question": question} | dict(zip(OPTION_LETTERS, choices, strict=False))
        yield row._replace(values=values | {"answer": key, "subject": subject})


def filter_by_language(questions: list[Question], language: str) -> list[Question]:
    """If the `language` column has several values, keep only the questions in `language`."""
    names = [_normalize_name(_get_column(question.columns, "language")) for question in questions]
    if len(available := sorted(set(names) - {"none"})) < 2:  # "none" is a missing value
        return questions
    if (requested := _normalize_name(language)) not in available:
        raise SaedbError(f"No question is in {language}. Available: {format_list(available)}.")
    skipped_count = len(names) - names.count(requested)
    warn(f"Skipped {format_count(skipped_count, 'question')} in languages other than {language}.")
    return [question for question, name in zip(questions, names, strict=True) if name == requested]


def filter_by_subject(questions: list[Question], subjects: Iterable[str]) -> list[Question]:
    requested, selected, available = set(map(_normalize_name, subjects)), [], set()
    for question in questions:
        columns = question.columns
        if isinstance(columns.get("info"), dict):  # EXAMS
            columns = columns["info"] | columns
        # Okapi's m-MMLU has the subject only in its IDs, such as astronomy/dev/0.
        id_match = re.fullmatch(r"(\w+)/(?:dev|val|validation|test)/\d+", str(question.id))
        if subject := _get_column(columns, "subject") or (id_match and id_match[1]):
            available.add(str(subject))
        if _normalize_name(subject) in requested:
            selected.append(question)
    if not selected:
        message = f"No question has a requested subject ({format_list(sorted(requested))})."
        raise SaedbError(f"{message} Available: {format_list(sorted(available))}.")
    return selected


def _get_column(columns: dict[str, Any], name: str) -> Any:
    return columns.get(find_column(columns, name) or "")


def _normalize_name(name: Any) -> str:
    return "_".join(str(name).lower().split())
