"""Token heatmaps: text highlighted by activation value, for a terminal, a notebook or a page."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from saeml_query.render.tables import Table, escape_controls, format_value
from saeml_schema.errors import format_count
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT

if TYPE_CHECKING:
    from jinja2 import Environment

# Background colors of the ANSI 256-color palette, by increasing magnitude.
_POSITIVE_COLORS, _NEGATIVE_COLORS = (230, 223, 216, 209, 202), (195, 153, 117, 75, 33)


class TokenActivation(NamedTuple):
    position: int
    token: str
    segment: str
    start: int  # `start` and `stop` are character offsets in the sentence
    stop: int
    value: float


class TextRun(NamedTuple):
    """Consecutive grapheme clusters, with the fields of their largest-magnitude token."""

    text: str
    value: float
    segment: str
    position: int | None = None


class HeatmapLine(NamedTuple):
    caption: str
    runs: list[TextRun]

    @property
    def direction(self) -> str:
        return detect_direction("".join(run.text for run in self.runs))

    def group_by_segment(self) -> list[tuple[str, list[TextRun]]]:
        return [(name, list(runs)) for name, runs in groupby(self.runs, lambda run: run.segment)]


class FeatureProfile(NamedTuple):
    """The contents of a feature's dashboard, apart from its max-activating examples."""

    statistics: Table
    histogram: list[int]  # token count per bin
    extent: tuple[float, float]  # the histogram's value range
    splits: dict[str, Table]  # statistics per group, by the grouping column's name
    lens: list[Table]  # logit lens effects and nearest neighbours, if stored


@dataclass
class HeatmapPanel:
    """One feature's activations on some sentences."""

    sae: str
    feature: int | None
    label: str | None
    link: str | None  # Neuronpedia URL
    lines: list[HeatmapLine] = field(default_factory=list)
    profile: Callable[[], FeatureProfile] | None = None  # lazy, because it scans the index

    @property
    def scale(self) -> float:
        """The largest magnitude, which gets the darkest color; 1 if no token is active."""
        return max((abs(run.value) for line in self.lines for run in line.runs), default=0) or 1

    @property
    def title(self) -> str:
        if self.feature is None:
            return f"No feature of {self.sae} fires"
        return f"Feature {self.feature} of {self.sae}"


class TokenHeatmap(NamedTuple):
    panels: list[HeatmapPanel]
    side_by_side: bool = False
    profiles_in_notebook: bool = True

    def render_terminal(self, colour: bool) -> str:
        """Render as text. Without `colour`, each active token is followed by `[value]`."""
        blocks = []
        for panel in self.panels:
            heading = "  ".join(filter(None, (panel.title, panel.label, panel.link)))
            scale = panel.scale
            body = "\n".join(_render_terminal_line(line, scale, colour) for line in panel.lines)
            body = body or "It fires on none of the selected tokens."
            blocks.append(f"{escape_controls(heading)}\n{body}")
        return "\n\n".join(blocks)

    def render_fragment(self) -> str:
        template = get_template_environment().get_template("heatmap.html")
        return template.render(heatmap=self, with_profiles=self.profiles_in_notebook, with_css=True)

    def render_page(self) -> str:
        template = get_template_environment().get_template("heatmap_page.html")
        return template.render(heatmap=self, with_profiles=True, with_css=False)


def _render_terminal_line(line: HeatmapLine, scale: float, use_color: bool) -> str:
    output = f"{escape_controls(line.caption)}  "
    delimiter = "\x1b[2m{}\x1b[0m" if use_color else "{}"  # dim text
    for segment, runs in line.group_by_segment():
        if segment != DEFAULT_SEGMENT:
            output += delimiter.format(f"‹{escape_controls(segment)}:")
        for run in runs:
            text = escape_controls(run.text)
            if run.value and use_color:
                colors = _POSITIVE_COLORS if run.value > 0 else _NEGATIVE_COLORS
                background = colors[min(int(abs(run.value) / scale * len(colors)), len(colors) - 1)]
                output += f"\x1b[38;5;16;48;5;{background}m{text}\x1b[0m"  # with black text
            else:
                output += f"{text}[{run.value:.3g}]" if run.value else text
        if segment != DEFAULT_SEGMENT:
            output += delimiter.format("›")
    return output


@cache
def get_template_environment(*directories: Path) -> "Environment":
    """Return a Jinja environment that searches `directories`, and then the shared templates."""
    from jinja2 import Environment, FileSystemLoader, StrictUndefined

    environment = Environment(
        loader=FileSystemLoader([*directories, Path(__file__).parent / "templates"]),
        auto_reload=False,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(format_value=format_value, format_count=format_count)
    return environment


def detect_direction(text: str) -> str:
    """Return "rtl" if over a third of the letters are RTL: Arabic prompts may start in English."""
    counts = Counter(map(unicodedata.bidirectional, text))
    return "rtl" if 2 * (counts["R"] + counts["AL"]) > counts["L"] else "ltr"


def split_into_runs(
    text: str, tokens: Iterable[TokenActivation], start: int, stop: int
) -> list[TextRun]:
    """Split `text[start:stop]` into runs, assigning characters to their largest-magnitude token.

    Runs hold source text rather than token strings, because a byte-level token can be part of a
    character. Zero-width special tokens become runs of their own. So does a blank token
    whose offsets are those of the next token's character, as SentencePiece gives for Chinese.
    """
    owners: list[TokenActivation | None] = [None] * (stop - start)  # per character
    inserted_runs: dict[int, list[TextRun]] = {}  # by character offset
    for token, following in pairwise([*tokens, None]):
        assert token
        if token.segment == SPECIAL_SEGMENT and token.start == token.stop:
            run = TextRun(token.token, token.value, SPECIAL_SEGMENT, token.position)
            inserted_runs.setdefault(token.start, []).append(run)
        elif following and _is_overlapping_blank(text, token, following):
            run = TextRun("␣" if token.value else "", token.value, token.segment, token.position)
            inserted_runs.setdefault(token.start, []).append(run)
            continue
        for index in range(max(token.start, start) - start, min(token.stop, stop) - start):
            if (owner := owners[index]) is None or abs(token.value) > abs(owner.value):
                owners[index] = token
    # A grapheme cluster has one owner: a detached combining mark renders on a dotted circle.
    boundaries = [i for i in range(1, len(owners)) if not _is_grapheme_extender(text, start + i)]
    for left, right in pairwise([0, *boundaries, len(owners)]):
        if right - left > 1 and (candidates := list(filter(None, owners[left:right]))):
            owner = max(candidates, key=lambda token: abs(token.value))
            owners[left:right] = [owner] * (right - left)
    runs, offset = [], start
    for owner, characters in groupby(owners):
        runs += inserted_runs.pop(offset, [])
        run_text = text[offset : offset + len(list(characters))]
        fields = (owner.value, owner.segment, owner.position) if owner else (0, "", None)
        runs.append(TextRun(run_text, *fields))
        offset += len(run_text)
    runs += [run for trailing_runs in inserted_runs.values() for run in trailing_runs]
    # Whitespace that no token covers takes the adjacent runs' segment, if they share a segment.
    for index, run in enumerate(runs):
        if not run.segment:
            segments = {other.segment for other in runs[max(index - 1, 0) : index + 2]} - {""}
            segment = segments.pop() if len(segments) == 1 else DEFAULT_SEGMENT
            runs[index] = run._replace(segment=segment)
    return runs


def _is_overlapping_blank(text: str, token: TokenActivation, following: TokenActivation) -> bool:
    is_overlapping = following.start == token.start and bool(following.token.strip())
    return (
        is_overlapping and not token.token.strip() and bool(text[token.start : token.stop].strip())
    )


def _is_grapheme_extender(text: str, index: int) -> bool:
    """Return whether `text[index]` is in the same grapheme cluster as the previous character."""
    return text[index] > "\x7f" and (
        unicodedata.category(text[index]) in ("Mn", "Mc", "Me", "Sk")
        or "\u200d" in text[index - 1 : index + 1]  # a zero-width joiner
        or unicodedata.combining(text[index - 1]) == 9  # the combining class of a virama
    )


def extract_context_runs(
    text: str, tokens: list[TokenActivation], position: int, context_chars: int
) -> list[TextRun]:
    """Return the runs within `context_chars` of the token at `position`, with any ellipses."""
    center = next(token for token in tokens if token.position == position)
    min_start, max_stop = center.start - context_chars, center.stop + context_chars
    window = [token for token in tokens if min_start <= token.start and token.stop <= max_stop]
    start = window[0].start if window[0] != tokens[0] else 0
    stop = window[-1].stop if window[-1] != tokens[-1] else len(text)
    ellipsis = TextRun("…", 0, DEFAULT_SEGMENT)
    prefix, suffix = [ellipsis] if start > 0 else [], [ellipsis] if stop < len(text) else []
    return prefix + split_into_runs(text, window, start, stop) + suffix
