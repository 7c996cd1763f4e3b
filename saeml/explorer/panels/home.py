"""The panels of the home page."""

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, Row
from saeml.explorer.panels.result_cache import cached
from saeml.explorer.panels.table import render_table


@register_panel
def render_saes(context: RequestContext) -> str:
    rows = context.call(context.store.info, where=context.where)
    columns = "sae model layer width sentences tokens activations l0 explained_variance"
    return render_table(context, rows, columns, "The store has no SAEs.")


@register_panel
def render_questions(context: RequestContext) -> str:
    """Offer each column that divides the selection as a target, or else as two conditions."""
    rows: list[Row] = [
        {
            "column": summary.name,
            "type": summary.target_type,
            "n_values": summary.n_values,
            "n_sentences": summary.n_sentences,
            **summary.division._asdict(),
        }
        for summary in cached(context.store.summarize_columns)(where=context.where)
        if summary.division
    ]
    columns = "column type n_values n_sentences"
    if context.params.get("view") == "conditions":
        columns = "left left_count right_count"
    message = (
        "No column divides these sentences into groups that are large enough to compare. "
        "Add a label or a score with: saedb annotate"
    )
    return render_table(context, rows, columns, message, page_size=6, template="questions")
