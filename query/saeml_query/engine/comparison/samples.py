"""The sentences of a test, with what it must allow for: length, covariates and dependence."""

from dataclasses import dataclass, fields, replace

import numpy as np

from saeml_query.arguments import Names, Pool
from saeml_query.engine.comparison.observations import ObservationIndex, sample_representatives
from saeml_query.engine.comparison.targets import load_covariates, warn_of_renamed_columns
from saeml_query.engine.groups import group_by_option
from saeml_query.engine.selection import Selection
from saeml_schema.errors import SaedbError, format_count, warn
from saeml_schema.format.manifest_schema import Sae

_LENGTH_DEGREE = 3
_MIN_STRATA, _MAX_STRATA, _MAX_STRATUM_CELLS = 16, 128, 2**22  # cells are strata times features


@dataclass(frozen=True)
class Sample:
    """Aligned arrays with one row per sentence."""

    sentence_ids: np.ndarray
    values: np.ndarray  # the target: a number or a group ID
    lengths: np.ndarray  # in selected tokens
    observation_ids: np.ndarray  # equal for duplicates
    cluster_ids: np.ndarray | None
    covariates: np.ndarray  # 2-D

    def take(self, rows: np.ndarray) -> "Sample":
        """Select `rows`, which is a mask or an array of indices."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        return replace(self, **{name: x[rows] for name, x in arrays.items() if x is not None})

    def mark_representatives(self) -> np.ndarray:
        """Return a mask of one sentence per observation."""
        return sample_representatives(self.observation_ids)

    def build_controls(self, with_length: bool = True) -> np.ndarray:
        """Return the covariates, after a cubic polynomial in log(1 + length). No intercept."""
        if not (with_length and len(self.lengths)):
            return self.covariates
        log_lengths = np.log1p(self.lengths)
        centered = log_lengths - np.median(log_lengths)
        return np.hstack([centered[:, None] ** np.arange(1, _LENGTH_DEGREE + 1), self.covariates])


class SampleLoader:
    """Reads what all SAEs share once. It excludes sentences with a NULL covariate, and warns."""

    def __init__(
        self,
        selection: Selection,
        sorted_ids: np.ndarray,
        values: np.ndarray,
        *,
        covariate: Names = None,
        cluster: Names = None,
    ) -> None:
        columns = selection.resolve_columns(covariate)
        covariates = load_covariates(selection, columns, sorted_ids)
        is_complete, names = ~np.isnan(covariates).any(axis=1), " or ".join(columns)
        if not is_complete.any():
            raise SaedbError(f"The covariate {names} is NULL in all of the compared sentences.")
        if null_count := int((~is_complete).sum()):
            count = format_count(null_count, "sentence is", "sentences are")
            warn(f"{count} excluded, because the covariate {names} is NULL.")
        self.selection, self._ids = selection, sorted_ids[is_complete]
        self._values, self._covariates = values[is_complete], covariates[is_complete]
        warn_of_renamed_columns(selection, columns + selection.resolve_columns(cluster))
        clusters = group_by_option(selection, cluster)
        self._cluster_ids = clusters.get_group_ids(self._ids) if clusters else None
        self._observations = ObservationIndex(selection, self._ids)
        self._lengths = LengthIndex(selection, self._ids)

    def load(self, sae: Sae, pool: Pool = "any") -> Sample:
        """Return the sentences that were ingested with `sae`, sorted by ID."""
        ids, lengths = self._ids, self._lengths.get_lengths(sae, self._ids)
        observation_ids = self._observations.get_ids(sae, pool, ids)
        arrays = self._values, lengths, observation_ids, self._cluster_ids, self._covariates
        return Sample(ids, *arrays).take(self.selection.is_ingested(sae, ids))


class LengthIndex:
    """Maps sentence IDs to their number of selected tokens, cached per model."""

    def __init__(self, selection: Selection, sorted_ids: np.ndarray) -> None:
        self._selection, self._ids = selection, sorted_ids
        self._cache: dict[str, np.ndarray] = {}

    def get_lengths(self, sae: Sae, sentence_ids: np.ndarray) -> np.ndarray:
        if sae.model not in self._cache:
            context, ids = self._selection.context, self._ids
            with context.open_temp_scope():
                condition = self._selection.build_token_condition(sae, ids)
                rows = context.fetch_arrays(
                    f"SELECT sentence, count(*) AS length FROM {context.select_tokens(sae, ids)}\n"
                    f"WHERE {condition} GROUP BY sentence"
                )
            self._cache[sae.model] = np.zeros(len(ids), np.int64)
            self._cache[sae.model][np.searchsorted(ids, rows["sentence"])] = rows["length"]
        return self._cache[sae.model][np.searchsorted(self._ids, sentence_ids)]


def assign_strata(lengths: np.ndarray, observation_count: int, width: int) -> np.ndarray:
    """Return consecutive stratum IDs: bins of log(length), of size 0.5 / observation_count ** 0.25.

    The bias within a bin is quadratic in its size, so it shrinks as fast as the standard error.
    Bins are enlarged if a table of strata by `width` features would be too large.
    """
    max_strata = np.clip(_MAX_STRATUM_CELLS // width, _MIN_STRATA, _MAX_STRATA)
    distinct_lengths, inverse = np.unique(lengths, return_inverse=True)
    log_lengths = np.log(np.maximum(distinct_lengths, 0.5))
    bin_size = 0.5 / max(observation_count, 1) ** 0.25
    while len((bins := np.unique(log_lengths // bin_size, return_inverse=True))[0]) > max_strata:
        bin_size *= 1.1
    return np.asarray(bins[1][inverse])
