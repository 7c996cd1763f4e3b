"""The page of findings that `analyze` and `diff --html` write, and its parts."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from saeml_query.render.token_heatmap import HeatmapPanel, get_template_environment
from saeml_schema.errors import format_count, format_list

_MIN_EXPLAINED_VARIANCE = 0.5
_OVERVIEW_FINDINGS = 3


class FeatureKey(NamedTuple):
    sae: str
    feature: int


class TopToken(NamedTuple):
    """A token, with the rest of the word in which it most often occurs."""

    prefix: str
    token: str
    suffix: str
    is_affix: bool = False  # whether other words have most of its activation

    @property
    def word(self) -> str:
        return f"{self.prefix}{self.token}{self.suffix}"

    @property
    def name(self) -> str:
        """The word, or for an affix, the token with hyphens: "un-" and not "unpleasant"."""
        if self.word.strip() and not any(char.isalnum() or char == "'" for char in self.word):
            return f"'{self.word}'"  # punctuation is unreadable in a comma-separated list
        prefix, suffix = ("-" if text else "" for text in (self.prefix, self.suffix))
        return f"{prefix}{self.token}{suffix}" if self.is_affix else self.word


class FeatureDescription(NamedTuple):
    panel: HeatmapPanel  # the SAE, feature, label, link and example lines
    top_tokens: list[TopToken]  # where the feature peaks, by descending total activation
    near_duplicates: list[FeatureKey]  # weaker features with much the same activations

    @property
    def key(self) -> FeatureKey:
        assert self.panel.feature is not None
        return FeatureKey(self.panel.sae, self.panel.feature)

    @property
    def name(self) -> str:
        """The label, or else the first top tokens."""
        tokens = ", ".join(token.name for token in self.top_tokens[:3])
        return f"“{self.panel.label or tokens}”" if self.panel.label or tokens else self.panel.title


class Effect(NamedTuple):
    key: FeatureKey
    label: str | None
    value: float
    ci_low: float  # the bounds of a 95% interval, which are NaN if there is none
    ci_high: float
    q: float

    @property
    def has_interval(self) -> bool:
        return math.isfinite(self.ci_low) and math.isfinite(self.ci_high)


class Finding(NamedTuple):
    description: FeatureDescription
    effect: Effect
    statement: str  # the effect as a sentence


class FindingGroup(NamedTuple):
    """The features that go with one class, one side, or one direction of a numeric target."""

    title: str
    findings: list[Finding]  # the strongest distinct features
    others: list[Effect]

    @property
    def feature_count(self) -> int:
        return len(self.findings) + len(self.others)

    @property
    def overview(self) -> str:
        names = [finding.description.name for finding in self.findings[:_OVERVIEW_FINDINGS]]
        return f"{format_count(self.feature_count, 'feature')}, led by {'; '.join(names)}"


class ProbeScore(NamedTuple):
    sae: str
    layer: int | None
    k: int
    metric: str
    score: float
    ci_low: float
    ci_high: float
    baseline: float

    @property
    def metric_name(self) -> str:
        return "AUC" if self.metric == "auc" else "R²"

    @property
    def chance(self) -> float:
        return 0.5 if self.metric == "auc" else 0


@dataclass
class FindingsPage:
    title: str
    subtitle: str
    conclusion: str
    summary: list[str]  # paragraphs that follow the conclusion
    groups: list[FindingGroup]
    effect_name: str
    effect_format: str  # a format specification
    caveats: list[str]
    method: list[str]  # paragraphs
    note: str = ""  # follows the summary, in small type
    probe_scores: list[ProbeScore] = field(default_factory=list)

    @property
    def effect_range(self) -> tuple[float, float]:
        """An axis range that holds zero and every interval."""
        effects = [finding.effect for group in self.groups for finding in group.findings]
        bounds = [x for row in effects for x in (row.value, row.ci_low, row.ci_high)]
        bounds = [0, *filter(math.isfinite, bounds)]
        low, high = min(bounds), max(bounds)
        return low, high if high > low else 1

    @property
    def probe_ticks(self) -> list[float]:
        """The probe chart's axis, which holds chance level, every score and every baseline."""
        chance = self.probe_scores[0].chance
        lows = [min(row.ci_low, row.baseline) for row in self.probe_scores]
        highs = [max(row.ci_high, row.baseline) for row in self.probe_scores]
        low, high = max(min(chance, *lows), -1), max(chance + 0.1, *highs)
        step = next(step for step in (0.05, 0.1, 0.25, 0.5) if high - low <= 6 * step)
        return [n * step for n in range(math.floor(low / step), math.ceil(high / step) + 1)]

    def format_effect(self, value: float) -> str:
        return format_number(value, self.effect_format).removesuffix("%")

    def format_interval(self, effect: Effect) -> str:
        bounds = effect.ci_low, effect.ci_high
        return " to ".join(map(self.format_effect, bounds)) if effect.has_interval else ""

    def render(self) -> str:
        return get_template_environment().get_template("findings_page.html").render(page=self)


def format_number(value: float, specification: str = ".2f") -> str:
    """Format with a typographic minus sign."""
    return re.sub("^-", "−", format(value, specification))


def list_sae_caveats(explained_variances: Mapping[str, float | None]) -> list[str]:
    """Return a report's caveats about toy and poorly fitting SAEs. The keys are SAE names."""
    caveats = []
    if toy_saes := [name for name in explained_variances if re.fullmatch(r"toy-\d+", name)]:
        caveats.append(
            f"These SAEs are the demo's toy SAEs: {format_list(toy_saes)}. They were trained in "
            "seconds on a few short texts. Draw no conclusions."
        )
    if poor_saes := [
        name
        for name, fraction in explained_variances.items()
        if fraction is not None and fraction < _MIN_EXPLAINED_VARIANCE
    ]:
        caveats.append(
            f"These SAEs explain under {_MIN_EXPLAINED_VARIANCE:.0%} of the variance of these "
            "texts, so their features omit much of the model's representation: "
            f"{format_list(poor_saes)}."
        )
    return caveats
