"""The query layer: reads a store without loading a model.

It may import `saeml_schema`, and never torch. Each subpackage imports only those before it in
this order: `render`, `engine`, `measures`.
"""
