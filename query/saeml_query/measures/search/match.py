"""The `match` measure: each feature's most correlated feature in another SAE."""

import numpy as np

from saeml_query.arguments import Numbers, parse_integers
from saeml_query.engine.comparison.correlations import ActivationMatrix, FeatureCorrelator
from saeml_query.engine.kernels import TIE_TOLERANCE
from saeml_query.engine.query_context import Columns, load_sql_templates
from saeml_query.engine.result_builder import attach_other_labels, build_result
from saeml_query.engine.selection import Selection
from saeml_query.render.result import Result
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError
from saeml_schema.format.id_ranges import intersect_ids, sort_unique
from saeml_schema.format.manifest_schema import Sae

format_sql = load_sql_templates(__file__)
MIN_SHARED_COUNT = 10  # tokens or sentences, for a pair to be ranked by its correlation alone


def match_features(selection: Selection, other: str, feature: Numbers) -> Result:
    requested, context = parse_integers("feature", feature), selection.context
    (sae,), target = selection.filter_saes_by_width(requested).saes, context.manifest.saes[other]
    selection.features.check_any_selected([sae], requested)
    if sae.name == target.name:
        raise SaedbError(
            f"Expected two different SAEs, got {other!r} twice. Within one SAE, use cooccur."
        )
    if not len(ids := selection.filter_ingested(target, selection.filter_ingested(sae))):
        raise SaedbError(f"No selected sentence was ingested with both {sae.name} and {other}.")
    by_token = _have_same_tokens(selection, sae, target, ids)
    matrices = [ActivationMatrix(selection, side, by_token, len(ids)) for side in (sae, target)]
    candidates = range(sae.width) if feature is None else requested
    features = np.sort(np.array(selection.features.filter_features(sae, candidates), np.int64))
    columns = _compute_match_columns(FeatureCorrelator(matrices[0], matrices[1], ids), features)
    keeps_unmatched = feature is not None or selection.features.only is not None
    sql = format_sql(
        "match",
        matches=context.register_arrays("matches", columns, "correlated from the Zarr shards"),
        other=quote_literal(other),
        across=quote_literal("tokens" if by_token else "sentences"),
        condition="true" if keeps_unmatched else "best_match >= 0",
    )
    # Two features that each fire once can correlate perfectly, so such pairs come last.
    order = f"least(n_shared, {MIN_SHARED_COUNT}) DESC, correlation DESC, feature"
    return build_result(selection, lambda _: attach_other_labels(context, target, sql), order)


def _have_same_tokens(selection: Selection, source: Sae, target: Sae, ids: np.ndarray) -> bool:
    """Compare token digests, since two models (base and chat) may share a tokenizer."""
    if source.model == target.model:
        return True
    context, digests = selection.context, []
    for sae in (source, target):
        condition = selection.build_token_condition(sae, ids)
        tokens = context.select_tokens(sae, ids)
        sql = format_sql("token_digest", tokens=tokens, condition=condition)
        digests.append(context.execute(sql).fetchall())
    return digests[0] == digests[1]


def _compute_match_columns(correlator: FeatureCorrelator, features: np.ndarray) -> Columns:
    reverse = correlator.swap_sides()
    source, target = correlator.compute_source_moments(), reverse.compute_source_moments()
    non_constant = np.flatnonzero(np.isfinite(source.inverse_norms))
    query_features = intersect_ids(features, non_constant)
    forward, backward = correlator.find_best_matches(query_features, source, target)
    matches = forward.matches[features]
    partners = sort_unique(matches[matches >= 0])
    # Search again from each partner whose best match may be an unrequested or a disjoint feature.
    if len(query_features) == len(non_constant):
        bounds = source.bound_disjoint_correlations(target.offsets[partners])
        partners = partners[backward.correlations[partners] - TIE_TOLERANCE <= bounds]
    if len(partners):
        backward.update(reverse.find_best_matches(partners, target, source)[0])
    return {
        "feature": features.astype(np.int32),
        "best_match": matches,
        "score": forward.correlations[features],
        "n_both": correlator.count_coactivations(forward.matches)[features],
        "n_source": source.active_counts[features],
        "n_target": target.active_counts[matches],
        "reverse_match": backward.matches[matches],
    }
