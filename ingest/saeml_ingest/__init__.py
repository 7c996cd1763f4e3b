"""Ingest: reads texts, runs a model and its SAEs on them, and stores the activations."""
