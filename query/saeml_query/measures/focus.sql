-- name: ratios
SELECT * FROM (
    SELECT group_id, feature, round({ratio}, 14) AS ratio, count AS n_tokens, n_sentences,
        inside_tokens / all_tokens AS token_share
    FROM {pooled} JOIN {totals} USING (group_id)
    {top_filter}
)
-- Rounded, so that a ratio equal to p is not accepted because of floating-point error.
WHERE round(ratio, 9) > {p}

-- name: top_filter
QUALIFY row_number() OVER (PARTITION BY group_id ORDER BY count DESC, feature) <= {top}

-- name: count
-- `wordings` counts the distinct texts of the selected segments.
SELECT group_id, coalesce(features, 0) AS features, all_sentences AS sentences,
    inside_tokens / nullif(all_tokens, 0) AS token_share, coalesce(wordings, 0) AS wordings
FROM {totals}
LEFT JOIN (SELECT group_id, count(*) AS features FROM ({ratios}
) GROUP BY group_id) USING (group_id)
LEFT JOIN (
    SELECT group_id, count(DISTINCT wording) AS wordings FROM (
        SELECT group_id, list_sort(list(hash(text[start + 1 : stop]))) AS wording
        FROM {spans} JOIN {members} USING (sentence)
        JOIN (SELECT sentence, text FROM {texts}) USING (sentence)
        WHERE {inside} GROUP BY group_id, sentence
    ) GROUP BY group_id
) USING (group_id)
