"""The search measures: features by word, by token or in another SAE, and sentences by word."""
