"""`StoreReader`: the read-only queries of a store.

Each method declares and documents its parameters, and calls its implementation in
`saeml_query.measures`. Those imports are lazy, so `saedb --help` loads neither DuckDB nor NumPy.
"""

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar

from saeml.api.docstrings import document_common_parameters
from saeml_query.arguments import (
    Average,
    CooccurrenceLevel,
    CooccurrenceSort,
    Direction,
    Metric,
    Names,
    Numbers,
    Pool,
    Sort,
    TargetType,
    parse_integer,
    resolve_saes,
    to_list,
)
from saeml_query.render.result import Origin, Result, Side
from saeml_schema.errors import SaedbError, format_list, option, require_extra

if TYPE_CHECKING:
    from scipy.sparse import csr_array

    from saeml_ingest.run.adhoc_encoder import AdhocEncoder
    from saeml_query.engine.selection import Selection
    from saeml_query.measures.column_summaries import ColumnSummary
    from saeml_query.measures.contents import Contents
    from saeml_query.measures.matrix import Matrix
    from saeml_schema.read.snapshot import Snapshot

P = ParamSpec("P")
T = TypeVar("T")
PathLike = str | os.PathLike[str]
_MATCH_SAES = ("sae", "other")  # the parameters of `match` that take an SAE's name or layer
_QueryMethod = Callable[Concatenate["StoreReader", P], T]


def _wrap_query(method: _QueryMethod[P, T]) -> _QueryMethod[P, T]:
    """Validate the arguments, run `method` under `read_snapshot`, and set `Result.origin`."""
    name = method.__name__
    _, *parameters = inspect.signature(method).parameters.values()
    defaults = {parameter.name: parameter.default for parameter in parameters}

    @functools.wraps(document_common_parameters(method))
    def run_query(self: "StoreReader", /, *args: P.args, **kwargs: P.kwargs) -> T:
        arguments: dict[str, Any] = dict(zip(defaults, args, strict=False)) | kwargs
        self._validate_arguments(arguments)
        result = self.read_snapshot(lambda _: method(self, *args, **kwargs))
        if isinstance(result, Result) and not result.origin:  # unless a nested query set it
            if name == "match":  # record SAE names, because a layer may later have several SAEs
                arguments |= {key: self._resolve_sae_name(arguments[key]) for key in _MATCH_SAES}
            call = f"store.{name}({format_arguments(arguments, defaults)})"
            measure, sides = None if name == "sql" else name, _get_sides(arguments)
            result.origin = Origin(measure, call, self._save_set, sides)
        return result

    return run_query


def _get_sides(arguments: Mapping[str, Any]) -> tuple[Side, Side] | None:
    left, right = (
        Side(arguments.get(side), arguments.get(f"{side}_sae"), arguments.get(f"{side}_segment"))
        for side in ("left", "right")
    )
    return (left, right) if left.name and right.name else None


def format_arguments(arguments: Mapping[str, Any], defaults: Mapping[str, object]) -> str:
    """Format the non-default arguments as `name=value`, with NumPy values as Python literals."""
    literals = {
        name: repr(value.tolist() if hasattr(value, "tolist") else value)
        for name, value in arguments.items()
    }
    return ", ".join(
        f"{name}={literals[name]}"
        for name, default in defaults.items()
        if name in literals and literals[name] != repr(default)
    )


class StoreReader:
    """The queries of a store, on one snapshot of it. `Store` adds the methods that write."""

    _adhoc_encoder: "AdhocEncoder | None" = None  # keeps the model loaded between `text=` queries

    def __init__(self, path: PathLike, *, scheduler: str | None = None) -> None:
        self.scheduler = scheduler
        self.snapshot = self._open_snapshot(os.fspath(path))
        self.path: Path | str = self.snapshot.root  # a str is the URL of a remote store
        if scheduler is not None:
            require_extra("cluster", "distributed")
            from saeml_query.engine.dask_tasks import check_scheduler

            check_scheduler(scheduler)

    def __getstate__(self) -> dict[str, object]:
        """Omit the loaded model, which the next `text=` query reloads."""
        return vars(self) | {"_adhoc_encoder": None}

    def __repr__(self) -> str:
        return f"<saeml.Store {self.path}: {self.headline}>"

    def refresh(self) -> Self:
        """Advance to the latest commit, to see the writes of other processes.

        Example:
            >>> store = store.refresh()
        """
        self.snapshot = self._open_snapshot(str(self.path))
        return self

    @property
    def local_path(self) -> Path:
        """The directory to write to. For a remote store this raises `SaedbError`."""
        from saeml_schema.write.writer import check_is_local

        check_is_local(self.path)
        return Path(self.path)

    @property
    def headline(self) -> str:
        """The store's sentence, token, activation and byte counts, as one line."""
        from saeml_query.measures.info import format_totals

        return format_totals(self.snapshot.manifest)

    def read_snapshot(self, read: "Callable[[Snapshot], T]") -> T:
        """Call `read` on the snapshot, retrying on the latest one if compaction removed its files.

        This is for saedb's own packages: `Snapshot` is not a stable interface.

        Args:
            read: Takes the snapshot. A DuckDB error that it raises becomes a `SaedbError`.

        Example:
            >>> store.read_snapshot(lambda snapshot: list(snapshot.manifest.saes))
            ['my-sae']
        """
        from saeml_query.engine.tasks import use_scheduler
        from saeml_query.measures.user_sql import translate_duckdb_errors
        from saeml_schema.read.snapshot import retry_on_stale_snapshot

        def try_read(snapshot: "Snapshot") -> T:
            self.snapshot = snapshot
            return read(snapshot)

        with translate_duckdb_errors(self.snapshot), use_scheduler(self.path, self.scheduler):
            return retry_on_stale_snapshot(self.snapshot, try_read)

    @_wrap_query
    def info(
        self,
        *,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        limit: int | None = None,
    ) -> Result:
        """Return a row for each SAE, with its sentence, token and activation counts.

        `l0` excludes special tokens. `explained_variance` was measured on a sample at ingest.

        Example:
            >>> store.info(where="language = 'sr'").rows()[0]["sentences"]
            18
        """
        from saeml_query.measures.info import compute_info

        if not self.snapshot.manifest.saes:
            return self.sql("SELECT sae, layer, model, hook, width FROM saes")
        return compute_info(self._select(where=where, sae=sae, layer=layer, limit=limit))

    def overview(self) -> str:
        """Return the store's size, columns, languages and segments, as `saedb info` prints them.

        Example:
            >>> print(store.overview())
            30 sentences, ...
        """
        from saeml_query.measures.info import format_overview

        return self.read_snapshot(format_overview)

    def contents(self) -> "Contents":
        """Return the store's SAEs, columns, segments, languages, scripts, sources and size.

        Example:
            >>> [sae.name for sae in store.contents().saes]
            ['my-sae']
        """
        from saeml_query.measures.contents import read_contents

        return self.read_snapshot(read_contents)

    @_wrap_query
    def summarize_columns(
        self, column: Names = None, *, where: str | None = None
    ) -> "list[ColumnSummary]":
        """Summarize columns of the sentences, to choose a target or two sides to compare.

        A summary has `name`, `target_type`, `n_sentences`, `n_values` and `division`. That is two
        SQL conditions with their sentence counts: the two commonest classes, or the most even split
        of a number. It is None for IDs, free text and columns that are nearly constant.

        Args:
            column: Default: the input's own columns, then language, script and source.

        Example:
            >>> store.summarize_columns("language")[0].division
            Division(left="language = 'sr'", right="language = 'en'", left_count=18, right_count=12)
        """
        from saeml_query.measures.column_summaries import summarize_columns

        return summarize_columns(self._select(where=where), column)

    def tables(self) -> dict[str, dict[str, str]]:
        """Return the SQL schema: for each table, the type of each column.

        Example:
            >>> store.tables()["activations"]["value"]
            'FLOAT'
        """
        from saeml_query.measures.contents import describe_tables

        return self.read_snapshot(describe_tables)

    @_wrap_query
    def sql(self, query: str, parameters: Sequence[Any] | None = None) -> Result:
        """Run DuckDB SQL on the store's tables. A SELECT runs lazily, when its rows are read.

        Args:
            query: One or more SQL statements. The last one produces the rows.
            parameters: A value for each `?` placeholder in the last statement.

        Example:
            >>> store.sql("SELECT language FROM sentences WHERE sentence = ?", [0]).fetchall()
            [('en',)]
        """
        from saeml_query.measures.user_sql import run_sql

        return run_sql(self.snapshot, query, parameters)

    @_wrap_query
    def matrix(
        self,
        *,
        pool: Pool | None = None,
        threshold: float | None = None,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> "Matrix":
        """Return one SAE's activations as a SciPy CSR array, and a data frame of its row keys.

        Column f is always feature f. A feature excluded by `only` or `without` has an empty column.

        Args:
            pool: Return a row per sentence, pooled by this method, instead of a row per token.
            limit: Maximum number of rows; 0 for all.

        Example:
            >>> values, keys = store.matrix(pool="mean", where="language = 'sr'")
            >>> values.shape[0], len(keys["script"])
            (18, 18)
        """
        from saeml_query.measures.matrix import read_matrix

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        return read_matrix(selection, pool, threshold)

    @document_common_parameters
    def sentence(
        self, sentence: int, *, sae: str | None = None, layer: int | None = None
    ) -> "csr_array":
        """Return one sentence's activations, with a row per token, including special tokens.

        Example:
            >>> last_token = store.sentence(3).toarray()[-1]
        """
        from saeml_query.measures.matrix import read_sentence_matrix

        return self.read_snapshot(
            lambda snapshot: read_sentence_matrix(snapshot, sentence, sae, layer)
        )

    @_wrap_query
    def sets(self, name: Names = None, *, sae: Names = None, layer: Numbers = None) -> Result:
        """List the saved feature sets with the commands that created them, or one set's features.

        Args:
            name: List the features of this set, or of the union of these sets.

        Example:
            >>> _ = store.features(limit=5).save_set("common")
            >>> store.sets().rows()
            [{..., 'name': 'common', 'features': 5, 'origin': 'store.features(limit=5)'}]
        """
        from saeml_query.measures.sets import list_sets

        return list_sets(self._select(sae=sae, layer=layer), name)

    @_wrap_query
    def find(
        self,
        pattern: str,
        *,
        regex: bool = False,
        case: bool = False,
        threshold: float | None = None,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find the features that fire on a word, a phrase or a regular expression.

        An occurrence consists of the tokens that overlap a match. `recall` is the fraction of
        occurrences in which a feature fires, and `precision` the fraction of its active tokens that
        lie in an occurrence. Rows are sorted by `f1`, their harmonic mean. `example` is the
        feature's max-activating occurrence.

        Example:
            >>> store.find("the", limit=3).columns[2:8]
            ['feature', 'f1', 'precision', 'recall', 'occurrences', 'mean']
        """
        from saeml_query.measures.search.find import find_features

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        return find_features(selection, pattern, regex, case, threshold)

    @_wrap_query
    def containing(
        self,
        pattern: str,
        *,
        regex: bool = False,
        case: bool = False,
        where: str | None = None,
        limit: int | None = None,
    ) -> Result:
        """Find the sentences that contain a word, a phrase or a regular expression.

        Matching is the same as in `find`. The first occurrence is `text[start:stop]`.

        Args:
            limit: Maximum number of sentences; 0 for all.

        Example:
            >>> store.containing("the").columns[3:]
            ['occurrences', 'start', 'stop', 'text']
        """
        from saeml_query.measures.search.containing import find_containing_sentences

        selection = self._select(where=where, limit=limit)
        return find_containing_sentences(selection, pattern, regex, case)

    @_wrap_query
    def token(
        self,
        sentence: int | None = None,
        position: int | None = None,
        *,
        text: str | None = None,
        threshold: float | None = None,
        segment: Names = None,
        special: bool = False,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """List the active features at one or every token of a sentence, by descending value.

        Args:
            position: Zero-based index of the token in the sentence. Default: every token.
            limit: Maximum number of features per token; 0 for all.

        Example:
            >>> store.token(0, 2).columns[2:]
            ['position', 'token', 'feature', 'value']
        """
        from saeml_query.measures.search.token import read_token_features

        selection = self._select(segment, special, None, sae, layer, only, without, limit)
        if text is None:
            sentence_id = parse_integer("sentence", sentence)
            return read_token_features(selection, sentence_id, position, threshold)
        encoded = self._select_text(text, sentence, selection, segment, special, only, without)
        return read_token_features(encoded, 0, position, threshold)

    @_wrap_query
    def match(
        self,
        sae: str | int,
        other: str | int,
        *,
        feature: Numbers = None,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Match each feature to its most correlated feature in another layer, width or model.

        `correlation` is Pearson's r, including zeros. It is computed over tokens if both SAEs have
        the same tokens, and otherwise over max-pooled sentences. `jaccard` is the Jaccard index of
        where the two features are active, and `mutual` is true if each is the other's best match.
        `n_shared` counts where both are active, and pairs with fewer than ten come last.
        `feature`, `only` and `without` filter the rows without changing their values.

        Args:
            sae: Name or layer of the SAE whose features get a row.
            other: Name or layer of the SAE to search for matches.
            feature: Use only the features with these indices.

        Example:
            >>> _ = saeml.ingest("study.saedb", "sentences.csv", sae="my-other-sae")
            >>> store.refresh().match("my-sae", "my-other-sae", limit=3).columns[2:7]
            ['feature', 'other_feature', 'correlation', 'jaccard', 'mutual']
        """
        from saeml_query.measures.search.match import match_features

        sae, other = self._resolve_sae_name(sae), self._resolve_sae_name(other)
        selection = self._select(segment, special, where, sae, None, only, without, limit)
        return match_features(selection, other, feature)

    @_wrap_query
    def focus(
        self,
        segment: Names,
        *,
        by: Names = None,
        top: int = 500,
        p: float = 0.8,
        average: Average = "firing",
        count: bool = False,
        threshold: float = 0.0,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find the features that fire mostly in one segment.

        A feature's focus `ratio` in a sentence is the fraction of its active tokens in the segment.

        Args:
            segment: The segment's name. Several names select their union.

        Example:
            >>> question_features = store.focus(["question", "option"], p=0.9)
        """
        from saeml_query.measures.focus import compute_focus

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        return compute_focus(selection, by, top, p, average, count, threshold)

    @document_common_parameters
    def tf(
        self,
        *,
        by: Names = None,
        top: int = 500,
        p: float = 0.8,
        average: Average = "firing",
        count: bool = False,
        threshold: float = 0.0,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find task instruction-focused (TF) features of prompts. See `focus`.

        Example:
            >>> counts = store.tf(by="language", count=True)
        """
        return self.focus(
            "instruction",
            by=by,
            top=top,
            p=p,
            average=average,
            count=count,
            threshold=threshold,
            special=special,
            where=where,
            sae=sae,
            layer=layer,
            only=only,
            without=without,
            limit=limit,
        )

    @document_common_parameters
    def hf(
        self,
        *,
        by: Names = None,
        top: int = 500,
        p: float = 0.8,
        average: Average = "firing",
        count: bool = False,
        threshold: float = 0.0,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find heading-focused (HF) features of prompts. See `focus`.

        Example:
            >>> strict = store.hf(p=0.95)
        """
        return self.focus(
            "heading",
            by=by,
            top=top,
            p=p,
            average=average,
            count=count,
            threshold=threshold,
            special=special,
            where=where,
            sae=sae,
            layer=layer,
            only=only,
            without=without,
            limit=limit,
        )

    @_wrap_query
    def features(
        self,
        *,
        by: Names = None,
        feature: Numbers = None,
        label: str | None = None,
        sort: Sort = "density",
        ascending: bool = False,
        dead: bool = False,
        min_density: float | None = None,
        threshold: float | None = None,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Compute each feature's activation statistics: density, mean and maximum.

        A feature selected by `feature`, `label` or `only` has a row even if it never fires.

        Args:
            by: Group the rows by this column, or by segment.
            feature: Use only the features with these indices.
            label: Use only the features with a label that contains a case-insensitive match of
                this regular expression.
            sort: The column to sort by, in descending order. specificity needs `by`, and ranks the
                features that fire on at least ten tokens by the group's share of their density.
            ascending: Sort in ascending order.
            dead: Return the dead features, which never fire.
            min_density: Use only the features that fire on at least this fraction of tokens.

        Example:
            >>> store.features(by="script", sort="max", limit=3).columns[2:6]
            ['script', 'feature', 'n_tokens', 'n_sentences']
        """
        from saeml_query.measures.features import compute_features

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        return compute_features(
            selection, by, feature, label, threshold, sort, ascending, dead, min_density
        )

    @_wrap_query
    def top(
        self,
        feature: Numbers = None,
        *,
        quantiles: int | None = None,
        seed: int = 0,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find a feature's max-activating examples, each with its peak token in context.

        Args:
            feature: One or more feature indices. Default: the features of the set `only`.
            quantiles: Split the sentences into this many activation quantiles, and sample each.
            limit: Maximum number of sentences per feature; 0 for all. Default: 20.

        Example:
            >>> store.top(5, limit=3).columns[2:]
            ['feature', 'sentence', 'position', 'value', 'token', 'context']
        """
        from saeml_query.measures.top import find_top_examples

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        return find_top_examples(selection, feature, quantiles, seed)

    @_wrap_query
    def show(
        self,
        sentence: Numbers = None,
        *,
        text: str | None = None,
        feature: Numbers = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Show sentences as token heatmaps of feature activations.

        Args:
            sentence: One or more sentence IDs. Default: the sentences that `where` selects.
            feature: The features to highlight. Default: the three with the highest maximum
                activation in these sentences.
            limit: Maximum number of sentences; 0 for all.

        Example:
            >>> page = store.show([0, 1], feature=5).html()
        """
        from saeml_query.measures.show import show_sentences

        selection = self._select(None, special, where, sae, layer, only, without, limit)
        if text is None:
            return show_sentences(selection, sentence, feature)
        encoded = self._select_text(text, sentence, selection, None, special, only, without)
        return show_sentences(encoded, 0, feature)

    @_wrap_query
    def cooccur(
        self,
        feature: int | None = None,
        *,
        by: CooccurrenceLevel = "token",
        sort: CooccurrenceSort | None = None,
        min_count: int | None = None,
        threshold: float | None = None,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find the features that fire together: with one feature, or among all pairs.

        `npmi` is the normalized pointwise mutual information: 1 for features that only fire
        together, and 0 for independent ones. Without `feature`, each pair has one row.

        Args:
            feature: Feature index. Default: all pairs of features.
            by: The unit in which two features must both fire to count as co-occurring.
            sort: The column to sort by. Default: jaccard for one feature, and npmi for all pairs.
            min_count: Keep the pairs that co-occur at least this many times. Default: 1 for one
                feature, and 10 for all pairs.
            limit: Maximum number of rows per SAE; 0 for all. Default: a million for all pairs.

        Example:
            >>> cooccurring = store.cooccur(5, by="sentence", limit=10)
            >>> store.cooccur(limit=10).columns[2:6]
            ['feature', 'other_feature', 'npmi', 'together']
        """
        from saeml_query.measures.cooccur import compute_cooccurrence

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        return compute_cooccurrence(
            selection, feature, by=by, sort=sort, min_count=min_count, threshold=threshold
        )

    @_wrap_query
    def rank(
        self,
        feature: Numbers = None,
        *,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Rank the sentences by how strongly they activate some features.

        `score` is the sum of the features' maxima in the sentence, each divided by that feature's
        maximum in the store.

        Args:
            feature: Score by this feature. Default: the features of the set `only`.
            limit: Maximum number of sentences per SAE; 0 for all.

        Example:
            >>> store.rank([3, 5], limit=3).columns[2:]
            ['sentence', 'score', 'text']
        """
        from saeml_query.measures.rank import rank_sentences

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        return rank_sentences(selection, feature)

    @_wrap_query
    def jaccard(
        self,
        left: str,
        right: str,
        on: Names = None,
        *,
        by: Names = None,
        pool: Pool = "last",
        threshold: float = 0.1,
        max_density: float | None = None,
        unlike: Names = None,
        cluster: Names = None,
        ignore_length: bool = False,
        per_pair: bool = False,
        all_pairs: bool = False,
        retrieval: bool = False,
        seed: int = 0,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Compute the Jaccard index of paired sentences' features, and a mismatched baseline.

        `excess` is the overlap above `baseline`, which pairs each left sentence with non-partners
        of its partner's length. The intervals, the baseline and the excess count identical pairs
        once, and `distinct` is the resulting effective sample size.

        Args:
            by: Run one comparison for each value of this column. If `left` or `right` selects
                a single value, that value is compared with every value that the other selects.
            all_pairs: Return the Jaccard index of every left sentence with every right sentence.

        Example:
            >>> sides = "script = 'Latn'", "script = 'Cyrl'"
            >>> result = store.jaccard(*sides, on=["item", "variant"], where="language = 'sr'")
            >>> result.rows()[0]["pairs"]
            9
        """
        from saeml_query.measures.jaccard import OverlapOptions, compute_jaccard

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        options = OverlapOptions(
            unlike=unlike,
            cluster=cluster,
            per_pair=per_pair,
            retrieval=retrieval,
            seed=seed,
            ignore_length=ignore_length,
        )
        return compute_jaccard(
            selection, left, right, on, by, pool, threshold, max_density, all_pairs, **options
        )

    @_wrap_query
    def compare(
        self,
        comparisons: Mapping[str, tuple[str, str]],
        on: Names,
        *,
        pool: Pool = "last",
        threshold: float = 0.1,
        max_density: float | None = None,
        variants: Sequence[Mapping[str, Any]] = ({},),
        strict: bool = True,
        unlike: Names = None,
        cluster: Names = None,
        ignore_length: bool = False,
        per_pair: bool = False,
        retrieval: bool = False,
        seed: int = 0,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Run `jaccard` for several comparisons and settings, pooling each sentence once.

        Args:
            comparisons: The left and right SQL conditions of each comparison, keyed by its name.
            variants: Overrides of `pool`, `threshold` or `max_density`. Each gets separate rows.
            strict: Raise if a comparison is impossible, instead of skipping it with a warning.

        Example:
            >>> scripts = {"scripts": ("script = 'Latn'", "script = 'Cyrl'")}
            >>> pools = [{"pool": "last"}, {"pool": "any"}]
            >>> len(store.compare(scripts, "item,variant", variants=pools, where="language = 'sr'"))
            2
        """
        from saeml_query.measures.jaccard import OverlapOptions, compute_comparisons

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        options = OverlapOptions(
            unlike=unlike,
            cluster=cluster,
            per_pair=per_pair,
            retrieval=retrieval,
            seed=seed,
            ignore_length=ignore_length,
        )
        return compute_comparisons(
            selection, comparisons, on, pool, threshold, max_density, variants, strict, **options
        )

    @_wrap_query
    def diff(
        self,
        left: str | None = None,
        right: str | None = None,
        on: Names = None,
        *,
        by: Names = None,
        left_sae: str | None = None,
        right_sae: str | None = None,
        left_segment: Names = None,
        right_segment: Names = None,
        direction: Direction = "both",
        covariate: Names = None,
        ignore_length: bool = False,
        cluster: Names = None,
        pool: Pool = "any",
        threshold: float = 0.0,
        fdr: float = 0.05,
        significant: bool = False,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find the features that distinguish two groups, or each group from the rest.

        `difference` and its interval are raw. `adjusted_difference`, its interval, `p` and `q`
        allow for the sentences' lengths and the covariates, and `test` names the test. Identical
        observations count once, and `distinct` is the resulting effective sample size.

        Args:
            by: Instead of `left` and `right`, test each value of this column against the rest.
                Sentences where it is NULL are excluded.
            left_sae: Instead of `left` and `right`, pair each sentence with itself under two
                SAEs that have the same weights, on two models. This is the left SAE's name.
            right_sae: The right SAE's name.
            left_segment: Instead of `left` and `right`, pair two segments of each sentence.
                This is the left segment's name.
            right_segment: The right segment's name.
            direction: Return only the features whose adjusted difference favours this group. With
                `by`, the left group is the sentences that have the value.
            pool: Compare presence at any token (any or max), the last token (last) or the last
                that is not punctuation (last-word), or compare the mean values (mean).

        Example:
            >>> specific = store.diff(by="language", direction="left", limit=5)
        """
        from saeml_query.measures.significance.diff import DiffSides, compute_diff
        from saeml_query.measures.significance.request import TestRequest

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        sides = DiffSides(left, right, on, by, left_sae, right_sae, left_segment, right_segment)
        request = TestRequest(
            pool=pool,
            threshold=threshold,
            ignore_length=ignore_length,
            covariate=covariate,
            cluster=cluster,
            fdr=fdr,
            significant=significant,
        )
        result = compute_diff(selection, sides, direction, request)

        def render_page(rows: Result) -> str:
            from saeml_query.measures.analysis.diff_page import render_diff_page

            return selection.run_with_retry(
                lambda current: render_diff_page(current, rows, by, request)
            )

        result.render_page = render_page
        return result

    @_wrap_query
    def correlate(
        self,
        target: str,
        *,
        covariate: Names = None,
        cluster: Names = None,
        pool: Pool = "any",
        threshold: float = 0.0,
        fdr: float = 0.05,
        significant: bool = False,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find the features whose values follow a numeric column, at equal length.

        `r` is the partial correlation of a feature's pooled value with `target`, given the
        sentences' lengths and the covariates. `p` is robust to outliers and to unequal variances.
        Identical observations count once: `n_active` of the `distinct` ones have the feature.

        Args:
            target: A numeric column. Sentences where it is NULL are excluded.

        Example:
            >>> store.correlate("item", limit=5).columns[2:6]
            ['feature', 'r', 'ci_low', 'ci_high']
        """
        from saeml_query.measures.significance.correlate import compute_correlations
        from saeml_query.measures.significance.request import TestRequest

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        request = TestRequest(
            pool=pool,
            threshold=threshold,
            covariate=covariate,
            cluster=cluster,
            fdr=fdr,
            significant=significant,
        )
        return compute_correlations(selection, target, request)

    @_wrap_query
    def probe(
        self,
        target: str,
        *,
        target_type: TargetType | None = None,
        k: Numbers = None,
        covariate: Names = None,
        cluster: Names = None,
        pool: Pool = "any",
        threshold: float = 0.0,
        seed: int = 0,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
    ) -> Result:
        """Measure how well a few features predict a column, on held-out sentences.

        This is a k-sparse probe: in each of five folds, it selects k features and fits a logistic
        or ridge regression. `score` is the held-out macro-averaged AUC, or R². `baseline` is the
        same model on length and the covariates alone, and `features` is the selection on all rows.

        Args:
            target: The column to predict. Sentences where it is NULL are excluded.
            k: Number of features. Default: 1, 5 and 20.
            covariate: Add this column to the baseline.
            cluster: Keep sentences with the same value in this column in one fold.

        Example:
            >>> store.probe("language", k=5).columns[2:]
            ['k', 'metric', 'score', 'ci_low', 'ci_high', 'baseline', 'features']
        """
        from saeml_query.measures.probe import compute_probe

        return compute_probe(
            self._select(segment, special, where, sae, layer, only, without),
            target,
            target_type=target_type,
            k=k,
            covariate=covariate,
            cluster=cluster,
            pool=pool,
            threshold=threshold,
            seed=seed,
        )

    @_wrap_query
    def shared(
        self,
        left: str,
        right: str,
        on: Names,
        *,
        cluster: Names = None,
        ignore_length: bool = False,
        pool: Pool = "any",
        threshold: float = 0.0,
        fdr: float = 0.05,
        significant: bool = False,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find the features that fire in both sentences of a pair more often than by chance.

        `expected`, `p` and `q` are for chance among pairs of similar length.

        Args:
            cluster: Test only one randomly sampled pair for each value of this column, such as a
                document ID.

        Example:
            >>> sides = "script = 'Latn'", "script = 'Cyrl'"
            >>> invariant = store.shared(*sides, "item,variant", where="language = 'sr'", limit=5)
        """
        from saeml_query.measures.significance.request import TestRequest
        from saeml_query.measures.significance.shared import compute_shared

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        request = TestRequest(
            pool=pool,
            threshold=threshold,
            ignore_length=ignore_length,
            cluster=cluster,
            fdr=fdr,
            significant=significant,
        )
        return compute_shared(selection, left, right, on, request)

    @_wrap_query
    def similar(
        self,
        sentence: int | None = None,
        *,
        text: str | None = None,
        metric: Metric = "jaccard",
        pool: Pool = "any",
        threshold: float = 0.0,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
    ) -> Result:
        """Find a sentence's nearest neighbours by feature similarity.

        Args:
            metric: The Jaccard index of the feature sets, or the cosine of the feature values.
            where: Search only the sentences that satisfy this SQL condition.
            limit: Maximum number of sentences per SAE; 0 for all. Default: 20.

        Example:
            >>> len(store.similar(0, where="language = 'sr'", limit=3))
            3
        """
        from saeml_query.measures.similar import find_similar

        selection = self._select(segment, special, where, sae, layer, only, without, limit)
        if text is None:
            sentence_id = parse_integer("sentence", sentence)
            return find_similar(selection, sentence_id, metric, pool, threshold)
        encoded = self._select_text(text, sentence, selection, segment, special, only, without)
        return find_similar(selection, 0, metric, pool, threshold, encoded)

    @_wrap_query
    def histogram(
        self,
        feature: int,
        *,
        bins: int = 24,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
    ) -> Result:
        """Compute the histogram of a feature's activation values.

        Args:
            bins: Number of equal-width bins, from 0 to the feature's maximum.

        Example:
            >>> store.histogram(5).columns[2:]
            ['low', 'high', 'n_tokens']
        """
        from saeml_query.measures.profile import compute_histogram

        return compute_histogram(self._select(segment, special, where, sae, layer), feature, bins)

    @_wrap_query
    def split(
        self,
        feature: int,
        *,
        by: str = "token",
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        limit: int | None = None,
    ) -> Result:
        """Break down one feature's activations by token, by segment or by a column.

        The feature fires on `n_tokens` of `all_tokens`, and `density` is their ratio.

        Args:
            by: token, segment, or a comma-separated list of sentence columns.

        Example:
            >>> store.split(5, by="script").columns[2:]
            ['script', 'n_tokens', 'all_tokens', 'density', 'mean', 'max']
        """
        from saeml_query.measures.profile import compute_split

        selection = self._select(segment, special, where, sae, layer, limit=limit)
        return compute_split(selection, feature, by)

    @_wrap_query
    def logits(self, feature: int, *, sae: Names = None, layer: Numbers = None) -> Result:
        """List the next tokens that a feature promotes and suppresses. Run `lens` first.

        This is the logit lens, as stored in the table `feature_logits`.

        Example:
            >>> store.logits(5).columns[2:]
            ['rank', 'token', 'effect']
        """
        from saeml_query.measures.profile import read_logits

        return read_logits(self._select(sae=sae, layer=layer), feature)

    @_wrap_query
    def neighbours(self, feature: int, *, sae: Names = None, layer: Numbers = None) -> Result:
        """List a feature's nearest neighbours by decoder cosine similarity. Run `lens` first.

        The rows come from the table `feature_neighbours`.

        Example:
            >>> store.neighbours(5).columns[2:]
            ['feature', 'cosine']
        """
        from saeml_query.measures.profile import read_neighbours

        return read_neighbours(self._select(sae=sae, layer=layer), feature)

    @_wrap_query
    def excerpts(
        self,
        feature: Numbers,
        *,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
    ) -> Result:
        """Find each feature's max-activating token, with the text before and after it.

        Args:
            feature: One or more feature indices.

        Example:
            >>> store.excerpts([3, 5, 8]).columns[2:]
            ['feature', 'sentence', 'value', 'before', 'peak', 'after']
        """
        from saeml_query.measures.profile import find_excerpts

        return find_excerpts(self._select(where=where, sae=sae, layer=layer), feature)

    def _open_snapshot(self, location: str) -> "Snapshot":
        from saeml_schema.read.snapshot import Snapshot

        return Snapshot(location)

    def _validate_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Hook for `SandboxedStore`, called with each query's arguments by parameter name."""

    def _select(
        self,
        segment: Names = None,
        special: bool = False,
        where: str | None = None,
        sae: Names = None,
        layer: Numbers = None,
        only: Names = None,
        without: Names = None,
        limit: int | None = None,
        snapshot: "Snapshot | None" = None,
    ) -> "Selection":
        """Build the `Selection` of the common parameters, by default on the store's snapshot."""
        from saeml_query.engine.selection import build_selection

        return build_selection(
            snapshot or self.snapshot,
            segment=segment,
            special=special,
            where=where,
            sae=sae,
            layer=layer,
            only=only,
            without=without,
            limit=limit,
        )

    def _select_text(
        self,
        text: str,
        sentence: Numbers,
        selection: "Selection",
        segment: Names,
        special: bool,
        only: Names,
        without: Names,
    ) -> "Selection":
        """Encode `text` with the SAEs of `selection`, as sentence 0 of a temporary store."""
        if to_list(sentence):
            raise SaedbError(f"Pass either a sentence ID or {option('text')}, not both.")
        require_extra("ingest", "torch", "transformers", "sae_lens")
        from saeml_ingest.run.adhoc_encoder import AdhocEncoder

        if not self._adhoc_encoder or self._adhoc_encoder.saes != selection.saes:
            self._adhoc_encoder = None  # free the previous model before loading the next
            self._adhoc_encoder = AdhocEncoder(self.snapshot, selection.saes)
        snapshot = self._adhoc_encoder.encode_text(self.snapshot, text)
        return self._select(
            segment, special, only=only, without=without, limit=selection.limit, snapshot=snapshot
        )

    def _resolve_sae_name(self, name: str | int) -> str:
        """Return `name` if it is an SAE's name. Otherwise read it as a layer with a single SAE."""
        manifest = self.snapshot.manifest
        is_layer = name not in manifest.saes and str(name).isdecimal()
        saes = resolve_saes(manifest, layer=name) if is_layer else resolve_saes(manifest, str(name))
        if len(saes) > 1:
            names = format_list(sae.name for sae in saes)
            raise SaedbError(f"{name!r} matches several SAEs. Name one of: {names}.")
        return saes[0].name

    def _save_set(
        self,
        name: str,
        features: dict[str, list[int]],
        origin: str,
        overwrite: bool,
        groups: dict[tuple[object, ...], dict[str, list[int]]] | None = None,
    ) -> int:
        """Write a feature set and refresh. This is the callback of `Result.save_set`."""
        from saeml_query.engine.feature_sets import save_set

        feature_count = save_set(self.local_path, name, features, origin, overwrite, groups)
        self.refresh()
        return feature_count
