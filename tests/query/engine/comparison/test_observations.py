"""Identical observations count once in tests, intervals and baselines."""

from itertools import product

import msgspec
import numpy as np
import pytest
from scipy import stats

import saeml
from random_stores import build_sentence
from saeml_query.engine.comparison.observations import (
    sample_representatives,
    select_independent_pairs,
)
from saeml_query.engine.statistics import bootstrap_interval
from saeml_schema.write.writer import open_writer

WIDTH = 30
SIDES = "side = 0", "side = 1"


def simulate_activations(words, causal):
    """Simulate a model: a token's features are a function of the tokens that it attends to."""
    contexts = [
        words[: index + 1] if causal else [*words, str(index)] for index in range(len(words))
    ]
    rows = [
        np.random.default_rng(list(" ".join(context).encode())).random(WIDTH)
        for context in contexts
    ]
    return np.pad(np.where(np.array(rows) < 0.2, 1.0, 0), ((1, 1), (0, 0)))


def create_store(path, prompts, causal=True, declared_causal=None):
    """Return the store and activation masks. A prompt is (instruction, question, columns)."""
    rows, tokens, values = [], [], []
    for instruction, question, columns in prompts:
        words = [*instruction.split(), *question.split()]
        names = ["instruction"] * len(instruction.split()) + ["question"] * len(question.split())
        row, row_tokens = build_sentence(words, names)
        rows.append(row | columns)
        tokens.append(row_tokens)
        values.append(simulate_activations(words, causal))
    store = saeml.create(path / "store")
    store.append(rows, values, tokens=tokens, sae="s")
    if declared_causal is not None:
        with open_writer(store.path) as writer, writer.transaction() as transaction:
            models = transaction.manifest.models
            for name, model in models.items():
                models[name] = msgspec.structs.replace(model, causal=declared_causal)
    return store.refresh(), [matrix[1:-1] > 0 for matrix in values]


def compute_jaccard(a, b):
    return (a & b).sum() / (a | b).sum()


INSTRUCTION_PROMPTS = [
    (instruction, f"q{item} side{side}", {"item": item, "side": side})
    for item in range(20)
    for side, instruction in enumerate(["Answer this now", "Bitte antworte jetzt"])
]


@pytest.mark.parametrize("declared_causal", [None, True])
def test_diff_one_instruction_per_side_gives_no_p_value(tmp_path, declared_causal):
    store, active = create_store(tmp_path, INSTRUCTION_PROMPTS, declared_causal=declared_causal)
    for on, distinct in ((None, 2), ("item", 1)):
        rows = store.diff(*SIDES, on, segment="instruction").rows()
        assert max(abs(row["difference"]) for row in rows) == 1
        assert {(row["p"], row["q"], row["significant"], row["distinct"]) for row in rows} == {
            (None, None, False, distinct)
        }
    assert {row["p"] for row in store.shared(*SIDES, "item", segment="instruction")} == {None}
    (row,) = store.jaccard(*SIDES, "item", segment="instruction", pool="any")
    assert row["jaccard"] == pytest.approx(
        compute_jaccard(active[0][:3].any(0), active[1][:3].any(0))
    )
    assert (row["pairs"], row["distinct"], row["baseline"], row["ci_low"]) == (20, 1, None, None)
    (row,) = store.jaccard(*SIDES, "item", segment="question")
    assert row["distinct"] == 20 and row["baseline"] is not None


@pytest.mark.parametrize("declared_causal", [None, False])
def test_observations_encoder_model_depend_on_full_text(tmp_path, declared_causal):
    store, _ = create_store(
        tmp_path,
        INSTRUCTION_PROMPTS + INSTRUCTION_PROMPTS[:6],
        causal=False,
        declared_causal=declared_causal,
    )
    assert {row["distinct"] for row in store.diff(*SIDES, segment="instruction")} == {40}


def test_observations_last_word_ignore_trailing_punctuation(tmp_path):
    prompts = [
        ("", f"a{side} {mark}", {"item": mark, "side": side}) for mark in ".!?" for side in (0, 1)
    ]
    store, _ = create_store(tmp_path, prompts, declared_causal=True)
    rows = [store.jaccard(*SIDES, "item", pool=pool).rows()[0] for pool in ("last", "last-word")]
    assert [row["distinct"] for row in rows] == [3, 1]


@pytest.fixture(scope="module")
def repeated_texts(tmp_path_factory):
    """Forty pairs of few distinct texts, some of which occur on both sides."""
    rng = np.random.default_rng(0)
    prompts = [
        ("", f"w{rng.integers(3 * side, 9 + 3 * side)} x", {"item": item, "side": side} | columns)
        for item in range(40)
        for columns in [{"topic": item % 3, "document": item // 5}]
        for side in (0, 1)
    ]
    store, active = create_store(tmp_path_factory.mktemp("repeats"), prompts, declared_causal=True)
    sets = {prompt[1]: mask.any(0) for prompt, mask in zip(prompts, active, strict=True)}
    texts = [prompt[1] for prompt in prompts]
    return store, sets, list(zip(texts[::2], texts[1::2], strict=True))


def assert_p_values(rows, compute_p_value):
    assert len(rows) > 10
    assert [row["p"] for row in rows] == pytest.approx(
        [compute_p_value(row["feature"]) for row in rows]
    )


def build_fisher_test(sets, left, right):
    def compute_p_value(feature):
        a, b = (sum(sets[text][feature] for text in side) for side in (left, right))
        return stats.fisher_exact([[a, len(left) - a], [b, len(right) - b]]).pvalue

    return compute_p_value


def to_codes(texts):
    return np.unique(texts, return_inverse=True)[1]


def sample_texts(pairs):
    """Return (index, text) of each observation's representative sentence."""
    texts = np.ravel(pairs)
    sample = {
        index: texts[index] for index in np.flatnonzero(sample_representatives(to_codes(texts)))
    }
    assert sorted(sample.values()) == sorted(set(texts))
    return sample.items()


def sample_pairs(pairs):
    """Return a maximal set of pairs in which no text repeats on a side."""
    sample = np.array(pairs)[select_independent_pairs(*map(to_codes, zip(*pairs, strict=True)))]
    left, right = map(set, sample.T)
    assert len(left) == len(right) == len(sample)
    assert all(a in left or b in right for a, b in pairs)
    return sample


def test_diff_repeated_texts_rates_use_sentences_and_tests_use_observations(
    repeated_texts, kernel_backend
):
    store, sets, pairs = repeated_texts
    left, right = zip(*pairs, strict=True)
    sides = ([text for index, text in sample_texts(pairs) if index % 2 == side] for side in (0, 1))
    rows = store.diff(*SIDES).rows()
    assert_p_values(rows, build_fisher_test(sets, *sides))
    assert {row["distinct"] for row in rows} == {len({*left, *right})}

    a, b = (np.array([sets[pair[side]] for pair in sample_pairs(pairs)]) for side in (0, 1))
    only_left, discordant_counts = (a & ~b).sum(0), (a ^ b).sum(0)
    paired = store.diff(*SIDES, "item").rows()
    assert_p_values(
        paired,
        lambda feature: (
            stats.binomtest(only_left[feature], discordant_counts[feature]).pvalue
            if discordant_counts[feature]
            else 1
        ),
    )
    for row in rows + paired:
        assert row["left_rate"] == pytest.approx(
            np.mean([sets[text][row["feature"]] for text in left])
        )
    both = (a & b).sum(0)
    assert_p_values(
        store.shared(*SIDES, "item").rows(),
        lambda feature: stats.hypergeom.sf(
            both[feature] - 1, len(a), a.sum(0)[feature], b.sum(0)[feature]
        ),
    )


def test_diff_by_group_with_shared_texts_equals_fisher(repeated_texts):
    store, sets, pairs = repeated_texts
    rows = store.diff(by="document").rows()
    for document in range(8):
        group, rest = (
            [text for index, text in sample_texts(pairs) if (index // 10 == document) == is_member]
            for is_member in (True, False)
        )
        compute_p_value = build_fisher_test(sets, group, rest) if len(group) > 1 else lambda _: None
        assert_p_values([row for row in rows if row["document"] == document], compute_p_value)


@pytest.mark.parametrize("unlike", [None, "topic"])
def test_baseline_repeated_texts_excludes_matched_pairs(repeated_texts, unlike):
    store, sets, pairs = repeated_texts
    pairs, matched = pairs[:14], set(map(frozenset, pairs[:14]))
    mismatched = {
        (pairs[i][0], pairs[j][1])
        for i, j in product(range(14), repeat=2)
        if frozenset((pairs[i][0], pairs[j][1])) not in matched and (not unlike or i % 3 != j % 3)
    }
    (row,) = store.jaccard(*SIDES, "item", pool="any", unlike=unlike, where="item < 14")
    assert row["baseline"] == pytest.approx(
        np.mean([compute_jaccard(sets[a], sets[b]) for a, b in mismatched])
    )
    assert row["jaccard"] == pytest.approx(
        np.mean([compute_jaccard(sets[a], sets[b]) for a, b in pairs])
    )
    scores = np.array([compute_jaccard(sets[a], sets[b]) for a, b in sample_pairs(pairs)])
    assert row["distinct"] == len(scores) < 14
    assert (row["ci_low"], row["ci_high"]) == pytest.approx(bootstrap_interval(scores))


def test_single_cluster_gives_no_interval_or_p_value(repeated_texts):
    store, *_ = repeated_texts
    options = {"cluster": "document", "where": "document = 0"}
    assert store.jaccard(*SIDES, "item", **options).rows()[0]["ci_low"] is None
    assert {row["p"] for row in store.diff(*SIDES, **options)} == {None}


def test_bootstrap_constant_clusters_equals_bootstrap_of_means():
    means = np.random.default_rng(0).normal(size=60)
    clustered = bootstrap_interval(np.repeat(means, 25), clusters=np.repeat(np.arange(60), 25))
    assert clustered == pytest.approx(bootstrap_interval(means))


def test_sampled_baseline_with_unlike_excludes_same_category(repeated_texts, monkeypatch):
    store, *_ = repeated_texts
    monkeypatch.setattr("saeml_query.engine.comparison.baselines.MAX_EXACT_BASELINE_PAIRS", 2)
    assert store.jaccard(*SIDES, "item", unlike="source").rows()[0]["baseline"] is None
    assert 0 < store.jaccard(*SIDES, "item", unlike="topic").rows()[0]["baseline"] < 1
