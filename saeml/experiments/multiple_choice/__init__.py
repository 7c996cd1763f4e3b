"""Parse multiple-choice questions, render them as prompts, and parse the answers."""
