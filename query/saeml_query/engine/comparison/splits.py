"""Splits sentences into folds, such that no duplicate or cluster straddles two folds.

A unit is a set of sentences that duplicates and clusters connect. Units are assumed independent.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from saeml_query.engine.comparison.samples import Sample
from saeml_query.engine.comparison.targets import Target
from saeml_schema.errors import SaedbError, format_list, warn

MIN_CLASS_UNITS = 4
_NUMERIC_STRATA = 10


class Split(NamedTuple):
    sample: Sample
    units: np.ndarray  # one per sentence of `sample`, as is `folds`
    folds: np.ndarray


def split_sample(sample: Sample, target: Target, *, fold_count: int, seed: int) -> Split:
    """Exclude the classes that are too small to split, with a warning. Raise if too few remain."""
    units = assign_units(sample)
    is_numeric, min_units = target.target_type == "numeric", max(fold_count, MIN_CLASS_UNITS)
    noun = "independent texts (duplicates and each cluster count once)"
    if is_numeric:
        if (unit_count := units.max(initial=-1) + 1) < 2 * min_units:
            raise SaedbError(
                f"{target.column} is too small to split: it needs {2 * min_units} {noun}, but has "
                f"{unit_count}."
            )
        if not np.ptp(sample.values):
            raise SaedbError(f"{target.column} is constant in the sentences that can be used.")
    else:
        counts = count_units_by_class(units, sample.values, len(target.class_names))
        if (is_small := counts < min_units).any():
            names = (f"{target.class_names[i]!r} has {counts[i]}" for i in np.flatnonzero(is_small))
            problem = (
                f"A class of {target.column} is too small to split: it needs {min_units} {noun}, "
                f"but {format_list(names)}."
            )
            if (~is_small).sum() < 2:
                raise SaedbError(problem)
            warn(f"{problem} Such classes are excluded.")
            is_kept = ~is_small[sample.values]
            sample, units = sample.take(is_kept), units[is_kept]
    folds = assign_folds(
        units, sample.values, is_numeric=is_numeric, fold_count=fold_count, seed=seed
    )
    return Split(sample, units, folds)


def assign_units(sample: Sample) -> np.ndarray:
    """Number the units from 0. They are the components of a graph of observations and clusters."""
    observation_ids, observations = np.unique(sample.observation_ids, return_inverse=True)
    if sample.cluster_ids is None or not len(observations):
        return observations
    clusters = len(observation_ids) + np.unique(sample.cluster_ids, return_inverse=True)[1]
    shape = (clusters.max() + 1,) * 2
    graph = coo_array((np.ones(len(clusters), bool), (observations, clusters)), shape)
    return np.asarray(connected_components(graph, directed=False)[1], np.int64)[observations]


def assign_folds(
    units: np.ndarray, values: np.ndarray, *, is_numeric: bool, fold_count: int, seed: int
) -> np.ndarray:
    """Return each row's fold, stratified by `values`, which are numbers or class codes.

    Each stratum's units are assigned round-robin from the largest, in seeded order among equals.
    A unit with several classes belongs to the stratum of the rarest.
    """
    _, units, sizes = np.unique(units, return_inverse=True, return_counts=True)
    if is_numeric:
        means = np.bincount(units, values) / sizes
        strata = np.searchsorted(np.sort(means), means) * _NUMERIC_STRATA // len(means)
    else:
        class_ranks = np.argsort(np.argsort(np.bincount(values), kind="stable"))
        strata = np.full(len(sizes), len(class_ranks))
        np.minimum.at(strata, units, class_ranks[values])
    order = np.lexsort((np.random.default_rng(seed).permutation(len(sizes)), -sizes, strata))
    unit_folds = np.empty(len(sizes), np.int64)
    unit_folds[order] = np.arange(len(sizes)) % fold_count
    return np.asarray(unit_folds[units])


def count_units_by_class(units: np.ndarray, codes: np.ndarray, class_count: int) -> np.ndarray:
    return np.bincount(np.unique(units * class_count + codes) % class_count, minlength=class_count)
