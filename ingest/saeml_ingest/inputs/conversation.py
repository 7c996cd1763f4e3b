"""The one message form that every transcript layout is converted to, and its stored text."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from saeml_schema.format.column_values import to_text
from saeml_schema.format.spans import Span

REASONING_SEGMENT, TOOL_CALL_SEGMENT = "reasoning", "tool_call"
# The key of the text before and after reasoning that the input had inside `content`.
THINK_TAGS_KEY = "_think_tags"
# The key of a message's `InlineMarkup`, if the input had its calls or result between tags.
INLINE_MARKUP_KEY = "_inline_markup"
_PART_SEPARATOR = "\n\n"
_encode_json = json.JSONEncoder(ensure_ascii=False, check_circular=False, default=to_text).encode

# A message in the form of Hugging Face's chat templates. It has the strings `role` and `content`,
# and optionally `reasoning_content`, `tool_calls` and any other key of the input's turn.
Message = dict[str, Any]
# {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}. `id` is optional,
# and `arguments` is a string only if the input's was not a JSON object.
ToolCall = dict[str, Any]
# {"type": "function", "function": {"name": ..., "description": ..., "parameters": {...}}}
Tool = dict[str, Any]


class InlineMarkup(NamedTuple):
    """Restores a message's text as the input had it, for a template that takes no tool calls."""

    role: str | None  # of the input's turn; None if the message continues the previous one's turn
    content_affixes: tuple[str, str]
    calls: list[tuple[str, str, str]]  # the opening, the text and the closing of each call


class MessagePart(NamedTuple):
    """The reasoning, the content or one tool call of a message."""

    message_index: int
    segment: str
    start: int  # the offset of `text` in the stored text
    text: str  # for a tool call: its name, a space and its arguments
    call: ToolCall | None
    inline_text: str = ""  # a call as the input spelled it, if it is rendered as content


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Tool] | None
    row_number: int  # in the input, for error messages
    turn_numbers: list[int]  # each message's 1-based turn in the input; 0 for a `system` column

    def list_parts(self) -> list[MessagePart]:
        parts, start = [], 0
        for index, segment, text, call in self._iter_fields():
            parts.append(MessagePart(index, segment, start, text, call))
            start += len(text) + len(_PART_SEPARATOR)
        return parts

    def flatten(self) -> tuple[str, list[Span]]:
        """Return the stored text and its spans, which do not depend on the chat template."""
        texts, spans, start = [], [], 0
        for _, segment, text, _ in self._iter_fields():
            texts.append(text)
            spans.append((segment, start, stop := start + len(text)))
            start = stop + len(_PART_SEPARATOR)
        return _PART_SEPARATOR.join(texts), spans

    def _iter_fields(self) -> Iterator[tuple[int, str, str, ToolCall | None]]:
        for index, message in enumerate(self.messages):
            reasoning, calls = message.get("reasoning_content"), message.get("tool_calls", ())
            if reasoning:
                yield index, REASONING_SEGMENT, reasoning, None
            if message["content"] or not (reasoning or calls):
                yield index, message["role"], message["content"], None
            for call in calls:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                yield index, TOOL_CALL_SEGMENT, f"{name} {format_arguments(arguments)}", call

    def serialize(self) -> str:
        """Return the string that the row digest hashes."""
        return _encode_json([self.messages, self.tools])

    def describe_turn(self, message_index: int) -> str:
        number = self.turn_numbers[message_index]
        return f"turn {number}" if number else "the system prompt"


def format_arguments(arguments: object) -> str:
    return arguments if isinstance(arguments, str) else _encode_json(arguments)
