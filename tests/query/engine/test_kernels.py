"""The NumPy and Numba kernels agree, and only the job size selects between them."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array

import saeml
from saeml_query.engine import pooling
from saeml_query.engine.kernels import numba_kernels, numpy_kernels
from saeml_query.engine.selection import build_selection
from saeml_query.engine.vectors import SentenceVectors
from saeml_schema.format.id_ranges import compute_offsets

WIDTH = 7


@given(st.integers(0, 2**32), st.sampled_from([-np.inf, 0, 0.5]), st.floats(0, 1), st.booleans())
def test_numpy_kernels_random_input_equal_numba(seed, threshold, density, is_mean):
    rng = np.random.default_rng(seed)
    row_offsets = compute_offsets(rng.integers(5, size=6))
    shape = row_offsets[-1], WIDTH
    matrix = csr_array(rng.normal(size=shape).astype(np.float32) * (rng.random(shape) < density))
    roles = rng.integers(3, size=shape[0], dtype=np.uint8)
    arrays = row_offsets, roles, matrix.indptr, matrix.indices.astype(np.uint16), matrix.data
    selected, threshold = rng.permutation(6)[:4], np.float32(threshold)
    group_ids = np.sort(rng.integers(3, size=4, dtype=np.int32))

    def iter_results(kernels):
        sets = SentenceVectors(
            selected, *kernels.pool_by_sentence(arrays, selected, WIDTH, is_mean, threshold)
        )
        yield csr_array((sets.values, sets.features, sets.indptr), shape=(4, WIDTH)).toarray()
        pairs = sets.indptr, sets.features, np.array([0, 1, 3]), np.array([2, 1, 0])
        yield kernels.count_shared_features(*pairs, WIDTH)
        cells, weights = np.array([1, 0, 1]), np.arange(9.0).reshape(3, 3) - 4
        counts, pair_counts = np.zeros((2, WIDTH), np.int32), np.zeros((2, 3, WIDTH), np.int32)
        kernels.count_features(*pairs[:3], cells, counts)
        kernels.count_feature_pairs(*pairs, cells, pair_counts)
        kernels.sum_weighted(
            sets.csr_arrays, pairs[2], cells, weights, sums := np.zeros((2, WIDTH, 4))
        )
        yield from (counts, pair_counts, sums)
        arguments = sets.csr_arrays, pairs[2], np.array([1.0, -2, 3]), np.array([0, 2, 3]), WIDTH
        yield csr_array(kernels.combine_rows(*arguments)[::-1], shape=(2, WIDTH)).toarray()
        rows = kernels.pool_by_group(arrays, selected, group_ids, WIDTH, threshold, True)
        yield np.array(np.sort(rows, order=["group_id", "feature"]).tolist())
        # Without values, every activation counts.
        without_values = *arrays[:-1], matrix.data[:0]
        sizes, features = kernels.list_active_features(without_values, selected, WIDTH)
        yield np.sort(np.repeat(np.arange(4), sizes) * WIDTH + features)
        rows = kernels.pool_by_group(without_values, selected, group_ids, WIDTH, threshold, False)
        counts = rows[["group_id", "feature", "n_sentences", "count", "inside", "share"]]
        yield np.array(sorted(counts.tolist()))

    for actual, expected in zip(
        iter_results(numpy_kernels), iter_results(numba_kernels), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_pooling_keys_beyond_int32_are_correct():
    row_offsets, width = np.arange(301), 2**24
    arrays = row_offsets, np.ones(300, np.uint8), row_offsets, np.full(300, width - 1, np.uint32)
    values, selected = np.arange(1, 301, dtype=np.float32), np.arange(300)
    sizes, features, pooled = numpy_kernels.pool_by_sentence(
        (*arrays, values), selected, width, False, 0
    )
    assert (set(sizes), set(features), pooled.tolist()) == ({1}, {width - 1}, values.tolist())
    rows = numpy_kernels.pool_by_group((*arrays, values), selected, selected // 150, width, 0, True)
    assert rows[["group_id", "feature", "max"]].tolist() == [
        (0, width - 1, 150),
        (1, width - 1, 300),
    ]


def test_select_kernels_repeated_calls_depend_only_on_job_size(reference_store, monkeypatch):
    selection = build_selection(reference_store.store.snapshot, layer=1)
    monkeypatch.setattr(pooling, "MAX_NUMPY_ACTIVATIONS", 1000)
    jobs = [(2, "any"), (48, "any"), (48, "last"), (2, "any")]
    selected = [pooling.select_kernels(selection, selection.saes[0], *job) for job in jobs]
    assert selected == [numpy_kernels, numba_kernels, numpy_kernels, numpy_kernels]


def test_scan_shard_above_threshold_gives_same_counts(reference_store, tmp_path, kernel_backend):
    store, active = saeml.create(tmp_path / "store"), []
    # Only the second shard has values below the threshold, so only its values are decoded.
    for id_range, offset in ((slice(30), 0.25), (slice(30, None), 0)):
        values = [
            np.abs(matrix[1:-1]) + offset * (matrix[1:-1] != 0)
            for matrix in reference_store.activations[1][id_range]
        ]
        tokens = [row["text"].split() for row in reference_store.rows[id_range]]
        store.append(reference_store.rows[id_range], values, tokens=tokens, sae="s", lossless=True)
        active += [(matrix > np.float32(0.1)).any(0) for matrix in values]
    assert [shard.min_value > 0.1 for shard in store.snapshot.manifest.get_shards("s")] == [
        True,
        False,
    ]
    sides, active = ("script = 'Latn'", "script = 'Cyrl'"), np.array(active)
    rates = active[reference_store.find_ids(script="Latn")].mean(0)
    for on in (None, "item"):
        result = store.diff(*sides, on, threshold=0.1).numpy()
        np.testing.assert_allclose(result["left_rate"], rates[result["feature"]])
    result = store.jaccard(*sides, "item", pool="any", per_pair=True).numpy()
    both = active[result["left_sentence"]] & active[result["right_sentence"]]
    np.testing.assert_array_equal(result["shared"], both.sum(1))
