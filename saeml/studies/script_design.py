"""Resolve the script study's design: its sentence groups (sides) and the pairs to compare."""

from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import Any, Literal

import msgspec
import pandas as pd

from saeml.api.queries import StoreReader
from saeml.data.settings import DATA_DIRECTORY, read_settings
from saeml.experiments.sentence_filters import has_sentences
from saeml_query.arguments import to_list
from saeml_query.engine.query_context import build_in_condition
from saeml_query.measures.jaccard import MAX_ALL_PAIRS_SENTENCES
from saeml_schema.database import quote_identifier, quote_literal
from saeml_schema.errors import SaedbError, format_list, make_unknown_error, option, warn

_Sides = dict[str, dict[str, str | int | bool | list[str | int | bool]]]  # {side: {column: values}}
_MAX_SIDES_FOR_ALL_PAIRS = 6
_MIN_SIDE_FRACTION = 0.05  # of the largest side's sentence count
_MAX_RETRIEVAL_SENTENCES = MAX_ALL_PAIRS_SENTENCES // 8  # retrieval is repeated for each setting


class ComparisonGroup(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    pairs: list[tuple[str, str]]
    kind: Literal["paraphrase", "unrelated", "script", "other"] = "other"


class Design(msgspec.Struct, forbid_unknown_fields=True):
    sides: _Sides
    rows: list[ComparisonGroup]  # each is one row of the report's tables
    on: str | list[str] = "item"  # the columns that pair sentences across sides

    def build_side_filter(self, side: str) -> str:
        terms = []
        for column, values in self.sides[side].items():
            expression = f"lower(trim(coalesce({quote_identifier(column)}::VARCHAR, '')))"
            values = values if isinstance(values, list) else [values]
            terms.append(build_in_condition(expression, [str(value).lower() for value in values]))
        return " AND ".join(terms) or "true"

    def list_comparisons(self) -> pd.DataFrame:
        rows = [
            (" vs ".join(pair), *pair, row.name, row.kind)
            for row in self.rows
            for pair in row.pairs
        ]
        return pd.DataFrame(rows, columns=["comparison", "left", "right", "row", "kind"])


def read_design(path: Path) -> Design:
    design = read_settings(path, Design, "design")
    pairs = [pair for row in design.rows for pair in row.pairs]
    if unknown_sides := [side for pair in pairs for side in pair if side not in design.sides]:
        raise make_unknown_error(f"side in {path.name}:", unknown_sides[0], design.sides)
    if len(set(pairs)) < len(pairs):
        raise SaedbError(f"{path} lists a pair of sides twice.")
    return design


def resolve_design(
    store: StoreReader, path: Path | None, on: list[str], where: str
) -> tuple[Design, str]:
    """Return the design without its empty sides, and the predicate for the sentences to use."""
    columns = [name.lower() for name in store.sql("FROM sentences").columns]
    design = read_design(path or DATA_DIRECTORY / "scripts.toml")
    variant_filter = f"{where} AND lower(variant::VARCHAR) <> 'original'"
    has_variants = "variant" in columns and has_sentences(store, variant_filter)
    id_columns = [name for name in ("idx", "id") if name in columns]
    if on:
        design.on = on
    elif not path and "item" not in columns and id_columns:
        design.on = id_columns[0]
        warn(
            f"There is no column item, so sentences are paired by {design.on}. "
            f"{option('on')} selects another column."
        )
    for name in to_list(design.on):
        if name.lower() not in columns:
            raise make_unknown_error(f"column for {option('on')}:", name, columns)
    if not path and not has_variants:
        where = _exclude_script_outliers(store, where, to_list(design.on))
        design = _build_parallel_design(store, where, design.on)

    empty_sides = [
        side
        for side, values in design.sides.items()
        if not {column.lower() for column in values} <= set(columns)
        or not has_sentences(store, f"{where} AND {design.build_side_filter(side)}")
    ]
    if empty_sides:
        warn(f"No sentences for: {format_list(empty_sides)}. Their comparisons are omitted.")
    if empty_sides and len(empty_sides) == len(design.sides):
        example = f"side {empty_sides[0]} requires {design.sides[empty_sides[0]]}"
        raise SaedbError(f"The design selects no sentences. For example, {example}.")
    design.sides = {side: spec for side, spec in design.sides.items() if side not in empty_sides}
    for row in design.rows:
        row.pairs = [pair for pair in row.pairs if not set(pair) & set(empty_sides)]
    return design, where


def _exclude_script_outliers(store: StoreReader, where: str, on: list[str]) -> str:
    """Extend `where` to exclude the lines that are not in their file's majority script.

    A line of Latin names or scores in a Cyrillic file is not a Latin transliteration. Files with
    several versions of an item mix scripts by design, and are exempt.
    """
    outliers = store.sql(f"""
        SELECT sentence, source, line FROM sentences WHERE {where}
        WINDOW file AS (PARTITION BY source, language)
        QUALIFY count(DISTINCT row({", ".join(map(quote_identifier, on))})) OVER file
            = count(*) OVER file AND script <> mode(script) OVER file
        ORDER BY sentence""").fetchall()
    if not outliers:
        return where
    locations = format_list((f"{source}, line {line}" for _, source, line in outliers), 5)
    warn(f"Excluded lines that are not in their file's majority script: {locations}.")
    return f"{where} AND sentence NOT IN ({', '.join(str(row[0]) for row in outliers)})"


def _build_parallel_design(store: StoreReader, where: str, on: str | list[str]) -> Design:
    """Compare all (language, script) sides. With many sides, pair languages with the first."""
    language_scripts = store.sql(f"""
        SELECT language, script FROM sentences WHERE {where} GROUP BY language, script
        QUALIFY count(*) > {_MIN_SIDE_FRACTION} * max(count(*)) OVER ()
        ORDER BY language <> 'en', language, script <> 'Latn', script""").fetchall()
    sides: _Sides = {
        f"{language or ''} {script}".strip(): {"script": script, "language": language or ""}
        for language, script in language_scripts
    }
    rows = []
    for left, right in combinations(sides, 2):
        is_same_language = sides[left]["language"] == sides[right]["language"]
        if is_same_language or len(sides) <= _MAX_SIDES_FOR_ALL_PAIRS or left == next(iter(sides)):
            name, pairs = f"{left} vs {right}", [(left, right)]
            rows.append(ComparisonGroup(name, pairs, "script" if is_same_language else "other"))
    return Design(sides, rows, on)


@dataclass
class ScriptStudy:
    """The store and the options that all sections of the report share."""

    store: StoreReader
    design: Design
    saes: pd.DataFrame
    pooling_options: dict[str, Any]
    filters: dict[str, Any]  # sae, layer, and a parenthesized where

    def compare_sides(self, **options: Any) -> pd.DataFrame:
        comparisons, build_filter = self.design.list_comparisons(), self.design.build_side_filter
        sides = {
            name: (build_filter(left), build_filter(right))
            for name, left, right in comparisons[["comparison", "left", "right"]].to_numpy()
        }
        side_sizes = self.store.sql(self.build_sides_sql()).df().groupby("side").size()
        options |= self.pooling_options | self.filters | {"strict": False}
        options["retrieval"] = bool(side_sizes.max() <= _MAX_RETRIEVAL_SENTENCES)
        table = self.store.compare(sides, self.design.on, **options).df()
        if not options["retrieval"]:
            table["retrieval"] = float("nan")
        table = table.merge(comparisons, on="comparison")
        return table.merge(self.saes[["sae", "model"]], on="sae")

    def assign_item_ids(self) -> pd.Series:
        """Map each sentence ID to an item ID. Items with identical texts share one ID."""
        sql = f"""
            SELECT sentence, md5(string_agg(text, '|' ORDER BY side, text) OVER (PARTITION BY item))
            FROM ({self.build_sides_sql()})
            JOIN (SELECT sentence, text FROM sentences) USING (sentence)"""
        return pd.Series(dict(self.store.sql(sql).fetchall())).rank(method="dense").astype(int)

    def build_sides_sql(self) -> str:
        on = [self.design.on] if isinstance(self.design.on, str) else self.design.on
        return " UNION ALL ".join(
            f"SELECT {quote_literal(side)} AS side, sentence, concat_ws(', ', "
            f"{', '.join(map(quote_identifier, on))}) AS item FROM sentences "
            f"WHERE {self.filters['where']} AND {self.design.build_side_filter(side)}"
            for side in self.design.sides
        )
