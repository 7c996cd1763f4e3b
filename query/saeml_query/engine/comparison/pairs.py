"""Pairs the sentences of two selections by a one-to-one join on the columns `on`."""

from typing import NamedTuple

import numpy as np

from saeml_query.arguments import Names
from saeml_query.engine.comparison.targets import warn_of_renamed_columns
from saeml_query.engine.selection import Selection, validate_condition
from saeml_schema.database import quote_identifier
from saeml_schema.errors import SaedbError, format_count, format_list, option, warn
from saeml_schema.format.id_ranges import sort_unique, subtract_ids
from saeml_schema.format.manifest_schema import Sae


class Pairs(NamedTuple):
    left: np.ndarray
    right: np.ndarray
    unpaired_count: int  # sentences of either side that are in no pair
    warning_prefix: str = ""

    @property
    def sentence_ids(self) -> np.ndarray:
        """Shape (2, pair count): the left sentences, then the right."""
        return np.array([self.left, self.right])

    def filter_ingested(self, selection: Selection, sae: Sae) -> "Pairs":
        mask = selection.is_ingested(sae, self.left) & selection.is_ingested(sae, self.right)
        if n_missing := int((~mask).sum()):
            fraction = f"{n_missing:,} of the {format_count(len(mask), 'pair')}"
            warn(f"{self.warning_prefix}{sae.name} lacks sentences of {fraction}.")
        unpaired_count = self.unpaired_count + 2 * n_missing
        return Pairs(self.left[mask], self.right[mask], unpaired_count, self.warning_prefix)


class JoinSide(NamedTuple):
    ids: np.ndarray
    keys: np.ndarray  # the dense rank of the values of `on`; -1 if any is NULL

    def filter_rows(self, mask: np.ndarray) -> "JoinSide":
        return JoinSide(self.ids[mask], self.keys[mask])


class JoinSides(NamedTuple):
    left: JoinSide
    right: JoinSide
    on: list[str]


def select_sides(selection: Selection, left: str, right: str) -> list[np.ndarray]:
    """Return the selected sentences' sorted IDs for each of the conditions `left` and `right`."""
    return [
        selection.query_ids(validate_condition(selection.context, name, sql))
        for name, sql in (("left", left), ("right", right))
    ]


def query_join_sides(selection: Selection, left: str, right: str, on: Names) -> JoinSides:
    if not (columns := selection.resolve_columns(on)):
        raise SaedbError(f"{option('on')} is required: the column on which sentences are paired.")
    context, identifiers = selection.context, list(map(quote_identifier, columns))
    left = validate_condition(context, "left", left)
    right = validate_condition(context, "right", right)
    has_null = " OR ".join(f"{name} IS NULL" for name in identifiers)
    rows = context.execute_with_pushdown(
        f"SELECT sentence, {left}::BOOLEAN IS TRUE AS is_left, "
        f"{right}::BOOLEAN IS TRUE AS is_right,\n"
        f"    if({has_null}, -1, dense_rank() OVER (ORDER BY {', '.join(identifiers)})) AS key\n"
        f"FROM sentences WHERE {selection.where} AND ({left} OR {right})\nORDER BY sentence"
    ).fetchnumpy()
    both = JoinSide(rows["sentence"], rows["key"])
    return JoinSides(both.filter_rows(rows["is_left"]), both.filter_rows(rows["is_right"]), columns)


def join_sides(selection: Selection, sides: JoinSides) -> Pairs:
    """Return the pairs, possibly none, sorted by left sentence ID. Raise on a duplicate key."""
    left, right = (side.filter_rows(side.keys >= 0) for side in sides[:2])
    sorted_keys = np.sort(left.keys), np.sort(right.keys)
    duplicates = np.concatenate([keys[1:][keys[1:] == keys[:-1]] for keys in sorted_keys])
    if len(duplicates):
        ids = [side.ids[side.keys == duplicates.min()] for side in (left, right)]
        (key,) = _query_example_keys(selection, np.concatenate(ids)[:1], sides.on)
        raise SaedbError(
            f"{option('on', ', '.join(sides.on))} has duplicates: {key!r} is in {len(ids[0])} left "
            f"and {len(ids[1])} right sentences. Filter them, or add a column to {option('on')}."
        )
    _, left_rows, right_rows = np.intersect1d(left.keys, right.keys, True, return_indices=True)
    order = np.argsort(left_rows)
    unpaired_count = len(sides.left.ids) + len(sides.right.ids) - 2 * len(order)
    return Pairs(left.ids[left_rows[order]], right.ids[right_rows[order]], unpaired_count)


def match_pairs(selection: Selection, left: str, right: str, on: Names, prefix: str = "") -> Pairs:
    """Join the sentences of two conditions. Warn if some are unpaired, and raise if all are."""
    sides = query_join_sides(selection, left, right, on)
    pairs = join_sides(selection, sides)._replace(warning_prefix=prefix)
    if not len(pairs.left):
        warn_of_renamed_columns(selection, sides.on)
        raise build_no_pairs_error(sides.on)
    if pairs.unpaired_count:
        unpaired_ids = sort_unique(
            subtract_ids(sides.left.ids, pairs.left), subtract_ids(sides.right.ids, pairs.right)
        )
        count = format_count(pairs.unpaired_count, "unpaired sentence is", "unpaired sentences are")
        keys = format_list(_query_example_keys(selection, unpaired_ids, sides.on))
        warn(f"{prefix}{count} excluded, such as those with {', '.join(sides.on)} {keys}.")
    return pairs


def build_no_pairs_error(on: list[str]) -> SaedbError:
    return SaedbError(f"No left and right sentences match on {', '.join(on)}: there are no pairs.")


def _query_example_keys(selection: Selection, sorted_ids: np.ndarray, on: list[str]) -> list[str]:
    key_sql = " || ', ' || ".join(f"{quote_identifier(name)}::VARCHAR" for name in on)
    texts = selection.context.select_texts(sorted_ids)
    sql = f"SELECT DISTINCT coalesce({key_sql}, 'NULL') FROM {texts} ORDER BY 1 LIMIT 5"
    return [key for (key,) in selection.context.cursor.execute(sql).fetchall()]


def check_disjoint(left: np.ndarray, right: np.ndarray) -> None:
    if count := int(np.isin(left, right).sum()):
        raise SaedbError(
            f"{format_count(count, 'sentence is', 'sentences are')} in both {option('left')} and "
            f"{option('right')}. A significance test requires disjoint sides."
        )
