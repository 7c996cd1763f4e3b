"""Whole-store operations: verify, compact, merge, pack and pull.

It may import `format`, `read` and `write`.
"""
