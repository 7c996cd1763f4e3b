"""Readers of one token per line: CoNLL-U treebanks, and CoNLL files with entity tags."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from typing import NamedTuple

from conllu.exceptions import ParseException
from conllu.parser import parse_comment_line, parse_token_and_metadata

from saeml_ingest.inputs.rows import Row
from saeml_schema.errors import SaedbError, option

_DOCUMENT_START = "-DOCSTART-"
_TAG = re.compile(r"O|([BIESLUM])[-_](\S+)")  # IOB1, IOB2, IOBES, BILOU or BMES
_ID_COMMENT = re.compile(r"# id ([^\s=]+)")  # MultiCoNER: `# id 5239d808 domain=en`
_CHUNK_TAGS = {"B-NP", "I-NP"}
_UNSPACED_TOKEN = re.compile(r"[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]+")  # Chinese or Japanese


class EntityLayout(NamedTuple):
    field_count: int
    token_index: int
    tag_indices: list[int]  # several for nested entities


def _iter_blocks(lines: Iterable[str]) -> Iterator[list[tuple[int, str]]]:
    """Yield each run of non-blank lines, with their line numbers."""
    groups = groupby(enumerate(lines, 1), key=lambda pair: pair[1].isspace())
    return (list(group) for is_blank, group in groups if not is_blank)


def read_conllu(lines: Iterator[str], filename: str) -> Iterator[Row]:
    """Yield a row for each sentence, with its comments (`sent_id`, `text`) as columns."""
    row_number = 0
    for numbered_lines in _iter_blocks(lines):
        line_numbers, block = zip(*numbered_lines, strict=True)
        location = f"{filename}, line {line_numbers[0]}"
        comments = [line for line in block if line.startswith("#")]
        values = dict(chain.from_iterable(map(parse_comment_line, comments)))
        if len(comments) == len(block) and "text" not in values:
            continue
        if sum(line.startswith(("1\t", "1 ")) for line in block) > 1:
            raise SaedbError(f"{location}: two sentences have no blank line between them.")
        try:
            values["text"] = values.get("text") or _join_words("".join(block))
        except (ParseException, KeyError) as error:
            raise SaedbError(f"{location} is not CoNLL-U: {error}") from None
        row_number += 1
        yield Row(row_number, location, values)


def _join_words(block: str) -> str:
    """Reconstruct a sentence's text from its FORM column and `SpaceAfter` attributes."""
    forms, multiword_end = [], 0
    for word in parse_token_and_metadata(block):
        word_id = word["id"]
        if isinstance(word_id, tuple):
            if word_id[1] == ".":  # an empty node, which has no surface form
                continue
            multiword_end = word_id[2]  # a multiword token, such as `du`, replaces its words
        elif word_id is not None and word_id <= multiword_end:
            continue
        has_space = (word.get("misc") or {}).get("SpaceAfter") != "No"
        forms.append(word["form"] + (" " if has_space else ""))
    return "".join(forms).rstrip()


def _split_fields(line: str) -> list[str]:
    """Split at tabs, or else at ASCII spaces, since a token may be another kind of whitespace."""
    line = line.strip(" \r\n").rstrip("\t")
    return line.split("\t") if "\t" in line else re.split(" +", line)


def detect_entity_layout(head: list[str], is_expected: bool) -> EntityLayout | None:
    """Find the columns of tokens and tags in the first lines. Return None if there are no tags.

    Unless the format `is_expected`, the lines must have an entity or a sentence boundary. If it
    is, the last column may have tags without a prefix, such as `person`.
    """
    blocks = [
        [_split_fields(line) for _, line in block if not line.startswith(("#", _DOCUMENT_START))]
        for block in _iter_blocks(head)
    ]
    rows = list(chain.from_iterable(blocks))
    if len(field_counts := set(map(len, rows))) != 1 or (field_count := field_counts.pop()) < 2:
        return None
    columns = list(zip(*rows, strict=True))
    tag_indices = [
        index
        for index, column in enumerate(columns)
        if all(map(_TAG.fullmatch, column)) and not _CHUNK_TAGS.intersection(column)
    ]
    chunk_indices = [i for i, column in enumerate(columns) if _CHUNK_TAGS.intersection(column)]
    if not tag_indices and (chunk_indices or (is_expected and "O" in columns[-1])):
        tag_indices = [field_count - 1] if "O" in columns[-1] else chunk_indices[-1:]
    has_entity = any(tag != "O" for index in tag_indices for tag in columns[index])
    has_ids = all(re.fullmatch("[0-9]+([-.][0-9]+)?", field) for field in columns[0])
    first_index = int(has_ids and field_count > 2)
    token_indices = [i for i in range(first_index, field_count) if i not in tag_indices]
    if not (tag_indices and token_indices and (is_expected or has_entity or len(blocks) > 1)):
        return None
    if not is_expected and any(token.count(" ") > 1 for token in columns[token_indices[0]]):
        return None  # a table of labelled texts
    return EntityLayout(field_count, token_indices[0], tag_indices)


def read_entities(
    lines: Iterator[str], filename: str, layout: EntityLayout | None
) -> Iterator[Row]:
    """Yield a row for each sentence, with its entities as segments and its comments as columns."""
    if layout is None:
        raise SaedbError(
            f"{filename} is not in CoNLL format: expected the same columns on each line, with a "
            f"token and a tag such as O or B-LOC. "
            f"For a treebank, pass {option('read_as', 'conllu')}."
        )
    row_number = 0
    for block in _iter_blocks(lines):
        values: dict[str, object] = {}
        rows: list[list[str]] = []
        for number, line in block:
            fields = _split_fields(line)
            is_token = len(fields) == layout.field_count
            if line.startswith(_DOCUMENT_START):
                continue
            # A token such as a hashtag starts like a comment.
            is_tagged = is_token and (rows or _TAG.fullmatch(fields[layout.tag_indices[0]]))
            if line.startswith("#") and not is_tagged:
                if match := _ID_COMMENT.match(line):
                    values["id"], line = match[1], f"# {line[match.end() :]}"
                values.update(parse_comment_line(line))
                continue
            if not is_token:
                counts = f"{len(fields)} columns, expected {layout.field_count}"
                raise SaedbError(f"{filename}, line {number} has {counts}.")
            rows.append(fields)
        if rows:
            tokens = [fields[layout.token_index] for fields in rows]
            values["text"], starts = _join_tokens(tokens, str(values.get("text") or ""))
            values["segments"] = [
                {"segment": name, "start": starts[first], "stop": starts[last] + len(tokens[last])}
                for index in layout.tag_indices
                for name, first, last in _decode_tags(fields[index] for fields in rows)
            ]
            row_number += 1
            yield Row(row_number, f"{filename}, line {block[0][0]}", values)


def _join_tokens(tokens: list[str], original_text: str) -> tuple[str, list[int]]:
    """Return the text and each token's offset. Use `original_text` if it has all the tokens."""
    starts, offset = [], 0
    for token in tokens:
        if (start := original_text.find(token, offset)) < 0:
            break
        starts.append(start)
        offset = start + len(token)
    else:
        return original_text, starts
    parts, starts, offset, was_unspaced = list[str](), [], 0, False
    for token in tokens:
        is_unspaced = bool(_UNSPACED_TOKEN.fullmatch(token))
        separator = " " if parts and not (is_unspaced and was_unspaced) else ""
        parts.append(separator + token)
        starts.append(offset + len(separator))
        offset, was_unspaced = offset + len(parts[-1]), is_unspaced
    return "".join(parts), starts


def _decode_tags(tags: Iterable[str]) -> list[tuple[str, int, int]]:
    """Return each entity's type, and the indices of its first and last token."""
    entities: list[tuple[str, int, int]] = []
    open_type = None
    for index, tag in enumerate(tags):
        if tag in ("O", "_", "-"):
            open_type = None
            continue
        prefix, name = match.groups() if (match := _TAG.fullmatch(tag)) else ("I", tag)
        if name == open_type and prefix not in "BSU":
            entities[-1] = name, entities[-1][1], index
        else:
            entities.append((name, index, index))
        open_type = None if prefix in "ELSU" else name
    return entities
