"""Resolve a question's answer key to one of its options, and remove labels from option texts."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from saeml.experiments.multiple_choice.answer_parser import OPTION_LETTERS
from saeml_ingest.inputs.sentences import to_python_value
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.column_values import to_text

# A letter as in "(A)", "[A]", "A)", "A." or "A:". The last two may be text, as in "A. thaliana".
_LABEL = re.compile(r"[(（\[]?([A-Za-z])(?:[)）\]、][.:]?|(?P<is_ambiguous>[.:．：]))\s*")
_STRING_LITERAL = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_STRING_LIST = re.compile(rf"\s*\[\s*(?:(?:{_STRING_LITERAL})[\s,]*+)++\]\s*")

Options = list[tuple[Any, Any]]  # (label, text) pairs; the label is None if the file has none


class RawQuestion(NamedTuple):
    texts: list[Any]  # the lines of the question, such as a passage and then the question
    options: Options
    raw_key: Any
    causal_relation: str | None = None

    @property
    def key(self) -> str:
        """The key in the form of a label: B for "(b)", and 2 for 2.0."""
        key = format_value(self.raw_key).upper()
        return match[1] if (match := _LABEL.fullmatch(key)) else re.sub(r"\.0+$", "", key)

    @property
    def labels(self) -> list[str]:
        """The option labels, which default to letters."""
        return [
            letter if label is None else format_value(label).upper()
            for letter, (label, _) in zip(OPTION_LETTERS, self.options, strict=False)
        ]

    def find_key_by_text(self) -> int | None:
        """Return the index of the only option whose text equals the answer key."""
        texts, key = [format_value(text) for _, text in self.options], format_value(self.raw_key)
        return texts.index(key) if key and texts.count(key) == 1 else None


def format_value(value: Any) -> str:
    text = str(value) if isinstance(value, bool) else to_text(to_python_value(value))
    return (text or "").strip()


def decode_json(value: Any) -> Any:
    """Decode a list or an object that a spreadsheet stores as JSON text.

    pandas and `datasets` write the `str` of a list of strings, or of an array, which has no commas.
    """
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except ValueError:
        if _STRING_LIST.fullmatch(value):
            with suppress(SyntaxError):
                return list(map(ast.literal_eval, re.findall(_STRING_LITERAL, value)))
        raise


def strip_option_labels(questions: list[RawQuestion]) -> list[RawQuestion]:
    """Remove the letters from options that all start with their own: "(A) Eggs", "(B) Milk".

    Shuffled letters, and a letter with a period or a colon, are labels only if most of the
    questions are lettered. A key that is a letter then refers to them.
    """
    label_lists = list(map(_match_option_labels, questions))
    is_file_lettered = 2 * sum(map(bool, label_lists)) > len(questions)
    stripped_questions = []
    for question, labels in zip(questions, label_lists, strict=True):
        letters = "".join(match[1].upper() for match in labels)
        is_ordered = OPTION_LETTERS.startswith(letters)
        if labels and (is_file_lettered or (is_ordered and not labels[0]["is_ambiguous"])):
            options, key = list(question.options), question.raw_key
            for index, match in enumerate(labels):
                options[index] = options[index][0], match.string[match.end() :]
                is_own_letter = question.key == letters[index] and options[index][0] is None
                if is_own_letter or format_value(question.raw_key) == match.string:
                    key = OPTION_LETTERS[index]
            question = question._replace(options=options, raw_key=key)
        stripped_questions.append(question)
    return stripped_questions


def _match_option_labels(question: RawQuestion) -> list[re.Match[str]]:
    """Return each option's label, or [] unless all have their own letter and then a text."""
    texts, matches = [format_value(text) for _, text in question.options], []
    while texts and not texts[-1]:
        texts.pop()
    for text in texts:
        if not (match := _LABEL.match(text)) or match[0] == text:
            return []
        matches.append(match)
    letters = "".join(sorted(match[1].upper() for match in matches))
    return matches if OPTION_LETTERS.startswith(letters) else []


def decode_list_key(question: RawQuestion) -> RawQuestion:
    """Replace a one-hot key such as [0, 1, 0] with a letter, and ["B"] with its only element."""
    key = question.raw_key
    if (
        isinstance(key, str)
        and key.lstrip().startswith("[")
        and question.find_key_by_text() is None
    ):
        with suppress(ValueError):  # NumPy writes no commas, and Python capitalizes booleans
            key = json.loads(re.sub(r"(?<=\w) +(?=\w)", ",", key.lower()).replace("'", '"'))
    if not isinstance(key, list | tuple):
        return question
    if len(key) == 1:
        return question._replace(raw_key=key[0])
    option_count = sum(bool(format_value(text)) for _, text in question.options)
    is_one_hot = key.count(1) == 1 and key.count(0) == len(key) - 1
    if is_one_hot and option_count <= len(key) <= min(len(question.options), len(OPTION_LETTERS)):
        options = [(None, text) for _, text in question.options]
        return question._replace(options=options, raw_key=OPTION_LETTERS[key.index(1)])
    return question


def _build_base_error(source: str) -> SaedbError:
    return SaedbError(
        f"The answer keys in {source} could count from 0 or from 1. "
        f"Pass {option('count_from', 0)} or {option('count_from', 1)}."
    )


def _are_keys_texts(questions: list[RawQuestion]) -> bool:
    """Return whether the keys are option texts, even those such as A that are also labels."""
    has_text_key = has_label_key = False
    are_all_texts = True
    for question in questions:
        key, is_text = question.key, question.find_key_by_text() is not None
        is_label = key in question.labels
        may_be_label = is_label or (key.isdecimal() and int(key) <= len(question.options))
        are_all_texts &= is_text and not is_label
        has_text_key |= is_text and not may_be_label
        has_label_key |= may_be_label and not is_text
    return are_all_texts or (has_text_key and not has_label_key)


class KeyResolver:
    """Resolves an answer key (a label, letter, number or option text) to an option index.

    Numeric keys are zero-based if the file has a key of 0, and one-based if it has a key equal to
    the option count. A file with neither or both is rejected.
    """

    def __init__(self, questions: list[RawQuestion], source: str, count_from: int | None) -> None:
        self._base, self._is_base_explicit = count_from, count_from is not None
        numeric_keys = [
            (int(question.key), len(question.options))
            for question in questions
            if question.key.isdecimal() and all(map(str.isalpha, question.labels))
        ]
        # In arithmetic questions, a key such as 4 may be the option text.
        self._keys_are_texts = count_from is None and _are_keys_texts(questions)
        in_range_count = sum(key <= option_count for key, option_count in numeric_keys)
        if self._keys_are_texts and in_range_count == len(questions):
            raise SaedbError(
                f"The answer keys in {source} could be option texts or option indices. For "
                f"indices, pass {option('count_from')}. For texts, write the keys as letters."
            )
        if count_from is None and numeric_keys and not self._keys_are_texts:
            is_zero_based = any(key == 0 for key, _ in numeric_keys)
            if is_zero_based == any(key == option_count for key, option_count in numeric_keys):
                raise _build_base_error(source)
            self._base = 0 if is_zero_based else 1
        # A layout that counts from 0 may hold keys that count from 1.
        indexed = [question for question in questions if question.labels[:1] == ["0"]]
        has_overflow = any(question.key == str(len(question.options)) for question in indexed)
        may_count_from_one = has_overflow and all(question.key != "0" for question in indexed)
        if may_count_from_one and count_from is None and not self._keys_are_texts:
            raise _build_base_error(source)

    def resolve_index(self, question: RawQuestion) -> int | None:
        key, labels = question.key, question.labels
        if self._keys_are_texts:
            return question.find_key_by_text()
        if key in labels and not (self._is_base_explicit and key.isdecimal()):
            return labels.index(key) if labels.count(key) == 1 else None
        if key.isdecimal():
            return None if self._base is None else int(key) - self._base
        if key in list(OPTION_LETTERS) and all(map(str.isdecimal, labels)):
            return OPTION_LETTERS.index(key)
        return question.find_key_by_text()
