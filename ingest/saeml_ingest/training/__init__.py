"""Trains an SAE on a model's residual stream.

It may import `run` and the directories that `run` may import.
"""
