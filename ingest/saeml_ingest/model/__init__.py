"""The language model: loading, hooks, tokenization, the forward pass and generation.

It may import only `inputs` and `saeml_schema`.
"""
