-- name: sentence_maxima
SELECT feature, sentence, arg_min(position, (-value, position)) AS position, max(value) AS value
FROM {index}
WHERE {condition}
GROUP BY feature, sentence

-- name: quantiles
SELECT *, row_number() OVER (PARTITION BY feature, quantile ORDER BY md5(sentence || '/{seed}')) AS sample_rank
FROM (
    SELECT *,
        {quantiles} + 1 - ntile({quantiles}) OVER (PARTITION BY feature ORDER BY value DESC, sentence) AS quantile
    FROM ({rows})
)

-- name: limit_per_feature
FROM ({rows})
QUALIFY row_number() OVER (PARTITION BY feature ORDER BY {order}) <= {limit}

-- name: examples
SELECT feature, sentence, position, value{quantile}, token, context FROM {contexts}
ORDER BY list_position({features}::INTEGER[], feature), value DESC, sentence
