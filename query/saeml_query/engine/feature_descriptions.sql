-- name: peak_tokens
SELECT key_index, before, peak, after, token, value FROM {contexts}
ORDER BY value DESC, sentence

-- name: example_tokens
SELECT sentence, feature, tokens.position, token, segment, start, stop, tokens.value
FROM ({values}) AS tokens JOIN {examples} AS examples USING (sentence, feature)
WHERE abs(tokens.position - examples.position) <= {radius}
ORDER BY ALL
