"""Matplotlib building blocks for `Result.plot` and the study reports: fonts, facets and charts.

All options are set on a figure's own artists, so the global `rcParams` stay unchanged.
"""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator

from saeml_query.render.tables import escape_controls, truncate_to_width

COLORS = "#0072B2", "#D55E00"  # from the colorblind-safe Okabe-Ito palette
GRAY = "#777777"
MAX_ROWS = 15  # per panel of a dot plot, by default
_MAX_PANELS = 12
_PAGE_WIDTH, _ROW_HEIGHT = 6.75, 0.17  # inches; `_PAGE_WIDTH` fits a two-column paper
_DEFAULT_FONT, _FONT_SIZE = "DejaVu Sans", 8  # the font is bundled with Matplotlib
_BLUES = LinearSegmentedColormap.from_list(
    "white to blue", ["white", "#c6dbef", "#6baed6", "#2171b5", "#08306b"]
)


class PaperFigure(Figure):
    """A figure that embeds TrueType fonts for publication, and displays without pyplot."""

    all_fonts_truetype = True

    def apply_fonts(self) -> None:
        """Disable math parsing and set fallback fonts on all text. Call it after plotting."""
        artists = self.findobj(Text)
        fonts = _find_fonts("".join(artist.get_text() for artist in artists))
        self.all_fonts_truetype = all(path.lower().endswith(".ttf") for path in fonts.values())
        for artist in artists:
            artist.set(parse_math=False, usetex=False, fontfamily=list(fonts), fontsize=_FONT_SIZE)

    def savefig(self, *args: Any, **kwargs: Any) -> None:
        # Font type 42 embeds TrueType outlines. Matplotlib reads this option only from rcParams.
        with matplotlib.rc_context({"pdf.fonttype": 42} if self.all_fonts_truetype else {}):
            super().savefig(*args, **kwargs)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=130)
        return buffer.getvalue()


def _find_fonts(text: str) -> dict[str, str]:
    """Return the paths, by name, of installed fonts that together cover `text`."""
    fonts = {_DEFAULT_FONT: str(font_manager.findfont(_DEFAULT_FONT))}
    missing = set(map(ord, text)) - {ord("\n")} - FT2Font(fonts[_DEFAULT_FONT]).get_charmap().keys()
    candidates = {
        font.name: font.fname
        for font in font_manager.fontManager.ttflist
        if font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
    }
    for name in sorted(candidates, key=lambda name: ("Sans" not in name, len(name), name)):
        if not missing:
            break
        try:
            covered_codes = missing & FT2Font(candidates[name]).get_charmap().keys()
        except OSError:  # Matplotlib's font cache can list an uninstalled font
            continue
        if covered_codes:
            fonts[name], missing = candidates[name], missing - covered_codes
    return fonts


class Marker(NamedTuple):
    """The style of one column in a dot plot."""

    column: str
    label: str | None = None  # in the legend
    color: str = COLORS[0]
    shape: str = "o"


def to_float_array(column: pd.Series) -> np.ndarray:
    return np.asarray(column.to_numpy(float, na_value=np.nan))


def format_label(value: object, max_width: int) -> str:
    return truncate_to_width(escape_controls(str(value)), max_width)


def format_group_key(key: Sequence[Any]) -> str:
    return ", ".join("NULL" if pd.isna(value) is True else format_label(value, 44) for value in key)


def add_panel_grid(
    figure: Figure, titles: Sequence[str], column_count: int, width: float, panel_height: float
) -> list[Axes]:
    """Add a panel for each title, and size the figure to hold them. Sizes are in inches."""
    row_count = math.ceil(len(titles) / column_count)
    figure.set_size_inches(width, row_count * panel_height)
    grid = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(titles))]
    for axes, title in zip(grid, titles, strict=True):
        axes.set_title(title, fontsize=9)
        axes.spines[["top", "right"]].set_visible(False)
    return grid


def add_facets(
    figure: Figure,
    rows: pd.DataFrame,
    keys: list[str],
    get_height: Callable[[pd.DataFrame], float],
    max_columns: int = 3,
) -> list[tuple[Axes, pd.DataFrame]]:
    """Group `rows` by `keys`, and return a titled panel with each group. Heights are in inches."""
    facets = list(rows.groupby(keys, sort=False, dropna=False)) if keys else [((), rows)]
    if len(facets) > _MAX_PANELS:
        figure.suptitle(f"The first {_MAX_PANELS} of {len(facets):,} panels")
        facets = facets[:_MAX_PANELS]
    column_count = 2 if len(facets) == 4 and max_columns == 3 else min(len(facets), max_columns)
    width = 0.65 * _PAGE_WIDTH if column_count == 1 < max_columns else _PAGE_WIDTH
    titles, groups = [format_group_key(key) for key, _ in facets], [group for _, group in facets]
    panel_height = max(map(get_height, groups)) + 0.7  # with a margin for the title and axis label
    grid = add_panel_grid(figure, titles, column_count, width, panel_height)
    figure.set_figheight(figure.get_figheight() + 0.3)
    return list(zip(grid, groups, strict=True))


def add_legend(figure: Figure) -> None:
    """Add one shared legend below the panels."""
    handles: dict[str, Any] = {}
    for axes in figure.axes:
        artists, labels = axes.get_legend_handles_labels()
        handles |= dict(zip(labels, artists, strict=True))
    if handles:
        ncols = min(len(handles), 4 if max(map(len, handles)) < 20 else 2)
        style = {"handletextpad": 0.5, "columnspacing": 1.4, "fontsize": _FONT_SIZE, "ncols": ncols}
        figure.legend(handles.values(), handles, loc="outside lower center", frameon=False, **style)
        figure.set_figheight(figure.get_figheight() + _ROW_HEIGHT * (len(handles) // ncols))


def plot_dots(
    figure: Figure,
    rows: pd.DataFrame,
    keys: list[str],
    format_row: Callable[[dict[str, Any]], str],
    markers: Sequence[Marker],
    xlabel: str,
    ylabel: str = "",
    limit: int = MAX_ROWS,
) -> None:
    """Draw a dot plot of the first `limit` rows of each facet, with any confidence intervals."""
    heads = rows.groupby(keys, sort=False, dropna=False).head(limit) if keys else rows.head(limit)
    labels = pd.Series([format_row(row) for row in heads.to_dict("records")], heads.index)
    max_length = labels.str.len().max()
    max_columns = 1 if max_length > 30 else 2 if max_length > 12 else 3  # long labels need width
    for axes, group in add_facets(
        figure, rows, keys, lambda group: _ROW_HEIGHT * min(len(group), limit), max_columns
    ):
        head = group.head(limit)
        y = np.arange(len(head))
        if "ci_low" in head and head["ci_low"].notna().any():
            bounds = to_float_array(head["ci_low"]), to_float_array(head["ci_high"])
            axes.hlines(y, *bounds, color=markers[0].color, label="95% interval")
        is_significant = np.asarray(head.get("significant", np.ones(len(head))), bool)
        for marker in markers:
            x = to_float_array(head[marker.column])
            style: dict[str, Any] = {"marker": marker.shape, "color": marker.color, "ls": ""}
            style |= {"clip_on": False, "in_layout": False}  # a marker at x=0 overlaps the spine
            style |= {"markersize": 8, "mew": 1.5} if marker.shape == "|" else {"markersize": 4}
            axes.plot(x[is_significant], y[is_significant], label=marker.label, **style)
            if not is_significant.all():
                axes.plot(x[~is_significant], y[~is_significant], fillstyle="none", **style)
        if not is_significant.all():
            axes.plot([], "o", color=GRAY, fillstyle="none", markersize=4, label="not significant")
        axes.set_yticks(y, labels[head.index])
        axes.set(ylim=(len(head) - 0.5, -0.5), ylabel=ylabel, axisbelow=True)
        axes.tick_params(axis="y", length=0, pad=6)
        axes.grid(axis="y", color="#e8e8e8", linewidth=0.6)
        truncation_note = f"\n(first {limit} of {len(group):,})" if len(group) > limit else ""
        axes.set_xlabel(xlabel + truncation_note)
        is_integer = all(pd.api.types.is_integer_dtype(group[marker.column]) for marker in markers)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=is_integer, steps=[1, 2, 5, 10]))
    # All panels share one x range, which includes zero.
    lows, highs = zip(*(axes.dataLim.intervalx for axes in figure.axes), strict=True)
    for axes in figure.axes:
        axes.set_xlim(1.05 * min(0, *lows), 1.05 * max(0, *highs) or 1)


def plot_histogram(axes: Axes, series: dict[str, np.ndarray], bins: np.ndarray, unit: str) -> None:
    """Draw a stacked histogram of counts of `unit`. A series labeled "" has no legend entry."""
    finite_values = [values[np.isfinite(values)] for values in series.values()]
    colors = (COLORS[0], "#bbbbbb")[: len(series)]
    axes.hist(finite_values, list(bins), stacked=True, color=colors, label=list(series))
    axes.set_ylabel(unit)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))


def plot_heatmap(axes: Axes, table: pd.DataFrame, label: str, vmin: float, vmax: float) -> None:
    """Draw `table` with 0 as white. The colormap is diverging if `vmin` is negative."""
    vmax = max(-vmin, vmax) or 1
    cmap, vmin = ("RdBu", -vmax) if vmin < 0 else (_BLUES, 0)
    values = table.to_numpy(float, na_value=np.nan)
    image = axes.imshow(values, cmap, vmin=vmin, vmax=vmax, aspect="auto", interpolation="nearest")
    colorbar = axes.figure.colorbar(image, label=label, aspect=min(4 * len(table), 30), pad=0.02)
    colorbar.outline.set_visible(False)
    axes.spines[:].set(visible=True, color="#cccccc")
    axes.tick_params(length=0)
