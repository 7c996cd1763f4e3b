"""The scripts in examples/ run on tiny models, and their SAEs are in the registry."""

import runpy
from pathlib import Path

import pandas as pd
import pytest

import saeml
from saeml.data.settings import DATA_DIRECTORY
from saeml_ingest.sae.registry import find_entry

pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")


def load_example(name):
    return runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"))


def test_example_sae_specs_exist_in_registry():
    specs = [spec for model_specs in load_example("karne")["SAES"] for spec in model_specs]
    for spec in specs + [sae for sae, _ in load_example("cho_hockenmaier")["MODELS"].values()]:
        assert str(find_entry(spec)) == spec


def test_karne_example_reports_each_model(tiny_factory, tmp_path):
    sheet = pd.read_csv(DATA_DIRECTORY / "triplets.tsv", sep="\t")[:3]
    saes = [[tiny_factory.sae("gemma3")], [tiny_factory.sae("llama")]]
    report_path = load_example("karne")["run"](tmp_path, sheet, saes, None)
    assert list(pd.read_csv(report_path.with_name("table4.csv"))) == [
        "left",
        "right",
        "gemma3",
        "llama",
    ]


def test_chinese_scripts_example_compares_both_scripts(tiny_factory, tmp_path):
    lines = [
        "这是书。\n人口\n他们说话。",
        "這是書。\n人口\n他們說話。",
        "A book.\nPeople\nThey talk.",
    ]
    example = load_example("chinese_scripts")
    for name, text in zip(example["FILES"], lines, strict=True):
        (tmp_path / name).write_text(text, "utf-8")
    table = pd.read_csv(
        example["run"](tmp_path, tmp_path, tiny_factory.sae()).with_name("comparisons.csv")
    )
    assert table[["left", "right", "pairs"]].to_numpy().tolist()[-1] == ["zh Hans", "zh Hant", 3]


def test_cho_hockenmaier_example_evaluates_all_conditions(tiny_factory, tmp_path):
    def get_dataset(benchmark, language, split):
        question = {"question": f"{benchmark} {split}?", "A": "x", "B": "y", "answer": "A"}
        return [question | {"id": split, "subject": "astronomy"}]

    steer_options = {"p": 0.4, "subsets": 1, "alpha": 1, "new_tokens": 1}
    arc, mmlu = load_example("cho_hockenmaier")["run"](
        tmp_path,
        tiny_factory.model(),
        tiny_factory.sae(),
        "de",
        ("en", "de"),
        get_dataset,
        **steer_options,
    )
    assert saeml.open(tmp_path / "features.saedb").sql(
        "SELECT DISTINCT id FROM sentences"
    ).fetchall() == [("train",)]
    for report_path in (arc, mmlu):
        table = pd.read_csv(report_path.with_name("accuracy.csv"))
        assert set(table["questions"]) == {1}
        assert table.groupby("language")["condition"].agg(set).to_dict() == {
            "en": {"ZS", "ZS+ATF", "ZS+control"},
            "de": {"ZS", "EHP", "ETI", "EHP+ETI", "EHP+ATF", "EHP+control"},
        }
