"""Finds the reasoning, tool calls and tool results that a turn's text has between tags.

Hermes, Qwen and their datasets write `<think>`, `<tool_call>` and `<tool_response>`.
"""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from saeml_ingest.inputs.conversation import THINK_TAGS_KEY, TOOL_CALL_SEGMENT, Message
from saeml_schema.errors import warn

_TOOL_BLOCK = re.compile(r"<(tool_call|tool_response)>((?:(?!<\1>).)*?)</\1>", re.DOTALL)


class Block(NamedTuple):
    """A run of a turn's text. `opening`, `body` and `closing` concatenate to the original."""

    segment: str  # `tool_call`, `tool`, or "" for text outside the tags
    opening: str
    body: str
    closing: str
    call: dict[str, Any] | None = None


def has_inline_tags(text: str) -> bool:
    """A fast filter, which may be true for a text without reasoning, calls or results."""
    return "<" in text and ("think>" in text or "</tool_" in text)


def extract_inline_reasoning(message: Message) -> None:
    """Move the reasoning at the start of `content` to `reasoning_content`, and record its tags.

    One tag is enough: some templates put the opening tag in the generation prompt, and a reply
    that reached its token limit has no closing tag.
    """
    head, closing_tag, tail = message["content"].partition("</think>")
    body = head.lstrip().removeprefix("<think>").lstrip()
    reasoning, reply = body.rstrip(), tail.lstrip("\n")
    has_tag = closing_tag or head.lstrip().startswith("<think>")
    if has_tag and reasoning and "<think>" not in reasoning and "reasoning_content" not in message:
        suffix = body[len(reasoning) :] + closing_tag + tail[: len(tail) - len(reply)]
        tags = head[: len(head) - len(body)], suffix
        message |= {"content": reply, "reasoning_content": reasoning, THINK_TAGS_KEY: tags}


def split_tool_blocks(text: str, role: str) -> list[Block]:
    """Split the text of a turn at its calls and results. Return [] if it has none.

    An assistant's turn may have both, and text. A user's or a tool's must consist of results.
    """
    if role not in ("assistant", "user", "tool"):
        return []
    blocks, cursor = [], 0
    for start, stop, block in _iter_tagged_blocks(text, role):
        if (gap := text[cursor:start]).strip():
            blocks += [_strip_block("", "", gap, ""), block]
        else:
            blocks.append(block._replace(opening=gap + block.opening))
        cursor = stop
    if blocks and (gap := text[cursor:]).strip():
        blocks.append(_strip_block("", "", gap, ""))
    elif blocks:
        blocks[-1] = blocks[-1]._replace(closing=blocks[-1].closing + gap)
    return blocks if role == "assistant" or all(block.segment for block in blocks) else []


def _iter_tagged_blocks(text: str, role: str) -> Iterator[tuple[int, int, Block]]:
    accepts_results = role != "assistant"
    for match in _TOOL_BLOCK.finditer(text):
        tag, body = match.groups()
        if role == "assistant" and text.count("```", 0, match.start()) % 2:
            continue  # an example in a code block
        call = _decode_call(body) if role == "assistant" and tag == "tool_call" else None
        if call or (tag == "tool_response" and accepts_results):
            block = _strip_block(
                TOOL_CALL_SEGMENT if call else "tool", f"<{tag}>", body, f"</{tag}>"
            )
            accepts_results = True
            yield match.start(), match.end(), block._replace(call=call)
        elif role == "assistant" and body.strip():
            warn(
                f"An assistant's turn has <{tag}> tags that are not a JSON call with a name and "
                "arguments, or the result of one. They stay in the segment assistant."
            )


def _strip_block(segment: str, opening_tag: str, text: str, closing_tag: str) -> Block:
    start = len(text) - len(text.lstrip())
    body = text.strip()
    return Block(segment, opening_tag + text[:start], body, text[start + len(body) :] + closing_tag)


def _decode_call(text: str) -> dict[str, Any] | None:
    """Decode JSON, or the Python literal that some Hermes datasets have."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            call = parse(text.strip())
            return call if isinstance(call, dict) and isinstance(call.get("name"), str) else None
    return None
