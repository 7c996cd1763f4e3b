"""The measures that test every feature, allowing for length: `diff`, `shared` and `correlate`.

`request` has their common options, and `pair_samples` loads the pairs of `diff` and `shared`.
"""
