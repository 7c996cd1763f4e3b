"""Assigns group IDs to the selected sentences by the values of columns, as for `--by`."""

from typing import NamedTuple

import numpy as np

from saeml_query.arguments import Names
from saeml_query.engine.selection import Selection
from saeml_schema.database import quote_identifier
from saeml_schema.errors import SaedbError, format_list, option
from saeml_schema.format.manifest_schema import Sae

MAX_COMPARED_GROUPS = 1_000


class GroupKeys(NamedTuple):
    columns: list[str]
    table: str  # group_id, then the group's value of each column as by_0, by_1, ...


class Groups(NamedTuple):
    sentence_ids: np.ndarray  # sorted
    group_ids: np.ndarray  # one per sentence
    keys: GroupKeys | None = None  # None if the result has no grouping columns

    @classmethod
    def create_single(cls, sorted_ids: np.ndarray) -> "Groups":
        return cls(sorted_ids, np.zeros(len(sorted_ids), np.int32))

    @property
    def group_count(self) -> int:
        return int(self.group_ids.max(initial=0)) + 1

    def get_group_ids(self, sentence_ids: np.ndarray) -> np.ndarray:
        return self.group_ids[np.searchsorted(self.sentence_ids, sentence_ids)]

    def filter_ingested(self, selection: Selection, sae: Sae) -> "Groups":
        is_ingested = selection.is_ingested(sae, self.sentence_ids)
        return Groups(self.sentence_ids[is_ingested], self.group_ids[is_ingested], self.keys)


def group_sentences(selection: Selection, columns: list[str], skip_nulls: bool = False) -> Groups:
    """Create a group for each combination of values in `columns`. NULL is a value, or skipped."""
    if not columns:
        return Groups.create_single(selection.query_ids())
    context, identifiers = selection.context, list(map(quote_identifier, columns))
    source = f"FROM sentences WHERE {selection.where}"
    if skip_nulls:
        source += "".join(f" AND {name} IS NOT NULL" for name in identifiers)
    context.snapshot.create_views_for_query(source)
    group_id = f"(dense_rank() OVER (ORDER BY {', '.join(identifiers)}) - 1)::INTEGER"
    values = ", ".join(f"{name} AS by_{index}" for index, name in enumerate(identifiers))
    sql = f"SELECT sentence, {group_id} AS group_id, {values}\n{source}"
    members = context.create_temp_table("members", sql)
    sql = f"SELECT DISTINCT * EXCLUDE (sentence) FROM {members}"
    keys = GroupKeys(columns, context.create_temp_table("group_keys", sql))
    rows = context.fetch_arrays(f"SELECT sentence, group_id FROM {members} ORDER BY sentence")
    return Groups(rows["sentence"], rows["group_id"], keys)


def group_by_option(selection: Selection, names: Names) -> Groups | None:
    """Group by an option such as `--cluster`. Return None if it names no column."""
    columns = selection.resolve_columns(names)
    return group_sentences(selection, columns) if columns else None


def check_group_count(group_count: int, columns: list[str]) -> None:
    if group_count > MAX_COMPARED_GROUPS:
        raise SaedbError(
            f"{option('by')} compares at most {MAX_COMPARED_GROUPS:,} groups, got {group_count:,} "
            f"from {format_list(columns)}. Filter the sentences with {option('where')}."
        )
