"""Figure utilities for reports: panel grids, grouped bar charts and non-overlapping labels."""

from collections.abc import Callable, Mapping, Sequence
from textwrap import fill

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from saeml_query.render.charts import add_legend, add_panel_grid

_BAR_GROUP_WIDTH = 0.8  # fraction of the distance between ticks
# Candidate offsets of a label from its data point, in typographic points, nearest first.
_NEAREST_OFFSETS = (8, 5), (-8, 5), (8, -6), (-8, -6), (0, 8), (0, -9)
_LABEL_OFFSETS = [(x * factor, y * factor) for factor in (1, 2, 3) for x, y in _NEAREST_OFFSETS]


def create_panel_figure(titles: Sequence[object], height: float = 2.8) -> tuple[Figure, list[Axes]]:
    """Create a figure with a panel per title, three per row. `height` is in inches."""
    figure, column_count = Figure(layout="constrained"), min(len(titles), 3)
    headings = ["\n".join(fill(line, 44) for line in str(title).split("\n")) for title in titles]
    width = max(3.3 * column_count, 5.5) + 1.5
    return figure, add_panel_grid(figure, headings, column_count, width, height)


def draw_bar_panels(
    tables: Mapping[str, pd.DataFrame], get_color: Callable[[str], str], **axes_properties: object
) -> Figure:
    """Draw a grouped bar chart for each table, titled by its key, with one shared legend."""
    figure, grid = create_panel_figure(list(tables))
    for axes, table in zip(grid, tables.values(), strict=True):
        bar_width, positions = _BAR_GROUP_WIDTH / len(table.columns), np.arange(len(table))
        for index, (name, values) in enumerate(table.items()):
            centers = positions - _BAR_GROUP_WIDTH / 2 + bar_width * (index + 0.5)
            axes.bar(centers, values, bar_width, label=str(name), color=get_color(str(name)))
        labels = [str(label) for label in table.index]
        if sum(map(len, labels)) > 30:  # more characters would overlap
            axes.set_xticks(positions, labels, rotation=30, ha="right")
        else:
            axes.set_xticks(positions, labels)
        axes.set(**axes_properties)
    add_legend(figure)
    return figure


def label_points(axes: Axes, names: Sequence[str], points: np.ndarray) -> None:
    """Annotate each point at the first offset without overlap. Call it after all other plotting."""
    assert isinstance(axes.figure, Figure)
    axes.figure.draw_without_rendering()
    occupied = [Bbox([point - 4, point + 4]) for point in axes.transData.transform(points)]
    for name, point in zip(names, points, strict=True):
        label = axes.annotate(name, point, _LABEL_OFFSETS[0], textcoords="offset points")
        label.set(ha="center", va="center", fontsize=7, in_layout=False)
        for offset in _LABEL_OFFSETS:
            label.set_position(offset)
            if not (box := label.get_window_extent()).count_overlaps(occupied):
                break
        occupied.append(box)
