"""Tests every feature of one SAE against a numeric target, given length and the covariates."""

import numpy as np

from saeml_query.arguments import Pool
from saeml_query.engine import statistics
from saeml_query.engine.comparison.regression import Regression
from saeml_query.engine.comparison.samples import Sample
from saeml_query.engine.comparison.sums import (
    CellCounts,
    scan_sums,
)
from saeml_query.engine.pooling import SentencePooler
from saeml_query.engine.query_context import Columns
from saeml_query.engine.selection import Selection
from saeml_schema.format.manifest_schema import Sae


def correlate_features(
    selection: Selection,
    sae: Sae,
    sample: Sample,
    *,
    pool: Pool = "any",
    threshold: float = 0.0,
) -> Columns:
    """Return each active feature's partial correlation with `sample.values`."""
    sample = sample.take(sample.mark_representatives())
    row_count, controls = len(sample.values), sample.build_controls()
    # Scaling changes no correlation, and keeps the squares of extreme targets finite.
    target = sample.values / (np.abs(sample.values).max(initial=0) or 1.0)
    arrays = np.ones(row_count, bool), target, controls, sample.cluster_ids
    model = Regression(*arrays, width=sae.width, uses_values=True)
    counts = CellCounts(np.zeros(row_count, int), 1, sae.width)
    pooler = SentencePooler(selection, sae, pool, threshold, row_count)
    scan_sums(
        [pooler], sample.sentence_ids[None], sample.cluster_ids, [counts, *model.accumulators]
    )
    features, estimates = np.flatnonzero(counts.sums[0]), model.estimate()
    r, p = estimates.correlation[features], estimates.p[features]
    margin = (statistics.estimate_t_quantile(estimates.dof) * estimates.correlation_error)[features]
    center = np.arctanh(r * (1 - 1e-15))
    return {
        "feature": features.astype(np.int32),
        "r": r,
        "ci_low": np.tanh(center - margin),
        "ci_high": np.tanh(center + margin),
        "p": p,
        "q": statistics.adjust_benjamini_hochberg(p),
        "n_active": counts.sums[0, features].astype(np.int64),
        "distinct": np.full(len(features), row_count),
    }
