import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import saeml
from browser import evaluate_javascript
from saeml.data.settings import DATA_DIRECTORY
from saeml.studies import scripts
from saeml.studies.reporting.report import average_over_models
from saeml.studies.script_design import read_design
from saeml.studies.triplet_reader import CYRILLIC_TO_LATIN, find_ambiguous_words, to_latin

SHEET = DATA_DIRECTORY / "triplets.tsv"


def create_synthetic_store(path, rows, models=("google/gemma-3-1b-pt", "google/gemma-3-270m")):
    """10 active features per sentence: 4 for meaning, 3 for wording, 2 for script, 1 shared."""
    store = saeml.create(path)
    values = np.zeros((len(rows), 2, 1000))
    for matrix, row in zip(values, rows, strict=True):
        start = 30 * row["item"]
        variant = ["original", "paraphrase", "random"].index(row.get("variant", "original"))
        is_english = row["language"] == "en"
        meaning, wording = start + 4 * (variant == 2), start + 8 + 3 * (variant + 3 * is_english)
        script = 1 + 2 * (2 if is_english else row["script"] == "Cyrl")
        active = [0, script, script + 1, *range(meaning, meaning + 4), *range(wording, wording + 3)]
        matrix[1, active] = 2
    tokens = [[row["text"][:-1], "."] for row in rows]
    for model in models:
        for layer in (1, 2):
            store.append(
                rows,
                list(values),
                tokens=tokens,
                sae=f"{model[-4:]}-{layer}",
                layer=layer,
                model=model,
            )
    return store


@pytest.fixture(scope="module")
def rows():
    return saeml.triplets(SHEET)


def test_script_study_synthetic_overlaps_match_expected(rows, tmp_path):
    report = create_synthetic_store(tmp_path / "store", rows).study("scripts", tmp_path)

    def read_table(name):
        return pd.read_csv(tmp_path / f"{name}.csv")

    assert read_table("table1")["jaccard"].tolist() == pytest.approx(
        [8 / 12, 8 / 12, 5 / 15, 1 / 19, 1 / 19]
    )
    assert read_table("table2")[["paraphrase", "unrelated"]].to_numpy() == pytest.approx(
        np.array([[7 / 13, 3 / 17]] * 3)
    )
    comparisons = read_table("comparisons").set_index(["sae", "left", "right"])
    assert len(comparisons) == 4 * 14
    row = comparisons.loc["270m-1", "Latn original", "Cyrl original"]
    assert row[
        ["jaccard", "ci_low", "baseline", "retrieval", "published"]
    ].tolist() == pytest.approx([8 / 12, 8 / 12, 1 / 19, 1, 0.501])
    assert read_table("paraphrase_wins")["share"].tolist() == [1, 1, 1]
    test_result = read_table("script_vs_paraphrase").iloc[0]
    assert (test_result["items"], test_result["difference"], test_result["p"]) == pytest.approx(
        (30, 8 / 12 - 7 / 13, 1e-4)
    )
    assert (read_table("same_last_token").iloc[:, 1:] == 1).all(axis=None)
    assert set(read_table("least_invariant")["feature"]) >= {1, 2, 3, 4}
    assert {"by_layer.svg", "by_layer.pdf", "by_model.pdf"} <= {
        path.name for path in tmp_path.iterdir()
    }
    images_loaded, text = evaluate_javascript(
        report, "[[...page.images].map(e => e.naturalWidth > 0), page.body.innerText]"
    )
    assert images_loaded == [True] * 5 and "Not made" not in text
    findings, rest = text.split("Caveats")
    assert "overlap of 0.667 (95% interval 0.667 to 0.667), against 0.053" in findings
    assert "Changing the script keeps more features than rewording" in findings
    assert "100% of the pairs across scripts end in the same token" in rest
    assert re.findall(r"Table (\d)\.", rest) == list("1234")
    assert (
        r"Cross-script original & \shortstack[r]{0.667\\{\scriptsize {[}0.667, 0.667]}} & 0.053 & "
        r"1.000 & 0.519 \\" in (tmp_path / "table1.tex").read_text()
    )


def test_average_over_models_reproduces_published_tables():
    models = pd.Series([f"google/gemma-3-{size}-pt" for size in ("270m", "1b", "4b", "12b", "27b")])
    published = (
        read_design(DATA_DIRECTORY / "scripts.toml")
        .list_comparisons()
        .merge(scripts.read_published_overlaps(models))
    )
    # More layers must not give a model more weight.
    published = pd.concat([published, published[published["model"] == models[0]]])
    means = (
        average_over_models(published, ["row", "kind"], ["published"])["published"]
        .round(2)
        .tolist()
    )
    assert means == [0.53, 0.25, 0.54, 0.31, 0.54, 0.31, 0.58, 0.59, 0.47, 0.28, 0.19]
    assert sorted(set(models), key=scripts.parse_parameter_count) == models.tolist()


def test_script_study_missing_variant_warns_and_continues(rows, tmp_path):
    remaining_rows = [
        row for row in rows if (row["script"], row["variant"]) != ("Cyrl", "paraphrase")
    ]
    del remaining_rows[0]  # leaves the first English item unpaired
    with pytest.warns(saeml.SaedbWarning) as caught:
        report = create_synthetic_store(tmp_path / "store", remaining_rows, ["<b>model"]).study(
            "scripts", tmp_path
        )
    assert "No sentences for: Cyrl paraphrase" in str(caught[0].message)
    assert "en original vs en random: 1 unpaired" in report.read_text("utf-8")
    assert "<b>" not in report.read_text("utf-8")
    assert len(pd.read_csv(tmp_path / "comparisons.csv")) == 2 * 11


def test_script_study_incomplete_sae_is_excluded_from_means(rows, tmp_path):
    store = create_synthetic_store(tmp_path / "store", rows, ["model"])
    originals = [row for row in rows if row["variant"] == "original"]
    tokens = [[row["text"][:-1], "."] for row in originals]
    store.append(
        originals, [np.ones((2, 3))] * len(originals), tokens=tokens, sae="partial", model="model"
    )
    with pytest.warns(saeml.SaedbWarning):
        assert "for lack of some comparisons: partial" in store.study(
            "scripts", tmp_path
        ).read_text("utf-8")
    assert pd.read_csv(tmp_path / "table1.csv")["jaccard"][0] == pytest.approx(8 / 12)


def test_script_study_parallel_corpus_accepts_default_and_custom_design(rows, tmp_path, run_cli):
    parallel_rows = [
        {key: row[key] for key in row if key != "variant"}
        for row in rows
        if row["variant"] == "original"
    ]
    store = create_synthetic_store(tmp_path / "store", parallel_rows, ["model"])
    run_cli("study", "scripts", store.path, "--out", tmp_path)
    assert pd.read_csv(tmp_path / "table1.csv")["jaccard"].tolist() == pytest.approx(
        [5 / 15, 5 / 15, 8 / 12]
    )
    (design := tmp_path / "custom.toml").write_text(
        '[sides]\na = {language = "EN"}\nb = {script = ["Cyrl"]}\nc = {language = "de"}\n'
        '[[rows]]\nname = "custom"\npairs = [["a", "b"], ["a", "c"]]'
    )
    with pytest.warns(saeml.SaedbWarning):
        store.study("scripts", tmp_path, design=design)
    assert pd.read_csv(tmp_path / "comparisons.csv")["right"].tolist() == ["b", "b"]


@pytest.mark.download
def test_script_study_embeddings_rank_paraphrase_above_random(rows, tmp_path):
    model = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    create_synthetic_store(tmp_path / "store", rows, ["model"]).study(
        "scripts", tmp_path, embeddings=model
    )
    means = pd.read_csv(tmp_path / "embeddings.csv").set_index("comparison")["mean"]
    assert (
        means["Cyrl original vs Cyrl paraphrase"]
        > 0.6
        > 0.3
        > means["Cyrl original vs Cyrl random"]
    )
    assert (tmp_path / "embeddings.svg").exists()


@pytest.mark.parametrize(
    ("cyrillic", "latin"),
    [
        ("ЉУБАВ", "LJUBAV"),
        ("Љубав", "Ljubav"),
        ("КОЊ, Џеп", "KONJ, Džep"),
        ("Љ. ђак ѝ", "Lj. đak ì"),
    ],
)
def test_to_latin_transliterates_digraphs_and_accents(cyrillic, latin):
    assert to_latin(cyrillic) == latin


@given(st.text("".join(CYRILLIC_TO_LATIN), min_size=2))
def test_to_latin_preserves_case(word):
    assert to_latin(word.upper()) == to_latin(word).upper()
    assert to_latin(word.capitalize()) == to_latin(word).capitalize()
    assert bool(find_ambiguous_words(word)) == any(pair in word for pair in ("лј", "нј", "дж"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Вулкан мирује већ два века.", "", "line 25, sr random: the sentence is empty"),
        (
            "Вулкан мирује већ два века.",
            "Моја сестричина учи да свира виолину.",
            "line 25, sr random: .* same sentence as .*line 3",
        ),
        ("Вулкан", "Вулкaн", "line 25, sr random: Вулкaн mixes scripts"),
        ("Вулкан мирује већ два века.", "Vulkan miruje.", "in Latn, not Cyrl"),
        ("Вулкан", "Вулканы", "ы is not a Serbian letter"),
        ("\n30\t", "\n29\t", "item 29 is already defined in"),
        ("en_random", "other", "no column en_random"),
    ],
)
def test_triplets_invalid_sheet_raises_with_line(tmp_path, old, new, message):
    (sheet := tmp_path / "sheet.tsv").write_text(
        SHEET.read_text("utf-8").replace(old, new), "utf-8"
    )
    with pytest.raises(saeml.SaedbError, match=message):
        saeml.triplets(sheet)


def test_triplets_long_format_warns_on_suspicious_rows():
    texts = [("Short one.", "Инјекција боли."), ("b " * 8, "Убод боли."), ("c " * 8, "Пада киша.")]
    sheet = [
        {"Item": "007", "Variant": variant, "English": en, "Serbian": sr}
        for variant, (en, sr) in zip(["Original", "paraphrase", "random"], texts, strict=True)
    ]
    with pytest.warns(saeml.SaedbWarning) as caught:
        assert len(saeml.triplets(sheet)) == 9
    assert "2 words" in str(caught[0].message) and "инјекција" in str(caught[1].message)
    with pytest.raises(saeml.SaedbError, match="no row for random"):
        saeml.triplets(sheet[:2])


def test_script_study_line_in_wrong_script_is_excluded_with_warning(tmp_path):
    store, cyrillic = saeml.create(tmp_path / "store"), ["Језеро.", "Кућа.", "United 2:1", "Пећ."]
    for name, texts in (
        ("cyrl.txt", cyrillic),
        ("latn.txt", [to_latin(text) for text in cyrillic]),
    ):
        store.append(
            texts, list(np.eye(4)[:, None]), tokens=[[text] for text in texts], sae="s", source=name
        )
    with pytest.warns(saeml.SaedbWarning) as caught:
        store.study("scripts", tmp_path, on="line")
    assert "cyrl.txt, line 3" in str(caught[0].message)
    assert pd.read_csv(tmp_path / "comparisons.csv")[["pairs", "jaccard"]].values.tolist() == [
        [3, 1]
    ]


@pytest.mark.parametrize("order", [("Latn", "Cyrl"), ("Cyrl", "Latn")])
def test_script_study_null_result_is_reported_with_signed_token_gap(tmp_path, order):
    rng, gaps = np.random.default_rng(0), np.arange(12) - 4
    store = saeml.create(tmp_path / "store")
    for script, letter in (("Latn", "x"), ("Cyrl", "ж")):
        tokens = [[letter] * (5 + gap * (script == "Cyrl")) + [str(gap)] for gap in gaps]
        rows = [
            {"text": "".join(row_tokens), "item": index} for index, row_tokens in enumerate(tokens)
        ]
        values = [1.0 * (rng.random((len(row_tokens), 60)) < 0.3) for row_tokens in tokens]
        store.append(rows, values, tokens=tokens, sae="toy-1", layer=1, source=script)
    (design := tmp_path / "d.toml").write_text(
        f'[sides]\na = {{script = "{order[0]}"}}\nb = {{script = "{order[1]}"}}\n'
        '[[rows]]\nname = "50% & $_"\nkind = "script"\npairs = [["a", "b"]]'
    )
    report = store.study("scripts", tmp_path, design=design).read_text("utf-8")
    assert "not clearly above that baseline" in report and "Draw no conclusions" in report
    overlaps = pd.read_csv(tmp_path / "pairs.csv").sort_values("left_sentence")["jaccard"]
    assert pd.read_csv(tmp_path / "token_gap.csv")["r"][0] == pytest.approx(
        np.corrcoef(gaps, overlaps)[0, 1]
    )
    assert r"50\% \& \$\_ &" in (tmp_path / "table1.tex").read_text()


def test_script_study_five_models_orders_columns_by_size(rows, tmp_path):
    sizes = ["270m", "1b", "4b", "12b", "27b"]
    models = [f"google/gemma-3-{size}" for size in sorted(sizes)]
    create_synthetic_store(
        tmp_path / "store", [row for row in rows if row["item"] < 4], models
    ).study("scripts", tmp_path)
    header = (tmp_path / "table3.tex").read_text().splitlines()[2]
    assert re.findall(r"(\d+[mb])\b", header) == sizes
