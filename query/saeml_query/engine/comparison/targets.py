"""Reads and validates the columns of a statistical model: its target and its covariates."""

from typing import NamedTuple, get_args

import numpy as np

from saeml_query.arguments import Names, TargetType, check_choice
from saeml_query.engine.groups import MAX_COMPARED_GROUPS, GroupKeys, Groups, group_sentences
from saeml_query.engine.selection import Selection
from saeml_schema.database import quote_identifier
from saeml_schema.errors import SaedbError, format_count, format_list, option, warn
from saeml_schema.format.column_types import get_user_column_types

MAX_COVARIATE_COLUMNS = 100  # after one-hot encoding
_MAX_CLASS_CODES = 100
_NUMERIC_TYPES = "integer", "float"
# A target is "nearly all NULL" if it is below both of these.
_MIN_LABELLED_FRACTION, _MIN_LABELLED_COUNT = 0.1, 30


class Target(NamedTuple):
    column: str
    target_type: TargetType
    sentence_ids: np.ndarray  # sorted; the selected sentences that have a value
    values: np.ndarray  # float64, or indices into `class_names`
    class_names: list[str]
    keys: GroupKeys | None  # the classes, with `values` as their group IDs
    null_count: int

    @property
    def may_be_class_codes(self) -> bool:
        """Whether the target is treated as numeric, but has only a few distinct integers."""
        is_integral = self.target_type == "numeric" and not (self.values % 1).any()
        return is_integral and len(np.unique(self.values)) <= _MAX_CLASS_CODES


def load_target(
    selection: Selection,
    column: str,
    target_type: TargetType | None = None,
    *,
    min_class_size: int = 2,
) -> Target:
    """Read `column` for the selected sentences. Raise if no feature could be related to it.

    Without `target_type`, numbers are numeric, except a column of two integers. Classes of
    under `min_class_size` sentences are excluded, with a warning.
    """
    if len(columns := selection.resolve_columns(column)) != 1:
        raise SaedbError(f"{option('target')} must be exactly one column, got {column!r:.60}.")
    (column,), selected_count = columns, len(selection.query_ids())
    if target_type is not None:
        check_choice("target type", target_type, get_args(TargetType))
    column_type = _get_column_type(selection, column)
    if target_type == "numeric" and column_type not in (*_NUMERIC_TYPES, "boolean", "null"):
        raise SaedbError(
            f"{option('target', column)} has the type {column_type}, but a number is required. "
            f"To compare its values as classes, use diff with {option('by', column)}."
        )
    if target_type == "numeric" or (not target_type and column_type in _NUMERIC_TYPES):
        warn_of_renamed_columns(selection, columns)
        ids, values = _query_numbers(selection, column)
        distinct_values = np.unique(values)
        is_integral = (distinct_values % 1 == 0).all()
        if target_type or not is_integral or len(distinct_values) > 2:
            null_count = _report_nulls([column], len(ids), selected_count)
            if len(distinct_values) < 2:
                raise _build_constant_error([column])
            return Target(column, "numeric", ids, values, [], None, null_count)
    groups = load_classes(selection, [column], "target")
    return _drop_small_classes(selection, groups, selected_count, min_class_size)


def load_classes(selection: Selection, columns: list[str], option_name: str) -> Groups:
    """Group the sentences that have a value in all `columns`. Raise unless they form classes."""
    warn_of_renamed_columns(selection, columns)
    groups = group_sentences(selection, columns, skip_nulls=True)
    _report_nulls(columns, len(groups.sentence_ids), len(selection.query_ids()))
    sizes = np.bincount(groups.group_ids)
    if len(sizes) < 2:
        raise _build_constant_error(columns)
    if (singleton_count := int((sizes == 1).sum())) > len(sizes) / 2:
        problem = f"{singleton_count:,} of which occur in one sentence"
    elif len(sizes) > MAX_COMPARED_GROUPS:
        problem = f"but at most {MAX_COMPARED_GROUPS:,} groups can be compared"
    else:
        return groups
    if [_get_column_type(selection, name) for name in columns] in (["integer"], ["float"]):
        advice = f"For a numeric column, use correlate with {option('target', columns[0])}."
    else:
        advice = (
            "Free text and IDs are not classes. Choose a column of labels, or filter the "
            f"sentences with {option('where')}. For a numeric column, use correlate."
        )
    raise SaedbError(
        f"{option(option_name, ', '.join(columns))} has {len(sizes):,} values, {problem}. {advice}"
    )


def check_covariates(selection: Selection, covariate: Names, target_columns: list[str]) -> None:
    for column in selection.resolve_columns(covariate):
        if [column] == target_columns:
            raise SaedbError(
                f"{option('covariate', column)} is also the compared column. "
                "Adjusting for it would leave nothing to test."
            )


def warn_of_renamed_columns(selection: Selection, columns: list[str]) -> None:
    """Warn of built-in `columns` whose namesake in the input was renamed by ingest."""
    user_columns = get_user_column_types(selection.context.manifest)
    for name in columns:
        if name not in user_columns and f"input_{name}" in user_columns:
            warn(f"{name} is a built-in column. The input's column {name} is named input_{name}.")


def load_covariates(selection: Selection, columns: list[str], sorted_ids: np.ndarray) -> np.ndarray:
    """Return a row per ID: numbers as they are, other types one-hot encoded, and NULL as NaN."""
    blocks = [np.empty((len(sorted_ids), 0))]
    for column in columns:
        is_numeric = _get_column_type(selection, column) in _NUMERIC_TYPES
        if is_numeric:
            ids, values = _query_numbers(selection, column)
        else:
            ids, values, _ = group_sentences(selection, [column], skip_nulls=True)
        is_present = np.isin(sorted_ids, ids)
        values = values[np.searchsorted(ids, sorted_ids[is_present])]
        levels = np.zeros(1) if is_numeric else np.unique(values)
        column_count = max(len(levels) - 1, 1)  # the first level is the reference
        if column_count + sum(block.shape[1] for block in blocks) > MAX_COVARIATE_COLUMNS:
            raise SaedbError(
                f"{option('covariate', column)} has {len(levels):,} values, but the covariates can "
                f"have at most {MAX_COVARIATE_COLUMNS} in total. For a column of IDs, use "
                f"{option('cluster')}."
            )
        blocks.append(np.full((len(sorted_ids), column_count), np.nan))
        if len(values):
            encoded = values[:, None] if is_numeric else values[:, None] == levels[-column_count:]
            blocks[-1][is_present] = encoded
    return np.hstack(blocks)


def _get_column_type(selection: Selection, column: str) -> str:
    built_in_type = "integer" if column in ("sentence", "line") else "text"
    return get_user_column_types(selection.context.manifest).get(column, built_in_type)


def _query_numbers(selection: Selection, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted IDs and the values of the selected sentences with a finite `column`."""
    value = f"{quote_identifier(column)}::DOUBLE"
    rows = selection.context.execute_with_pushdown(
        f"SELECT sentence, {value} FROM sentences\n"
        f"WHERE {selection.where} AND isfinite({value}) ORDER BY 1"
    ).fetchnumpy()
    ids, values = map(np.asarray, rows.values())
    return ids, values


def _report_nulls(columns: list[str], labelled_count: int, selected_count: int) -> int:
    """Return the number of sentences without a value. Warn of any, and raise if nearly all."""
    null_count, names = selected_count - labelled_count, " or ".join(columns)
    if labelled_count < min(_MIN_LABELLED_COUNT, _MIN_LABELLED_FRACTION * selected_count):
        raise SaedbError(
            f"{names} is NULL in {null_count:,} of the {selected_count:,} selected sentences, "
            "which leaves too few to test. Add values with: saedb annotate"
        )
    if null_count:
        count = format_count(null_count, "sentence is", "sentences are")
        warn(f"{count} excluded, of {selected_count:,}, because {names} is NULL.")
    return null_count


def _build_constant_error(columns: list[str]) -> SaedbError:
    return SaedbError(
        f"The selected sentences all have the same {format_list(columns)}. "
        "A constant column cannot be related to features."
    )


def _drop_small_classes(
    selection: Selection, groups: Groups, selected_count: int, min_class_size: int
) -> Target:
    assert groups.keys
    context, (column,), sizes = (
        selection.context,
        groups.keys.columns,
        np.bincount(groups.group_ids),
    )
    rows = context.execute(f"SELECT by_0::VARCHAR FROM {groups.keys.table} ORDER BY group_id")
    names, is_kept = (
        np.array([name for (name,) in rows.fetchall()], object),
        sizes >= min_class_size,
    )
    keys = groups.keys
    if not is_kept.all():
        small = format_list(f"{names[i]!r:.40} ({sizes[i]})" for i in np.flatnonzero(~is_kept))
        problem = (
            f"Classes of {column} are too small, with under {min_class_size} sentences: {small}"
        )
        if is_kept.sum() < 2:
            raise SaedbError(f"{problem}. At least two larger classes are required.")
        warn(f"{problem}. They are excluded.")
        sql = (
            "SELECT (row_number() OVER (ORDER BY group_id) - 1)::INTEGER AS group_id, by_0\n"
            f"FROM {keys.table} WHERE group_id IN {np.flatnonzero(is_kept).tolist()}"
        )
        keys = GroupKeys([column], context.create_temp_table("group_keys", sql))
    mask, null_count = is_kept[groups.group_ids], selected_count - len(groups.sentence_ids)
    ids, values = groups.sentence_ids[mask], (np.cumsum(is_kept) - 1)[groups.group_ids[mask]]
    return Target(column, "categorical", ids, values, names[is_kept].tolist(), keys, null_count)
