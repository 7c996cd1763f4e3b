"""`SandboxedStore`: the queries of a store, for untrusted SQL and conditions."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from saeml.api.queries import StoreReader, T, format_arguments
from saeml_query.arguments import Names, TargetType
from saeml_query.render.result import Origin, Result
from saeml_schema.errors import collect_warnings, option

if TYPE_CHECKING:
    from saeml_query.measures.analysis.analysis import Analysis
    from saeml_schema.read.snapshot import Snapshot


class SandboxedStore(StoreReader):
    """Returned by `Store.confined`, which documents the restrictions."""

    def refresh_if_stale(self) -> None:
        """Refresh only if there is a later commit, so that the snapshot keeps its caches."""
        if not self.snapshot.is_latest():
            self.refresh()

    def read_latest_commit(self, read: Callable[[], T]) -> T:
        """Refresh, and call `read`, all of whose queries and deferred reads see that one commit.

        If another process deletes a file that `read` needs, all of `read` runs again.
        """
        from saeml_schema.read.sandbox import SandboxedSnapshot

        def read_pinned(snapshot: "Snapshot") -> T:
            assert isinstance(snapshot, SandboxedSnapshot)
            with snapshot.pin():
                return read()

        self.refresh_if_stale()
        return self.read_snapshot(read_pinned)

    def sql(self, query: str, parameters: Sequence[Any] | None = None) -> Result:
        from saeml_schema.read.sandbox import check_read_only_select

        self.read_snapshot(lambda snapshot: check_read_only_select(snapshot, query))
        return super().sql(query, parameters)

    def analyze(
        self,
        target: str,
        *,
        target_type: TargetType | None = None,
        covariate: Names = None,
        cluster: Names = None,
        where: str | None = None,
        sae: Names = None,
    ) -> "Analysis":
        """Return what `Store.analyze(save=False)` does. Its warnings are only in its caveats."""
        from saeml_query.measures.analysis.analysis import Analysis
        from saeml_query.measures.analysis.analysis_page import build_analysis_page
        from saeml_query.measures.analysis.confirmation import confirm_features

        design: dict[str, Any] = {"target_type": target_type, "covariate": covariate}
        design["cluster"] = cluster
        self._validate_arguments(
            arguments := {"target": target, **design, "where": where, "sae": sae}
        )
        call = f"store.analyze({format_arguments(arguments, dict.fromkeys(arguments))})"

        def run_analysis(_: "Snapshot") -> Analysis:
            with collect_warnings(warnings := list[str]()):
                selection = self._select(where=where, sae=sae)
                confirmation = confirm_features(selection, target, **design, fdr=0.05, seed=0)
                probe = confirmation.fit_probes()
            page = build_analysis_page(
                self._select(where=where, sae=sae),
                confirmation,
                probe,
                new_labels={},
                warnings=warnings,
                call=call,
            )
            table = confirmation.build_table()
            table.origin = Origin(None, call, self._save_set)
            return Analysis(confirmation.target.target_type, table, probe, page, None, None)

        return self.read_snapshot(run_analysis)

    def check_condition(self, name: str, condition: str) -> None:
        """Raise unless `condition` is one read-only SQL expression. `name` is its parameter."""
        from saeml_schema.read.sandbox import check_read_only_condition

        label = option(name)
        self.read_snapshot(lambda snapshot: check_read_only_condition(snapshot, label, condition))

    def _open_snapshot(self, location: str) -> "Snapshot":
        from saeml_schema.read.sandbox import SandboxedSnapshot

        return SandboxedSnapshot(location)

    def _validate_arguments(self, arguments: Mapping[str, Any]) -> None:
        conditions = [(name, arguments.get(name)) for name in ("where", "left", "right")]
        for pair in arguments.get("comparisons", {}).values():
            conditions += zip(("left", "right"), pair, strict=True)
        for name, condition in conditions:
            if condition:
                self.check_condition(name, condition)
