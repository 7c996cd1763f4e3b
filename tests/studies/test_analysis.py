"""Tests `analyze`, and the page of findings that it shares with `diff --html`."""

import csv
import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import saeml
from calibration import QUICK_SCALE, Corpus
from file_server import Handler, run_server, serve_directory
from labelled_stores import (
    GOAL,
    GOAL_DUPLICATE,
    HOSTILE_TEXT,
    KICK,
    STOCK,
    TOPICS,
    VOTE,
    create_labelled_store,
)
from random_stores import INSTRUCTION_FEATURE
from saeml_query.engine.feature_descriptions import _attach_word
from saeml_query.measures.analysis import analysis_page, confirmation
from saeml_query.render.findings import ProbeScore, TopToken

PLANTED = {(TOPICS[0], f) for f in (GOAL, KICK, GOAL_DUPLICATE)} | {
    (TOPICS[1], STOCK),
    (TOPICS[2], VOTE),
}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return create_labelled_store(tmp_path_factory.mktemp("analysis") / "store")


@pytest.fixture
def store(labelled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return saeml.open(shutil.copytree(labelled.store.path, tmp_path / "store"))


@pytest.fixture
def without_probe(monkeypatch):
    """Skips the probe, which takes most of the time."""
    monkeypatch.setattr(confirmation.Confirmation, "fit_probes", lambda _: None)


def list_set_features(store, name):
    return sorted(row["feature"] for row in store.refresh().sets(name))


def test_analyze_cli_writes_report_table_and_set(store, run_cli, tmp_path):
    output = run_cli("analyze", store.path, "--target", "topic")
    assert output.startswith("5 features go with “topic”") and "treated as categorical" in output
    with (tmp_path / "topic-analysis/findings.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert ", ".join(rows[0]) == "sae, layer, group, feature, effect, ci_low, ci_high, q, confirmed"
    confirmed = {(row["group"], int(row["feature"])) for row in rows if row["confirmed"] == "true"}
    assert confirmed == {(re.sub("^=", "'=", group), feature) for group, feature in PLANTED}
    assert list_set_features(store, "topic-findings") == sorted(feature for _, feature in PLANTED)
    page = (tmp_path / "topic-analysis/report.html").read_text("utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and str(tmp_path) not in page
    assert not re.search(r"""(src|href)="[^#]|url\(""", page)
    assert page.count('class="finding"') == 4 and "Near-duplicates" in page
    assert "That is better than text length alone" in page and "10 texts repeat another" in page


@pytest.mark.parametrize("target", ["topic", "score"])
def test_analyze_effects_equal_test_on_held_out_half(labelled, without_probe, monkeypatch, target):
    recorded_folds, split_sample = [], confirmation.split_sample

    def record_split(*args, **kwargs):
        recorded_folds.append((split := split_sample(*args, **kwargs)).folds)
        return split

    monkeypatch.setattr(confirmation, "split_sample", record_split)
    options = {"cluster": "author", "covariate": "by_length"}
    analysis = labelled.store.analyze(target, save=False, **options)
    for name in ("author", "text"):
        keys = np.array([row[name] for row in labelled.rows])
        assert not set(keys[recorded_folds[0] == 0]) & set(keys[recorded_folds[0] == 1])
    options["where"] = f"sentence IN {np.flatnonzero(recorded_folds[0]).tolist()}"
    if target == "topic":
        rows = labelled.store.diff(by=target, **options)
        names = "adjusted_difference", "adjusted_ci_low", "adjusted_ci_high"
    else:
        rows, names = labelled.store.correlate(target, **options), ("r", "ci_low", "ci_high")
    expected = {(row.get("topic"), row["feature"]): [row[name] for name in names] for row in rows}
    assert sum(row["confirmed"] for row in analysis.findings) >= 3
    for row in analysis.findings:
        actual = [row["effect"], row["ci_low"], row["ci_high"]]
        assert actual == pytest.approx(expected[row["group"], row["feature"]])
    assert (analysis.report_path, analysis.set_name) == (None, None)


def test_analyze_disjoint_lengths_does_not_claim_length_adjustment(tmp_path, without_probe):
    arguments = tmp_path / "store", np.random.default_rng(0), QUICK_SCALE._replace(width=50)
    analysis = Corpus(2, length_sigma=0).open_store(*arguments).analyze("side", save=False)
    assert "but for 1 the cause may be text length" in repr(analysis)
    assert "could not be matched by length" in " ".join(analysis.caveats)
    assert "allow for this" not in analysis.html()


@pytest.mark.parametrize(("probe_count", "expected"), [(3, "better"), (78, "not clearly better")])
def test_format_probe_best_of_many_corrects_for_selection(probe_count, expected):
    scores = [ProbeScore("s", 0, 5, "auc", 0.57, 0.52, 0.62, 0.5)] * probe_count
    (text,) = analysis_page._format_probe(SimpleNamespace(splits={}, covariates=[]), scores)
    assert f"That is {expected} than" in text


def test_analyze_rating_describes_each_direction(labelled, without_probe):
    analysis = labelled.store.analyze("stars", save=False)
    assert analysis.target_type == "numeric"
    assert "If its values are class codes" in repr(analysis)
    lower, higher = analysis.groups
    assert (lower.title, higher.title) == ("Lower stars", "Higher stars")
    description, effect, statement = lower.findings[0]
    assert effect.key == ("s", STOCK) and effect.ci_high < 0
    assert [token.word for token in description.top_tokens] == ["stock"]
    assert re.match(
        r"Mean stars is 2\.\d+ in the \d+ held-out texts where the feature fires", statement
    )
    assert len(description.panel.lines) == 3
    for line in description.panel.lines:
        assert [run.text for run in line.runs if run.value] == ["stock"]
        assert re.match("stars [12] ", line.caption)
    goal = higher.findings[0].description
    assert {key.feature for key in (goal.key, *goal.near_duplicates)} == {GOAL, GOAL_DUPLICATE}


@pytest.mark.parametrize(
    "arguments", [{"target": "by_length"}, {"target": "topic", "where": "sentence < 12"}]
)
@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_analyze_length_effect_or_little_data_gives_null_result(store, arguments):
    analysis = store.analyze(**arguments)
    assert repr(analysis).startswith("No feature was confirmed")
    assert "That is better" not in repr(analysis)
    assert not any(row["confirmed"] for row in analysis.findings) and not analysis.groups
    assert analysis.set_name is None and not len(store.refresh().sets())
    assert 'class="finding"' not in analysis.report_path.read_text("utf-8")
    assert analysis.report_path.with_name("findings.csv").read_text().startswith("sae,layer,group")


def test_analyze_effect_in_discovery_half_only_is_not_confirmed(
    labelled, without_probe, monkeypatch
):
    """The held-out half has each text's score negated."""
    split_sample = confirmation.split_sample

    def negate_held_out_half(*args, **kwargs):
        split = split_sample(*args, **kwargs)
        split.sample.values[split.folds == confirmation.HELD_OUT_HALF] *= -1
        return split

    monkeypatch.setattr(confirmation, "split_sample", negate_held_out_half)
    rows = {row["feature"]: row for row in labelled.store.analyze("score", save=False).findings}
    assert (rows[GOAL]["confirmed"], rows[GOAL]["q"]) == (False, 1) and rows[GOAL]["ci_high"] < 0


def test_analyze_several_saes_groups_duplicates_across_them(labelled, store):
    """The second SAE has only the first 240 texts, and its features are in reverse order."""
    matrices = [matrix[:, ::-1] for matrix in labelled.activations[:240]]
    store.append(labelled.rows[:240], matrices, tokens=labelled.tokens[:240], sae="t", layer=5)
    analysis = store.analyze("score")
    (stock, *_), last = analysis.groups[0].findings, matrices[0].shape[1] - 1
    keys = {stock.effect.key, *stock.description.near_duplicates}
    assert keys == {("s", STOCK), ("t", last - STOCK)}
    assert keys <= {(row["sae"], row["feature"]) for row in store.sets("score-findings")}
    assert [row["layer"] for row in analysis.probe] == [4, 4, 4, 5, 5, 5]


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_analyze_small_class_and_nulls_are_caveats(store, without_probe):
    topics = [None] * 30 + ["rare"] * 2 + [TOPICS[index % 3] for index in range(32, 290)]
    store.annotate([{"sentence": i, "kind": name} for i, name in enumerate(topics)], on="sentence")
    analysis = store.analyze("kind", save=False)
    assert re.search("40 sentences are excluded.*too small.*'rare'", " ".join(analysis.caveats))
    assert {
        (row["group"], row["feature"]) for row in analysis.findings if row["confirmed"]
    } == PLANTED


def test_analyze_edited_or_foreign_files_are_kept(store, without_probe, tmp_path):
    report = store.analyze("topic", out="out").report_path
    store.analyze("score", out="out")  # replaces its own unedited files
    report.write_text(edited := report.read_text("utf-8") + "My notes", "utf-8")
    (tmp_path / "findings.csv").write_text("mine")
    for out in ("out", "."):
        with pytest.raises(saeml.SaedbError, match="was edited, or was not written by analyze"):
            store.analyze("score", out=out)
    assert report.read_text("utf-8") == edited and (tmp_path / "findings.csv").read_text() == "mine"
    with pytest.raises(saeml.SaedbError, match="must be a directory"):
        store.analyze("score", out="findings.csv")
    store.analyze("score", out="out", overwrite=True)
    assert "My notes" not in report.read_text("utf-8")


def test_analyze_edited_set_is_kept(store, without_probe):
    store.analyze("topic")
    store.analyze("topic", where="topic <> 'trade'")  # replaces its own unedited set
    assert STOCK not in list_set_features(store, "topic-findings")
    store.edit_set("topic-findings", add=[9])
    with pytest.warns(saeml.SaedbWarning, match="not saved as a set.*overwrite=True"):
        assert store.analyze("topic").set_name is None
    assert 9 in list_set_features(store, "topic-findings")
    assert store.analyze("topic", overwrite=True).set_name == "topic-findings"
    assert 9 not in list_set_features(store, "topic-findings")


class LabelHandler(Handler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        match = re.search(r"\d\. .*<<(.*?)>>", request["messages"][0]["content"])
        reply = {"choices": [{"message": {"content": f"the word {match[1]}" if match else "1"}}]}
        self.send_body(json.dumps(reply).encode(), headers={"Content-Type": "application/json"})


def test_analyze_with_url_labels_only_confirmed_features(store, without_probe):
    with run_server(LabelHandler) as llm, serve_directory(store.path) as files:
        options = {"url": f"{llm.url}/v1", "explainer": "tiny"}
        with pytest.warns(saeml.SaedbWarning, match="not saved in the store"):
            remote = saeml.open(files.url).analyze("topic", **options)
        assert remote.set_name is None and "the word stock" in remote.report_path.read_text("utf-8")
        assert not len(store.refresh().sql("FROM labels"))
        assert "“the word stock”" in repr(store.analyze("topic", **options))
    labelled_features = {row["feature"] for row in store.sql("FROM labels")}
    assert labelled_features == {feature for _, feature in PLANTED}
    with pytest.raises(saeml.SaedbError, match="url= and explainer= together"):
        store.analyze("topic", explainer="tiny")


@pytest.mark.parametrize(
    ("arguments", "headings"),
    [
        ({"by": "topic"}, [f"More in topic = {name}" for name in sorted(TOPICS)]),
        (
            {"by": "topic", "direction": "right", "limit": 1},
            [f"Less in topic = {name}" for name in sorted(TOPICS)],
        ),
        ({"left": "score > 0", "right": "score < 0"}, ["More in score > 0", "More in score < 0"]),
        (
            {"left": "score > 0", "right": "score < 0", "pool": "mean", "direction": "right"},
            ["More in score < 0"],
        ),
        ({"left": "author = 1", "right": "author = 2"}, []),
    ],
)
def test_diff_html_has_a_section_per_side(labelled, arguments, headings):
    page = labelled.store.diff(**arguments).html()
    expected = [text.replace("<", "&lt;").replace(">", "&gt;") for text in headings]
    assert re.findall("<h2><bdi>(.*?)</bdi>", page) == expected
    assert HOSTILE_TEXT not in page and ("none differs" in page) == (not headings)


@pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")
def test_diff_html_segments_takes_examples_from_each_side(reference_store):
    page = reference_store.store.diff(
        left_segment="instruction", right_segment="heading", layer=1
    ).html()
    assert "What differs between instruction and heading" in page
    assert f"Feature {INSTRUCTION_FEATURE} of L1" in page and "More in instruction" in page


def test_diff_html_right_side_states_its_own_rates(labelled):
    result = labelled.store.diff("topic = 'sport'", "topic = 'trade'")
    (row,) = [row for row in result if row["feature"] == STOCK]
    right_section = result.html().partition('id="group-2"')[2]
    assert f"Fires in {row['right_rate']:.0%} of the texts for topic = &#39;trade" in right_section
    assert f"<b>{-100 * row['adjusted_difference']:+.1f}</b>" in right_section
    assert result.plot().get_suptitle() == "Left: topic = 'sport'\nRight: topic = 'trade'"


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (("the ", "cru", "de oil", " cru"), ("", "cru", "de")),
        (("I don'", "t", " know", "t"), ("don'", "t", "")),
        (("crude", " oil", ".", " oil"), ("", "oil", "")),
        (("end", ".", "Next", "."), ("", ".", "")),
        (("一只", "猫", "在睡觉", "猫"), ("", "猫", "")),
        (("a", "\n", "b", "\n"), ("", r"'\n'", "")),
    ],
)
def test_attach_word_completes_only_spaced_words(texts, expected):
    assert _attach_word(*texts)[:3] == expected


def test_top_token_name_punctuation_is_quoted():
    assert [TopToken("", token, "").name for token in (",", "bad")] == ["','", "bad"]
