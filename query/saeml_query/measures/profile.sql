-- name: histogram
WITH active AS (SELECT value FROM {index} WHERE {condition}),
extent AS (
    SELECT least(min(value), 0)::DOUBLE AS lower_bound,
        greatest(max(value), 0) - lower_bound AS value_range
    FROM active HAVING count(*) > 0
),
bin_counts AS (
    SELECT least(floor((value - lower_bound) / value_range * {bins}), {bins} - 1) AS bin, count(*) AS n
    FROM active, extent GROUP BY bin
)
SELECT lower_bound + value_range * bin / {bins} AS low,
    lower_bound + value_range * (bin + 1) / {bins} AS high, coalesce(n, 0) AS n_tokens
FROM extent CROSS JOIN range({bins}) AS _(bin) LEFT JOIN bin_counts USING (bin)

-- name: split
WITH active AS (
    SELECT {keys}, sum(n)::BIGINT AS n_tokens, sum(total) / sum(n) AS mean, max(max_value) AS max
    FROM ({active}) GROUP BY {keys}
),
totals AS (SELECT {keys}, sum(n)::BIGINT AS all_tokens FROM ({tokens}) GROUP BY {keys})
SELECT {key_columns}, coalesce(n_tokens, 0) AS n_tokens, all_tokens,
    coalesce(n_tokens, 0) / all_tokens AS density, mean, max
FROM totals {join} active ON {join_condition}

-- name: logits
SELECT rank, token, effect FROM {rows} WHERE feature = {feature}

-- name: neighbours
SELECT neighbour AS feature, cosine FROM {rows} AS neighbours WHERE neighbours.feature = {feature}

-- name: excerpts
SELECT feature, sentence, value, before, peak, after FROM {contexts}

-- name: top_example
SELECT feature, arg_min(sentence, (-value, sentence, position)) AS sentence,
    arg_min(position, (-value, sentence, position)) AS position, max(value) AS value
FROM ({candidates}) GROUP BY feature
