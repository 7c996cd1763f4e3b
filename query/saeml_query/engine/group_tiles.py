"""Aggregates by group and feature in bounded memory, one tile of groups at a time.

Each tile is a scan of its groups' sentences. The rows go to a DuckDB table, which can spill.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from saeml_query.engine.groups import Groups
from saeml_query.engine.pooling import GroupAggregates, estimate_sentence_activations
from saeml_query.engine.selection import Selection
from saeml_schema.format.id_ranges import mark_run_starts
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.memory import get_tile_bytes

MAX_TILE_BYTES = 2**31
_BYTES_PER_ROW = 160  # of one (group, feature), while partial aggregates are merged


def split_by_cost(costs: np.ndarray, max_cost: float) -> list[slice]:
    """Split items into consecutive runs, each of which exceeds `max_cost` by at most one item."""
    run_ids = (np.cumsum(costs) - costs) // max_cost
    starts = np.flatnonzero(mark_run_starts(run_ids)).tolist()
    return [slice(*bounds) for bounds in pairwise([*starts, len(costs)])]


def split_groups(selection: Selection, sae: Sae, groups: Groups) -> Iterator[Groups]:
    """Yield tiles of whole groups, which keep their group IDs."""
    max_rows = max(get_tile_bytes(MAX_TILE_BYTES) // _BYTES_PER_ROW, sae.width)
    if groups.group_count * sae.width <= max_rows:
        yield groups
        return
    activation_counts = np.bincount(groups.group_ids) * estimate_sentence_activations(
        selection, sae
    )
    for part in split_by_cost(np.minimum(activation_counts, sae.width), max_rows):
        mask = (part.start <= groups.group_ids) & (groups.group_ids < part.stop)
        yield Groups(groups.sentence_ids[mask], groups.group_ids[mask], groups.keys)


def aggregate_in_tiles(
    selection: Selection, sae: Sae, groups: Groups, aggregate: Callable[[Groups], GroupAggregates]
) -> tuple[str, str]:
    """Return the tables of `aggregate(groups).register_tables`, in bounded memory."""
    context, tables = selection.context, list[str]()
    for tile in split_groups(selection, sae, groups):
        if len(tile.sentence_ids) == len(groups.sentence_ids):
            return aggregate(tile).register_tables(context)
        aggregates = aggregate(tile)
        for name, columns in [] if tables else zip(("pooled", "totals"), aggregates, strict=True):
            empty_columns = {key: column[:0].copy() for key, column in columns.items()}
            schema = context.register_arrays(f"{name}_schema", empty_columns, "no rows")
            tables.append(context.create_temp_table(name, f"FROM {schema}"))
        with context.open_temp_scope():
            for table, rows in zip(tables, aggregates.register_tables(context), strict=True):
                context.execute(f"INSERT INTO {table} FROM {rows}")
        del aggregates  # free this tile before the next is allocated
    return tables[0], tables[1]
