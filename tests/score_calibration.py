"""The calibration cases of scores without an interval: `explain` and `jaccard --retrieval`.

Each case returns the scores of independent replications, under a null and with a planted effect.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import saeml
from calibration import SIDES, Scale, create_store, draw_lengths, simulate_pairs
from saeml.experiments.autointerp import ExampleSampler, label_features

PAIR_COUNT = 30
_TEXT_COUNT, _PLANTED_FEATURE_COUNT = 300, 3


class Scores(NamedTuple):
    null: np.ndarray
    planted: np.ndarray

    @property
    def standard_error(self) -> float:
        """Of the mean of `null`."""
        return self.null.std(ddof=1) / np.sqrt(len(self.null))

    @property
    def critical_value(self) -> float:
        """The score that at most 5% of `null` exceeds."""
        return np.quantile(self.null, 0.95, method="higher")

    @property
    def power(self) -> float:
        return (self.planted > self.critical_value).mean()


class ScoreCase(NamedTuple):
    name: str
    condition: str
    run: Callable[[Path, np.random.Generator, Scale], Scores]
    chance: float
    max_bias: float = 0  # by which the null's mean is documented to exceed `chance`


def run_retrieval(shares_length, path, rng, scale):
    """Each value of `trial` is a replication. In the last sixth, pairs share some features."""
    trial_count = scale.replication_count
    trials = np.arange(trial_count * 6 // 5).repeat(PAIR_COUNT)
    is_null = trials < trial_count
    pairs = simulate_pairs(rng, len(trials), np.full(60, 0.02), 0.3 * ~is_null[:, None])
    sides, items = np.divmod(np.arange(2 * len(trials)), len(trials))
    if not shares_length:  # shuffle the partners within each null replication
        items[: is_null.sum()] = np.argsort(trials[is_null] + rng.random(is_null.sum()))
    store = create_store(path, *pairs, side=sides, item=items, trial=np.tile(trials, 2))
    rows = store.jaccard(*SIDES, "item", by="trial", pool="any", threshold=0, retrieval=True).df()
    return Scores(*np.split(rows["retrieval"].to_numpy(float), [trial_count]))


def select_random_half(excerpts, rng):
    return rng.permutation(len(excerpts))[: len(excerpts) // 2]


def select_longer_half(excerpts, rng):
    lengths = np.array(list(map(len, excerpts))) + rng.random(len(excerpts))
    return np.flatnonzero(lengths > np.median(lengths))


def select_text_starts(excerpts, rng):
    """Select the excerpts that start as a whole text does."""
    return np.flatnonzero([excerpt[0].isupper() for excerpt in excerpts])


def run_explain(select_excerpts, path, rng, scale):
    """A planted feature fires on one word, and the others on random tokens.

    The mock explainer finds a planted word. For other features it calls `select_excerpts`.
    """
    width = _PLANTED_FEATURE_COUNT + scale.replication_count // 4
    lengths = np.ceil(draw_lengths(rng, _TEXT_COUNT, 0.6)).astype(int)
    word_ids = [rng.integers(200, size=length) for length in lengths]
    tokens = [[f"Word{ids[0]:03}", *(f" word{i:03}" for i in ids[1:])] for ids in word_ids]
    is_active = rng.random((lengths.sum(), width)) < rng.uniform(0.005, 0.03, width)
    planted = np.arange(_PLANTED_FEATURE_COUNT)
    is_active[:, planted] = np.concatenate(word_ids)[:, None] == planted
    values = is_active * rng.lognormal(size=is_active.shape)
    store, texts = saeml.create(path), list(map("".join, tokens))
    store.append(texts, np.split(values, np.cumsum(lengths)[:-1]), tokens=tokens, sae="s")

    def request_reply(prompt):
        if marked_words := re.findall(r"<<\W*(\w+)>>", prompt.lower()):
            return marked_words[0] if len(set(marked_words)) == 1 else "nothing"
        label, excerpts = re.search("to: (.*)", prompt)[1], re.findall(r"^\d+\. (.*)", prompt, re.M)
        indices = np.flatnonzero([label in excerpt.lower() for excerpt in excerpts])
        indices = select_excerpts(excerpts, rng) if label == "nothing" else indices
        return ", ".join(map(str, indices + 1)) or "none"

    sampler, client = ExampleSampler(store, None, 0), SimpleNamespace(request_reply=request_reply)
    examples = (sampler.sample_examples("s", feature) for feature in range(width))
    scores = np.array([row["score"] for row in label_features(client, examples, {}, 1)], float)
    return Scores(scores[_PLANTED_FEATURE_COUNT:], scores[planted])


CASES = [
    *(
        ScoreCase("explain", f"The explainer {behavior}", partial(run_explain, select), 0.5)
        for behavior, select in {
            "guesses": select_random_half,
            "picks the longer excerpts": select_longer_half,
            "picks those that start a text": select_text_starts,
        }.items()
    ),
    ScoreCase(
        "jaccard --retrieval", "30 unrelated pairs", partial(run_retrieval, False), 1 / PAIR_COUNT
    ),
    ScoreCase(
        "jaccard --retrieval",
        "30 pairs that share only length",
        partial(run_retrieval, True),
        1 / PAIR_COUNT,
        max_bias=0.03,
    ),
]
