"""Loads the two sides of matched pairs as aligned samples."""

from collections.abc import Callable

import numpy as np

from saeml_query.arguments import (
    Names,
)
from saeml_query.engine.comparison.pairs import Pairs, check_disjoint, match_pairs
from saeml_query.engine.comparison.samples import Sample
from saeml_query.engine.selection import Selection
from saeml_query.measures.significance.request import TestRequest
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import Sae


def create_pair_loader(
    selection: Selection, left: str, right: str, on: Names, request: TestRequest
) -> Callable[[Sae], list[Sample]]:
    """Return a function that gives an SAE's left and right samples, or none if it has no pair."""
    pairs = match_pairs(selection, left, right, on)
    check_disjoint(pairs.left, pairs.right)
    loader = request.create_loader(selection, sort_unique(pairs.left, pairs.right))

    def load_pairs(sae: Sae) -> list[Sample]:
        sample = loader.load(sae, request.pool)
        return align_samples([sample, sample], pairs.filter_ingested(selection, sae))

    return load_pairs


def align_samples(samples: list[Sample], pairs: Pairs) -> list[Sample]:
    """Return each side's rows for the `pairs` that both `samples` have, or [] if there are none."""
    sides = list(zip(samples, pairs.sentence_ids, strict=True))
    mask = np.all([np.isin(ids, sample.sentence_ids) for sample, ids in sides], axis=0)
    aligned = [
        sample.take(np.searchsorted(sample.sentence_ids, ids[mask])) for sample, ids in sides
    ]
    return aligned if mask.any() else []
