-- name: tokens
SELECT sentence, position, start, stop FROM {tokens} WHERE {condition} ORDER BY sentence, position

-- name: find
-- F1 is computed as one quotient of integers, so that equal scores are bit-identical.
SELECT feature,
    2.0::DOUBLE * n_active_tokens * n_active_occurrences
        / (n_active_tokens::DOUBLE * {n_occurrences} + n_active_occurrences::DOUBLE * n_tokens) AS f1,
    n_active_tokens / n_tokens AS "precision", n_active_occurrences / {n_occurrences} AS recall,
    {n_occurrences}::BIGINT AS occurrences, value_sum / n_active_tokens AS mean, sentence,
    concat(if(start > {context_chars}, '…', ''), before, '«', peak, '»', after,
        if(stop + {context_chars} < text_length, '…', '')) AS example
FROM {matches}
JOIN (SELECT feature, n_tokens FROM {statistics}) USING (feature)
WHERE {condition}
