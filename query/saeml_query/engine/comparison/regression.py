"""Regresses every feature on a target and controls, from sums that one scan accumulates.

The target is first residualised on the controls, to `a`. A feature `y` then has the score `a @ y`
and the coefficient `a @ y / a @ a`. Each variance is a quadratic form in the feature's residuals,
which `_ResidualSums` evaluates without storing `y`.

Features are sparse and skewed, so in the far tail, where the false discovery rate is decided, a
t-test rejects much too often. `score_p` guards against that. It takes the larger of two variances
under the null hypothesis: that of permuting the target, which holds where a feature is absent from
a small group, and that of flipping the residuals' signs, by which `m` sentences or clusters give at
most z = sqrt(m), however extreme their values are.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from saeml_query.engine import statistics
from saeml_query.engine.comparison.sums import Accumulator, PooledBlock
from saeml_query.engine.kernels import SparseArrays
from saeml_schema.format.id_ranges import mark_run_starts

_RELATIVE_TOLERANCE = 1e-10  # a smaller fraction of a sum of squares is rounding error


@dataclass(frozen=True)
class Estimates:
    """Per-feature results of a regression. All are NaN if the target cannot be tested."""

    coefficient: np.ndarray
    robust_variance: np.ndarray  # HC2, or CR1 with clusters
    model_variance: np.ndarray  # homoskedastic, and equicorrelated within clusters
    dof: np.ndarray
    score_p: np.ndarray
    is_guarded: np.ndarray  # False where the t-test alone is valid
    correlation: np.ndarray  # partial
    correlation_error: np.ndarray  # the standard error of arctanh(correlation)

    @cached_property
    def t_test_p(self) -> np.ndarray:
        """The p-value of the robust t-test: Welch's or the paired one, if there are no controls."""
        from scipy.special import stdtr

        with np.errstate(divide="ignore", invalid="ignore"):
            t = np.abs(self.coefficient) / np.sqrt(self.robust_variance)
        return np.asarray(2 * stdtr(self.dof, -np.where(self.coefficient == 0, 0, t)))

    @property
    def p(self) -> np.ndarray:
        return np.maximum(self.t_test_p, np.where(self.is_guarded, self.score_p, 0))

    @property
    def interval(self) -> statistics.Intervals:
        variance = np.maximum(self.robust_variance, self.is_guarded * self.model_variance)
        margin = statistics.estimate_t_quantile(self.dof) * np.sqrt(variance)
        return self.coefficient - margin, self.coefficient + margin


class Regression:
    """A model of the rows `is_tested`, to which `target`, `controls` and `cluster_ids` belong.

    A boolean `target` compares two sides. None tests the mean of the pairs' differences.
    """

    def __init__(
        self,
        is_tested: np.ndarray,
        target: np.ndarray | None,
        controls: np.ndarray,
        cluster_ids: np.ndarray | None,
        *,
        width: int,
        uses_values: bool,  # False regresses a feature's presence
    ) -> None:
        row_count, self._width, self._uses_values = len(controls), width, uses_values
        self._is_numeric = target is not None and target.dtype != bool
        sides = (
            np.zeros(row_count, int) if target is None or self._is_numeric else target.astype(int)
        )
        basis, self._contrast = _residualize(target, controls)
        self._residual_dof = row_count - basis.shape[1]
        self._has_clusters = cluster_ids is not None
        self._units = np.arange(row_count)
        if cluster_ids is not None:
            self._units = np.unique(cluster_ids, return_inverse=True)[1]
        side_count = 1 if target is None or self._is_numeric else 2
        unit_counts = [len(np.unique(self._units[sides == side])) for side in range(side_count)]
        self.accumulators: list[_ResidualSums] = []
        if min(unit_counts) < 2 or self._residual_dof < 1 or not self._contrast.any():
            return

        def add_sums(multipliers: np.ndarray, units: np.ndarray | None, cells: np.ndarray) -> None:
            arrays = is_tested, basis, multipliers, units, cells
            self.accumulators.append(_ResidualSums(*arrays, width=width, uses_values=uses_values))

        ones, no_sides = np.ones(row_count), np.zeros_like(sides)
        add_sums(ones, None, no_sides)
        if self._has_clusters:
            add_sums(self._contrast, self._units, no_sides)
            add_sums(ones, self._units, no_sides)
        else:
            leverages = (basis * basis).sum(axis=1)
            add_sums(self._contrast / np.sqrt(np.maximum(1 - leverages, 1e-8)), None, sides)
            self._side_dofs = np.array(unit_counts)[:, None] - 1

    def estimate(self, skew_factor: np.ndarray | float = 1.0) -> Estimates:
        """Return the estimates of all features, after `scan_sums` has filled `accumulators`.

        `skew_factor` multiplies the variances that guard against skew.
        """
        if not self.accumulators:
            nan = np.full(self._width, np.nan)
            return Estimates(nan, nan, nan, nan, nan, np.ones(self._width, bool), nan, nan)
        plain, weighted = self.accumulators[:2]
        row_count, norm = len(self._contrast), self._contrast @ self._contrast
        full_fit = plain.sums[0, :, : plain.basis_size].copy()  # the basis is orthonormal
        null_fit = full_fit * (np.arange(plain.basis_size) < plain.basis_size - 1)
        null_squares = plain.sum_squares(null_fit)[0]
        varies = null_squares > 0
        full_fit[~varies, -1] = 0
        score = full_fit[:, -1] * np.sqrt(norm)
        by_side = weighted.sum_squares(full_fit)
        robust, flipped = by_side.sum(axis=0), weighted.sum_squares(null_fit).sum(axis=0)
        permuted = self._estimate_model_variance(null_fit, self._residual_dof + 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            if self._has_clusters:
                unit_count = self._units.max() + 1
                robust *= unit_count / (unit_count - 1) * (row_count - 1) / self._residual_dof
                dof = np.full(self._width, unit_count - 1.0)
            else:  # Welch-Satterthwaite
                dof = robust**2 / (by_side**2 / self._side_dofs).sum(axis=0)
                dof = np.fmin(np.where(robust > 0, dof, self._side_dofs.min()), self._residual_dof)
            null_variance = np.maximum(flipped, permuted) * skew_factor
            z = np.where(varies, np.abs(score) / np.sqrt(null_variance), 0)
            correlation = np.where(varies, full_fit[:, -1] / np.sqrt(null_squares), np.nan)
            inflation = null_variance / (norm * null_squares / (self._residual_dof + 1))
            error = np.sqrt(inflation / (self._residual_dof - 1))
        model_variance = self._estimate_model_variance(full_fit, self._residual_dof)
        is_sparse = plain.sums[0, :, -1] < row_count
        is_always_guarded = self._has_clusters or self._is_numeric or not self._uses_values
        return Estimates(
            coefficient=score / norm,
            robust_variance=robust / norm**2,
            model_variance=model_variance * skew_factor / norm**2,
            dof=dof,
            score_p=2 * statistics.compute_normal_tail(z),
            is_guarded=is_sparse | (robust == 0) | is_always_guarded,
            correlation=np.clip(correlation, -1, 1),
            correlation_error=error,
        )

    def _estimate_model_variance(self, fit: np.ndarray, dof: int) -> np.ndarray:
        """Return the score's variance if the residuals of `fit` all have one variance (Moulton)."""
        squares = self.accumulators[0].sum_squares(fit)[0]
        norm, sizes = self._contrast @ self._contrast, np.bincount(self._units)
        variance = squares / dof
        if not (pair_count := sizes @ (sizes - 1)):
            return np.asarray(variance * norm)
        # Centring the residuals removes about one cluster's share of the variance between them.
        between = self.accumulators[2].sum_squares(fit)[0] * len(sizes) / (len(sizes) - 1)
        covariance = np.clip((between - variance * sizes.sum()) / pair_count, 0, variance)
        totals = np.bincount(self._units, self._contrast)
        return np.asarray(variance * norm + covariance * (totals @ totals - norm))


def _residualize(target: np.ndarray | None, controls: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return an orthonormal basis of the model, and the target's residual, which spans its last
    column. The residual is zero if the controls determine the target."""
    row_count = len(controls)
    if target is None or not row_count:
        values = np.ones(row_count)
    else:
        values = target - target.mean()
        controls = np.hstack([np.ones((row_count, 1)), controls - controls.mean(axis=0)])
    norms = np.linalg.norm(controls, axis=0)
    vectors, scales, _ = np.linalg.svd(
        controls[:, norms > 0] / norms[norms > 0], full_matrices=False
    )
    vectors = vectors[:, scales**2 > _RELATIVE_TOLERANCE]
    residual = values - vectors @ (vectors.T @ values)
    if residual @ residual <= _RELATIVE_TOLERANCE * (values @ values):
        return vectors, np.zeros(row_count)
    return np.column_stack([vectors, residual / np.linalg.norm(residual)]), residual


class _ResidualSums(Accumulator):
    """Sums for the total, over units, of `sum(multipliers * (y - basis @ fit)) ** 2` in each unit.

    With `Y` and `B` as a unit's sums of `multipliers * y` and `multipliers * basis`, the last axis
    of `sums` has the totals of `Y * B`, then `Y` for clusters, then `Y ** 2` and `Y != 0`.
    """

    def __init__(
        self,
        is_tested: np.ndarray,
        basis: np.ndarray,
        multipliers: np.ndarray,
        units: np.ndarray | None,  # consecutive cluster IDs; None makes each row a unit
        cells: np.ndarray,  # each cell has its own totals
        *,
        width: int,
        uses_values: bool,
    ) -> None:
        self._positions = np.where(is_tested, np.cumsum(is_tested) - 1, -1)
        self._multipliers, self._units, self._cells = multipliers, units, cells
        self._uses_values, self.basis_size = uses_values, basis.shape[1]
        weighted, cell_count = basis * multipliers[:, None], int(cells.max()) + 1
        if units is None:
            self._weights = np.column_stack([weighted, multipliers]) * multipliers[:, None]
            parts = [weighted[cells == cell] for cell in range(cell_count)]
        else:
            parts = [np.column_stack([np.bincount(units, column) for column in weighted.T])]
            self._weights = np.hstack([parts[0], np.ones((len(parts[0]), 2))])
        self._gram_matrices = np.array([part.T @ part for part in parts])
        super().__init__((cell_count, width, self._weights.shape[1] + 1), np.float64)

    def add_block(self, sums: np.ndarray, block: PooledBlock) -> None:
        positions = self._positions[block.rows]
        indices, positions = block.vector_indices[:, positions >= 0], positions[positions >= 0]
        indptr, features, values = block.vectors.csr_arrays
        matrix: SparseArrays = (
            indptr,
            features,
            values if self._uses_values else np.ones(len(features), np.float32),
        )
        side_count, rows, cells = len(indices), indices[0], self._cells[positions]
        if side_count > 1 or self._units is not None:
            multipliers = np.tile([1.0, -1.0][:side_count], len(positions))
            starts = np.arange(len(positions))
            if self._units is not None:
                multipliers *= np.repeat(self._multipliers[positions], side_count)
                starts = np.flatnonzero(mark_run_starts(self._units[positions]))
                positions, cells = self._units[positions[starts]], cells[starts]
            offsets = side_count * np.append(starts, indices.shape[1])
            arguments = matrix, indices.T.ravel(), multipliers, offsets, sums.shape[1]
            matrix, rows = block.kernels.combine_rows(*arguments), np.arange(len(starts))
        block.kernels.sum_weighted(matrix, rows, cells, self._weights[positions], sums)

    def finish_cluster(self, sums: np.ndarray) -> None:
        if self._units is not None:
            sums[..., -2] = sums[..., -3] ** 2

    def sum_squares(self, fit: np.ndarray) -> np.ndarray:
        """Return shape (cell count, width), given each feature's coefficients on the basis."""
        products, squares = self.sums[..., : self.basis_size], self.sums[..., -2]
        fitted = np.einsum("cfk,fk->cf", fit @ self._gram_matrices, fit)
        total = squares - 2 * np.einsum("cfk,fk->cf", products, fit) + fitted
        return np.where(total > _RELATIVE_TOLERANCE * (squares + fitted), total, 0)
