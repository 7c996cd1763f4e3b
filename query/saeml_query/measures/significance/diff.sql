-- name: diff
SELECT group_id, feature, left_rate, right_rate{means}, difference,
    2 * (asin(sqrt(left_rate)) - asin(sqrt(right_rate))) AS cohen_h,
    p, q, coalesce(q <= {fdr}, false) AS significant, ci_low, ci_high, "distinct",
    adjusted_difference, adjusted_ci_low, adjusted_ci_high, left_length, right_length, {test} AS test
FROM {tests}
WHERE {direction} AND {condition}
