"""A store of labelled texts, in which each word activates its own feature."""

from typing import NamedTuple

import numpy as np

import saeml

WORDS = ["goal", "kick", "stock", "vote", *(f"w{index}" for index in range(26))]
GOAL, KICK, STOCK, VOTE = range(4)
GOAL_DUPLICATE = len(WORDS)  # a second feature of "goal"
HOSTILE_TEXT = "<script>alert(1)</script>"
TOPICS = "sport", "trade", f"={HOSTILE_TEXT}"


class LabelledStore(NamedTuple):
    store: saeml.Store
    rows: list
    tokens: list
    activations: list  # a [tokens, width] array per text

    @property
    def maxima(self):
        return np.array([matrix.max(0) for matrix in self.activations], float)


def create_labelled_store(path, text_count=300, seed=0):
    """Each topic has its own words. `score` rises with "goal" and falls with "stock".

    `by_length` depends on length alone, and the last ten texts repeat the first ten.
    """
    rng, rows, tokens, matrices = np.random.default_rng(seed), [], [], []
    for index in range(text_count - 10):
        topic, length = index % 3, int(rng.integers(4, 24))
        ids = rng.integers(4, len(WORDS), length)
        for position, (word, word_topic) in enumerate(
            [(GOAL, 0), (KICK, 0), (STOCK, 1), (VOTE, 2)]
        ):
            if rng.random() < (0.7 if topic == word_topic else 0.05):
                ids[position] = word
        matrix = np.zeros((length + 1, len(WORDS) + 2), "f4")
        matrix[np.arange(length), ids] = rng.uniform(1, 2, length)
        matrix[:, GOAL_DUPLICATE] = 2 * matrix[:, GOAL]
        tokens.append([*(WORDS[word] for word in ids), HOSTILE_TEXT])
        matrices.append(matrix)
        score = float(GOAL in ids) - float(STOCK in ids) + 0.5 * rng.normal()
        rows.append(
            {
                "text": " ".join(tokens[-1]),
                "topic": TOPICS[topic],
                "score": score,
                "stars": int(np.clip(round(score + 3), 1, 5)),
                "by_length": "long" if length + 3 * rng.normal() > 14 else "short",
                "author": index % 29,
            }
        )
    rows, tokens, matrices = (items + items[:10] for items in (rows, tokens, matrices))
    store = saeml.create(path)
    store.append(rows, matrices, tokens=tokens, sae="s", layer=4, lossless=True)
    return LabelledStore(store, rows, tokens, matrices)
