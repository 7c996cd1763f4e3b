"""The `shared` measure: features active on both sides of a pair more often than by chance."""

from functools import partial

import numpy as np

from saeml_query.arguments import (
    Names,
)
from saeml_query.engine import statistics
from saeml_query.engine.comparison import stratified
from saeml_query.engine.comparison.observations import select_independent_pairs
from saeml_query.engine.comparison.samples import assign_strata
from saeml_query.engine.comparison.sums import PairCounts, scan_sums
from saeml_query.engine.pooling import SentencePooler
from saeml_query.engine.query_context import Columns, load_sql_templates
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.measures.significance.pair_samples import create_pair_loader
from saeml_query.measures.significance.request import TestRequest
from saeml_query.render.result import Result
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)


def compute_shared(
    selection: Selection, left: str, right: str, on: Names, request: TestRequest
) -> Result:
    load_pairs, options = create_pair_loader(selection, left, right, on, request), request.options

    def build_sql(sae: Sae) -> str | None:
        if not (samples := load_pairs(sae)):
            return None
        id_columns = [sample.observation_ids for sample in samples]
        if samples[0].cluster_ids is not None:
            id_columns.append(samples[0].cluster_ids)
        is_tested = select_independent_pairs(*id_columns)
        lengths = np.sqrt(samples[0].lengths * samples[1].lengths) * (not options.ignore_length)
        cells = 2 * assign_strata(lengths, int(is_tested.sum()), sae.width) + is_tested
        sizes = np.bincount(cells, minlength=cells.max() // 2 * 2 + 2).reshape(-1, 2)
        counts, ids = PairCounts(cells, sizes.size, sae.width), [s.sentence_ids for s in samples]
        pooler = SentencePooler(
            selection, sae, options.pool, options.threshold, 2 * len(cells), False
        )
        scan_sums([pooler, pooler], np.array(ids), None, [counts])
        columns = _test_shared(counts.sums.reshape(len(sizes), 2, 3, -1), sizes)
        return request.build_sql(selection, partial(format_sql, "shared"), columns)

    return build_result(selection, build_sql, "p, phi DESC, feature")


def _test_shared(counts: np.ndarray, sizes: np.ndarray) -> Columns:
    """The axes of `counts` are stratum, untested or tested, (left, right, both) and feature."""
    totals = counts.sum(axis=(0, 1))
    features = np.flatnonzero(totals[0] * totals[1])
    counts, tested_count = counts[..., features], int(sizes[:, 1].sum())
    left, right, both = counts[:, 1].astype(np.int64).swapaxes(0, 1)
    if tested_count < 2:
        p = np.full(len(features), np.nan)
    elif len(sizes) == 1:
        p = statistics.run_hypergeometric_test(both[0], left[0], right[0], tested_count)
    else:
        p = stratified.run_stratified_overlap_test(both.sum(axis=0), left, right, sizes[:, 1])
    return {
        "feature": features.astype(np.int32),
        **dict(zip(["n_left", "n_right", "n_both"], totals[:, features], strict=True)),
        "expected": 1 / sizes.sum(axis=1) @ counts[:, :, :2].sum(axis=1).prod(axis=1),
        "n_pairs": np.full(len(features), sizes.sum()),
        "distinct": np.full(len(features), tested_count),
        "p": p,
        "q": statistics.adjust_benjamini_hochberg(p),
    }
