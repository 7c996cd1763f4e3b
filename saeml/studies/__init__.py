"""Reports that reproduce published studies from a store.

`scripts` and `segments` are the entry points, with their sections in `script_*` and `segment_*`.
`outcome_*` analyze the outcomes that `eval` saved, and `reporting` renders the output files.
"""
