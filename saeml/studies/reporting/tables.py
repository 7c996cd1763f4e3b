"""Format a report's numbers and tables with fixed decimals, for HTML and LaTeX."""

import re
from dataclasses import dataclass
from textwrap import TextWrapper
from typing import Any, NamedTuple

import pandas as pd

from saeml_query.render.tables import escape_controls

_MAX_HTML_ROWS, _MAX_LATEX_ROWS = 60, 500
_MAX_HEADER_WIDTH = 12  # characters; longer LaTeX headers wrap, so that the table fits a page
_P_VALUE_COLUMN = re.compile(r"[pq](_accuracy|_kl)?")
_PARAMETER_COLUMNS = {"threshold", "max_density", "alpha", "ratio_above"}  # no fixed decimals
_LATEX_ESCAPES = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after `\\`, LaTeX parses a bracket or an asterisk as an argument
    "*": "{*}",
    "α": r"$\alpha$",
    "×": r"$\times$",
    "−": "$-$",
    "–": "--",
}


class FormattedTable(NamedTuple):
    columns: list[str]
    rows: list[list[str]]  # a cell's lines after the first use a smaller font
    is_numeric: list[bool]  # per column
    is_truncated: bool


@dataclass(frozen=True)
class FormattedCell:
    """A preformatted numeric cell, such as a mean with its interval on a second line."""

    text: str


def format_fixed(value: float, decimals: int = 3) -> str:
    return f"{value:z.{decimals}f}".replace("-", "−")


def format_interval(low: float, high: float, decimals: int = 3) -> str:
    if pd.isna(low):
        return "too few observations for an interval"
    return f"95% interval {format_fixed(low, decimals)} to {format_fixed(high, decimals)}"


def format_p_value(p: float) -> str:
    return "no p" if pd.isna(p) else "p < 0.001" if p < 0.001 else f"p = {p:.3f}"


def format_table(table: pd.DataFrame, max_rows: int = _MAX_HTML_ROWS) -> FormattedTable:
    default_decimals = 4 if "kl" in table else 3  # intervention effects need a fourth decimal
    columns, is_numeric = [], []
    for name, values in table.head(max_rows).items():
        is_large = pd.api.types.is_float_dtype(values) and (values.abs() >= 100).any()
        decimals = 1 if is_large else default_decimals
        columns.append([_format_cell(str(name), cell, decimals) for cell in values.astype(object)])
        is_preformatted = any(isinstance(value, FormattedCell) for value in values)
        is_numeric.append(pd.api.types.is_numeric_dtype(values) or is_preformatted)
    headers = [escape_controls(str(name)).replace("_", " ") for name in table.columns]
    rows = list(map(list, zip(*columns, strict=True)))
    return FormattedTable(headers, rows, is_numeric, len(table) > max_rows)


def _format_cell(column: str, value: Any, decimals: int) -> str:
    if isinstance(value, FormattedCell):
        return value.text
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if not isinstance(value, float):
        return escape_controls(str(value))
    if _P_VALUE_COLUMN.fullmatch(column):
        return "<0.001" if value < 0.001 else format_fixed(value)
    return f"{value:g}" if column in _PARAMETER_COLUMNS else format_fixed(value, decimals)


def render_latex(table: pd.DataFrame) -> str:
    """Return a `tabular` environment for \\input. It requires the booktabs package."""

    def render_cell(text: str, extra_line_style: str = r"\scriptsize ") -> str:
        first, *rest = text.translate(str.maketrans(_LATEX_ESCAPES)).split("\n")
        lines = [first, *(f"{{{extra_line_style}{line}}}" for line in rest)]
        return r"\shortstack[r]{" + r"\\".join(lines) + "}" if rest else first

    columns, rows, is_numeric, is_truncated = format_table(table, _MAX_LATEX_ROWS)
    # Fold each pair of ci_low and ci_high columns into a second line of the preceding column.
    for index in reversed(range(1, len(columns) - 1)):
        if columns[index].endswith("ci low"):
            for row in rows:
                if row[index]:
                    row[index - 1] += f"\n[{row[index]}, {row[index + 1]}]"
                del row[index : index + 2]
            del columns[index : index + 2], is_numeric[index : index + 2]
    wrapper = TextWrapper(_MAX_HEADER_WIDTH, break_long_words=False, break_on_hyphens=False)
    headers = [render_cell(wrapper.fill(name), extra_line_style="") for name in columns]
    alignments = "".join("r" if is_number else "l" for is_number in is_numeric)
    lines = [f"% First {_MAX_LATEX_ROWS} rows only. The CSV has all rows."] if is_truncated else []
    lines += [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", " & ".join(headers) + r" \\"]
    lines += [r"\midrule", *(" & ".join(map(render_cell, row)) + r" \\" for row in rows)]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
