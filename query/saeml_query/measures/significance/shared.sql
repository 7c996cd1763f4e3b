-- name: shared
SELECT feature, n_both, n_left, n_right, expected,
    (n_both - n_left * n_right / n_pairs)
        / nullif(sqrt(n_left * n_right / n_pairs * (1 - n_left / n_pairs) * (n_pairs - n_right)), 0) AS phi,
    p, q, coalesce(q <= {fdr}, false) AS significant, "distinct"
FROM {tests}
WHERE {condition}
