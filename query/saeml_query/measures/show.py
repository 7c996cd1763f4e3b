"""The `show` measure: the per-token values of a few features in the requested sentences."""

from dataclasses import replace
from functools import partial

import numpy as np

from saeml_query.arguments import Numbers, parse_integers
from saeml_query.engine.groups import Groups
from saeml_query.engine.pooling import aggregate_by_group
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.engine.token_activations import (
    create_feature_panel,
    query_token_activations,
    read_sentence_activations,
)
from saeml_query.render.result import Result
from saeml_query.render.token_heatmap import HeatmapLine, TokenHeatmap, split_into_runs
from saeml_schema.errors import SaedbError, cli_or_python, format_list, option
from saeml_schema.format.id_ranges import intersect_ids
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.memory import check_memory

_DEFAULT_FEATURE_COUNT = 3
_BYTES_PER_RUN, _BYTES_PER_TOKEN = 300, 900  # Python objects: of all panels, and of the current one


def show_sentences(selection: Selection, sentence: Numbers, feature: Numbers) -> Result:
    requested = parse_integers("feature", feature)
    ids = _resolve_ids(selection, parse_integers("sentence", sentence))[: selection.limit or None]
    selection = replace(selection.filter_saes_by_width(requested), limit=None)  # applied to `ids`
    selection.features.check_any_selected(selection.saes, requested)
    features_by_sae: dict[str, list[int]] = {}

    def build_sql(sae: Sae) -> str | None:
        if not len(sae_ids := selection.filter_ingested(sae, np.sort(ids))):
            return None
        if requested:
            features = selection.features.filter_features(sae, requested)
        else:
            groups = Groups.create_single(sae_ids)
            pooled = aggregate_by_group(selection, sae, groups, threshold=None).features
            top_rows = np.argsort(-pooled["max"], kind="stable")[:_DEFAULT_FEATURE_COUNT]
            features = pooled["feature"][top_rows].tolist()
        features_by_sae[sae.name] = features
        values = query_token_activations(selection, sae, sae_ids, features)
        return f"SELECT * EXCLUDE (start, stop) FROM ({values})"

    def build_heatmap(result: Result) -> TokenHeatmap:
        feature_count = max(min(map(len, features_by_sae.values())), 1)
        check_memory(
            len(result) * (_BYTES_PER_RUN + _BYTES_PER_TOKEN / feature_count),
            f"A heatmap of {len(result):,} values",
            hint=f"Get the rows with {cli_or_python('--format csv', '.df()')}",
        )
        rows = result.using(lambda rows: rows.aggregate("sae, list(DISTINCT sentence)").fetchall())
        return selection.run_with_retry(partial(_build_heatmap, features_by_sae, dict(rows), ids))

    is_sorted = (ids[1:] > ids[:-1]).all()
    order = "sentence" if is_sorted else f"list_position({ids.tolist()}, sentence)"
    return build_result(selection, build_sql, f"{order}, position, feature", None, build_heatmap)


def _resolve_ids(selection: Selection, requested: list[int]) -> np.ndarray:
    """Return the selected sentence IDs, in the requested order."""
    if not requested:
        if not selection.is_filtered:
            raise SaedbError(f"A sentence ID or {option('where')} is required.")
        return selection.query_ids()
    ids = selection.validate_sentence_ids(requested)
    if selection.is_filtered and not len(ids := intersect_ids(ids, selection.query_ids())):
        raise SaedbError(
            f"{option('where')} selects none of the requested sentences: {format_list(requested)}."
        )
    ordered_ids = np.array(list(dict.fromkeys(requested)), np.int64)
    return np.asarray(ordered_ids[np.isin(ordered_ids, ids)])


def _build_heatmap(
    features_by_sae: dict[str, list[int]],
    ids_by_sae: dict[str, list[int]],
    ordered_ids: np.ndarray,
    selection: Selection,
) -> TokenHeatmap:
    panels = []
    for sae in selection.saes:
        if sae.name not in features_by_sae:
            continue
        ids = np.sort(np.array(ids_by_sae.get(sae.name, []), np.int64))
        features: list[int | None] = [*features_by_sae[sae.name]]
        for feature in features or [None]:
            panel = create_feature_panel(selection.context, sae, feature)
            sentences = read_sentence_activations(selection, sae, ids, feature)
            for sentence_id in ordered_ids[np.isin(ordered_ids, ids)].tolist():
                if sentence := sentences.get(sentence_id):
                    runs = split_into_runs(sentence.text, sentence.tokens, 0, len(sentence.text))
                    panel.lines.append(HeatmapLine(f"#{sentence_id} {sentence.tags}", runs))
            panels.append(panel)
    return TokenHeatmap(panels, side_by_side=True)
