"""Reads files and datasets as rows, and converts rows to sentences.

`source_resolver` expands inputs into sources, and `files` dispatches each file to the reader for
its format. `sentences` converts the rows. This package may import `saeml_schema`, but never torch.
"""
