-- name: token_values
SELECT sentence, position, token, segment, start, stop, feature, coalesce(value, 0) AS value
FROM (SELECT *, unnest({features}::INTEGER[]) AS feature FROM {tokens} WHERE {condition})
LEFT JOIN {active} USING (sentence, position, feature)

-- name: near_centers
FROM ({values}) JOIN {centers} USING (sentence) WHERE abs(position - center) <= {radius}
