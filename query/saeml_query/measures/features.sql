-- name: statistics
(SELECT group_id, feature, count AS n_tokens, n_sentences, count / all_tokens AS density,
    sum / count AS mean, max
FROM {pooled} JOIN {totals} USING (group_id))

-- name: totals
SELECT 0 AS group_id, {n_sentences} AS all_sentences, count(*) AS all_tokens FROM {tokens} WHERE {condition}

-- name: from_index
(SELECT 0 AS group_id, feature, count(*)::INTEGER AS count,
    count(DISTINCT sentence)::INTEGER AS n_sentences, sum(value) AS sum, max(value) AS max
FROM {index} WHERE {condition} GROUP BY feature)

-- name: with_inactive
(SELECT group_id, feature, coalesce(n_tokens, 0) AS n_tokens, coalesce(n_sentences, 0) AS n_sentences,
    coalesce(density, 0) AS density, mean, max
FROM (SELECT group_id, feature_index::INTEGER AS feature FROM {totals}, {features} AS _(feature_index))
LEFT JOIN {rows} USING (group_id, feature))

-- name: group_keys_by_segment
SELECT group_id * {n_segments} + segment_index AS group_id, * EXCLUDE (group_id, segment_index)
FROM {group_keys}, (VALUES {segments}) AS _(segment_index, by_{column})

-- name: label_matches
SELECT sae, list(DISTINCT feature ORDER BY feature) FROM {labels}
WHERE regexp_matches(label, {pattern}, 'i') GROUP BY sae

-- name: with_specificity
(SELECT * EXCLUDE (share, is_ranked), if(is_ranked, share, NULL) AS specificity,
    if(is_ranked, sum(share * ln(1 / nullif(share, 0))) OVER (PARTITION BY feature), NULL) AS entropy
FROM (
    SELECT *, density / nullif(sum(density) OVER (PARTITION BY feature), 0) AS share,
        sum(n_tokens) OVER (PARTITION BY feature) >= {min_tokens} AS is_ranked
    FROM {rows}
)
WHERE {condition})
