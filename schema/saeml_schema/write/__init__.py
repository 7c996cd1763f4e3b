"""The write path: transactions, staging, commit, rebase, compaction, vacuum, edits and removal.

It may import `format` and `read`.
"""
