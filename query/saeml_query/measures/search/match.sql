-- name: token_digest
SELECT count(*), sum(hash(sentence, start, stop, token_id)) FROM {tokens} WHERE {condition}

-- name: match
-- A constant feature has no match: best_match is -1.
SELECT feature, nullif(best_match, -1)::INTEGER AS other_feature,
    if(best_match >= 0, round(score, 12), NULL) AS correlation,
    if(best_match >= 0, n_both / (n_source + n_target - n_both), NULL) AS jaccard,
    best_match >= 0 AND reverse_match = feature AS mutual, n_both AS n_shared,
    {other} AS other_sae, {across} AS across
FROM {matches}
WHERE {condition}
