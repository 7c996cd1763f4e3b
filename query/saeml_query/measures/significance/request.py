"""The options that `diff`, `shared` and `correlate` have in common."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from saeml_query.arguments import (
    Names,
    Pool,
    check_number,
)
from saeml_query.engine.comparison.differences import (
    TestOptions,
)
from saeml_query.engine.comparison.samples import SampleLoader
from saeml_query.engine.query_context import Columns
from saeml_query.engine.selection import Selection
from saeml_schema.database import quote_literal


@dataclass(frozen=True, kw_only=True)
class TestRequest:
    pool: Pool
    threshold: float
    ignore_length: bool = False
    covariate: Names = None
    cluster: Names
    fdr: float
    significant: bool

    def __post_init__(self) -> None:
        check_number("fdr", self.fdr, max_value=1)

    @property
    def options(self) -> TestOptions:
        return TestOptions(self.pool, self.threshold, self.ignore_length)

    def create_loader(
        self, selection: Selection, ids: np.ndarray, values: np.ndarray | None = None
    ) -> SampleLoader:
        values = np.zeros(len(ids)) if values is None else values
        return SampleLoader(selection, ids, values, covariate=self.covariate, cluster=self.cluster)

    def build_sql(
        self, selection: Selection, template: Callable[..., str], columns: Columns
    ) -> str:
        """Register `columns` as the table `tests`, and return the query that reads it."""
        tests = selection.context.register_arrays("tests", columns, "estimates and p-values")
        fdr, condition = (
            quote_literal(float(self.fdr)),
            "significant" if self.significant else "true",
        )
        return template(tests=tests, fdr=fdr, condition=condition)
