-- name: observation_keys
WITH flagged AS (SELECT sentence, position, token_id, token, {condition} AS is_selected FROM {tokens})
SELECT sentence, bit_xor(hash(concat_ws(' ', position, token_id, {is_pooled}, token))) AS key
FROM flagged
JOIN (SELECT sentence, max(position) AS last FROM flagged WHERE is_selected GROUP BY sentence) USING (sentence)
WHERE {is_attended}
GROUP BY sentence
