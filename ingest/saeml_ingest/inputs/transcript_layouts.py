"""Finds the conversations that span columns: API logs, Alpaca rows, preference pairs and `turn`.

Each `pop_*` function removes the columns that it reads from `values`, except for the system prompt
and the tools. The remaining columns are stored.
"""

import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from saeml_ingest.inputs.conversation import REASONING_SEGMENT, TOOL_CALL_SEGMENT, Conversation
from saeml_ingest.inputs.list_values import (
    decode_json_containers,
    is_turn,
    is_turn_list,
    parse_list_literal,
    restore_list,
    restore_turns,
)
from saeml_ingest.inputs.read_options import CONVERSATION_COLUMNS, select_column
from saeml_ingest.inputs.rows import (
    Row,
    find_cached_column,
    find_column,
    find_key_path,
    pop_nested_value,
)
from saeml_ingest.inputs.turn_parser import (
    NON_CONTENT_KEYS,
    normalize_role,
    parse_conversation,
    parse_tools,
)
from saeml_schema.errors import format_list, option, warn
from saeml_schema.format.column_values import to_text

PREFERENCES = ("chosen", "rejected")
# Where batch files and request logs have the body of a request, and of a response.
_REQUEST_PATHS = (("body",), ("params",), ("request", "body"), ("request",), ())
_RESPONSE_PATHS = (
    ("response", "body"),
    ("response", "message"),
    ("result", "message"),
    ("response",),
    (),
)
_LAYOUT_COLUMNS = (
    *("body", "params", "request", "input", "response", "result", "choices", "output", "role"),
    *("prompt", "instruction", "chosen", "completion", "rejected_response"),
)
_REPLY_COLUMNS = ("completion", "output", "response")
_REASONING_COLUMNS = ("reasoning", "reasoning_content", "thinking")
_HH_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # Anthropic's HH-RLHF

Values = dict[str, Any]
Turns = list[Any]
# A conversation, and the columns that distinguish it from the others of its row.
Variant = tuple[Conversation, Values]


def _find(values: Values, *names: str) -> str | None:
    return find_cached_column(tuple(values), *names)


def may_span_columns(values: Values) -> bool:
    """Return whether the row has a column that starts any of the layouts, as a fast filter."""
    return find_cached_column(tuple(values), *_LAYOUT_COLUMNS) is not None


def build_conversation(
    row: Row, values: Values, turns: Turns, instructions: object = None
) -> Conversation:
    """Parse `turns` with the system prompt and the tools in `values`, a row or a request body."""
    system = values.get(_find(values, "system", "system_prompt") or "")
    if isinstance(system, str) and system.lstrip().startswith("[{"):  # content parts in a sheet
        system = decode_json_containers(system)
    tools = None
    for name in ("tools", "functions"):
        if tools is None and (column := _find(values, name)):
            if isinstance(values[column], list):
                values[column] = decode_json_containers(values[column])
            tools = parse_tools(row, values[column])
    return parse_conversation(row, turns, system=system, instructions=instructions, tools=tools)


def pop_conversations(row: Row, values: Values) -> list[Variant] | None:
    """Return the conversations of an API log, an Alpaca row or a conversational prompt.

    Return None for any other row, including one whose column of turns needs no reply.
    """
    if variants := _pop_api_log(row, values):
        return variants
    reply_column = _find(values, *_REPLY_COLUMNS)
    if column := _find(values, *CONVERSATION_COLUMNS):
        if not (reply_column := _find(values, "completion", "response")):
            return None
        turns, reply = restore_list(row, column, values[column], True), values[reply_column]
        is_reply = isinstance(reply, str) or is_turn_list(reply)
        if not (is_reply and is_turn_list(turns) and _get_role(turns[-1]) in ("user", "tool")):
            return None
        turns = list(turns)
        del values[column]
    elif not (turns := _pop_prompt_turns(row, values)):
        if not (reply_column and _find(values, "instruction")):
            return None
        turns = _pop_prompt_text(row, values)
    if reply_column:
        reply = restore_turns(row, reply_column, values.pop(reply_column))
        turns += _to_turns(row, "assistant", reply_column, reply)
    return [(build_conversation(row, values, turns), {})]


def warn_unread_columns(values: Values, conversation: Conversation) -> None:
    """Warn if a column that stays data appears to hold the reply, or its reasoning."""
    messages = conversation.messages
    if not messages or "reasoning_content" in messages[-1]:
        return
    has_reply = messages[-1]["role"] == "assistant"
    role, names = (
        (REASONING_SEGMENT, _REASONING_COLUMNS) if has_reply else ("assistant", _REPLY_COLUMNS)
    )
    column = _find(values, *names)
    if column and values[column] and isinstance(values[column], str | list | dict):
        warn(
            f"The column {column} is stored, but is not part of the conversation. To run it, name "
            f"each turn's column, with {option('turn', f'{role}=COLUMN')} for this one."
        )


def pop_named_turns(row: Row, values: Values, turn_columns: Sequence[tuple[str, str]]) -> Variant:
    """Build a conversation from (role, column) pairs. Adjacent texts of a role form one turn."""
    paths, turns = [], list[Any]()
    text_role = None  # the role of the last turn, if it came from a text
    for role, column in turn_columns:
        path = find_key_path(values, select_column(list(values), column) or column)
        if not path:
            raise row.build_error(
                f"no column {column!r} for {option('turn')}. Available: {format_list(values)}."
            )
        paths.append(path)
        role, value = normalize_role(role), pop_nested_value(dict(values), path)
        value = restore_turns(row, column, value)
        new_turns = _to_turns(row, role, column, value)
        is_text = not isinstance(value, list | dict) and role != TOOL_CALL_SEGMENT
        if new_turns and is_text and role == text_role:
            turns[-1]["content"] += "\n" + new_turns[0]["content"]
        elif new_turns:
            turns += new_turns
            text_role = role if is_text else None
    for unique_path in sorted(set(map(tuple, paths)), key=len, reverse=True):
        pop_nested_value(values, unique_path)
    return build_conversation(row, values, turns), {}


def rename_preference_columns(values: Values) -> None:
    """Move the replies of OpenAI's and ms-swift's preference rows to `chosen` and `rejected`."""
    request, turns = values.get("input"), values.get("messages", [])
    if isinstance(request, dict) and values.keys() >= {"preferred_output", "non_preferred_output"}:
        values |= values.pop("input")  # `messages` and `tools`
        values["chosen"] = values.pop("preferred_output")
        values["rejected"] = values.pop("non_preferred_output")
    elif (
        values.get("rejected_response")
        and is_turn_list(turns)
        and _get_role(turns[-1]) == "assistant"
    ):
        values["messages"], values["chosen"] = turns[:-1], turns[-1:]
        values["rejected"] = values.pop("rejected_response")


def is_preference_row(values: Values) -> bool:
    """Return whether the row has two replies. `chosen` may also be a flag or an index."""
    if not (_find(values, "chosen") and _find(values, "rejected")):
        return False
    replies = [values[_find(values, name) or ""] for name in PREFERENCES]
    return any(isinstance(reply, str | list | dict) for reply in replies)


def pop_preference_pair(row: Row, values: Values, source: str) -> list[Variant] | None:
    """Return both conversations, or None if the replies have no prompt."""
    remaining = dict(values)
    raw_replies = [remaining.pop(_find(values, name) or "") for name in PREFERENCES]
    replies = [_parse_reply(row, reply) for reply in raw_replies]
    prompt = _pop_prompt_turns(row, remaining)
    if not (prompt or all(map(_includes_prompt, filter(None, replies)))):
        prompt = _pop_prompt_text(row, remaining)
        if not prompt:
            return None
        *dialogue, last_turn = _split_speakers(prompt[-1].get("content")) or [{}]
        if last_turn == {"role": "Assistant", "content": ""}:  # each reply continues that turn
            prompt[-1:] = dialogue
            replies = [
                _parse_reply(row, reply.removeprefix(" ") if isinstance(reply, str) else reply)
                for reply in raw_replies
            ]
    values.clear()
    values |= remaining
    conversations = [
        build_conversation(row, values, _prepend_prompt(prompt, reply)) for reply in replies
    ]
    pair = _build_pair_id(row, source, conversations)
    return [
        (conversation, {"preference": name, "pair": pair})
        for name, conversation in zip(PREFERENCES, conversations, strict=True)
    ]


def _build_pair_id(row: Row, source: str, conversations: list[Conversation]) -> str:
    """Return the row number, and a hash that distinguishes inputs, even if they have no name.

    It covers only what both conversations store, so it cannot confirm the text of a removed one.
    """
    chosen, rejected = (
        next((turn["content"] for turn in conversation.messages if turn["role"] == "user"), "")
        for conversation in conversations
    )
    content = f"{source}\0{chosen if chosen == rejected else ''}"
    return f"{row.line}-{hashlib.sha256(content.encode()).hexdigest()[:12]}"


def pop_preference_reply(row: Row, values: Values, source: str, name: str) -> list[Variant] | None:
    """Return the conversation that ends in the reply `name`, or None if it needs no prompt."""
    reply = _parse_reply(row, values[_find(values, name) or ""])
    turns = _prepend_prompt(_pop_prompt_turns(row, dict(values)), reply)
    if _includes_prompt(reply) and len(turns) == len(reply):
        return None
    variants = pop_preference_pair(row, values, source)
    return variants and [variants[PREFERENCES.index(name)]]


def _split_speakers(text: object) -> Turns:
    """Return the turns of a text in HH-RLHF's form, or [] for any other value."""
    if not (isinstance(text, str) and _HH_SPEAKER.match(text) and "\n\nAssistant:" in text):
        return []
    fields = _HH_SPEAKER.split(text)
    pairs = zip(fields[1::2], fields[2::2], strict=True)
    return [{"role": role, "content": content} for role, content in pairs]


def _parse_reply(row: Row, reply: Any) -> Turns:
    turns = _split_speakers(reply)
    return turns or _to_turns(row, "assistant", "a reply", restore_turns(row, "a reply", reply))


def _get_role(turn: object) -> str | None:
    role = turn.get(find_column(turn, "role", "from")) if isinstance(turn, Mapping) else None
    return normalize_role(role) if isinstance(role, str) else None


def _includes_prompt(reply: Turns) -> bool:
    return bool(reply) and _get_role(reply[0]) in ("system", "user")


def _prepend_prompt(prompt: Turns, reply: Turns) -> Turns:
    """Return `reply` after the turns of `prompt` that it does not repeat."""
    if _includes_prompt(reply):
        repeated = set(map(to_text, reply))  # as JSON, since turns may contain NumPy arrays
        prompt = list(takewhile(lambda turn: to_text(turn) not in repeated, prompt))
    return prompt + reply


def _pop_prompt_turns(row: Row, values: Values) -> Turns:
    for name in ("prompt", *CONVERSATION_COLUMNS):
        if column := _find(values, name):
            value = restore_list(row, name, values[column], name != "prompt")
            if is_turn_list(value):
                del values[column]
                return list(value)
    return []


def _pop_prompt_text(row: Row, values: Values) -> Turns:
    """Pop Alpaca's `history`, `instruction` and `input`, and join them as LLaMA-Factory does."""
    if not (column := _find(values, "instruction", "prompt", "question", "input")):
        return []
    texts, turns = [values.pop(column)], []
    if input_column := _find(values, "input", "context"):
        texts.append(values.pop(input_column))
    if history_column := _find(values, "history"):
        turns = _parse_history(row, values.pop(history_column))
    return turns + _to_turns(row, "user", column, "\n".join(filter(None, map(to_text, texts))))


def _parse_history(row: Row, history: Any) -> Turns:
    """Parse LLaMA-Factory's earlier exchanges: a list of [instruction, output] pairs."""
    if isinstance(history, str) and history.lstrip().startswith("["):
        history = parse_list_literal(row, "history", history)
    if not history or is_turn_list(history):
        return list(history or ())
    if not (isinstance(history, list) and all(map(_is_pair, history))):
        raise row.build_error("history must be a list of [instruction, output] pairs.")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple | np.ndarray) and len(value) == 2


def _to_turns(row: Row, role: str, column: str, value: Any) -> Turns:
    """Return the turns in `value`, or a turn of `role` with `value` as its content."""
    if is_turn_list(value):
        return list(value)
    if isinstance(value, list | dict):
        is_structured = role in ("tool", TOOL_CALL_SEGMENT, REASONING_SEGMENT)
        if isinstance(value, dict) and not is_structured:
            raise row.build_error(f"{column} is an object, expected a text or a turn with a role.")
        return [{"role": role, "content": value}] if value else []
    return [{"role": role, "content": text}] if (text := to_text(value) or "").strip() else []


def _pop_api_log(row: Row, values: Values) -> list[Variant] | None:
    """Read an OpenAI or Anthropic request, its response, or both."""
    if isinstance(text := values.get("response"), str):
        body = decode_json_containers(text)
        if isinstance(body, dict) and _get_response_key(body, True):
            values["response"] = body
    request_path, request = _find_body(values, _REQUEST_PATHS, _get_request_key)
    response_path, response = _find_body(values, _RESPONSE_PATHS, _get_response_key)
    has_only_turns = request is values and _get_request_key(request) == "messages"
    if not response and (not request or has_only_turns):
        return None
    turns: Turns = []
    replies: list[Turns] = [[]]
    settings = dict(values)
    for body in (response, request):  # a response of the Responses API repeats these settings
        for key in ("instructions", "system", "tools", "functions") if body else ():
            if body.get(key) is not None:
                settings[key] = body[key]
    if request:
        turns = pop_nested_value(values, [*request_path, _get_request_key(request)])
        turns = _to_turns(row, "user", "input", restore_list(row, "messages", turns))
    if response:
        key = _get_response_key(response)
        output = pop_nested_value(values, [*response_path, key])
        if key == "choices":
            replies = [[{"role": "assistant", **choice["message"]}] for choice in output]
        elif key == "output":
            replies = [output]
        else:
            fields = {name: response[name] for name in NON_CONTENT_KEYS if response.get(name)}
            replies = [[{"role": "assistant", **fields, key: output}]]
    elif (column := _find(values, *_REPLY_COLUMNS)) and isinstance(values[column], str):
        replies = [_to_turns(row, "assistant", column, values.pop(column))]
    instructions, variants = settings.get("instructions"), []
    for index, reply in enumerate(replies):
        conversation = build_conversation(row, settings, turns + reply, instructions)
        variants.append((conversation, {"choice": index} if len(replies) > 1 else {}))
    return variants


def _find_body(
    values: Values, paths: Sequence[tuple[str, ...]], get_key: Callable[[Values, bool], str]
) -> tuple[tuple[str, ...], Values]:
    """Return the first of `paths` whose object `get_key` recognizes, and that object."""
    for path in paths:
        body: Any = values
        for key in path:
            body = body.get(key) if isinstance(body, dict) else None
        if isinstance(body, dict) and get_key(body, not path):
            return path, body
    return (), {}


def _get_request_key(body: Mapping[str, Any], is_row: bool = False) -> str:
    """Return the key of a request's turns, or "". A row's `input` may be any text."""
    if isinstance(body.get("messages"), list):
        return "messages"
    is_text = isinstance(body.get("input"), str) and (not is_row or _has_response_items(body))
    return "input" if is_text or is_turn_list(body.get("input")) else ""


def _has_response_items(values: Mapping[str, Any]) -> bool:
    is_request = "model" in values and "instructions" in values and "output" not in values
    return is_request or bool(_find_body(dict(values), _RESPONSE_PATHS, _get_response_key)[1])


def _get_response_key(body: Mapping[str, Any], is_row: bool = False) -> str:
    """Return the key of a response's reply, or ""."""
    choices = body.get("choices")
    if isinstance(choices, list) and choices and all(map(_has_message, choices)):
        return "choices"
    if is_turn_list(body.get("output")):
        return "output"
    is_message = body.get("role") == "assistant" and (not is_row or body.get("type") == "message")
    if is_message and body.get("content") is not None:
        return "content"
    return next(filter(body.get, NON_CONTENT_KEYS), "") if is_message else ""


def _has_message(choice: object) -> bool:
    return isinstance(choice, dict) and isinstance(choice.get("message"), dict)


def merge_log_entry(entry: Any) -> Any:
    """Convert `[request, response]` to a row. Any other value is returned as it is.

    OpenAI's parallel processor writes these. A failed request has a list of errors in place of its
    response, and a third element has metadata.
    """
    if not (type(entry) is list and len(entry) in (2, 3) and isinstance(entry[0], dict)):
        return entry
    request, response, *metadata = entry
    if not _get_request_key(request) or is_turn(request):
        return entry
    columns = {"metadata": metadata[0]} if metadata else {}
    if isinstance(response, list):
        return {"error": response or True, **columns}
    if not isinstance(response, dict) or _get_request_key(response):
        return entry
    if _get_response_key(response):
        return {"request": request, "response": response, **columns}
    return {"error": response["error"], **columns} if response.get("error") else entry


def is_transcript_object(members: Values) -> bool:
    """Return whether a top-level JSON object is one transcript, although it may contain lists."""
    is_log = _find_body(members, _REQUEST_PATHS, _get_request_key)[1] or _get_response_key(members)
    has_prompt = is_turn_list(members.get("prompt")) or isinstance(members.get("instruction"), str)
    return bool(is_log or has_prompt or any(map(_is_reply, map(members.get, PREFERENCES))))


def _is_reply(value: object) -> bool:
    return is_turn(value) or is_turn_list(value)


def is_failed_request(values: Values) -> bool:
    """Return whether a row of a batch log records an error instead of a reply."""
    return any(
        body.get("error") or body.get("type") in ("errored", "canceled", "expired")
        for body in _iter_bodies(values)
    )


def _iter_bodies(values: Values) -> Iterator[Values]:
    yield values
    for key in ("response", "result", "body"):
        if isinstance(values.get(key), dict):
            yield from _iter_bodies(values[key])
