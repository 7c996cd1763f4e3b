-- name: active_positions
SELECT sentence, position FROM {index} WHERE {condition} AND value > {threshold} ORDER BY ALL

-- name: marginals
SELECT feature, {marginal} AS marginal FROM {statistics}
WHERE {marginal} >= {min_count} AND {condition} ORDER BY feature

-- name: npmi
((ln(together) - ln({first})) + (ln({total}) - ln({second}))) / nullif(ln({total}) - ln(together), 0)

-- name: one_feature
WITH statistics AS (FROM {statistics})
SELECT feature, pooled_features.{joint} AS together, statistics.{marginal},
    together / (statistics.{marginal} + query_count - together) AS jaccard,
    together / query_count / (statistics.{marginal} / {total}) AS lift,
    {npmi} AS npmi
FROM {pooled} AS pooled_features JOIN statistics USING (feature),
    (SELECT {marginal} AS query_count FROM statistics WHERE feature = {feature}),
    (SELECT {total} FROM {totals})
WHERE feature <> {feature} AND together >= {min_count}

-- name: all_pairs
SELECT feature, other_feature, {npmi} AS npmi, together,
    together / (marginal + other_marginal - together) AS jaccard,
    together / marginal / (other_marginal / {total}) AS lift
FROM {pairs}
