"""Read and validate the prompts for `eval` and `steer`."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from saeml.experiments.multiple_choice.answer_parser import (
    OPTION_LETTERS,
    answer_in,
    is_answer_final,
)
from saeml_ingest.inputs.read_options import TEXT_COLUMNS, InputSpec, ReadOptions
from saeml_ingest.inputs.rows import Row
from saeml_ingest.inputs.sentences import parse_spans
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_schema.errors import SaedbError
from saeml_schema.format.column_values import to_text
from saeml_schema.format.spans import Span

_DEFAULT_OPTION_COUNT = 5  # of a prompt that has neither `n_options` nor `label` segments


class Prompt(NamedTuple):
    text: str
    answer: str
    n_options: int
    language: str | None
    condition: str
    source: str
    line: int
    id: str | None
    question_hash: str
    location: str  # for error messages
    spans: Sequence[Span] = ()
    columns: Mapping[str, Any] = MappingProxyType({})  # the input row, by lowercase column name

    @property
    def text_md5(self) -> str:
        return hashlib.md5(self.text.encode()).hexdigest()

    def parse_prediction(self, output: str) -> str | None:
        return answer_in(self._mark_labels(f"{output}\n"), self.n_options)

    def has_final_answer(self, output: str) -> bool:
        return is_answer_final(self._mark_labels(output), self.n_options)

    def _mark_labels(self, output: str) -> str:
        """Insert a colon after a letter if its option's text and a clause boundary follow it.

        Otherwise "A Honey" would parse as an article, and "B 错误" as "B is wrong".
        """
        options = (self.text[start:stop] for name, start, stop in self.spans if name == "option")
        for letter, text in zip(OPTION_LETTERS, options, strict=False):
            escaped = re.escape(text.rstrip(".。") or text)
            pattern = rf"(?<![A-Za-z]){letter}\)? (?={escaped} *[\n.,;!*。，])"
            output = re.sub(pattern, f"{letter}: ", output)
        return output


def read_prompts(inputs: Iterable[InputSpec], options: ReadOptions | None = None) -> list[Prompt]:
    options = replace(options or ReadOptions(), expected_columns=TEXT_COLUMNS)
    prompts = []
    for source in open_sources(inputs, options):
        prompts += [_parse_row(row, source.name) for row in source.iter_rows() if not row.is_empty]
    if not prompts:
        raise SaedbError("The input contains no prompts.")
    return prompts


def _parse_row(row: Row, source_name: str) -> Prompt:
    text, answer = row.get(*TEXT_COLUMNS), str(row.get("answer")).strip().upper()
    if not (isinstance(text, str) and text.strip()):
        raise row.build_error("no text. Convert questions to prompts with: saedb prompts")
    spans = parse_spans(row, row.get("segments"), len(text))
    label_count = sum(name == "label" for name, _, _ in spans)
    option_count = row.get("n_options") or label_count or _DEFAULT_OPTION_COUNT
    if option_count not in range(2, len(OPTION_LETTERS) + 1):
        raise row.build_error(f"expected 2 to {len(OPTION_LETTERS)} options, got {option_count!r}.")
    if answer not in list(OPTION_LETTERS[: int(option_count)]):
        raise row.build_error(
            f"the answer {row.get('answer')!r} is not the letter of one of {option_count} options. "
            "A column n_options sets their number."
        )
    text_hash = hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
    return Prompt(
        text=text,
        answer=answer,
        n_options=int(option_count),
        language=to_text(row.get("language")),
        condition=to_text(row.get("condition")) or "ZS",
        source=source_name,
        line=row.line,
        id=to_text(row.get("id")),
        question_hash=to_text(row.get("question_hash")) or text_hash,
        location=row.location,
        spans=spans,
        columns={name.strip().lower(): value for name, value in row.values.items()},
    )
