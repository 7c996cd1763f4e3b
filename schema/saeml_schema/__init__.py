"""The storage layer: the on-disk format, and the code that reads, writes and maintains a store.

It imports no other saedb package. Each subpackage imports only those before it: `format`, `read`,
`write`, `maintain`. The top-level modules are utilities that every package may use.
"""
