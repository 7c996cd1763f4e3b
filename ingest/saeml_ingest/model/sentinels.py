"""Locates the parts of a conversation in a chat template's output.

A template may trim, escape, reorder or drop its input. To locate the parts, it is rendered a second
time with sentinel characters around each content, reasoning and tool name. If only the sentinels
differ, they give the offsets, and a part without sentinels in the output was omitted. Sentinels
interfere with a template that strips whitespace or reasoning, so the fallbacks put them around the
stripped text, and then around the text between reasoning tags.
"""

import operator
import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple

from saeml_ingest.inputs.conversation import REASONING_SEGMENT, TOOL_CALL_SEGMENT, MessagePart
from saeml_ingest.model.alignment import Rendering, TextAlignment, build_offset_map

# The sentinels are Unicode noncharacters, which are reserved for a program's internal use.
_MARKED_SPAN = re.compile("\ufde0([0-9]+)\ufde1([^\ufde0]*?)\ufde2")
_ESCAPED_SENTINEL = re.compile(r"\\u(fde[012])")
REASONING_TAG = re.compile(r"</?think>")
# The strategies for placing sentinels, in the order in which they are tried.
_FULL, _STRIP_ASSISTANT, _STRIP_NON_TOOL, _STRIP_ALL, _SPLIT_AT_TAGS = _STRATEGIES = range(5)
_FIRST_STRIPPING = {  # by segment: the first strategy that excludes its outer whitespace
    "assistant": _STRIP_ASSISTANT,
    REASONING_SEGMENT: _STRIP_ASSISTANT,
    "tool": _STRIP_ALL,
}


class _MarkedSpan(NamedTuple):
    part_index: int
    start: int  # in the part's text
    stop: int


class Marking(NamedTuple):
    texts: list[str]  # each part's markable text, with sentinels
    spans: list[_MarkedSpan]  # by the index that the sentinels enclose


def get_markable_text(part: MessagePart) -> str:
    """Return the text that takes sentinels. Arguments take none, since templates inspect them."""
    return part.call["function"]["name"] if part.call else part.inline_text or part.text


def iter_markings(parts: list[MessagePart], trims_content: bool) -> Iterator[Marking]:
    """Yield each distinct placement of sentinels, starting with the one that encloses most."""
    previous_texts = None
    for strategy in _STRATEGIES[_STRIP_NON_TOOL if trims_content else _FULL :]:
        marking = Marking([], [])
        for index, part in enumerate(parts):
            text, marked, cursor = get_markable_text(part), "", 0
            for start, stop in _find_spans(text, part.segment, strategy):
                marked += f"{text[cursor:start]}\ufde0{len(marking.spans)}\ufde1"
                marked += f"{text[start:stop]}\ufde2"
                marking.spans.append(_MarkedSpan(index, start, stop))
                cursor = stop
            marking.texts.append(marked + text[cursor:])
        if marking.texts != previous_texts:
            previous_texts = marking.texts
            yield marking


def _find_spans(text: str, segment: str, strategy: int) -> list[tuple[int, int]]:
    if segment == TOOL_CALL_SEGMENT or strategy < _FIRST_STRIPPING.get(segment, _STRIP_NON_TOOL):
        return [(0, len(text))] if text else []
    spans, start = [], 0
    tags = REASONING_TAG.finditer(text) if strategy == _SPLIT_AT_TAGS else ()
    for stop, next_start in [*(tag.span() for tag in tags), (len(text), 0)]:
        if stripped := (chunk := text[start:stop]).lstrip():
            spans.append((stop - len(stripped), start + len(chunk.rstrip())))
        start = next_start
    return spans


def locate_parts(
    parts: list[MessagePart],
    marking: Marking,
    rendered: str,
    marked_output: str,
    render_other_arguments: Callable[[], str],
) -> tuple[Rendering, set[int]] | None:
    """Return the alignment, and the indices of the rendered parts, or None if sentinels interfered.

    Arguments that the template does not write as JSON are located by a comparison with the result
    of `render_other_arguments`, the marked output with placeholders as arguments.
    """
    fields = _split_output(marked_output)
    markups, span_indices, texts = fields[::3], list(map(int, fields[1::3])), fields[2::3]
    del fields[1::3]
    if "".join(fields) != rendered or max(span_indices, default=-1) >= len(marking.spans):
        return None
    rendering, rendered_indices = Rendering(rendered, [], {}), set[int]()
    offset, other_markups = 0, None
    for index, (span_index, text) in enumerate(zip(span_indices, texts, strict=True)):
        part_index, start, stop = marking.spans[span_index]
        part, markup = parts[part_index], markups[index + 1]
        offset += len(markups[index]) + len(text)  # of `markup`
        if part.call and part_index in rendered_indices:
            continue  # the template repeats the name in the header of the tool's result
        stop = len(part.text) if part.inline_text else stop
        _add_alignment(rendering, offset - len(text), text, part, start, stop)
        if part.call:
            arguments = part.text[stop + 1 :]
            first = markup.find(arguments)
            last = first + len(arguments)
            if first < 0:
                other_markups = other_markups or _split_output(render_other_arguments())[::3]
                is_comparable = len(other_markups) == len(markups)
                other_markup = other_markups[index + 1] if is_comparable else markup
                first, last = _find_difference(markup, other_markup)
            if first < last:
                # A single space is the separator that the stored text has too.
                first, start = (0, stop) if markup[:first] == " " else (first, stop + 1)
                arguments = markup[first:last]
                _add_alignment(rendering, offset + first, arguments, part, start, len(part.text))
            elif part.call["function"]["arguments"]:
                continue
        rendered_indices.add(part_index)
    return rendering, rendered_indices


def _split_output(output: str) -> list[str]:
    """Return template markup, and then (span index, span text, markup) for each marked span."""
    if "\\ufde0" in output:  # a template that escapes non-ASCII characters
        output = _ESCAPED_SENTINEL.sub(lambda match: chr(int(match[1], 16)), output)
    return _MARKED_SPAN.split(output)


def _add_alignment(
    rendering: Rendering, offset: int, rendered: str, part: MessagePart, start: int, stop: int
) -> None:
    """Record that `rendered`, at `offset`, is the template's form of `part.text[start:stop]`."""
    if rendered != (source := part.text[start:stop]):
        rendering.offset_maps[len(rendering.alignments)] = build_offset_map(rendered, source)
    alignment = TextAlignment(offset, offset + len(rendered), part.start + start, part.start + stop)
    rendering.alignments.append(alignment)


def _find_difference(text: str, other: str) -> tuple[int, int]:
    """Return the span of `text` between the prefix and the suffix that it shares with `other`."""
    return _count_shared_characters(text, other), len(text) - _count_shared_characters(
        text[::-1], other[::-1]
    )


def _count_shared_characters(text: str, other: str) -> int:
    """Return the length of the common prefix."""
    return sum(takewhile(bool, map(operator.eq, text, other)))
