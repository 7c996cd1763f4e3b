-- name: correlate
SELECT feature, r, ci_low, ci_high, p, q, coalesce(q <= {fdr}, false) AS significant, n_active, "distinct"
FROM {tests}
WHERE {condition}
