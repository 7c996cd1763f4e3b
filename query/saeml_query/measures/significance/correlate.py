"""The `correlate` measure: features whose pooled values correlate with a numeric column."""

from functools import partial

import numpy as np

from saeml_query.engine.comparison.partial_correlations import correlate_features
from saeml_query.engine.comparison.targets import (
    Target,
    check_covariates,
    load_target,
)
from saeml_query.engine.query_context import load_sql_templates
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.measures.significance.request import TestRequest
from saeml_query.render.result import Result
from saeml_schema.errors import warn
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)


def compute_correlations(selection: Selection, target: str, request: TestRequest) -> Result:
    column = load_target(selection, target, "numeric")
    check_covariates(selection, request.covariate, [column.column])
    loader = request.create_loader(selection, column.sentence_ids, column.values)
    _warn_of_outliers(column)

    def build_sql(sae: Sae) -> str | None:
        if not len((sample := loader.load(sae, request.pool)).sentence_ids):
            return None
        columns = correlate_features(
            selection, sae, sample, pool=request.pool, threshold=request.threshold
        )
        if len(columns["p"]) and np.isnan(columns["p"]).all():
            warn(
                f"No feature of {sae.name} was tested: there are too few distinct sentences or "
                f"clusters, or length and the covariates determine {column.column}."
            )
        return request.build_sql(selection, partial(format_sql, "correlate"), columns)

    return build_result(selection, build_sql, "p, abs(r) DESC, feature")


def _warn_of_outliers(target: Target) -> None:
    values = target.values / np.abs(target.values).max()
    squares, count = np.sort((values - values.mean()) ** 2), len(values) // 100
    if count and squares[-count:].sum() > squares.sum() / 2:
        warn(
            f"1% of the sentences have over half of the variance of {target.column}, so the tests "
            "have little power. Annotate its logarithm or its rank, and use that as the target."
        )
