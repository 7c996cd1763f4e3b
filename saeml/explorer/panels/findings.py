"""The panels that relate features to a target column: the findings, and one feature's effect."""

from typing import Any

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, build_snippet
from saeml.explorer.panels.result_cache import cached
from saeml.explorer.panels.table import render_table
from saeml_query.render.result import Result


@register_panel
def render_findings(context: RequestContext) -> str:
    """Render the cards of `analyze`, or its table. As one panel, they share a worker's cache."""
    options: dict[str, Any] = {
        name: context.params.get(name) for name in ("target_type", "covariate", "cluster")
    }
    target, analyze = context.params.get("target", ""), cached(context.store.analyze)
    options |= {"target": target, **context.scope}
    context.snippets.append(build_snippet(analyze, str(context.store.path), options))
    analysis = analyze(**options)
    if context.params.get("view") == "table":
        group = "group " if analysis.target_type == "categorical" else ""
        columns, message = f"{group}feature effect interval q confirmed", "There is no candidate."
        return render_table(
            context,
            analysis.findings,
            columns,
            message,
            bar="effect",
            extend_page=context.attach_labels,
            template="effects",
        )
    # `rank` sums a set's features, so a numeric target gets a set for each direction.
    feature_sets: dict[str, set[int]] = {"": set(), "-higher": set(), "-lower": set()}
    for row in analysis.findings:
        if row["confirmed"]:
            suffix = "-higher" if row["effect"] > 0 else "-lower"
            feature_sets[suffix if analysis.target_type == "numeric" else ""].add(row["feature"])
    return context.render_panel("findings", analysis=analysis, feature_sets=feature_sets)


@register_panel
def render_effect(context: RequestContext) -> str:
    """Render the feature's rows of `diff` or `correlate`, whose q depends on all features."""
    store, target, feature = context.store, context.params.get("target", ""), context.feature
    summary, *_ = cached(store.summarize_columns)(target, where=context.where)
    options: dict[str, Any] = {name: context.params.get(name) for name in ("covariate", "cluster")}
    options |= {**context.scope, "limit": 0}
    if context.params.get("target_type", summary.target_type) == "numeric":
        result = context.call(cached(store.correlate), target=target, **options)
        columns, bar = ["r", "interval", "n_active", "q"], None
        headers = {"n_active": "distinct texts"}
    else:
        result = context.call(cached(store.diff), by=target, **options)
        bar, headers = "adjusted_difference", {"left_rate": "here", "right_rate": "elsewhere"}
        columns = [*result.group_columns, bar, "interval", "left_rate", "right_rate", "q"]
    rows = Result.of(
        result.using(lambda rows: rows.filter(f"feature = {feature}").to_arrow_table())
    )
    message = "It fires in too few of the selected sentences to be tested."
    return render_table(
        context,
        rows,
        columns,
        message,
        bar=bar,
        template="effects",
        headers=headers,
        text_columns=result.group_columns,
    )
