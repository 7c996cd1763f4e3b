"""The read-only API: `StoreReader` and its sandboxed subclass. `saeml.store` adds the writes.

This package may import the three `saeml_*` packages, and nothing else of `saeml`.
"""
