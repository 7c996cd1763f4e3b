"""Compares `find` and `token` with dense computations on explicitly listed occurrences."""

import re
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import saeml
from saeml_query.engine import text_search

WIDTH = 12
# Tokens are separated by |.
TOKENIZED_TEXTS = [
    "The| Haus|tür| of| the| Haus|,| the| ha|us|.",
    "Rat|haus| und| HAUS|;| Häus|er| haus|ä",
    "我|们的|猫|和他|们的猫|猫|BBC|报道",
    "哈哈|哈|哈哈",
    "New|\u00a0York|’s| new| \n|york|er| New| York",
    unicodedata.normalize("NFD", "un| ca|fé| cafe"),
    "Un| CAFÉ|!",
    "भारत| भारत|ीय| भा|रत|।",
    "ΟΔΟΣ| οδ|ός| οδο|ς",
    "ฉัน|รัก|แมว|มาก",
    "a.b| a+b| (a|)| bbc|x| " + "a" * 60 + "!",
]
TEXTS = [text.replace("|", "") for text in TOKENIZED_TEXTS]


@pytest.fixture(scope="module")
def word_store(tmp_path_factory):
    rng = np.random.default_rng(0)
    store, tokens = saeml.create(tmp_path_factory.mktemp("words") / "store"), []
    values = []
    for text in TOKENIZED_TEXTS:
        tokens.append([{"token": "<s>", "special": True}, *text.split("|")])
        shape = len(tokens[-1]), WIDTH
        values.append(rng.choice(np.float32([0, 0, 0, -1, 0.5, 2, 3]), shape))
    rows = [{"text": text, "half": index % 2} for index, text in enumerate(TEXTS)]
    for ids in (slice(0, 5), slice(5, None)):
        store.append(rows[ids], values[ids], tokens=tokens[ids], sae="s", lossless=True)
    return store, [matrix[1:] for matrix in values]


def compute_expected_scores(values, occurrences, threshold=None):
    """`values` maps each selected sentence ID to the activations of its selected tokens."""

    def is_active(array):
        return array != 0 if threshold is None else array > threshold

    inside = {(sentence, position) for sentence, positions in occurrences for position in positions}
    inside = np.array([values[sentence][position] for sentence, position in inside])
    token_counts = is_active(np.concatenate(list(values.values()))).sum(0)
    recall = np.mean(
        [is_active(values[sentence][positions]).any(0) for sentence, positions in occurrences], 0
    )
    expected = {}
    for feature in np.flatnonzero(recall):
        matched_values = inside[:, feature][is_active(inside[:, feature])]
        precision, feature_recall = len(matched_values) / token_counts[feature], recall[feature]
        f1 = 2 * precision * feature_recall / (precision + feature_recall)
        expected[feature] = (
            f1,
            precision,
            feature_recall,
            len(occurrences),
            matched_values.mean(dtype="f8"),
        )
    return expected


def assert_scores(result, expected):
    rows = result.rows()
    assert {row["feature"] for row in rows} == set(expected)
    for row in rows:
        actual = [row[name] for name in ("f1", "precision", "recall", "occurrences", "mean")]
        assert actual == pytest.approx(expected[row["feature"]])
    assert [row["f1"] for row in rows] == sorted((row["f1"] for row in rows), reverse=True)


@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize(
    ("pattern", "options", "occurrences"),
    [
        ("haus", {}, [(0, [5]), (0, [8, 9]), (1, [3])]),
        ("Haus", {"case": True}, [(0, [5])]),
        ("haustür", {}, [(0, [1, 2])]),
        ("the  haus", {}, [(0, [4, 5]), (0, [7, 8, 9])]),
        (r"\bh[aä]us\w+", {"regex": True}, [(0, [1, 2]), (1, [5, 6]), (1, [7, 8])]),
        ("猫", {}, [(2, [2]), (2, [4]), (2, [5])]),
        ("们的猫", {}, [(2, [1, 2]), (2, [4])]),
        ("bbc", {}, [(2, [6])]),
        ("哈", {}, [(3, [0]), (3, [0]), (3, [1]), (3, [2]), (3, [2])]),
        ("哈*", {"regex": True}, [(3, [0, 1, 2])]),
        ("new york", {}, [(4, [0, 1]), (4, [7, 8])]),
        ("york's", {}, [(4, [1, 2])]),
        ("café", {}, [(5, [1, 2]), (6, [1])]),
        ("cafe", {}, [(5, [3])]),
        ("भारत", {}, [(7, [0]), (7, [3, 4])]),
        ("οδος", {}, [(8, [0]), (8, [3, 4])]),
        ("กแม", {}, [(9, [1, 2])]),
        ("a.b", {}, [(10, [0])]),
        ("(a)", {}, [(10, [2, 3])]),
    ],
)
def test_find_any_tokenization_equals_dense_scores(
    word_store, pattern, options, occurrences, threshold
):
    store, values = word_store
    expected = compute_expected_scores(dict(enumerate(values)), occurrences, threshold)
    assert_scores(store.find(pattern, threshold=threshold, **options), expected)


@pytest.mark.parametrize("segment", [None, "heading"])
@pytest.mark.parametrize("where", [None, "script = 'Latn'"])
def test_find_with_filters_counts_only_selection(reference_store, kernel_backend, segment, where):
    values, occurrences = {}, []
    for sentence in (
        reference_store.find_ids(script="Latn") if where else reference_store.find_ids()
    ):
        names = reference_store.segments[sentence][1:-1]
        words = np.array(reference_store.rows[sentence]["text"].split())[
            (names == segment) | (not segment)
        ]
        values[sentence] = reference_store.get_token_activations(sentence, 2, segment and [segment])
        occurrences += [
            (sentence, [position]) for position, word in enumerate(words) if word.startswith("w1")
        ]
    result = reference_store.store.find(r"w1\d?", regex=True, layer=2, segment=segment, where=where)
    assert_scores(result, compute_expected_scores(values, occurrences))


def test_find_scattered_chunks_equals_dense_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("saeml_schema.format.zarr_codec.ZARR_CHUNK_SIZE", 16)
    rng = np.random.default_rng(1)
    words = rng.choice(["a", "b", "c", "d", "e"], (30, 7)).tolist()
    values = rng.integers(0, 2, (30, 7, WIDTH)) * rng.integers(0, 3, (30, 7, 1))
    store = saeml.create(tmp_path / "store")
    store.append(list(map(" ".join, words)), list(values.astype("f4")), tokens=words, sae="s")
    occurrences = [
        (sentence, [position]) for sentence, position in np.argwhere(np.array(words) == "c")
    ]
    assert_scores(store.find("c"), compute_expected_scores(dict(enumerate(values)), occurrences))


def test_find_example_is_first_max_activating_occurrence(word_store):
    store, values = word_store
    occurrences = [(5, [1, 2], f"un «{TEXTS[5][3:8]}» cafe"), (6, [1], "Un «CAFÉ»!")]
    for row in store.find("café", threshold=0):
        best = max(
            occurrences,
            key=lambda occurrence: values[occurrence[0]][occurrence[1], row["feature"]].max(),
        )
        assert (row["sentence"], row["example"]) == (best[0], best[2])


@given(st.text("aAßẞkKſsiIİıσςΣé\u0301猫 \u00a0\x1c\v'’.\\[_1", min_size=1, max_size=4), st.data())
def test_candidate_condition_has_no_false_negatives(word_store, pattern, data):
    variant = data.draw(st.sampled_from([pattern, pattern.upper(), pattern.lower()]))
    text = (
        data.draw(st.text("aä猫 İ", max_size=1)) + variant + data.draw(st.text("a猫 K", max_size=1))
    )
    if pattern.strip() and text_search.regex.search(
        "(?i)" + text_search._build_word_regex(pattern), text
    ):
        sql = f"SELECT {text_search._build_candidate_condition(pattern)} FROM (SELECT $1 AS text)"
        assert word_store[0].sql(sql, [text]).fetchall() == [(True,)]


@pytest.mark.parametrize(
    ("pattern", "options", "message"),
    [
        ("hause", {}, "No sentence has 'hause'. The nearest words are: Haus"),
        ("rat", {}, r"Rathaus.*pass regex=True"),
        ("hAUS", {"case": True}, "omit case=True"),
        ("们的狗", {}, "们的猫"),
        ("qqq", {}, "Common words are: "),
        ("猫", {"where": "half = 1"}, "No selected sentence"),
        ("猫", {"segment": "special"}, "never in the segment special"),
        ("(", {"regex": True}, "not a regular expression.*omit regex=True"),
        ("^", {"regex": True}, "No sentence has a match"),
        ("(a{9999}){9999}", {"regex": True}, "multiply"),
        ("(a|aa)+$", {"regex": True}, "timed out at sentence 10"),
        (" ", {}, "must be non-empty"),
        ("\udcff", {}, "UTF-8"),
        ("a" * 1001, {}, "at most 1,000"),
    ],
)
def test_find_invalid_or_unmatched_pattern_raises(
    word_store, monkeypatch, pattern, options, message
):
    monkeypatch.setattr(text_search, "BASE_TIMEOUT_SECONDS", 0.2)
    with pytest.raises(saeml.SaedbError, match=message):
        word_store[0].find(pattern, **options)


def test_find_too_many_occurrences_raises(word_store, monkeypatch):
    monkeypatch.setattr(text_search, "MAX_OCCURRENCES", 4)
    with pytest.raises(saeml.SaedbError, match="more than 4 times"):
        word_store[0].find("哈")


@pytest.mark.parametrize("limit", [None, 2])
def test_token_without_position_lists_every_position(reference_store, limit):
    for sentence in (0, 17, 47):
        values, words = (
            reference_store.activations[2][sentence],
            reference_store.rows[sentence]["text"].split(),
        )
        expected = [
            (position, word, feature, values[position, feature])
            for position, word in enumerate(words, 1)
            for feature in [
                index
                for index in np.argsort(-values[position], kind="stable")
                if values[position, index]
            ][:limit]
        ]
        assert [
            row[2:]
            for row in reference_store.store.token(sentence, layer=2, limit=limit).fetchall()
        ] == expected


def test_token_with_position_lists_its_features(reference_store):
    last_position = len(reference_store.segments[5]) - 1
    rows = reference_store.store.token(5, last_position, layer=1, threshold=1).rows()
    assert {row["feature"] for row in rows} == set(
        np.flatnonzero(reference_store.activations[1][5][last_position] > 1)
    )
    assert {row["token"] for row in rows} == {"<eos>"}
    with pytest.raises(saeml.SaedbError, match=f"Sentence 5 has 0 to {last_position}"):
        reference_store.store.token(5, last_position + 1)
    with pytest.raises(saeml.SaedbError, match="Unknown sentence"):
        reference_store.store.token(48)


def test_find_saved_set_filters_later_queries(store_copy, run_cli):
    run_cli(
        "query", "find", store_copy.path, "w3", "--layer", 1, "--limit", 3, "--save-set", "three"
    )
    all_rows = store_copy.refresh().find("w3", layer=1).rows()
    assert store_copy.find("w3", only="three").rows() == all_rows[:3]
    assert store_copy.find("w3", layer=1, without="three").rows() == all_rows[3:]
    top_features = {row["feature"] for row in all_rows[:3]}
    token_rows = store_copy.token(all_rows[0]["sentence"], layer=1).rows()
    expected = [row for row in token_rows if row["feature"] in top_features]
    assert store_copy.token(all_rows[0]["sentence"], only="three").rows() == expected
    assert re.search(
        r"position +token +feature +value", run_cli("query", "token", store_copy.path, 0, 1)
    )
