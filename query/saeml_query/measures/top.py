"""The `top` measure: a feature's max-activating examples in context.

The summary holds each feature's top examples. A query that filters sentences or tokens, or
requests more examples than the summary holds, computes the same rows from the index.
"""

from dataclasses import replace
from functools import partial
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from saeml_query.arguments import Numbers, parse_integers
from saeml_query.engine.query_context import load_sql_templates
from saeml_query.engine.result_builder import Rows, build_result_from_rows
from saeml_query.engine.selection import Selection
from saeml_query.engine.span_contexts import query_token_contexts
from saeml_query.engine.token_activations import create_feature_panel, read_sentence_activations
from saeml_query.engine.token_filter import TokenFilter
from saeml_query.measures.profile import build_feature_profile
from saeml_query.render.result import Result
from saeml_query.render.token_heatmap import (
    HeatmapLine,
    TextRun,
    TokenHeatmap,
    extract_context_runs,
)
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.id_ranges import sort_unique
from saeml_schema.format.manifest_schema import EXAMPLE_CONTEXT_CHARS, EXAMPLES_PER_FEATURE, Sae
from saeml_schema.format.table_schemas import DEFAULT_SEGMENT, SPECIAL_SEGMENT, parse_columns
from saeml_schema.read.snapshot import is_url
from saeml_schema.read.summary_reader import Example, read_top_examples

format_sql = load_sql_templates(__file__)
_COLUMNS = parse_columns(
    "feature INTEGER, sentence BIGINT, position INTEGER, value FLOAT, quantile BIGINT,"
    "token VARCHAR, context VARCHAR"
)
_MAX_AUTO_PROFILE_TOKENS = 5_000_000  # each profile scans every token

# SAE name -> feature -> sentence ID -> example. The last level is empty if the index was used.
Examples = dict[str, dict[int, dict[int, Example]]]


def find_top_examples(
    selection: Selection, feature: Numbers, quantiles: int | None, seed: int
) -> Result:
    requested, context = parse_integers("feature", feature), selection.context
    if not requested and selection.features.only is None:
        raise SaedbError(f"A feature index, or a set in {option('only')}, is required.")
    if quantiles is not None and quantiles < 1:
        raise SaedbError(f"{option('quantiles')} must be at least 1, got {quantiles}.")
    selection = selection.filter_saes_by_width(requested)
    only = {name: features.tolist() for name, features in (selection.features.only or {}).items()}
    selection.features.check_any_selected(selection.saes, requested or list(chain(*only.values())))
    limit = EXAMPLES_PER_FEATURE if selection.limit is None else selection.limit
    ids = selection.query_ids() if selection.is_filtered else None
    is_unfiltered = ids is None and selection.tokens.is_default
    examples: Examples = {}

    def query_index(sae: Sae, features: list[int]) -> Rows:
        index, active_ids = context.select_index_rows(sae, features, ids), ids
        if selection.tokens.segments:  # resolve spans only in sentences where a feature is active
            sql = f"SELECT DISTINCT sentence FROM {index} ORDER BY sentence"
            active_ids = context.fetch_arrays(sql)["sentence"]
        condition = selection.build_token_condition(sae, active_ids)
        sql = format_sql("sentence_maxima", index=index, condition=condition)
        if quantiles:  # sample the quantiles round-robin, each in a seeded order
            sql = format_sql("quantiles", rows=sql, quantiles=int(quantiles), seed=int(seed))
        if limit:
            order = "sample_rank, quantile DESC" if quantiles else "value DESC, sentence"
            sql = format_sql("limit_per_feature", rows=sql, order=order, limit=limit)
        contexts = query_token_contexts(context, sae, sql)
        quantile = ", quantile" if quantiles else ""
        sql = format_sql("examples", contexts=contexts, quantile=quantile, features=features)
        return context.execute(sql).fetchall()

    def read_rows(sae: Sae) -> Rows | None:
        if ids is not None and not selection.is_ingested(sae, ids).any():
            return None
        features = selection.features.filter_features(sae, requested or only[sae.name])
        examples[sae.name] = {feature: {} for feature in features}
        if quantiles or not (is_unfiltered and 0 < limit <= EXAMPLES_PER_FEATURE):
            return query_index(sae, features)
        context.log_comment(f"The examples are read from the summary of {sae.name}.")
        for example in read_top_examples(context.snapshot, sae, features, limit):
            examples[sae.name][example.feature][example.sentence] = example
        return [
            (feature, row.sentence, row.position, row.value, row.token, row.context)
            for feature, by_sentence in examples[sae.name].items()
            for row in by_sentence.values()
        ]

    def build_heatmap(result: Result) -> TokenHeatmap:
        return selection.run_with_retry(partial(_build_heatmap, examples, result.rows()))

    columns = {name: dtype for name, dtype in _COLUMNS.items() if quantiles or name != "quantile"}
    return build_result_from_rows(selection, read_rows, columns, build_heatmap)


def _build_heatmap(examples: Examples, all_rows: list[Any], selection: Selection) -> TokenHeatmap:
    context, panels, is_remote = selection.context, [], is_url(selection.context.snapshot.root)
    by_feature = {key: list(rows) for key, rows in groupby(all_rows, itemgetter("sae", "feature"))}
    for sae in selection.saes:
        for feature, by_sentence in examples.get(sae.name, {}).items():
            rows = by_feature.get((sae.name, feature), [])
            if is_remote and by_sentence:  # other tokens would need a download per example
                lines = [_highlight_max_token(by_sentence[row["sentence"]]) for row in rows]
            else:
                lines = _highlight_all_tokens(selection, sae, feature, rows)
            panel = create_feature_panel(context, sae, feature)
            panel.profile = partial(build_feature_profile, selection, sae, feature)
            for row, runs in zip(rows, lines, strict=True):
                panel.lines.append(HeatmapLine(f"{row['value']:7.4g}  #{row['sentence']:<5}", runs))
            panels.append(panel)
    n_tokens = sum(context.manifest.get_shards(name).n_tokens for name in examples)
    is_cheap = not is_remote and n_tokens * len(panels) / len(examples) <= _MAX_AUTO_PROFILE_TOKENS
    return TokenHeatmap(panels, profiles_in_notebook=is_cheap)


def _highlight_all_tokens(
    selection: Selection, sae: Sae, feature: int, rows: list[dict[str, Any]]
) -> list[list[TextRun]]:
    all_segments = TokenFilter(special=selection.tokens.contains_segment(SPECIAL_SEGMENT))
    ids = sort_unique(np.array([row["sentence"] for row in rows], np.int64))
    selection = replace(selection, tokens=all_segments)
    centers = {row["sentence"]: row["position"] for row in rows}
    by_id = read_sentence_activations(selection, sae, ids, feature, centers)
    return [
        extract_context_runs(sentence.text, sentence.tokens, position, EXAMPLE_CONTEXT_CHARS)
        for sentence, position in ((by_id[row["sentence"]], row["position"]) for row in rows)
    ]


def _highlight_max_token(example: Example) -> list[TextRun]:
    text, start = example.context or "", min(example.start, EXAMPLE_CONTEXT_CHARS)
    stop = start + example.stop - example.start
    spans = (text[:start], 0.0), (text[start:stop], example.value), (text[stop:], 0.0)
    return [TextRun(substring, value, DEFAULT_SEGMENT) for substring, value in spans]
