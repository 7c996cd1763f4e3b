"""Converts the turns and tools of each transcript layout to the form in `conversation.py`.

| Layout | Reasoning | Tool call | Tool result |
|---|---|---|---|
| OpenAI chat | `reasoning_content` | `tool_calls`, `function_call` | role `tool`, `function` |
| OpenAI Responses | a `reasoning` item | a `function_call` item | a `function_call_output` item |
| Anthropic | a `thinking` part | a `tool_use` part | a `tool_result` part |
| ShareGPT, LLaMA-Factory | `<think>` tags | role `function_call` | role `observation` |
| Hermes | `<think>` tags | `<tool_call>` tags | `<tool_response>` tags |
| LLaMA-Factory v1 | a `reasoning` part | a `tool_call` part | role `tool` |
| Inspect | a `reasoning` part | `tool_calls`, a `tool_use` part | role `tool` |
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from saeml_ingest.inputs.conversation import (
    INLINE_MARKUP_KEY,
    REASONING_SEGMENT,
    THINK_TAGS_KEY,
    TOOL_CALL_SEGMENT,
    Conversation,
    InlineMarkup,
    Message,
    Tool,
    ToolCall,
)
from saeml_ingest.inputs.inline_tags import (
    Block,
    extract_inline_reasoning,
    has_inline_tags,
    split_tool_blocks,
)
from saeml_ingest.inputs.list_values import (
    LIST_LITERAL,
    decode_json_containers,
    is_turn_list,
    parse_list_literal,
    strip_null_padding,
)
from saeml_ingest.inputs.rows import Row, find_cached_column
from saeml_schema.errors import SaedbError, format_list, warn
from saeml_schema.format.column_values import to_text
from saeml_schema.format.table_schemas import SPECIAL_SEGMENT

_ROLE_ALIASES = {
    "developer": "system",
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model"), "assistant"),
    "function_call": TOOL_CALL_SEGMENT,
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
    **dict.fromkeys(("ipython", "tool_response"), "tool"),
}
_PLAIN_ROLES = ("system", "user", "assistant")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_REASONING_PART_KEYS = ("reasoning_details", "thinking_blocks")  # OpenRouter and LiteLLM
NON_CONTENT_KEYS = (
    *_REASONING_KEYS,
    *_REASONING_PART_KEYS,
    "tool_calls",
    "function_call",
    "refusal",
)
_CONTENT_KEYS = ("content", "value", "text")
_RESULT_KEYS = (*_CONTENT_KEYS, "output", "result")
_TOOL_CALL_BLOCK = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def parse_conversation(
    row: Row,
    turns: Sequence[Any],
    *,
    system: object,
    instructions: object,
    tools: list[Tool] | None,
) -> Conversation:
    """Convert `turns`, after a system prompt from outside them.

    `system` applies unless `turns` has a system turn first. OpenAI's `instructions` always apply.
    """
    parser = _TurnParser(row)
    for number, turn in enumerate(turns, 1):
        parser.parse_turn(number, turn)
    messages, numbers = parser.messages, parser.turn_numbers
    has_system_turn = messages and messages[0]["role"] == "system"
    if isinstance(prompt := instructions or (None if has_system_turn else system), str | list):
        system_parser = _TurnParser(row)
        for turn in prompt if is_turn_list(prompt) else [{"role": "system", "content": prompt}]:
            system_parser.parse_turn(0, turn)
        prefix = [message for message in system_parser.messages if message["content"].strip()]
        messages, numbers = prefix + messages, [0] * len(prefix) + numbers
    return Conversation(messages, tools, row.line, numbers)


def normalize_role(role: str) -> str:
    role = role.strip().lower()
    return _ROLE_ALIASES.get(role, role)


class _TurnParser:
    """Accumulates messages. A turn may give several, and several turns may give one."""

    def __init__(self, row: Row) -> None:
        self.messages: list[Message] = []
        self.turn_numbers: list[int] = []
        self._row, self._number = row, 0
        self._is_reasoning_pending = False  # the last message is a reasoning item without a reply

    def parse_turn(self, number: int, turn: object) -> None:
        self._number, row = number, self._row
        turn = turn if type(turn) is dict or isinstance(turn, Mapping) else {}
        if len(turn) == 2 and not self._is_reasoning_pending:  # a fast path for plain turns
            role, content = (
                turn.get("role") or turn.get("from"),
                turn.get("content", turn.get("value")),
            )
            role = _ROLE_ALIASES.get(role, role) if type(role) is str else None
            if role in _PLAIN_ROLES and type(content) is str and not has_inline_tags(content):
                self._add_message(role, content)
                return
        fields = {key: value for key, value in turn.items() if value is not None}
        if row.is_null_padded:
            fields = strip_null_padding(row, fields)
        role_key = "role" if "role" in fields else find_cached_column(tuple(fields), "role", "from")
        if role_key is None and isinstance(fields.get("type"), str):
            self._parse_item(fields)
            return
        role = fields.pop(role_key, None)
        if not isinstance(role, str) or (role := normalize_role(role)) in ("", SPECIAL_SEGMENT):
            raise self._build_error(f"needs a role, such as user, but has {role!r}.")
        content_key = (
            "content" if "content" in turn else find_cached_column(tuple(turn), *_CONTENT_KEYS)
        )
        if content_key is None and fields.keys().isdisjoint(NON_CONTENT_KEYS):
            raise self._build_error(f"has no content. Its keys: {format_list(turn)}.")
        content = fields.pop(content_key, "")
        if role == TOOL_CALL_SEGMENT:
            self._parse_call_turn(content)
        elif role == REASONING_SEGMENT or (role == "assistant" and _is_analysis_turn(fields)):
            self._add_reasoning_item(self._join_text_parts(content))
        else:
            self._parse_message(role, content, fields)

    def _parse_message(self, role: str, content: object, fields: dict[str, Any]) -> None:
        if role == "tool":
            content = self._format_result(content, fields)
        is_reply = role == "assistant" and self._is_reasoning_pending
        message = self._resume_assistant_message() if is_reply else self._add_message(role)
        extras = {key: fields.pop(key) for key in fields.keys() & NON_CONTENT_KEYS}
        message.update(fields)
        # Some servers repeat the reasoning under two keys.
        if extras and (reasoning := next(filter(None, map(extras.get, _REASONING_KEYS)), None)):
            self._add_reasoning(message, self._join_text_parts(reasoning))
        elif extras and (parts := next(filter(None, map(extras.get, _REASONING_PART_KEYS)), None)):
            for part in parts if isinstance(parts, list) else [parts]:
                part = part if isinstance(part, Mapping) else {"text": part}
                self._add_reasoning(message, self._read_reasoning(part))
        if type(content) is not str and isinstance(content, list | tuple | np.ndarray):
            message = self._parse_parts(message, content)
        else:
            message["content"] = to_text(content)
        has_tags = has_inline_tags(message["content"])
        if has_tags and role == "assistant":
            extract_inline_reasoning(message)
        if extras:
            message["content"] += to_text(extras.get("refusal") or "")
            for key in ("function_call", "tool_calls"):
                if extras.get(key):
                    self._add_calls(message, extras[key])
        is_splittable = has_tags and message is self.messages[-1] and "tool_calls" not in message
        if is_splittable and (blocks := split_tool_blocks(message["content"], role)):
            self._parse_blocks(message, blocks)

    def _parse_blocks(self, message: Message, blocks: list[Block]) -> None:
        """Replace `content` with `blocks`. A result, or text after a call, starts a new message."""
        markup, message["content"] = InlineMarkup(message["role"], ("", ""), []), ""
        for index, (segment, opening, body, closing, call) in enumerate(blocks):
            role = "tool" if segment == "tool" else "assistant"
            if index == 0:
                message["role"] = role
            elif not (call and message["role"] == role):
                message, markup = self._add_message(role), InlineMarkup(None, ("", ""), [])
            if call:
                self._add_calls(message, call)
                markup.calls.append((opening, body, closing))
            else:
                message["content"] = body
                markup = markup._replace(content_affixes=(opening, closing))
                if role == "assistant" and index > 0:
                    extract_inline_reasoning(message)
            message[INLINE_MARKUP_KEY] = markup

    def _parse_parts(self, message: Message, parts: Any) -> Message:
        """Add content parts to `message`, which tool results split. Return the last message."""
        role, last_message, separator = message["role"], message, ""
        for part in parts:
            part_type = str(part.get("type")) if isinstance(part, Mapping) else ""
            if part_type.endswith("tool_result"):
                if last_message is self.messages[-1] and _is_empty(last_message):
                    del self.messages[-1], self.turn_numbers[-1]
                result_key = find_cached_column(tuple(part), *_RESULT_KEYS)
                self._add_result(part.get("tool_use_id"), part.get(result_key or ""), part)
                continue
            if last_message is not self.messages[-1]:
                last_message, separator = self._add_message(role), ""
            if part_type in ("thinking", "redacted_thinking", "reasoning"):
                self._add_reasoning(last_message, self._read_reasoning(part))
            elif part_type == "tool_call":
                self._add_calls(last_message, part.get("value") or part)
            elif part_type.endswith("tool_use"):
                self._add_calls(last_message, part)
                if "result" in part:  # a server-side tool, in Inspect
                    self._add_result(part.get("id"), part["result"], part)
            else:
                last_message["content"] += separator + self._read_text(part)
            follows_call = part_type.endswith(("tool_use", "tool_call"))
            separator = "\n" if follows_call and last_message["content"] else ""
        return last_message

    def _parse_item(self, item: dict[str, Any]) -> None:
        """Parse an item of OpenAI's Responses API, other than a message."""
        if item["type"] == "reasoning":
            self._add_reasoning_item(self._read_reasoning(item))
        elif item["type"] in ("function_call", "custom_tool_call"):
            self._add_calls(self._resume_assistant_message(), item)
        elif item["type"] in ("function_call_output", "custom_tool_call_output"):
            self._add_result(item.get("call_id"), item.get("output"), item)
        else:
            raise self._build_error(f"has no role, and the unsupported type {item['type']!r}.")

    def _parse_call_turn(self, content: object) -> None:
        """Parse LLaMA-Factory's turn: JSON calls, optionally after reasoning or between tags."""
        message = self._resume_assistant_message()
        if not isinstance(content, str):
            self._add_calls(message, content)
            return
        parsed: Message = {"content": content}
        extract_inline_reasoning(parsed)
        if reasoning := parsed.get("reasoning_content"):
            self._add_reasoning(message, reasoning)
            message.setdefault(THINK_TAGS_KEY, parsed[THINK_TAGS_KEY])
        if blocks := _TOOL_CALL_BLOCK.findall(parsed["content"]):
            message["content"] += _TOOL_CALL_BLOCK.sub("", parsed["content"]).strip()
        for calls in blocks or [parsed["content"]]:
            self._add_calls(message, calls)

    def _add_message(self, role: str, content: str = "") -> Message:
        self._is_reasoning_pending = False
        self.messages.append({"role": role, "content": content})
        self.turn_numbers.append(self._number)
        return self.messages[-1]

    def _resume_assistant_message(self) -> Message:
        """Return the last message if it is the assistant's, and otherwise add one."""
        self._is_reasoning_pending = False
        if self.messages and self.messages[-1]["role"] == "assistant":
            return self.messages[-1]
        return self._add_message("assistant")

    def _add_reasoning_item(self, text: str) -> None:
        if text:
            if not self._is_reasoning_pending:
                self._add_message("assistant")
            self._add_reasoning(self.messages[-1], text)
            self._is_reasoning_pending = True

    def _add_reasoning(self, message: Message, text: str) -> None:
        if text.strip():
            previous = message.get("reasoning_content")
            message["reasoning_content"] = f"{previous}\n\n{text}" if previous else text

    def _add_result(self, call_id: object, content: object, fields: Mapping[str, Any]) -> None:
        message = self._add_message("tool", self._format_result(content, fields))
        if call_id is not None:
            message["tool_call_id"] = call_id

    def _add_calls(self, message: Message, calls: object) -> None:
        calls = decode_json_containers(calls)
        for call in calls if isinstance(calls, (list, tuple)) else [calls]:
            message.setdefault("tool_calls", []).append(self._parse_call(call))

    def _parse_call(self, call: Any) -> ToolCall:
        function = call if isinstance(call, dict) else {}
        if nested := function.get("function") or function.get("custom"):
            nested = nested if type(nested) is dict else decode_json_containers(nested)
            function = nested if isinstance(nested, dict) else {**call, "name": nested}
        if not (isinstance(name := function.get("name"), str) and name.strip()):
            raise self._build_error(
                f"has the tool call {str(call)[:60]!r}, expected an object with name and arguments."
            )
        key = find_cached_column(tuple(function), "arguments", "input", "args", "parameters")
        if key is None and any(isinstance(value, dict) and value for value in function.values()):
            raise self._build_error(
                f"calls {name} without the key arguments. Its keys: {format_list(function)}."
            )
        arguments = function[key] if key else None
        if key == "input" and isinstance(arguments, str):  # the free text of OpenAI's custom tools
            arguments = {"input": arguments}
        elif not isinstance(arguments, dict):
            decoded = decode_json_containers(arguments) or {}
            arguments = decoded if isinstance(decoded, dict) else to_text(arguments)
        call_id = call.get("call_id", call.get("id"))
        parsed_call = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return parsed_call if call_id is None else {"id": call_id, **parsed_call}

    def _read_reasoning(self, part: Mapping[str, Any]) -> str:
        """Return the text of a reasoning part or item, or else its summary."""
        keys = ("summary",) if part.get("redacted") else (*_REASONING_KEYS, "text", "value")
        for key in (*keys, "content", "summary"):
            if text := self._join_text_parts(part.get(key) or "", "\n\n"):
                return text
        if any(map(part.get, ("data", "encrypted_content", "redacted", "signature"))):
            warn("The input has encrypted reasoning, which has no text. It was left out.")
        return ""

    def _format_result(self, content: object, fields: Mapping[str, Any]) -> str:
        """Return the text of a tool result, or JSON if it is structured data.

        Templates have no form for a failure, so it is marked in the text, as Inspect does.
        """
        if type(content) is not str:
            has_parts = isinstance(content, list | tuple) and all(map(_is_content_part, content))
            content = self._join_text_parts(content) if has_parts else to_text(content) or ""
        error = fields.get("error")
        error = error.get("message", error) if isinstance(error, dict) else error
        if error and error is not True:
            return "\n".join(filter(None, [f"Error: {to_text(error)}", content]))
        is_error = error or fields.get("is_error") or fields.get("isError")
        if (is_error or fields.get("status") == "error") and content[:5].lower() != "error":
            return f"Error: {content}" if content else "Error"
        return content

    def _join_text_parts(self, content: object, separator: str = "") -> str:
        parts = content if isinstance(content, list | tuple) else [content]
        return separator.join(map(self._read_text, parts))

    def _read_text(self, part: object) -> str:
        if isinstance(part, str):
            return part
        part = part if isinstance(part, Mapping) else {"type": type(part).__name__}
        part_type = str(part.get("type", "text"))
        keys = {"text": ("text", "value", "content"), "refusal": ("refusal",)}
        text = part.get(find_cached_column(tuple(part), *keys.get(part_type, ("text",))) or "")
        if text is None and part_type == "text" and part.keys() <= {"type", "text"}:
            return ""
        if not isinstance(text, str):
            raise self._build_error(f"has a non-text part of type {part_type!r}.")
        return text

    def _build_error(self, problem: str) -> SaedbError:
        turn = f"turn {self._number}" if self._number else "the system prompt"
        return self._row.build_error(f"{turn} {problem}")


def _is_analysis_turn(fields: dict[str, Any]) -> bool:
    """Detect gpt-oss's reasoning. A turn of that channel may also be a tool call."""
    return fields.get("channel") == "analysis" and fields.keys().isdisjoint(
        ("recipient", "tool_calls")
    )


def _is_empty(message: Message) -> bool:
    return not any(map(message.get, ("content", "reasoning_content", "tool_calls")))


def _is_content_part(value: object) -> bool:
    """Distinguish the parts of a message, which may be media, from the items of a JSON result."""
    if not isinstance(value, Mapping):
        return False
    part_type = str(value.get("type")).removeprefix("input_").removeprefix("output_")
    media_types = ("image", "image_url", "audio", "video", "document", "file")
    return part_type == "text" or part_type in media_types or value.keys() == {"text"}


def parse_tools(row: Row, value: object) -> list[Tool] | None:
    """Return the tool definitions in `value`, or None if it has none, such as a list of names."""
    if isinstance(value, str) and LIST_LITERAL.match(value):
        value = parse_list_literal(row, "tools", value)
    value = decode_json_containers(strip_null_padding(row, value))
    tools: list[Any] = value if isinstance(value, list) else [value or None]
    if len(invalid_tools := [tool for tool in tools if not isinstance(tool, dict)]) == len(tools):
        return None
    if invalid_tools:
        raise row.build_error(f"the tool {str(invalid_tools[0])[:60]!r} is not a JSON object.")
    return list(map(_parse_tool, tools))


def _parse_tool(tool: dict[str, Any]) -> Tool:
    function = tool.get("function")
    if isinstance(function, dict) and not isinstance(function.get("parameters"), str):
        return tool
    if isinstance(function := decode_json_containers(function), dict):
        function = dict(function)
    elif "name" in tool and tool.get("type") in (None, "function", "custom"):
        keys = ("name", "description", "input_schema", "parameters", "strict")
        present_keys = [key for key in keys if tool.get(key) is not None]
        function = {key.replace("input_schema", "parameters"): tool[key] for key in present_keys}
        tool = {"type": "function"}
    else:  # a provider's built-in tool
        return tool
    if "parameters" in function:
        function["parameters"] = decode_json_containers(function["parameters"])
    return tool | {"function": function}
