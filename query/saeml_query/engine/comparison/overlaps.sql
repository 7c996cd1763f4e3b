-- name: means
SELECT group_id, pairs, jaccard, ci_low, ci_high, baseline{retrieval}, empty, unpaired,
    n_distinct AS "distinct", excess, excess_ci_low, excess_ci_high{extra_columns}
FROM (
    SELECT group_id, count(*) AS pairs,
        -- Decimal addition is associative, so the mean is bit-identical across runs.
        avg((shared / nullif(left_size + right_size - shared, 0))::DECIMAL(18, 17)) AS jaccard,
        count(*) FILTER (left_size + right_size = 0) AS empty
    FROM {overlap} GROUP BY group_id
) JOIN {estimates} USING (group_id)

-- name: per_pair
SELECT group_id, left_sentence, right_sentence,
    shared / nullif(left_size + right_size - shared, 0) AS jaccard,
    shared::BIGINT AS shared, left_size::BIGINT AS left_size, right_size::BIGINT AS right_size
FROM {overlap}
