"""`Store.append`: importing precomputed activations."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array

import saeml
from saeml_ingest.importers.arrays import align_tokens


def test_append_keeps_extreme_values_and_rejects_nan(tmp_path):
    store = saeml.create(tmp_path / "store")
    store.append(["a"], [[[70_000, 1e-8, -3.3e38, 0]]], sae="s")
    assert store.matrix().values.data == pytest.approx([70_000, 1e-8, -3.3e38], rel=5e-4)
    for invalid in (np.nan, np.inf):
        with pytest.raises(saeml.SaedbError, match=r"NaN or infinity in python, row 2 \('c'\)"):
            store.append(["b", "c"], [[[1, 0, 0, 0]], [[invalid, 0, 0, 0]]], sae="s")
    assert len(store.sql("FROM sentences")) == 1


def test_append_different_columns_unions_schemas(tmp_path):
    store = saeml.create(tmp_path / "store")
    rows = [
        {"text": "a", "n": 1, "id": 7, "info": {"x": [1]}},
        {"text": "b", "N": 1.5, "id": "007", 'we"ird; --': True},
    ]
    for row in rows:
        store.append([row], [[[1]]], sae="s")
    result = store.sql(
        'SELECT n, id, info.x[0]::INT, "we""ird; --" FROM sentences ORDER BY sentence'
    )
    assert result.fetchall() == [(1, "7", 1, None), (1.5, "007", None, True)]
    assert store.append(rows[:1], [[[2]]], sae="s") == 1


def test_append_different_tokenization_raises(tmp_path):
    store = saeml.create(tmp_path / "store")
    store.append(["ab cd"], [np.eye(2)], tokens=[["a", "b cd"]], sae="s")
    with pytest.raises(saeml.SaedbError, match="other tokens"):
        store.append(["ab cd"], [np.eye(2)], tokens=[["ab", " cd"]], sae="t")


@settings(max_examples=3)
@given(st.lists(st.sampled_from(["Yes", "No", "Fine"]), min_size=1, max_size=6), st.integers(1, 3))
@example(["Yes", "No", "Yes", "Fine", "Yes", "No"], 2)
def test_append_any_batch_size_stores_same_rows(tmp_path_factory, texts, batch_size):
    store = saeml.create(tmp_path_factory.mktemp("batches") / "store")
    for sae_name, step in (("s", batch_size), ("t", 4 - batch_size)):
        for start in range(0, len(texts), step):
            batch = texts[start : start + step]
            line_numbers = range(start + 1, start + 1 + len(batch))  # used as activation values
            store.append(batch, [[[line]] for line in line_numbers], sae=sae_name)
    result = store.sql(
        "SELECT line, text, sae, value FROM sentences JOIN activations USING (sentence)"
    )
    assert sorted(result.fetchall()) == [
        (line, text, sae, line) for line, text in enumerate(texts, 1) for sae in "st"
    ]


def test_append_any_array_layout_stores_same_matrix(tmp_path):
    import torch

    values = np.random.default_rng(0).integers(0, 3, (2, 3, 4)).astype(np.float32)
    layouts = [
        values,
        values.reshape(6, 4),
        values.tolist(),
        [matrix[None] for matrix in values],
        [torch.tensor(matrix[None]).to_sparse() for matrix in values],
        [csr_array(matrix) for matrix in values],
    ]
    store = saeml.create(tmp_path / "store")
    for index, activations in enumerate(layouts):
        store.append(
            ["abc", "def"], activations, tokens=[list("abc"), list("def")], sae=f"s{index}"
        )
        assert np.array_equal(store.matrix(sae=f"s{index}").values.toarray(), values.reshape(6, 4))
    for invalid in (
        [values],
        [np.ones(4)],
        [np.eye(2), np.eye(3)],
        [[[1], [1, 2]]],
        [],
        None,
        ["x"],
    ):
        with pytest.raises(saeml.SaedbError):
            store.append(["abc"], invalid, sae="bad")


@given(st.lists(st.lists(st.text("aж👩 ", max_size=3), min_size=1), min_size=1), st.booleans())
def test_align_tokens_matches_reference_search(sentences, has_spaces):
    texts, expected = [(" " * has_spaces).join(words) for words in sentences], []
    for text, words in zip(texts, sentences, strict=True):
        end = 0
        expected.append((0, 0))
        for word in words:
            start = text.find(word, end)
            if start < 0 or text[end:start].strip():
                expected.append((end, end))
            else:
                expected.append((start, end := start + len(word)))
    _, table = align_tokens(
        texts, [[{"token": "<s>", "special": 1}, *words] for words in sentences]
    )
    assert list(zip(*table.select(["start", "stop"]).to_pydict().values(), strict=True)) == expected


@pytest.mark.parametrize(
    ("token", "message"),
    [
        ("x", "does not come next"),
        ({"start": 1, "stop": 3}, "outside its text"),
        ({"start": 1}, "outside its text"),
        ({"token_id": "seven"}, "A token must be a string"),
    ],
)
def test_align_tokens_invalid_token_raises(token, message):
    with pytest.raises(saeml.SaedbError, match=message):
        align_tokens(["ab"], [[token]])
