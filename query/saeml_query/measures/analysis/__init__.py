"""The `analyze` measure, and the pages of findings that it and `diff` write."""
