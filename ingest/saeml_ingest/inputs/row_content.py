"""Extracts a row's model input: a text, a conversation or token IDs."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from saeml_ingest.inputs import transcript_layouts as layouts
from saeml_ingest.inputs.conversation import Conversation
from saeml_ingest.inputs.list_values import (
    LIST_LITERAL,
    is_turn,
    is_turn_list,
    parse_list_literal,
    restore_list,
    unwrap_batch,
)
from saeml_ingest.inputs.read_options import (
    CONVERSATION_COLUMNS,
    TEXT_COLUMNS,
    TOKEN_COLUMNS,
    select_column,
)
from saeml_ingest.inputs.rows import Row, find_column, find_key_path, pop_nested_value
from saeml_schema.errors import SaedbError, format_list, option
from saeml_schema.format.column_values import to_text
from saeml_schema.format.spans import Span

_LIST_COLUMNS = CONVERSATION_COLUMNS + TOKEN_COLUMNS


class MissingColumnError(SaedbError):
    """A row does not have the column that `text_column` selects."""


class RowContent(NamedTuple):
    text: str  # empty for token IDs, which only a tokenizer can decode
    conversation: Conversation | None = None
    token_ids: np.ndarray | None = None
    spans: Sequence[Span] = ()
    columns: Mapping[str, Any] = MappingProxyType({})  # added to the row's, such as `preference`

    def serialize(self) -> str:
        """Return the string to hash. A NUL prefix distinguishes non-text content from text."""
        if self.token_ids is not None:
            return "\0" + json.dumps(self.token_ids.tolist())
        return "\0" + self.conversation.serialize() if self.conversation else self.text


def pop_contents(
    row: Row,
    values: dict[str, Any],
    source: str,
    text_column: str | int | None,
    turn_columns: Sequence[tuple[str, str]],
) -> tuple[str, list[RowContent]]:
    """Pop the contents from `values`, and return them with the name of their column.

    A blank row or a failed request has none, and a preference pair has two.
    """
    selector = str(text_column) if text_column not in (None, "") else None
    column = _find_text_column(tuple(values), selector)
    variants: list[layouts.Variant] | None
    if turn_columns:
        variants = [layouts.pop_named_turns(row, values, turn_columns)]
    elif column and column in TEXT_COLUMNS and type(values[column]) is str:  # the common case
        text = values.pop(column)
        return column, [RowContent(text)] if text.strip() else []
    else:
        is_possible = layouts.may_span_columns(values)
        variants = _pop_transcripts(row, values, source, column, selector) if is_possible else None
        if variants and not selector:
            layouts.warn_unread_columns(values, variants[0][0])
    if variants is not None:
        contents = [_build_conversation_content(*variant) for variant in variants]
        return CONVERSATION_COLUMNS[0], [content for content in contents if content.text.strip()]

    column = column or (None if selector else _find_list_column(values))
    if column is not None:
        name, value = column.strip().lower(), values.pop(column)
    elif selector and (path := find_key_path(values, selector)):
        name, value = selector.lower(), pop_nested_value(values, path)
    elif layouts.is_failed_request(values):
        return "", []
    elif selector:
        raise MissingColumnError(f"{row.location}: no column {selector!r}. {_suggest_options(row)}")
    else:
        raise row.build_error(f"no column named text or sentence. {_suggest_options(row)}")

    if not (type(value) is str and name in TEXT_COLUMNS):
        is_list_column = name in _LIST_COLUMNS or name.endswith(("input_ids", "token_ids"))
        value = restore_list(row, name, value, is_list_column)
        turns = list(value) if isinstance(value, list | tuple) else [value]
        if is_turn_list(turns):
            conversation = layouts.build_conversation(row, values, turns)
            if not selector:
                layouts.warn_unread_columns(values, conversation)
            content = _build_conversation_content(conversation)
            name = CONVERSATION_COLUMNS[0] if name in CONVERSATION_COLUMNS else name
            return name, [content] if content.text.strip() else []
        if isinstance(value, list | tuple):
            if not value:
                return name, []
            if type(value[0]) is int or isinstance(value[0], np.integer):
                token_ids = _parse_token_ids(row, name, value, values)
                return name, [RowContent("", token_ids=token_ids)] if len(token_ids) else []
        if isinstance(value, dict | list | tuple | bytes):
            problem = f"{column or selector} is a {type(value).__name__}, expected a string."
            raise row.build_error(f"{problem} {_suggest_options(row)}")
    text = to_text(value) or ""
    return name, [RowContent(text)] if text.strip() else []


def _pop_transcripts(
    row: Row, values: dict[str, Any], source: str, column: str | None, selector: str | None
) -> list[layouts.Variant] | None:
    """Return the conversations that span several columns. `column` is the text column, if any."""
    name = (column or "").strip().lower()
    if selector:
        is_reply = name in layouts.PREFERENCES and not selector.isdecimal()
        if is_reply and layouts.is_preference_row(values):
            return layouts.pop_preference_reply(row, values, source, name)
        return None
    if name in TEXT_COLUMNS or (_find_list_column(values) or "").strip().lower() in TOKEN_COLUMNS:
        return None
    layouts.rename_preference_columns(values)
    pair = layouts.is_preference_row(values) and layouts.pop_preference_pair(row, values, source)
    return pair or layouts.pop_conversations(row, values)


def _build_conversation_content(
    conversation: Conversation, columns: Mapping[str, Any] = MappingProxyType({})
) -> RowContent:
    text, spans = conversation.flatten()
    return RowContent(text, conversation, None, spans, columns)


@lru_cache(64)
def _find_text_column(names: tuple[str, ...], selector: str | None) -> str | None:
    if selector is None:
        return names[0] if len(names) == 1 else find_column(names, *TEXT_COLUMNS)
    return select_column(names, selector)


def _find_list_column(values: dict[str, Any]) -> str | None:
    """Find a column of turns or token IDs. Check its value, since `tokens` may be a count."""
    for column in _match_list_columns(tuple(values)):
        value = values[column]
        if isinstance(value, list) or (
            LIST_LITERAL.match(value) if isinstance(value, str) else not np.isscalar(value)
        ):
            return column
    return None


@lru_cache(64)
def _match_list_columns(columns: tuple[str, ...]) -> list[str]:
    return [column for name in _LIST_COLUMNS if (column := find_column(columns, name))]


def _suggest_options(row: Row) -> str:
    leaves = list(_iter_leaves(row.values))
    hint = f"Choose with {option('text_column')} from: {format_list(name for name, _ in leaves)}."
    if keys := [name for name, value in leaves if _may_be_rows(value)]:
        key = f"{row.parent_key}.{keys[0]}" if row.parent_key else keys[0]
        hint += f" If the rows are under a key, pass {option('rows', key)}."
    elif row.line == 1 and not all(map(str.isidentifier, row.values)):
        hint += f" If these are data rather than a header, pass {option('header', False)}."
    elif sum(isinstance(value, str) for value in row.values.values()) > 1:
        hint += f" To build a conversation from columns, pass {option('turn', 'ROLE=COLUMN')}."
    return hint


def _iter_leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _iter_leaves(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _may_be_rows(value: Any) -> bool:
    """Distinguish a list of rows from the turns, token IDs or words of a single row."""
    if not (isinstance(value, list) and value):
        return False
    if isinstance(value[0], Mapping):
        return not is_turn(value[0])
    return any(isinstance(text, str) and " " in text for text in value)


def _parse_token_ids(row: Row, column: str, raw_ids: Any, values: dict[str, Any]) -> np.ndarray:
    """Validate `raw_ids`, pop their attention mask from `values`, and drop the padding tokens."""
    try:
        ids = np.array(raw_ids)
    except ValueError:  # a ragged list
        ids = np.array([-1])
    if ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= 2**31:
        raise row.build_error(f"the token IDs in {column} must be integers from 0 to 2**31 - 1.")
    # The mask of `chosen_input_ids` is `chosen_attention_mask`.
    mask_name = re.sub("input_ids|token_ids", "attention_mask", column)
    path = find_key_path(values, mask_name) if mask_name != column else None
    path = path or find_key_path(values, "attention_mask")
    if path and (mask := pop_nested_value(values, path)) is not None:
        mask = parse_list_literal(row, str(path[-1]), mask) if isinstance(mask, str) else mask
        mask = np.asarray(unwrap_batch(mask))
        if mask.shape != ids.shape:
            raise row.build_error(f"{path[-1]} has shape {mask.shape}, expected {ids.shape}.")
        ids = ids[mask != 0]
    return ids.astype(np.int32)
