-- name: short_gaps
-- Gaps between consecutive spans that are shorter than a token. Overlapping spans give stop < start.
FROM (
    SELECT sentence, lag(span.stop) OVER (PARTITION BY sentence ORDER BY span.start, span.stop DESC) AS start,
        span.start AS stop
    FROM {spans} AS span
)
WHERE stop - start < (SELECT max(stop - start) FROM {tokens})

-- name: corrected_condition
(({condition}) <> ((sentence::HUGEINT << 32) + position IN (
    SELECT (sentence::HUGEINT << 32) + position FROM {exceptions})))
