"""Discovers features on one half of the sentences, and confirms them on the other half.

Discovery only proposes candidates, so its false discovery rate is lenient. The error rate is
controlled by the confirmation alone, over the candidates of all SAEs and classes together.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from saeml_query.arguments import Names, TargetType, check_number
from saeml_query.engine.comparison.differences import RATE_SUFFIX, compare_groups
from saeml_query.engine.comparison.partial_correlations import correlate_features
from saeml_query.engine.comparison.samples import Sample, SampleLoader
from saeml_query.engine.comparison.splits import MIN_CLASS_UNITS, Split, split_sample
from saeml_query.engine.comparison.targets import Target, check_covariates, load_target
from saeml_query.engine.result_builder import build_not_ingested_error
from saeml_query.engine.selection import Selection
from saeml_query.engine.statistics import adjust_benjamini_hochberg
from saeml_query.measures.probe import DEFAULT_FEATURE_COUNTS, run_probes
from saeml_query.render.result import Result
from saeml_schema.errors import DamagedStoreError, SaedbError, warn
from saeml_schema.format.manifest_schema import Sae

DISCOVERY_FDR = 0.2
DISCOVERY_HALF, HELD_OUT_HALF = 0, 1
_EFFECT_COLUMNS = {
    "categorical": ["adjusted_difference", "adjusted_ci_low", "adjusted_ci_high"],
    "numeric": ["r", "ci_low", "ci_high"],
}
_TABLE_SQL = """SELECT sae::VARCHAR AS sae, layer::INTEGER AS layer, "group"::VARCHAR AS "group",
    feature::INTEGER AS feature, effect, ci_low, ci_high, q, confirmed
FROM rows"""


@dataclass(frozen=True)
class Confirmation:
    target: Target
    covariates: list[str]
    clusters: list[str]
    fdr: float
    seed: int
    loader: SampleLoader
    splits: dict[str, Split]  # by SAE
    # A row per candidate, by descending `discovery_bound`. The other columns are held-out.
    candidates: pd.DataFrame

    @property
    def confirmed(self) -> pd.DataFrame:
        return self.candidates[self.candidates["confirmed"]]

    def list_confirmed_features(self) -> dict[str, list[int]]:
        by_sae = self.confirmed.groupby("sae")["feature"]
        return {str(sae): sorted(set(features)) for sae, features in by_sae}

    def list_unmatched_classes(self) -> list[str]:
        """Return the classes with a finding whose lengths do not overlap with the others'."""
        is_unmatched = self.confirmed["test"].map(lambda name: name.endswith(RATE_SUFFIX))
        return sorted(set(self.confirmed["group"][is_unmatched.astype(bool)]))

    def fit_probes(self) -> Result | None:
        """Return the rows of `probe` with its defaults, or warn if there is too little data."""
        arguments = self.target, self.loader, DEFAULT_FEATURE_COUNTS
        try:
            return run_probes(*arguments, pool="any", threshold=0.0, seed=self.seed)
        except DamagedStoreError:
            raise
        except SaedbError as error:
            warn(f"The probe was not fitted. {error}")
            return None

    def build_table(self) -> Result:
        rows = self.candidates.assign(size=self.candidates["effect"].abs())
        order = ["confirmed", "group_id", "size"]
        return Result.of(rows.sort_values(order, ascending=[False, True, False]), _TABLE_SQL)


def confirm_features(
    selection: Selection,
    column: str,
    *,
    target_type: TargetType | None,
    covariate: Names,
    cluster: Names,
    fdr: float,
    seed: int,
) -> Confirmation:
    check_number("fdr", fdr, max_value=1)
    check_number("seed", seed, integer=True)
    target = load_target(selection, column, target_type, min_class_size=MIN_CLASS_UNITS)
    check_covariates(selection, covariate, [target.column])
    loader = SampleLoader(
        selection, target.sentence_ids, target.values, covariate=covariate, cluster=cluster
    )
    saes = [sae for sae in selection.saes if selection.is_ingested(sae, target.sentence_ids).any()]
    if not saes:
        raise build_not_ingested_error(selection)
    splits = {
        sae.name: split_sample(loader.load(sae), target, fold_count=2, seed=int(seed))
        for sae in saes
    }
    tables = [_find_candidates(selection, sae, target, splits[sae.name], fdr) for sae in saes]
    rows = pd.concat(tables).sort_values("discovery_bound", ascending=False, kind="stable")
    # A candidate with the opposite sign, or one that could not be tested again, has failed.
    has_same_sign = rows["effect"] * rows["discovery_effect"] > 0
    rows["q"] = adjust_benjamini_hochberg(rows["p"].where(has_same_sign).fillna(1).to_numpy(float))
    rows["confirmed"] = has_same_sign & (rows["q"] <= fdr)
    covariates, clusters = map(selection.resolve_columns, (covariate, cluster))
    return Confirmation(target, covariates, clusters, fdr, seed, loader, splits, rows)


def _find_candidates(
    selection: Selection, sae: Sae, target: Target, split: Split, fdr: float
) -> pd.DataFrame:
    """Return the candidates of the discovery half, with their results on the held-out half."""
    discovery, held_out = (
        _run_tests(selection, sae, target, split.sample.take(split.folds == half))
        for half in (DISCOVERY_HALF, HELD_OUT_HALF)
    )
    q = adjust_benjamini_hochberg(discovery["p"].to_numpy(float))
    candidates = discovery[q <= max(DISCOVERY_FDR, fdr)]
    if target.target_type == "categorical":  # being rare in a class is being common in another
        candidates = candidates[candidates["effect"] > 0]
    candidates = candidates[["group_id", "feature"]].assign(
        discovery_effect=candidates["effect"],
        discovery_bound=np.maximum(candidates["ci_low"], -candidates["ci_high"]),
    )
    rows = candidates.merge(held_out, "left", ["group_id", "feature"])
    names = rows["group_id"].map(dict(enumerate(target.class_names)))
    return rows.assign(sae=sae.name, layer=sae.layer, group=names)


def _run_tests(selection: Selection, sae: Sae, target: Target, sample: Sample) -> pd.DataFrame:
    if target.target_type == "numeric":
        rows = pd.DataFrame(correlate_features(selection, sae, sample)).assign(group_id=0, test="")
    else:
        tables = compare_groups(selection, sae, sample, np.unique(sample.values).tolist())
        frames = list(map(pd.DataFrame, tables))  # none if this half has only one class
        names = ["group_id", "feature", "p", "test", *_EFFECT_COLUMNS["categorical"]]
        rows = pd.concat(frames or [pd.DataFrame(np.empty((0, len(names)), int), columns=names)])
    effect, low, high = (rows[name] for name in _EFFECT_COLUMNS[target.target_type])
    return rows.assign(effect=effect, ci_low=low, ci_high=high)
