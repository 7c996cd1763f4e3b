"""A segment is every token that a span of its name covers, regardless of overlapping spans."""

import numpy as np
import pytest

import saeml

WORD_COUNT, WIDTH, SENTENCE_COUNT = 9, 12, 12
SEGMENTS = "instruction", "term", "other"


@pytest.fixture(scope="module")
def overlapping_spans(tmp_path_factory):
    """Random spans over whole words, with each name's tokens as a dense mask."""
    rng, rows = np.random.default_rng(0), []
    covered = {name: np.zeros((SENTENCE_COUNT, WORD_COUNT), bool) for name in SEGMENTS}
    for sentence_id in range(SENTENCE_COUNT):
        spans = set()
        for name in rng.choice(SEGMENTS, sentence_id % 6):
            start, stop = np.sort(rng.choice(WORD_COUNT + 1, 2, replace=False)).tolist()
            # Some sentences have two names on the same words.
            for segment in {str(name), "term"} if sentence_id % 4 == 1 else {str(name)}:
                covered[segment][sentence_id, start:stop] = True
                spans.add((segment, 3 * start, 3 * stop - 1))
        segments = [
            dict(zip(("segment", "start", "stop"), span, strict=True)) for span in sorted(spans)
        ]
        rows.append({"text": " ".join([f"{sentence_id:02}"] * WORD_COUNT), "segments": segments})
    covered["text"] = ~np.any(list(covered.values()), axis=0)
    values = rng.random((SENTENCE_COUNT, WORD_COUNT, WIDTH), np.float32)
    values *= rng.random(values.shape) < 0.3
    store = saeml.create(tmp_path_factory.mktemp("overlapping") / "store")
    tokens = [row["text"].split() for row in rows]
    store.append(rows, list(values), tokens=tokens, sae="s", lossless=True)
    return store, covered, values


@pytest.mark.parametrize("names", [["instruction"], ["term"], ["other", "term"], ["term", "text"]])
def test_measures_overlapping_spans_select_full_segment(overlapping_spans, names):
    store, covered, values = overlapping_spans
    inside = np.any([covered[name] for name in names], axis=0)
    masked = values * inside[:, :, None]
    matrix, keys = store.matrix(segment=names)
    np.testing.assert_array_equal(matrix.toarray(), values[inside])
    np.testing.assert_array_equal(keys[["sentence", "position"]], np.argwhere(inside))
    np.testing.assert_array_equal(
        store.matrix(segment=names, pool="max").values.toarray(), masked.max(1)
    )
    ratios = store.focus(names, average="pooled", p=-1).df().sort_values("feature")["ratio"]
    np.testing.assert_allclose(ratios, (masked > 0).sum((0, 1)) / (values > 0).sum((0, 1)))
    maxima = {row["sentence"]: row["value"] for row in store.top(3, segment=names)}
    assert maxima == {
        sentence_id: maximum
        for sentence_id, maximum in enumerate(masked[:, :, 3].max(1))
        if maximum
    }


def test_features_by_segment_counts_token_in_every_segment(overlapping_spans):
    store, covered, values = overlapping_spans
    result = store.features(by="segment", feature=0)
    assert {row["segment"]: row["n_tokens"] for row in result} == {
        name: (values[mask][:, 0] > 0).sum() for name, mask in covered.items()
    }


def test_annotate_new_spans_leave_other_segments_unchanged(reference_store, store_copy):
    spans = reference_store.store.sql(
        "SELECT sentence, list({segment: 'term', start: start, stop: stop - sentence % 2}) "
        "AS segments FROM segments WHERE segment = 'instruction' GROUP BY sentence"
    )
    store_copy.annotate(spans.rows(), "sentence", add_segments=True)
    assert store_copy.tf(p=0.3).rows() == reference_store.store.tf(p=0.3).rows() != []
    assert (
        store_copy.features(segment="term").rows()
        == store_copy.features(segment="instruction").rows()
    )


def test_segment_filter_token_crossing_spans_is_evaluated_per_name(tmp_path):
    rng, rows, expected = np.random.default_rng(1), [], {name: [] for name in SEGMENTS}
    words = ["aaaa", "bb", "cccccc", "ddd"]
    offsets = np.cumsum([0, *map(len, words)])
    for sentence_id in range(150):
        # A span of each name, at random character offsets. Most of the sentences have no overlap.
        bounds = rng.integers(offsets[-1] + 1, size=6)
        bounds = np.sort((np.sort(bounds) if sentence_id % 3 else bounds).reshape(3, 2)).tolist()
        spans = [
            (name, start, stop)
            for name, (start, stop) in zip(SEGMENTS, bounds, strict=True)
            if start < stop
        ]
        segments = [{"segment": name, "start": start, "stop": stop} for name, start, stop in spans]
        rows.append({"text": "".join(words), "segments": segments})
        for name, start, stop in spans:
            covered = np.minimum(offsets[1:], stop) - np.maximum(offsets[:-1], start)
            expected[name] += [
                [sentence_id, position]
                for position in np.flatnonzero(2 * covered >= np.diff(offsets))
            ]
    store = saeml.create(tmp_path / "store")
    store.append(rows, [np.ones((4, 1))] * 150, tokens=[words] * 150, sae="s")
    for name, positions in expected.items():
        values, keys = store.matrix(segment=name)
        assert keys[["sentence", "position"]].values.tolist() == positions and values.nnz == len(
            positions
        )
        result = store.top(0, segment=name, limit=0).numpy()["sentence"]
        assert set(result) == {sentence_id for sentence_id, _ in positions}
