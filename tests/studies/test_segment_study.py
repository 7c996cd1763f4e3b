import numpy as np
import pandas as pd
import pytest
from scipy import stats

import saeml
from browser import evaluate_javascript
from saeml.experiments.inference import Response
from saeml.experiments.outcomes import build_outcomes, save_outcomes
from saeml.experiments.prompt_reader import read_prompts
from saeml.experiments.variants import BASELINE_VARIANT, format_control
from saeml_ingest.model.generation import TextGenerator

TF_COUNTS = {"en": 6, "de": 5, "es": 3, "ar": 1, "hi": 2}  # task features per language
CORRECT_COUNTS = {"en": 9, "de": 8, "es": 7, "ar": 2, "hi": 2}  # correct answers, out of 10
STRICT_HF, LENIENT_HF, ON_OFF_ON, LABEL_BIAS = (
    10,
    11,
    12,
    13,
)  # feature IDs; see `build_activations`
QUESTIONS = [
    {"id": index, "question": f"Q{index}", **dict(zip("ABCD", "wxyz", strict=True)), "answer": "A"}
    for index in range(10)
]


def build_activations(row):
    """Return synthetic activations and tokens for a prompt, with one token per span."""
    tokens = [
        {
            "token": row["text"][span["start"] : span["stop"]],
            "start": span["start"],
            "stop": span["stop"],
        }
        for span in row["segments"]
    ]
    names = np.array([span["segment"] for span in row["segments"]])
    values = np.zeros((len(tokens), 16))
    values[names == "instruction", : TF_COUNTS[row["language"]]] = 1
    values[:, STRICT_HF] = names == "heading"
    values[:, LENIENT_HF] = np.isin(names, ["heading", "question"])
    values[:, ON_OFF_ON] = np.isin(names, ["instruction", "reminder"]) & ("reminder" in names)
    values[:, LABEL_BIAS] = [token["token"] in ("B", "C", "D") for token in tokens]
    return values, tokens


def test_segment_study_synthetic_features_and_outcomes_match_expected(
    tiny_factory, tmp_path, monkeypatch
):
    def build_prompts(**options):
        return [
            row for name in TF_COUNTS for row in saeml.prompts(QUESTIONS, language=name, **options)
        ]

    store, rows = saeml.create(tmp_path / "store"), build_prompts() + build_prompts(reminder=True)
    values, tokens = zip(*map(build_activations, rows), strict=True)
    store.append(rows, values, tokens=tokens, sae="s", layer=1, model="llama")
    english_indices = [index for index, row in enumerate(rows) if row["language"] == "en"]
    subset = [[column[index] for index in english_indices] for column in (rows, values, tokens)]
    store.append(*subset[:2], tokens=subset[2], sae="english", layer=2, model="llama")
    with pytest.warns(saeml.SaedbWarning, match="saedb eval"):
        assert "Not made" in store.study("segments", tmp_path).read_text("utf-8")
    for name in ("on_off_on", "label_bias"):  # each SAE uses only its ingested prompts
        assert set(pd.read_csv(tmp_path / f"{name}.csv")["sae"]) == {"s", "english"}

    prompts = build_prompts() + build_prompts(headings="en")[10:]
    correct_texts = {
        row["text"]
        for row in prompts
        if row["id"] < CORRECT_COUNTS[row["language"]] + 6 * (row["condition"] == "EHP")
    }
    monkeypatch.setattr(
        TextGenerator,
        "generate",
        lambda _, requests, *__: [
            (range(len(requests)), [["BA"[request.text in correct_texts] for request in requests]])
        ],
    )
    saeml.eval(prompts, model=tiny_factory.model(), store=store)
    report = store.study("segments", tmp_path, low=["ar,hi"], sae="s")

    def read_table(name):
        return pd.read_csv(tmp_path / f"{name}.csv")

    counts = read_table("counts").set_index("language")
    assert counts["TF"].to_dict() == TF_COUNTS
    assert set(counts["HF"]) == set(counts["wordings"]) == {1}
    x, y = (np.array(list(counts.values())) for counts in (TF_COUNTS, CORRECT_COUNTS))
    fit = stats.pearsonr(x, y)
    leave_one_out = [
        stats.pearsonr(np.delete(x, index), np.delete(y, index))[0] for index in range(5)
    ]
    expected = [
        fit.statistic,
        *fit.confidence_interval(),
        fit.pvalue,
        min(leave_one_out),
        max(leave_one_out),
    ]
    assert read_table("correlations").iloc[0, 3:].tolist() == pytest.approx(expected)
    assert read_table("tf_features")["languages"].tolist() == [5, 4, 3, 2, 2, 1]
    assert set(read_table("hf_features")[["feature", "kind"]].itertuples(index=False)) == {
        (STRICT_HF, "strict"),
        (LENIENT_HF, "lenient"),
    }
    assert ON_OFF_ON in set(read_table("on_off_on")["feature"]) <= {ON_OFF_ON}
    assert read_table("label_bias")[["feature", "silent_on"]].to_numpy().tolist() == [
        [LABEL_BIAS, "A"]
    ]
    assert read_table("table1")[["high", "low"]].to_numpy() == pytest.approx(
        np.array([[0.75, 0.2], [1, 0.8]])
    )
    arabic = read_table("paired_tests").set_index("language").loc["ar"]
    assert (arabic["gained"], arabic["lost"], arabic["p"]) == (6, 0, pytest.approx(2 / 64))
    text, directions = evaluate_javascript(
        report,
        "[page.body.innerText, [...page.querySelectorAll('.heatmap-text')].map(e => "
        "getComputedStyle(e).direction)]",
    )
    assert "EHP changes accuracy against ZS by 0.425" in text and "0.60–0.98" in text
    assert read_table("label_strength")[["feature", "weakest"]].to_numpy().tolist() == [
        [LABEL_BIAS, "A"]
    ]
    assert read_table("other_settings")["special"].sum() == 2
    assert {"heading_feature.svg", "label_strength.pdf", "table1.tex"} <= {
        path.name for path in tmp_path.iterdir()
    }
    assert "Not made" not in text and directions[:5] == ["ltr", "rtl", "ltr", "ltr", "ltr"]


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_segment_study_rerun_without_language_removes_stale_files(tmp_path):
    rows = saeml.prompts(QUESTIONS, language="en")
    values, tokens = zip(*map(build_activations, rows), strict=True)
    store = saeml.create(tmp_path / "store")
    store.append([row | {"language": None} for row in rows], values, tokens=tokens, sae="s")
    store.study("segments", tmp_path)
    assert pd.read_csv(tmp_path / "tf_features.csv")["tf_in"].tolist() == ["unknown"] * 6
    store.study("segments", tmp_path, p=1)
    assert not (tmp_path / "tf_features.csv").exists()


def create_store_with_outcomes(path, runs, model="m"):
    """Each run is a tuple of prompts, a predicate for correct answers, and column overrides."""
    rows = [row for name in TF_COUNTS for row in saeml.prompts(QUESTIONS, language=name)]
    values, tokens = zip(*map(build_activations, rows), strict=True)
    store = saeml.create(path / "store")
    store.append(rows, values, tokens=tokens, sae="s", layer=1, model=model)
    for prompts, is_correct, columns in runs:
        responses = [Response("BA"[is_correct(row)], "") for row in prompts]
        table = build_outcomes(
            read_prompts([prompts]), [BASELINE_VARIANT], [responses], [], None, False
        )
        save_outcomes(
            store.path,
            table.assign(model=model, model_weights="w", chat=False, scoring="generate").assign(
                **columns
            ),
        )
    return store.refresh()


def read_columns(directory, name, *columns):
    return pd.read_csv(directory / f"{name}.csv")[list(columns)].to_numpy().tolist()


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_segment_study_runs_with_same_condition_stay_separate(tmp_path):
    def make_predicate(count):
        return lambda row: row["id"] < count

    (template_path := tmp_path / "custom.toml").write_text(
        'condition = "ZS"\n[de]\ninstruction = "Los."'
    )
    de, es = (saeml.prompts(QUESTIONS, language=language) for language in ("de", "es"))
    # The first release's outcomes have no design columns, and record steering only in `condition`.
    legacy_columns = dict.fromkeys(["wording", "instruction_position", "template", "n_options"])
    interventions = [f"add {alpha} × (+1) of s" for alpha in (1.0, 2.0)]
    runs = [
        (de, make_predicate(1), {}),
        (saeml.prompts(QUESTIONS, language="de", templates=template_path), make_predicate(2), {}),
        (de, make_predicate(3), {"condition": "ZS+ATF", "intervention": interventions[0]}),
        (de, make_predicate(4), {"condition": "ZS+ATF", "intervention": interventions[1]}),
        (
            de,
            make_predicate(5),
            {
                "condition": "ZS+control",
                "intervention": format_control("3.0 × (+2)", interventions[1]),
            },
        ),
        (de, make_predicate(6), {"scoring": "likelihood"}),
        (es, make_predicate(7), legacy_columns | {"source": "a"}),
        (
            saeml.prompts(QUESTIONS, language="es", wording="short"),
            make_predicate(8),
            legacy_columns | {"source": "b"},
        ),
        (es, make_predicate(9), legacy_columns | {"condition": "ZS+ATF", "source": "a"}),
    ]
    report = (
        create_store_with_outcomes(tmp_path, runs).study("segments", tmp_path).read_text("utf-8")
    )
    names = {
        round(10 * score): name
        for name, score in read_columns(tmp_path, "accuracy", "condition", "accuracy")
    }
    assert names.pop(2).startswith("ZS (custom-")
    assert names == {
        1: "ZS",
        3: "ZS+ATF #1",
        4: "ZS+ATF #2",
        5: "ZS+control #2",
        6: "ZS",
        7: "ZS",
        8: "ZS (b)",
        9: "ZS+ATF",
    }
    paired_tests = read_columns(tmp_path, "paired_tests", "condition", "against", "gained", "lost")
    for expected in (
        ["ZS+ATF #2", "ZS", 3, 0],
        ["ZS+ATF #2", "ZS+control #2", 0, 1],
        ["ZS+ATF", "ZS", 2, 0],
    ):
        assert expected in paired_tests
    assert read_columns(tmp_path, "scorings", "generate", "likelihood", "disagree") == [
        [0.1, 0.6, 5]
    ]
    assert "<small>α 2</small>" in report and "chance" in (tmp_path / "table1.tex").read_text()


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_segment_study_correlation_from_one_language_adds_caveat(tmp_path):
    prompts = [row for name in TF_COUNTS for row in saeml.prompts(QUESTIONS, language=name)]
    likelihood_columns = {"scoring": "likelihood", "log_probability": -1.0, "kl": 0.0}
    ablation = "ablate (1) of s"
    runs = [
        (prompts, lambda row: row["language"] != "ar", {}),
        (prompts[:10], bool, likelihood_columns),
    ]
    runs += [
        (
            prompts[:10],
            bool,
            likelihood_columns
            | {"condition": name, "intervention": text, "log_probability": log_probability},
        )
        for name, text, log_probability in [
            ("ZS+ablate tf", ablation, -1.5),
            ("ZS+control", format_control("(2)", ablation), -1.1),
            ("ZS+control", format_control("(3)", ablation), -0.4),
        ]
    ]
    report = create_store_with_outcomes(tmp_path, runs, "google/gemma-2-9b-it").study(
        "segments", tmp_path
    )
    assert "rests on one language: without ar," in report.read_text("utf-8")
    assert np.isnan(read_columns(tmp_path, "correlations", "lowest_without_one")[0][0])
    assert "With 2 controls and 1 test, an effect" in report.read_text("utf-8")
    assert "That takes controls=20." in report.read_text("utf-8")
    assert "no evidence that these features matter" in report.read_text("utf-8")
    assert read_columns(tmp_path, "interventions", "log_probability_change", "controls", "p") == [
        pytest.approx([-0.5, 2, 2 / 3])
    ]
    assert ["ZS, published on ARC", pytest.approx(0.8498)] in read_columns(
        tmp_path, "table1", "condition", "de"
    )


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_segment_study_two_benchmarks_are_pooled_only_on_request(tmp_path):
    other_questions = [row | {"question": f"Other {row['id']}"} for row in QUESTIONS]
    runs = [
        (saeml.prompts(QUESTIONS, language="de"), bool, {"source": "arc"}),
        (saeml.prompts(QUESTIONS[:5], language="de", headings="en"), bool, {"source": "arc-ehp"}),
        (
            saeml.prompts(other_questions, language="de"),
            lambda row: row["id"] < 2,
            {"source": "mmlu"},
        ),
        (saeml.prompts(QUESTIONS, language="es"), bool, {"source": "es"}),
        (saeml.prompts(other_questions, language="es"), bool, {"source": "es"}),
    ]
    store = create_store_with_outcomes(tmp_path, runs)
    report = store.study("segments", tmp_path).read_text("utf-8")
    assert "outcomes in de, es are of different sets of questions" in report
    assert not any((tmp_path / f"{name}.csv").exists() for name in ("table1", "correlations"))
    assert "0.6" not in (tmp_path / "counts.csv").read_text()
    actual = read_columns(tmp_path, "accuracy_by_source", "source", "accuracy")
    assert dict(actual) == {"arc": 1, "arc-ehp": 1, "mmlu": 0.2, "es": 1}
    report = store.study("segments", tmp_path, outcomes="true").read_text("utf-8")
    assert "They are pooled" in report
    assert [20, 0.6] in read_columns(tmp_path, "accuracy", "questions", "accuracy")
    report = store.study("segments", tmp_path, outcomes="source LIKE 'arc%'").read_text("utf-8")
    assert "different sets" not in report and not (tmp_path / "accuracy_by_source.csv").exists()
    assert read_columns(tmp_path, "accuracy", "questions", "accuracy") == [[5, 1], [10, 1]]
    with pytest.raises(saeml.SaedbError, match="No saved outcome meets"):
        store.study("segments", tmp_path, outcomes="source = 'copa'")


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_segment_study_findings_and_chance_level_are_per_scoring(tmp_path, monkeypatch):
    zero_shot, ehp = (
        saeml.prompts(QUESTIONS, language="de", headings=language) for language in ("de", "en")
    )
    runs = [
        (zero_shot, bool, {}),
        (ehp, bool, {"n_options": 2}),
        (zero_shot, lambda row: row["id"] < 2, {"scoring": "likelihood"}),
        (ehp, bool, {"scoring": "likelihood"}),
    ]
    chance_levels = []
    monkeypatch.setattr(
        "saeml.studies.segments._draw_against_accuracy",
        lambda *args: chance_levels.append(args[-1]),
    )
    report = (
        create_store_with_outcomes(tmp_path, runs).study("segments", tmp_path).read_text("utf-8")
    )
    assert "EHP gains and loses none of 10 answers" in report
    assert "EHP (likelihood) changes accuracy against ZS by 0.800" in report
    assert chance_levels == [0.25, 0.25]
