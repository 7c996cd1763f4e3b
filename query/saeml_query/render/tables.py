"""Formats rows as terminal text or as HTML, escaping user text in both."""

import html
import re
import shlex
from collections.abc import Iterable
from decimal import Decimal
from typing import Any, NamedTuple

from saeml_schema.errors import format_count

_CONTROL_CHARACTERS = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MIN_TRUNCATED_WIDTH = 24  # terminal columns
_COLUMN_GAP = "  "
NO_ROWS_MESSAGE = "No rows."


def escape_controls(text: str) -> str:
    """Replace control characters, which a terminal would interpret, with backslash escapes."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def escape_controls_multiline(text: object) -> str:
    return "\n".join(map(escape_controls, str(text).split("\n")))


def format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
    return "NULL" if value is None else escape_controls(str(value))


def format_shell_command(arguments: Iterable[str]) -> str:
    """Quote like `shlex.join`, but prefer double quotes around SQL that has single quotes."""
    return " ".join(
        f'"{word}"' if "'" in word and not set(word) & set('"$`\\!') else shlex.quote(word)
        for word in arguments
    )


def _measure_width(text: str) -> int:
    if text.isascii():
        return len(text)
    from wcwidth import wcswidth

    return max(int(wcswidth(text)), 0)


def truncate_to_width(text: str, max_width: int) -> str:
    """Fit the text into `max_width` terminal columns. Truncated text ends in an ellipsis."""
    if _measure_width(text) <= max_width:
        return text
    text = text[: 4 * max_width]  # bounds the loop, with a margin for zero-width marks
    while _measure_width(text) >= max_width:
        text = text[:-1]
    return f"{text}…"


def _pad_cell(text: str, width: int, is_numeric: bool) -> str:
    text = truncate_to_width(text, width)
    padding = " " * (width - _measure_width(text))
    return padding + text if is_numeric else text + padding


class Table(NamedTuple):
    columns: list[str]
    rows: list[tuple[Any, ...]]
    is_truncated: bool = False
    empty_message: str = NO_ROWS_MESSAGE

    def text(self, max_width: int | None = None, hint: str = "") -> str:
        """Render as text, within `max_width` columns. `hint` follows the notice of omitted rows."""
        cells = [list(map(format_value, row)) for row in [tuple(self.columns), *self.rows]]
        widths = [max(map(_measure_width, column)) for column in zip(*cells, strict=True)]
        if max_width:
            available = max_width - len(_COLUMN_GAP) * len(widths)
            cap = max(available, _MIN_TRUNCATED_WIDTH)
            while cap > _MIN_TRUNCATED_WIDTH and sum(min(w, cap) for w in widths) > available:
                cap -= 1
            widths = [min(width, cap) for width in widths]
        is_numeric = [
            any(isinstance(row[index], int | float | Decimal) for row in self.rows)
            for index in range(len(widths))
        ]
        cells.insert(1, ["─" * width for width in widths])
        lines = [_COLUMN_GAP.join(map(_pad_cell, row, widths, is_numeric)) for row in cells]
        return "\n".join([*map(str.rstrip, lines), *self._format_footer(hint)])

    def html(self) -> str:
        def render_row(tag: str, row: Iterable[object]) -> str:
            texts = (html.escape(format_value(value)) for value in row)
            return "<tr>" + "".join(f'<{tag} dir="auto">{text}</{tag}>' for text in texts) + "</tr>"

        body = "".join(render_row("td", row) for row in self.rows)
        footer = "".join(f"<p>{line}</p>" for line in self._format_footer(""))
        # These classes stop a notebook's MathJax from parsing dollar signs.
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><thead>{render_row("th", self.columns)}'
            f"</thead><tbody>{body}</tbody></table>{footer}"
        )

    def _format_footer(self, hint: str) -> list[str]:
        if self.is_truncated:
            subject = format_count(len(self.rows), "row is", "rows are")
            return [f"Only the first {subject} shown.{hint}"]
        return [] if self.rows else [self.empty_message]
