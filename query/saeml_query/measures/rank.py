"""The `rank` measure: sentences scored by how strongly they activate some features."""

import numpy as np

from saeml_query.arguments import Numbers, parse_integers
from saeml_query.engine.best_sentences import ScoredSentences
from saeml_query.engine.pooled_features import iter_pooled_entries
from saeml_query.engine.result_builder import build_result
from saeml_query.engine.selection import Selection
from saeml_query.render.result import Result
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.manifest_schema import Sae


def rank_sentences(selection: Selection, feature: Numbers) -> Result:
    requested, context = parse_integers("feature", feature), selection.context
    only = selection.features.only or {}
    if not (requested or only):
        raise SaedbError(f"Pass {option('feature')}, or a set in {option('only')}.")
    selection, all_ids = selection.filter_saes_by_width(requested), selection.query_ids()
    selection.features.check_any_selected(selection.saes, requested)

    def build_sql(sae: Sae) -> str | None:
        selected = selection.features.filter_features(sae, requested or only[sae.name].tolist())
        if not (selected and len(ids := selection.filter_ingested(sae, all_ids))):
            return None
        statistics = context.fetch_arrays(
            f"SELECT feature, max FROM {context.select_feature_stats(sae)} WHERE max > 0"
        )
        maxima = np.full(sae.width, np.inf)  # a feature that is never positive adds 0
        maxima[statistics["feature"]] = statistics["max"]
        features, scores = np.sort(selected), np.zeros(len(ids))
        for rows, columns, values in iter_pooled_entries(
            selection, sae, ids, features=features, pool="any", threshold=0.0
        ):
            np.add.at(scores, rows, values / maxima[features[columns]])
        ids, scores = ScoredSentences(ids, scores).select_best(selection.limit)
        arrays = {"sentence": ids, "score": scores}
        ranked = context.register_arrays("ranked", arrays, "sums of normalized maxima")
        texts = f"(SELECT sentence, text FROM {context.select_texts(np.sort(ids))})"
        return f"SELECT sentence, score, text FROM {ranked} JOIN {texts} USING (sentence)"

    return build_result(selection, build_sql, "score DESC, sentence")
