"""Compares selections, SAEs and targets. It may import the rest of `engine`, but not vice versa.

`pairs` joins two sides, `targets` reads a model's columns, `observations` detects duplicate inputs,
and `samples` gathers these with the lengths. `differences` and `partial_correlations` test the
features: they scan once with `sums`, and take their tests from `stratified` and `regression`.
`splits` assigns sentences to folds, and `probe_scores` scores their predictions. `overlaps` and
`baselines` implement `jaccard` and `compare`, and `correlations` implements `match`.
"""
