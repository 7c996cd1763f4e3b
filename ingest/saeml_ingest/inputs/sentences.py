"""Converts input rows to sentences: a text with its columns, spans and digest."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from saeml_ingest.inputs.conversation import Conversation
from saeml_ingest.inputs.row_content import MissingColumnError, RowContent, pop_contents
from saeml_ingest.inputs.rows import Row, find_column
from saeml_ingest.inputs.script_detection import ScriptResolver, detect_script
from saeml_schema.errors import SaedbError, cli_or_python, option
from saeml_schema.format.column_values import RESERVED_COLUMNS, to_arrow_column, to_text
from saeml_schema.format.row_identity import compute_row_digest
from saeml_schema.format.spans import Span, build_span_table
from saeml_schema.format.table_schemas import KEY_COLUMN, SPECIAL_SEGMENT

MAX_TEXT_CHARACTERS = 5_000_000
MAX_COLUMNS = 2_000
CHARACTERS_PER_TOKEN = 4  # an estimate, for texts that are not yet decoded or tokenized
_LOOKAHEAD_ROWS, _LOOKAHEAD_CHARACTERS = 1000, 2_000_000
_MAX_LEADING_ROWS_WITHOUT_COLUMN = 1000  # after which `text_column` is taken to be misspelled
_SURROGATE_ERROR = "a value contains a lone surrogate, which UTF-8 cannot encode."
_SETTABLE_COLUMNS = ("language", "script", "segments")  # reserved columns that an input may set

_PLAIN_TYPES = frozenset(
    {str, int, bool, list, dict, date}
)  # neither null nor in need of conversion

T = TypeVar("T")


class Sentence(NamedTuple):
    text: str
    language: str | None
    script: str
    source: str
    line: int
    columns: dict[str, Any]
    spans: list[Span]
    digest: str  # of the source name and the row; duplicate rows have the same digest
    # `Tokenizer.tokenize_sentences` uses `conversation` or `token_ids`, if set, instead of `text`.
    conversation: Conversation | None = None
    token_ids: np.ndarray | None = None  # `text` is empty until the IDs are decoded

    @property
    def character_count(self) -> int:
        """The length of the text, or an estimate if the sentence has token IDs."""
        if self.token_ids is None:
            return len(self.text)
        return CHARACTERS_PER_TOKEN * len(self.token_ids)

    def truncate(self, max_characters: int) -> "str | Sentence":
        """Return a prefix of about `max_characters`, as an input for a `Tokenizer`."""
        if self.token_ids is None:
            return self.text[:max_characters]
        return self._replace(token_ids=self.token_ids[: max_characters // CHARACTERS_PER_TOKEN])


def parse_sentences(
    rows: Iterable[Row],
    source: str,
    text_column: str | int | None,
    settings: Mapping[str, Any],
    turn_columns: Sequence[tuple[str, str]] = (),
) -> Iterator[Sentence | None]:
    """Yield the sentences of each row, or None for a row without text.

    A text with an ambiguous script is buffered, so that the following rows can resolve it.
    """
    resolver = ScriptResolver()
    buffer: list[tuple[Sentence | None, bool]] = []  # (sentence, whether its script is ambiguous)
    buffered_characters = 0

    def flush() -> Iterator[Sentence | None]:
        for sentence, is_ambiguous in buffer:
            if sentence and is_ambiguous:
                script = resolver.resolve(sentence.text, sentence.script, sentence.language)
                sentence = sentence._replace(script=script)
            yield sentence
        buffer.clear()

    for sentence, has_script in _parse_rows(rows, source, text_column, settings, turn_columns):
        is_ambiguous = False
        if sentence:
            is_ambiguous = resolver.record(sentence.script, sentence.language) and not has_script
        if not (buffer or is_ambiguous):
            yield sentence
            continue
        buffer.append((sentence, is_ambiguous))
        buffered_characters += sentence.character_count if sentence else 0
        if len(buffer) >= _LOOKAHEAD_ROWS or buffered_characters > _LOOKAHEAD_CHARACTERS:
            buffered_characters = 0
            yield from flush()
    yield from flush()


def parse_sentence(
    row: Row, source: str, text_column: str | int | None, settings: Mapping[str, Any]
) -> Sentence | None:
    """Parse a row that has at most one sentence."""
    (sentence, _), *others = _parse_rows([row], source, text_column, settings, ())
    if others:
        raise row.build_error(f"{len(others) + 1} conversations, expected one.")
    return sentence


def _parse_rows(
    rows: Iterable[Row],
    source: str,
    text_column: str | int | None,
    settings: Mapping[str, Any],
    turn_columns: Sequence[tuple[str, str]],
) -> Iterator[tuple[Sentence | None, bool]]:
    """Yield each sentence, and whether its row sets `script`. All texts must be in one column.

    `line` identifies a sentence in its source, so a row with several sentences shifts later lines.
    """
    if turn_columns and text_column not in (None, ""):
        raise SaedbError(f"Pass only one of {option('turn')} and {option('text_column')}.")
    first_column, line_shift = None, 0
    column_errors: list[SaedbError] = []  # of the rows before the first text
    for row in rows:
        if len(row.values) > MAX_COLUMNS:
            raise row.build_error(f"{len(row.values):,} columns, expected at most {MAX_COLUMNS:,}.")
        try:
            if _PLAIN_TYPES.issuperset(map(type, row.values.values())) and row.values:
                values = row.values.copy()
            elif row.is_empty:
                yield None, False
                continue
            else:
                values = {name: to_python_value(value) for name, value in row.values.items()}
            column, contents = pop_contents(row, values, source, text_column, turn_columns)
            if not contents:
                yield None, False
                continue
            if column != (first_column := first_column or column):
                raise row.build_error(
                    f"no column {first_column!r}, which earlier rows use as text."
                )
            for index, content in enumerate(contents):
                line_shift += index > 0
                yield _build_sentence(row, source, row.line + line_shift, content, values, settings)
        except MissingColumnError as error:
            if not first_column:
                column_errors.append(error)
                if len(column_errors) == _MAX_LEADING_ROWS_WITHOUT_COLUMN:
                    break
            yield None, False
        except UnicodeEncodeError:
            raise row.build_error(_SURROGATE_ERROR) from None
        except RecursionError:
            raise row.build_error("a value is nested too deeply.") from None
    if column_errors and not first_column:
        raise column_errors[0]


def _build_sentence(
    row: Row,
    source: str,
    line: int,
    content: RowContent,
    values: dict[str, Any],
    settings: Mapping[str, Any],
) -> tuple[Sentence, bool]:
    text, conversation, token_ids, content_spans, added_columns = content
    if max(len(text), 0 if token_ids is None else len(token_ids)) > MAX_TEXT_CHARACTERS:
        unit = "characters" if token_ids is None else "tokens"
        raise row.build_error(f"the text has over {MAX_TEXT_CHARACTERS:,} {unit}. Split it.")
    if added_columns:
        values = dict(added_columns) | {
            f"input_{name}" if name.lower() in added_columns else name: value
            for name, value in values.items()
        }
    for name, value in settings.items():
        key = find_column(values, name) or name
        if values.get(key) is not None and to_text(values[key]) != to_text(value):
            setting = cli_or_python(f"--set {name}", f"set={{{name!r}: ...}}")
            raise row.build_error(f"{setting} would replace the row's value {values[key]!r}.")
        values[key] = value
    columns = dict(zip(sanitize_column_names(tuple(values)), values.values(), strict=True))
    spans = list(content_spans)
    if (segments := columns.pop("segments", None)) is not None:
        spans += parse_spans(row, segments, len(text))
    digest = compute_row_digest(source, content.serialize(), columns, spans)
    language = _pop_text(columns, "language") if "language" in columns else None
    explicit_script = _pop_text(columns, "script") if "script" in columns else None
    script = explicit_script or detect_script(text)
    sentence = Sentence(
        text, language, script, source, line, columns, spans, digest, conversation, token_ids
    )
    return sentence, bool(explicit_script)


def _pop_text(columns: dict[str, Any], name: str) -> str | None:
    return (to_text(columns.pop(name)) or "").strip() or None


@lru_cache(64)
def sanitize_column_names(names: tuple[str, ...]) -> list[str]:
    """Map input column names to non-reserved names that are unique, ignoring case."""
    used_names = RESERVED_COLUMNS - set(_SETTABLE_COLUMNS)
    sanitized_names = []
    for number, name in enumerate(names, 1):
        name = name.replace("\0", "").strip() or f"column_{number}"
        if name.lower() in _SETTABLE_COLUMNS:
            name = name.lower()
        while name.lower() in used_names:
            name = f"input_{name}"
        used_names.add(name.lower())
        sanitized_names.append(name)
    return sanitized_names


def to_python_value(value: Any) -> Any:
    """Convert NumPy values to Python values, and NaN, NA and NaT to None."""
    if type(value) in _PLAIN_TYPES:
        return value
    if isinstance(value, float):
        return None if value != value else value.item() if isinstance(value, np.generic) else value
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or type(value).__name__ in ("NAType", "NaTType") else value


def validate_utf8(row: Row, value: T) -> T:
    try:
        (to_text(value) or "").encode()
    except UnicodeEncodeError:
        raise row.build_error(_SURROGATE_ERROR) from None
    return value


def parse_spans(row: Row, segments: Any, text_length: int) -> list[Span]:
    format_problem = 'segments must be a list of {"segment", "start", "stop"}.'
    try:
        segments = json.loads(segments) if isinstance(segments, str) else segments
        spans = [
            (span["segment"], to_python_value(span["start"]), to_python_value(span["stop"]))
            for span in segments or ()
        ]
    except (ValueError, KeyError, TypeError):
        raise row.build_error(format_problem) from None
    for name, start, stop in spans:
        if not (isinstance(name, str) and name and type(start) is int and type(stop) is int):
            raise row.build_error(f"{format_problem} Found {name!r}, {start!r}, {stop!r}.")
        if not 0 <= start <= stop <= text_length:
            expected = f"0 <= start <= stop <= {text_length}, the text length"
            raise row.build_error(f"the span {name!r} is {start} to {stop}, expected {expected}.")
        if name == SPECIAL_SEGMENT:
            raise row.build_error(f"the segment {name!r} is reserved for BOS, EOS and chat tokens.")
    return spans


def build_sentence_tables(
    sentences: Sequence[Sentence], keys: Sequence[str]
) -> tuple[pa.Table, pa.Table]:
    """Build the `texts` and `spans` tables of a `Batch`."""
    arrays = {KEY_COLUMN: pa.array(keys, pa.string())}
    for name in ("text", "language", "script", "source"):
        arrays[name] = pa.array([getattr(sentence, name) for sentence in sentences], pa.string())
    arrays["line"] = pa.array([sentence.line for sentence in sentences], pa.int64())
    columns: dict[str, tuple[str, list[Any]]] = {}
    for index, sentence in enumerate(sentences):
        for name, value in sentence.columns.items():
            if name.lower() not in columns:
                columns[name.lower()] = name, [None] * len(sentences)
            columns[name.lower()][1][index] = value
    arrays |= {name: to_arrow_column(values) for name, values in columns.values()}
    spans = {index: sentence.spans for index, sentence in enumerate(sentences)}
    return pa.table(arrays), build_span_table(spans)
