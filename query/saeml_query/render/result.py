"""`Result`, the rows of a query. Importing this module loads neither DuckDB nor NumPy."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, get_args

from saeml_query.render import tables
from saeml_schema.errors import (
    SaedbError,
    format_count,
    format_list,
    make_unknown_error,
    option,
    warn,
)

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import polars as pl
    import pyarrow as pa
    from duckdb import DuckDBPyRelation
    from matplotlib.figure import Figure

    from saeml_query.render.token_heatmap import TokenHeatmap

T = TypeVar("T")
OutputFormat = Literal["csv", "raw-csv", "json", "parquet"]
Fetch = Callable[[Callable[["DuckDBPyRelation"], Any]], Any]
Features = dict[str, list[int]]  # by SAE
HeatmapBuilder = Callable[["Result"], "TokenHeatmap"]


class Side(NamedTuple):
    """What selects one side of a comparison."""

    condition: str | None
    sae: str | None
    segment: str | Sequence[str] | None

    @property
    def name(self) -> str:
        segments = [self.segment] if isinstance(self.segment, str) else self.segment or []
        return ", ".join(filter(None, [self.condition, self.sae, *segments]))


class Origin(NamedTuple):
    """The query that produced a result, for use by `plot`, `html` and `save_set`."""

    measure: str | None  # the built-in query's name, such as "diff"; None for user SQL
    call: str  # the method call or command line, which a saved set records
    # The parameters are the name, the features, `call`, `overwrite`, and the features by group.
    save_set: Callable[[str, Features, str, bool, dict[tuple[object, ...], Features]], int]
    sides: tuple[Side, Side] | None = None  # of a comparison of two


class Result:
    """The rows of a query.

    It converts to pandas, Polars and Arrow, iterates as dictionaries, and displays in a notebook.
    `sql` is the SQL that was executed.
    """

    def __init__(self, fetch: Fetch, sql: str, build_heatmap: HeatmapBuilder | None = None) -> None:
        self._fetch, self.sql, self._build_heatmap = fetch, sql, build_heatmap
        self.origin: Origin | None = None
        self.group_columns: list[str] = []  # of `by`
        self.empty_message = tables.NO_ROWS_MESSAGE
        self.render_page: Callable[[Result], str] | None = None  # for `html`, without a heatmap

    @staticmethod
    def of(table: Any, sql: str = "FROM rows") -> "Result":
        """Wrap your own table in a result, to save or display it like a query's.

        Args:
            table: A data frame or an Arrow table.
            sql: A query, in which `table` is named `rows`.

        Example:
            >>> saeml.Result.of(store.features().df(), "FROM rows LIMIT 2").columns[:3]
            ['sae', 'layer', 'feature']
        """
        from saeml_schema.database import connect

        connection = connect()
        connection.register("rows", table)
        return Result(lambda convert: convert(connection.sql(sql)), sql)

    def using(self, convert: "Callable[[DuckDBPyRelation], T]") -> T:
        """Apply a function to the rows as a DuckDB relation, and return its result.

        Args:
            convert: Receives the relation, which is valid only until `convert` returns.

        Example:
            >>> store.features(limit=3).using(lambda rows: rows.count("*").fetchall())
            [(3,)]
        """
        converted: T = self._fetch(convert)
        return converted

    @property
    def columns(self) -> list[str]:
        """The column names."""
        return self.using(lambda rows: rows.columns)

    def limit(self, count: int | None) -> "Result":
        """Return a result with only the first rows.

        Args:
            count: Maximum number of rows, across all SAEs and groups; 0 or None for no limit.

        Example:
            >>> len(store.features().limit(3))
            3
        """
        if not count:
            return self
        if count < 0:
            raise SaedbError(f"The limit must be a number of rows, or 0 for all, but is {count}.")

        def fetch(convert: Callable[["DuckDBPyRelation"], T]) -> T:
            return self.using(lambda rows: convert(rows.limit(count)))

        result = Result(fetch, self.sql, self._build_heatmap)
        result.group_columns = self.group_columns
        result.empty_message, result.render_page = self.empty_message, self.render_page
        if self.origin:
            result.origin = self.origin._replace(call=f"{self.origin.call}.limit({count})")
        return result

    def df(self) -> "pd.DataFrame":
        """Return the rows as a pandas data frame.

        Example:
            >>> densities = store.features().df().set_index("feature")["density"]
        """
        return self.using(lambda rows: rows.df())

    def pl(self) -> "pl.DataFrame":
        """Return the rows as a Polars data frame. Polars must be installed.

        Example:
            >>> store.features(limit=3).pl().height
            3
        """
        return self.using(lambda rows: rows.pl())

    def arrow(self) -> "pa.Table":
        """Return the rows as an Arrow table.

        Example:
            >>> store.features(limit=3).arrow().num_rows
            3
        """
        return self.using(lambda rows: rows.to_arrow_table())

    def numpy(self) -> "dict[str, np.ndarray]":
        """Return an array for each column. A column that contains NULL is a masked array.

        Example:
            >>> store.features(limit=3).numpy()["density"].shape
            (3,)
        """
        return self.using(lambda rows: rows.fetchnumpy())

    def fetchall(self) -> list[tuple[Any, ...]]:
        """Return the rows as tuples.

        Example:
            >>> store.sql("SELECT min(sentence) FROM sentences").fetchall()
            [(0,)]
        """
        return self.using(lambda rows: rows.fetchall())

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows as dictionaries.

        Example:
            >>> store.sql("SELECT min(sentence) AS first FROM sentences").rows()
            [{'first': 0}]
        """
        columns = self.columns
        return [dict(zip(columns, row, strict=True)) for row in self.fetchall()]

    def save(self, path: str | os.PathLike[str], format: OutputFormat | None = None) -> None:
        """Write the rows to a file.

        Args:
            path: The output file, which is replaced atomically.
            format: Default: inferred from the file extension. `csv` prefixes an apostrophe to text
                that a spreadsheet would evaluate as a formula, and `raw-csv` does not.

        Example:
            >>> store.features().save("features.csv")
        """
        from saeml_query.render.file_export import write_rows
        from saeml_schema.write.atomic_write import write_atomically

        file_format = format or Path(path).suffix.lower().removeprefix(".")
        if file_format not in get_args(OutputFormat):
            raise make_unknown_error("format", file_format, get_args(OutputFormat))
        with write_atomically(Path(path)) as temporary_path:
            self.using(lambda rows: write_rows(rows, temporary_path, file_format))

    def save_set(self, name: str, *, overwrite: bool = False) -> int:
        """Save the rows' features as a feature set, with the originating call. Returns their count.

        Any query can then select the set with `only`, or exclude it with `without`. A result that
        is grouped with `by` also saves each group's features, as `name/value`.

        Args:
            name: The set's name. An unedited set that the same query saved is replaced.
            overwrite: Replace any other set of that name.

        Example:
            >>> store.features(limit=5).save_set("common")
            5
        """
        if not (self.origin and {"sae", "feature"} <= set(self.columns)):
            raise SaedbError(
                "Only a store's query with the columns sae and feature can be saved as a set. "
                f"This result has: {format_list(self.columns)}."
            )
        features = self._group_features([]).get((), {})
        groups = self._group_features(self.group_columns) if self.group_columns else {}
        feature_count = self.origin.save_set(name, features, self.origin.call, overwrite, groups)
        if self.origin.measure in ("diff", "shared", "correlate") and (
            insignificant_count := self.using(lambda rows: len(rows.filter("NOT significant")))
        ):
            warn(
                f"Of the rows saved as {name!r}, {format_count(insignificant_count, 'is', 'are')} "
                f"not significant. To exclude them, pass {option('significant', True)}."
            )
        return feature_count

    def _group_features(self, columns: list[str]) -> dict[tuple[object, ...], Features]:
        from saeml_schema.database import quote_identifier

        keys = [f"{quote_identifier(column)}::VARCHAR" for column in columns]
        condition = "sae IS NOT NULL AND feature IS NOT NULL"
        members = "list(DISTINCT feature)"
        if self.origin and self.origin.measure == "cooccur" and "other_feature" in self.columns:
            members = f"list_distinct({members} || list(DISTINCT other_feature))"
        aggregates = ", ".join([*keys, "sae", f"list_sort({members})"])
        groups: dict[tuple[object, ...], Features] = {}
        for *key, sae, features in self.using(
            lambda rows: rows.filter(condition).aggregate(aggregates).order("ALL").fetchall()
        ):
            groups.setdefault(tuple(key), {})[sae] = features
        return groups

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Plot the result as a Matplotlib figure. The chart type depends on the query.

        Args:
            path: Also save the figure to this file. Its extension sets the format: pdf, svg or png.

        Example:
            >>> figure = store.features().plot("features.pdf")
        """
        from saeml_query.render.figures import plot_result
        from saeml_schema.write.atomic_write import write_atomically

        if not (self.origin and self.origin.measure):
            raise SaedbError("Only built-in queries have figures. Otherwise, use .df().plot().")
        side_names = [side.name for side in self.origin.sides or ()]
        figure: Figure = plot_result(self.origin.measure, self.df(), side_names)
        if path is not None:
            file_format = Path(path).suffix.lower()[1:]
            if file_format not in (formats := figure.canvas.get_supported_filetypes()):
                raise make_unknown_error("figure format", file_format, formats)
            with write_atomically(Path(path)) as temporary_path:
                figure.savefig(temporary_path, format=file_format, dpi=300)
        return figure

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return iter(self.rows())

    def __len__(self) -> int:
        return int(self.using(lambda rows: rows.count("*").fetchall()[0][0]))

    @cached_property
    def heatmap(self) -> "TokenHeatmap | None":
        """The token heatmap of `top` and `show`."""
        return self._build_heatmap(self) if self._build_heatmap else None

    def html(self) -> str:
        """Return a self-contained page: the heatmap of `top` or `show`, or `diff`'s findings.

        Example:
            >>> page = store.show(0).html()
        """
        if self.render_page:
            return self.render_page(self)
        if not self.heatmap:
            raise SaedbError("Only top, show and diff have a page. Otherwise, use .df().to_html().")
        return self.heatmap.render_page()

    def head(self, most: int | None = 40) -> tables.Table:
        """Return the first rows as a table with the methods `text` and `html`.

        Args:
            most: Maximum number of rows; None for all.

        Example:
            >>> text = store.features().head(5).text()
        """
        columns, rows = self.using(
            lambda rows: (rows.columns, (rows.limit(most + 1) if most else rows).fetchall())
        )
        is_truncated = bool(most and len(rows) > most)
        return tables.Table(columns, rows[:most], is_truncated, self.empty_message)

    def __repr__(self) -> str:
        return self.head().text()

    def _repr_html_(self) -> str:
        return self.heatmap.render_fragment() if self.heatmap else self.head().html()
