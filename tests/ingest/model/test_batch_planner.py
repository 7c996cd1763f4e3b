"""Properties of context windows, prefix groups and batches."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from saeml_ingest.model.batch_planner import (
    TokenAffixes,
    batch_by_length,
    group_by_prefix,
    split_into_windows,
)


@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=6),
    st.integers(3, 12),
    st.booleans(),
    st.booleans(),
)
def test_split_into_windows_encodes_each_token_once(sizes, context_length, has_bos, has_eos):
    affixes = TokenAffixes((0,) * has_bos, (2,) * has_eos)
    texts = [[*affixes.prefix_ids, *range(10, 11 + size), *affixes.suffix_ids] for size in sizes]
    ids = np.concatenate(texts)
    windows = split_into_windows(
        ids, np.array([len(text) for text in texts]), affixes, context_length
    )
    assert all(len(window.ids) == len(window.rows) <= context_length for window in windows)
    rows = np.concatenate([window.rows for window in windows])
    window_ids = np.concatenate([window.ids for window in windows])
    assert rows[rows >= 0].tolist() == np.flatnonzero(ids != 0).tolist()
    assert (ids[rows[rows >= 0]] == window_ids[rows >= 0]).all()


def test_split_into_windows_without_affixes_adds_none():
    windows = split_into_windows(np.arange(10, 15), np.array([5]), TokenAffixes((0,), (2,)), 3)
    assert [window.ids.tolist() for window in windows] == [[10, 11, 12], [13, 14]]
    assert [window.rows.tolist() for window in windows] == [[0, 1, 2], [3, 4]]


@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.integers(0, 150), st.lists(st.integers(0, 2), min_size=1)),
        min_size=1,
        max_size=40,
    )
)
def test_group_by_prefix_members_share_prefix(specs):
    sequences = [
        np.array([7] * 30 + [token] * size + suffix, np.int32) for token, size, suffix in specs
    ]
    groups = group_by_prefix(sequences)
    assert sorted(index for _, indices in groups for index in indices) == list(range(len(specs)))
    for prefix_length, indices in groups:
        assert all(len(sequences[index]) > prefix_length for index in indices)
        assert all(
            (sequences[left][:prefix_length] == sequences[right][:prefix_length]).all()
            for left, right in pairwise(indices)
        )


@given(st.lists(st.integers(1, 300), min_size=1, max_size=80))
def test_batch_by_length_covers_all_within_budget(lengths):
    batches = list(batch_by_length(lengths, 256))
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(
        len(batch) == 1 or len(batch) * max(lengths[index] for index in batch) <= 256
        for batch in batches
    )
