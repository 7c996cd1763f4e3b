"""The panels that list sentences, and those that answer a search."""

import re
from typing import Any

from saeml.explorer.panels.registry import register_panel
from saeml.explorer.panels.request_context import RequestContext, Row
from saeml.explorer.panels.result_cache import cached
from saeml.explorer.panels.table import render_table
from saeml_query.arguments import NoMatchError
from saeml_query.render.result import Result

_SENTENCES_PER_PAGE = 8


def _parse_search(search: str) -> dict[str, Any]:
    """Return the keyword arguments for a search. Text between slashes is a regular expression."""
    match = re.fullmatch("/(.+)/", search.strip())
    return {"pattern": match[1] if match else search, "regex": bool(match)}


def search_labels(context: RequestContext, search: str, **kwargs: Any) -> Result:
    """Call `features` for the labels that contain `search`, with either form of apostrophe."""
    if (parsed := _parse_search(search))["regex"]:
        pattern = parsed["pattern"]
    else:
        pattern = re.sub("['’]", "['’]", re.sub(r"[][\\.^$*+?(){}|]", r"\\\g<0>", search.strip()))
    try:
        return context.call(context.store.features, label=pattern, **kwargs)
    except NoMatchError:  # its message quotes `pattern`, which the user did not type
        raise NoMatchError("No label matches.") from None


@register_panel
def render_sentences(context: RequestContext) -> str:
    def query_sentences(limit: int) -> Result:
        store = context.store
        if search := context.params.get("q"):
            arguments = _parse_search(search)
            return context.call(store.containing, **arguments, where=context.where, limit=limit)
        where = f" WHERE {context.parse_condition()}" if context.where else ""
        sql = f"FROM sentences{where} ORDER BY sentence" + (f" LIMIT {limit}" if limit else "")
        return context.call(store.sql, query=sql)

    tags = [name for name in ("language", "script") if len(context.contents.values[name]) > 1]
    return render_table(
        context,
        query_sentences,
        ["sentence", "text", *tags],
        "No sentence matches.",
        page_size=_SENTENCES_PER_PAGE,
        template="sentences",
        has_shortcuts=True,
    )


@register_panel
def render_feature_search(context: RequestContext) -> str:
    def split_example(row: Row) -> Row:
        # `find` marks the occurrence with guillemets. Text with other guillemets is not split.
        pattern = "(?P<before>[^«»]*)«(?P<peak>[^«»]*)»(?P<after>[^«»]*)"
        return row | match.groupdict() if (match := re.fullmatch(pattern, row["example"])) else row

    search = _parse_search(context.params.get("q", ""))
    return render_table(
        context,
        context.call(cached(context.store.find), **search, limit=0, **context.scope),
        "feature f1 precision recall occurrences example",
        "No feature fires on it.",
        bar="f1",
        extend_page=lambda rows: list(map(split_example, rows)),
    )


@register_panel
def render_label_search(context: RequestContext) -> str:
    result = search_labels(context, context.params.get("q", ""))
    columns = "feature sae density" if len(context.contents.saes) > 1 else "feature density max"
    return render_table(context, result, columns, "No label matches.")
