-- name: value_counts
(SELECT {column} AS value, count(*) AS n FROM sentences WHERE {where} AND {has_value} GROUP BY 1)

-- name: summary
SELECT count(*), coalesce(sum(n), 0), count(*) FILTER (n = 1), max(n), {is_integral},
    arg_min(row(value::VARCHAR, n), (-n, value), 2)
FROM {counts}

-- name: balanced_threshold
SELECT arg_min(value, (abs(2 * below - total), value))::VARCHAR,
    arg_min(below, (abs(2 * below - total), value))
FROM (SELECT value, sum(n) OVER (ORDER BY value) - n AS below, sum(n) OVER () AS total FROM {counts})

-- name: is_reserved
SELECT count(*) > 0 FROM duckdb_keywords() WHERE keyword_name = {name} AND keyword_category <> 'unreserved'
