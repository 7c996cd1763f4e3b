"""Imports precomputed activations. May import the rest of `saeml_ingest`, and `saeml_schema`."""
