"""A `Result` for point lookups, whose few rows do not justify creating a DuckDB table."""

from collections.abc import Callable
from typing import Any

import numpy as np
from duckdb import DuckDBPyRelation

from saeml_query.render.result import HeatmapBuilder, Result, T
from saeml_schema.database import Connection

_NUMPY_DTYPES = {"VARCHAR": "O", "INTEGER": "i4", "BIGINT": "i8", "FLOAT": "f4", "DOUBLE": "f8"}


class InMemoryResult(Result):
    """Holds rows as tuples, and loads them into DuckDB only for a conversion."""

    def __init__(
        self,
        cursor: Connection,
        types: dict[str, str],  # DuckDB type by column name
        rows: list[tuple[Any, ...]],
        sql: str,
        build_heatmap: HeatmapBuilder | None = None,
    ) -> None:
        def fetch(convert: Callable[[DuckDBPyRelation], T]) -> T:
            select = ", ".join(f'unnest(?::{dtype}[]) AS "{name}"' for name, dtype in types.items())
            columns = [[row[index] for row in rows] for index in range(len(types))]
            cursor.execute(f"CREATE TEMP TABLE IF NOT EXISTS result AS SELECT {select}", columns)
            return convert(cursor.table("result"))

        super().__init__(fetch, sql, build_heatmap)
        self._types, self._rows = types, rows

    @property
    def columns(self) -> list[str]:
        return list(self._types)

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)

    def numpy(self) -> dict[str, np.ndarray]:
        has_other_types = not _NUMPY_DTYPES.keys() >= set(self._types.values())
        if has_other_types or any(None in row for row in self._rows):
            return super().numpy()
        return {
            name: np.array([row[index] for row in self._rows], _NUMPY_DTYPES[dtype])
            for index, (name, dtype) in enumerate(self._types.items())
        }

    def __len__(self) -> int:
        return len(self._rows)
