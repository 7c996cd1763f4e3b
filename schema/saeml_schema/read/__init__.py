"""Reads one commit of a store: snapshots, SQL views, and verified local or remote storage."""
