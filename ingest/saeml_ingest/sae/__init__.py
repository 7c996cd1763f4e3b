"""SAEs: loading, hooking into a model, and encoding hidden states.

It may import only `model`, `inputs` and `saeml_schema`.
"""
