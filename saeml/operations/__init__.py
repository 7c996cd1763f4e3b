"""Implements the store operations that combine several `saeml_*` packages, such as `annotate`."""
