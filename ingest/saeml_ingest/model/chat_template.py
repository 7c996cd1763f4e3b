"""Renders texts and conversations with a chat template, and checks that it omits nothing."""

import json
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateError

from saeml_ingest.inputs.conversation import (
    INLINE_MARKUP_KEY,
    REASONING_SEGMENT,
    THINK_TAGS_KEY,
    Conversation,
    Message,
    MessagePart,
    Tool,
    format_arguments,
)
from saeml_ingest.model.alignment import Rendering, TextAlignment
from saeml_ingest.model.sentinels import (
    REASONING_TAG,
    get_markable_text,
    iter_markings,
    locate_parts,
)
from saeml_schema.errors import SaedbError, format_error, option, warn

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates insert today's date, which changes the tokens daily. Use Llama's default date.
_FIXED_DATE = datetime(2024, 7, 26)
_STRFTIME_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_PLACEHOLDER = "\ue000"
_DEFAULT_THINK_TAGS = ("<think>\n", "\n</think>\n\n")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Qwen, Gemma and gpt-oss


class _TemplateTraits(NamedTuple):
    """How a template takes its input, found by rendering small conversations."""

    trims_content: bool
    renders_tools: bool
    renders_calls: bool  # otherwise calls and results can only be inside `content`
    needs_json_arguments: bool  # it fails on arguments that are not a string
    reads_reasoning_key: bool  # otherwise reasoning can only be inside `content`
    has_think_tags: bool
    prunes_reasoning: bool  # it has a form for reasoning, so an omission is deliberate
    prunes_call_content: bool  # likewise, for the content of a message with tool calls


class ChatTemplate:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", thinking: bool) -> None:
        self._tokenizer, self._thinking = tokenizer, thinking
        self._traits: dict[bool, _TemplateTraits] = {}  # a model may have a template for tools
        self._has_warned = False

    def render_affixes(self) -> list[str]:
        """Return the template's output before and after a single user turn."""
        return self._render([{"role": "user", "content": _PLACEHOLDER}]).split(_PLACEHOLDER)

    def render_text(self, text: str, affixes: list[str]) -> Rendering:
        """Render `text` as a user turn. `affixes` is the result of `render_affixes`."""
        rendered = self._render([{"role": "user", "content": text}])
        start, stop = len(affixes[0]), len(rendered) - len(affixes[-1])
        if (text_start := text.find(rendered[start:stop])) < 0:
            raise SaedbError(f"Cannot compute offsets: the chat template rewrites {text[:40]!r}.")
        alignment = TextAlignment(start, stop, text_start, text_start + stop - start)
        return Rendering(rendered, [alignment], {})

    def render_conversation(self, conversation: Conversation) -> Rendering:
        """Raise if the template omits any part, other than reasoning that it prunes by design."""
        parts, tools = conversation.list_parts(), conversation.tools
        traits = self._traits.get(bool(tools)) or self._detect_traits(bool(tools))
        if tools and not traits.renders_tools:
            raise SaedbError(
                "The chat template omits the tools. Use a model whose template takes tools, or "
                "remove them from the input."
            )
        messages = conversation.messages
        is_inline = not traits.renders_calls and any(INLINE_MARKUP_KEY in turn for turn in messages)
        parts = _replace_inline_calls(messages, parts) if is_inline else parts
        has_reasoning = any(part.segment == REASONING_SEGMENT for part in parts)
        if traits.needs_json_arguments or is_inline or has_reasoning:
            texts = list(map(get_markable_text, parts))
            messages = _build_messages(conversation, parts, texts, traits)
        for marking in iter_markings(parts, traits.trims_content):
            build_marked = partial(_build_messages, conversation, parts, marking.texts, traits)
            try:
                rendered, marked_output = self._render_batch([messages, build_marked()], tools)
            except SaedbError as error:
                raise self._locate_error(error, conversation, messages) from None

            def render_other_arguments(build: Callable[..., list[Message]] = build_marked) -> str:
                return self._render(build(_PLACEHOLDER), tools)

            result = locate_parts(parts, marking, rendered, marked_output, render_other_arguments)
            if result:
                break
        else:
            raise SaedbError("Cannot compute offsets: the chat template rewrites the turns.")
        rendering, rendered_indices = result
        for index, part in enumerate(parts):
            if index not in rendered_indices:
                self._check_omission(conversation, part, traits)
        if not rendering.alignments:
            raise SaedbError("The chat template omits all of the conversation.")
        return rendering

    def _check_omission(
        self, conversation: Conversation, part: MessagePart, traits: _TemplateTraits
    ) -> None:
        """Raise unless `part` is blank, or is reasoning that the template prunes by design."""
        if not REASONING_TAG.sub("", part.text).strip():
            return
        message = conversation.messages[part.message_index]
        turn, hint = conversation.describe_turn(part.message_index), ""
        if part.segment == REASONING_SEGMENT:
            is_pruned, description = traits.prunes_reasoning, f"the reasoning of {turn}"
            if traits.reads_reasoning_key:
                hint = f" It renders reasoning only with {option('thinking', True)}."
        elif part.call:
            is_pruned = False
            description = f"the call of {part.call['function']['name']} in {turn}"
        elif "tool_calls" in message:
            is_pruned = traits.prunes_call_content
            description = f"the text beside the tool call of {turn}"
        else:
            is_pruned = not REASONING_TAG.split(part.text)[-1].strip()
            description = f"{turn}, whose role is {part.segment!r}"
        if not is_pruned:
            hint = hint or " Use a model whose template takes it, or remove it from the input."
            raise SaedbError(f"The chat template omits {description}.{hint}")
        if not self._has_warned:
            self._has_warned = True
            warn(
                "The chat template leaves out the reasoning of some turns, as it does when the "
                f"model runs. The first is {description}, in row {conversation.row_number}. Such "
                "reasoning is stored in the text, but has no tokens."
            )

    def _locate_error(
        self, error: SaedbError, conversation: Conversation, messages: list[Message]
    ) -> SaedbError:
        """Add the last turn of the shortest prefix of `messages` that fails with `error`."""

        def fails_with_error(index: int) -> bool:
            try:
                self._render(messages[: index + 1], conversation.tools)
            except SaedbError as prefix_error:
                return str(prefix_error) == str(error)
            return False

        index = bisect_left(range(len(messages) - 1), True, key=fails_with_error)
        if len(messages) < len(conversation.messages):  # see `_merge_inline_messages`
            index = [i for i, entry in enumerate(conversation.messages) if _starts_turn(entry)][
                index
            ]
        turn = conversation.describe_turn(index)
        return SaedbError(error.format_message().replace("failed", f"failed at {turn}", 1))

    def _detect_traits(self, has_tools: bool) -> _TemplateTraits:
        schema = {"type": "object", "properties": {"key": {"type": "string", "description": "."}}}
        function = {"name": "probe", "description": "TOOL", "parameters": schema}
        tools = [{"type": "function", "function": function}] if has_tools else None

        def is_rendered(text: str, reply: Message | None = None, thinking: bool = False) -> bool:
            messages = [{"role": "user", "content": " QUESTION "}]
            messages += [{"role": "assistant", "content": "", **reply}] if reply else []
            try:
                return text in ChatTemplate(self._tokenizer, thinking or self._thinking)._render(
                    messages, tools
                )
            except SaedbError:
                return False

        def build_call(arguments: object) -> Message:
            call = {"name": "probe", "arguments": arguments}
            return {"tool_calls": [{"id": "123456789", "type": "function", "function": call}]}

        arguments = {"key": "VALUE"}
        takes_object = is_rendered("VALUE", build_call(arguments))
        call = build_call(arguments if takes_object else json.dumps(arguments))
        reasoning = dict.fromkeys(_REASONING_KEYS, "REASONING")
        replies = reasoning | {"content": "REPLY"}, reasoning | call
        reads_key = any(is_rendered("REASONING", reply, thinking=True) for reply in replies)
        has_tags = "</think>" in self._tokenizer.get_chat_template(tools=tools)
        traits = self._traits[has_tools] = _TemplateTraits(
            trims_content=not is_rendered(" QUESTION "),
            renders_tools=is_rendered("TOOL"),
            renders_calls=is_rendered("VALUE", call),
            needs_json_arguments=not takes_object and is_rendered("VALUE", call),
            reads_reasoning_key=reads_key,
            has_think_tags=has_tags,
            prunes_reasoning=(
                any(is_rendered("REASONING", reply) for reply in replies) if reads_key else has_tags
            ),
            prunes_call_content=is_rendered("REPLY", call | {"content": "REPLY"}),
        )
        return traits

    def _render(self, messages: list[Message], tools: list[Tool] | None = None) -> str:
        return self._render_batch([messages], tools)[0]

    def _render_batch(self, batch: list[list[Message]], tools: list[Tool] | None) -> list[str]:
        """Render variants of one conversation."""
        try:
            return self._tokenizer.apply_chat_template(
                batch,
                tools=tools,
                chat_template=_freeze_date(self._tokenizer.get_chat_template(tools=tools)),
                tokenize=False,
                add_generation_prompt=batch[0][-1]["role"] != "assistant",
                enable_thinking=self._thinking,
                thinking=self._thinking,  # the variable's name in DeepSeek and Granite
                date_string="26 Jul 2024",  # `_FIXED_DATE`, for templates that read a variable
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise SaedbError(f"The chat template failed: {format_error(error)}") from None


@lru_cache(8)
def _freeze_date(template: str) -> str:
    """Replace calls to `strftime_now`, which transformers cannot override, with literals."""
    return _STRFTIME_CALL.sub(lambda call: json.dumps(_FIXED_DATE.strftime(call[2])), template)


def _build_messages(
    conversation: Conversation,
    parts: list[MessagePart],
    texts: list[str],
    traits: _TemplateTraits,
    placeholder: str | None = None,
) -> list[Message]:
    """Return the template's input, with `texts` as the markable text of `parts`.

    `placeholder` replaces the arguments of every tool call.
    """
    messages = [dict(message) for message in conversation.messages]
    inline_texts: defaultdict[int, list[str]] = defaultdict(list)  # by message index
    for message in () if traits.renders_calls else messages:
        if INLINE_MARKUP_KEY in message:
            message["content"] = ""
    for part, text in zip(reversed(parts), reversed(texts), strict=True):  # reasoning comes last
        message = messages[part.message_index]
        markup = None if traits.renders_calls else message.get(INLINE_MARKUP_KEY)
        if markup and part.segment != REASONING_SEGMENT:
            inline_texts[part.message_index].insert(0, text)
        elif markup and THINK_TAGS_KEY in message:
            message["content"] = text.join(message[THINK_TAGS_KEY])
        elif part.call:
            arguments = part.call["function"]["arguments"]
            if placeholder:
                arguments = (
                    placeholder if isinstance(arguments, str) else {placeholder: placeholder}
                )
            if traits.needs_json_arguments:
                arguments = format_arguments(arguments)
            if message["tool_calls"] is conversation.messages[part.message_index]["tool_calls"]:
                message["tool_calls"] = []
            call = part.call | {"function": {"name": text, "arguments": arguments}}
            message["tool_calls"].insert(0, call)
        elif part.segment != REASONING_SEGMENT:
            message["content"] = text
        elif traits.reads_reasoning_key:
            message |= dict.fromkeys(_REASONING_KEYS, text)
        elif THINK_TAGS_KEY in message or traits.has_think_tags:
            opening, closing = message.get(THINK_TAGS_KEY, _DEFAULT_THINK_TAGS)
            message["content"] = opening + text + closing + message["content"]
    return _merge_inline_messages(messages, inline_texts) if inline_texts else messages


def _replace_inline_calls(messages: list[Message], parts: list[MessagePart]) -> list[MessagePart]:
    """Turn the calls that the input had between tags into parts of their message's content."""
    markups = filter(None, (message.get(INLINE_MARKUP_KEY) for message in messages))
    texts = (text for markup in markups for _, text, _ in markup.calls)
    return [
        part._replace(call=None, inline_text=next(texts))
        if part.call and INLINE_MARKUP_KEY in messages[part.message_index]
        else part
        for part in parts
    ]


def _starts_turn(message: Message) -> bool:
    return INLINE_MARKUP_KEY not in message or message[INLINE_MARKUP_KEY].role is not None


def _merge_inline_messages(messages: list[Message], texts: dict[int, list[str]]) -> list[Message]:
    """Restore the turns that had tags. `texts` has each message's content, if any, and calls."""
    turns: list[Message] = []
    for index, message in enumerate(messages):
        if markup := message.get(INLINE_MARKUP_KEY):
            parts = texts.get(index, [])
            content_count = len(parts) - len(markup.calls)
            opening, closing = markup.content_affixes
            content = message["content"] + "".join(parts[:content_count]) + closing
            # The opening precedes any reasoning, except in the first message of a turn.
            offset = len(message["content"]) if _starts_turn(message) else 0
            content = content[:offset] + opening + content[offset:]
            for text, (opening, _, closing) in zip(
                parts[content_count:], markup.calls, strict=True
            ):
                content += opening + text + closing
            message.pop("tool_calls", None)
            message |= {"role": markup.role, "content": content}
        if _starts_turn(message):
            turns.append(message)
        else:
            turns[-1]["content"] += message["content"]
    return turns
