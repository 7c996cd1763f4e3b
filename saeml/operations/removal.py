"""`remove`: validates the target, plans its removal and asks for confirmation."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from saeml_query.engine.query_context import QueryContext
from saeml_query.engine.selection import validate_condition
from saeml_query.measures.user_sql import translate_duckdb_errors
from saeml_schema.errors import SaedbError, format_list, option
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write import removal


class RemovalResult(NamedTuple):
    subject: str  # describes the target
    counts: dict[str, int]  # such as {"sentences": 3, "outcomes": 2}
    done: bool  # false after a dry run or a declined confirmation

    def __str__(self) -> str:
        counts = [f"{name}: {rows:,}" for name, rows in self.counts.items() if name != "sentences"]
        return f"{self.subject} ({', '.join(counts)})" if counts else self.subject


def _plan_removal_where(snapshot: Snapshot, where: str) -> removal.RemovalPlan:
    context = QueryContext(snapshot)
    with translate_duckdb_errors():
        condition = validate_condition(context, "where", where)
        sql = f"SELECT sentence FROM sentences WHERE {condition} ORDER BY 1"
        snapshot.create_views_for_query(sql)
        sentence_ids = context.fetch_arrays(sql)["sentence"]
    return removal.plan_sentence_removal(snapshot, sentence_ids)


def remove_from_store(
    root: Path,
    where: str | None,
    sae: str | None,
    column: str | None,
    segment: str | None,
    labels: str | None,
    feature_set: str | None,
    yes: bool | Callable[[RemovalResult], bool],
) -> RemovalResult:
    targets: dict[str, tuple[str | None, Callable[[Snapshot, str], removal.RemovalPlan]]] = {
        "where": (where, _plan_removal_where),
        "sae": (sae, removal.plan_sae_removal),
        "column": (column, removal.plan_column_removal),
        "segment": (segment, removal.plan_segment_removal),
        "labels": (labels, removal.plan_label_removal),
        "set": (feature_set, removal.plan_feature_set_removal),
    }
    passed_names = [name for name, (value, _) in targets.items() if value is not None]
    if len(passed_names) != 1:
        expected, actual = format_list(map(option, targets)), format_list(map(option, passed_names))
        raise SaedbError(f"Pass exactly one of: {expected}. Got {actual}.")
    value, plan_removal = targets[option_name := passed_names[0]]
    # An empty condition would select every sentence.
    if not (isinstance(value, str) and value.strip()):
        raise SaedbError(f"{option(option_name)} must be a non-empty string, got {value!r}.")
    is_confirmed = True

    def confirm(plan: removal.RemovalPlan) -> bool:
        nonlocal is_confirmed
        preview = RemovalResult(plan.description, plan.row_counts, done=False)
        is_confirmed = bool(yes(preview) if callable(yes) else yes)
        return is_confirmed

    plan = removal.execute_removal(
        root, lambda snapshot: plan_removal(snapshot, value), None if yes is True else confirm
    )
    return RemovalResult(plan.description, plan.row_counts, is_confirmed)
