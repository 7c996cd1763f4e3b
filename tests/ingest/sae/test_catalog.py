"""`saes`, and `ingest` without an SAE."""

import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest

import saeml
from published_saes import BASE_CONFIG, SAE_LENS_TENSORS
from saeml_ingest.model.loader import resolve_model_alias
from saeml_ingest.sae import catalog
from saeml_ingest.sae.registry import find_entry
from tiny_models import SENTENCES

GPT2_SAE = "gpt2-small-res-jb:blocks.7.hook_resid_pre"


def test_saes_command_lists_recommended_first_without_torch():
    find_entry(GPT2_SAE)  # fills the cache, from which the subprocess reads
    code = (
        "import sys; from saeml.cli import main; "
        "main(['saes', '--model', 'gpt2', '--format', 'csv'], standalone_mode=False); "
        "assert not {'torch', 'sae_lens', 'huggingface_hub'} & set(sys.modules)"
    )
    header, first, *others = subprocess.check_output(
        [sys.executable, "-c", code], text=True
    ).split()
    assert header == "id,model,layer,width,l0,neuronpedia_id,recommended,site"
    assert (
        first == f"{GPT2_SAE},openai-community/gpt2,7,24576,54.0,gpt2-small/7-res-jb,true,residual"
    )
    assert len(others) > 100 and all(",false," in row for row in others)


def test_saes_recommends_one_residual_sae_per_model():
    rows = saeml.saes().rows()
    recommended = {row["model"]: row for row in rows if row["recommended"]}
    assert rows[: len(recommended)] == list(recommended.values())
    for row in rows:
        best = recommended[row["model"]]
        assert best["site"] == "residual" or row["site"] != "residual"
        assert row["width"] is None or row["width"] % 256 == 0, row
    for row in recommended.values():
        assert resolve_model_alias(find_entry(row["id"]).resolve_model_name()) == row["model"]
    expected = {
        "google/gemma-2-2b": "gemma-scope-2b-pt-res-canonical:layer_15/width_16k/canonical",
        "google/gemma-3-1b-it": "gemma-scope-2-1b-it-res:layer_13_width_16k_l0_medium",
        "meta-llama/Llama-3.1-8B": "llama_scope_lxr_8x:l18r_8x",
    }
    assert {model: recommended[model]["id"] for model in expected} == expected
    widths = {row["id"]: row["width"] for row in rows}
    assert widths["llama_scope_r1_distill:l16r_400m_slimpajama_400m_openr1_math"] == 32_768
    assert widths["gemma-scope-2b-pt-res-canonical:layer_19/width_1m/canonical"] == 2**20
    assert widths["qwen-scope-3.5-27b-w80k-l50:layer32"] == 81_920


@pytest.mark.parametrize("name", ["gpt2", "GPT2-small", "openai-community/gpt2"])
def test_saes_accepts_model_aliases(name):
    assert saeml.saes(name, limit=1).rows()[0]["id"] == GPT2_SAE


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gemma-3-1b", "mean google/gemma-3-1b-it, google/gemma-3-1b-pt[?] "),
        ("gtp2", "Did you mean openai-community/gpt2"),
        ("someone/gpt2", "Did you mean openai-community/gpt2"),
        ("xlm-roberta", r"xlm-roberta.\nTo train one, run: saeml.train\("),
    ],
)
def test_saes_unknown_or_ambiguous_model_raises_with_closest_names(name, message):
    with pytest.raises(saeml.SaedbError, match=message):
        saeml.saes(name)


def test_find_entry_unknown_id_reports_count_and_command(cli_option_style):
    message = "which has 59 SAEs. The closest: layer_12/.*saedb saes --model gemma-2-2b$"
    with pytest.raises(saeml.SaedbError, match=message):
        find_entry("gemma-scope-2b-pt-res-canonical:layer_12/width_17k/canonical")


@pytest.mark.parametrize(
    ("files", "size"),
    [
        ([(151_000_000, True), (9_000_000, False)], "Its download is 151 MB."),
        ([(151_000_000, False)], "It is cached."),
        (None, "Its download is about 6 MB"),  # 2 matrices of 24,576 by 32
    ],
)
def test_ingest_without_sae_announces_recommendation(
    tiny_factory, tmp_path, hub, monkeypatch, capsys, files, size
):
    def list_files(repo_id, allow_patterns, dry_run, **_):
        assert dry_run and f"{find_entry(GPT2_SAE).hub_path[1]}/*" in allow_patterns
        if files is None:
            raise ConnectionError
        return [SimpleNamespace(file_size=count, will_download=new) for count, new in files]

    monkeypatch.setattr(huggingface_hub, "snapshot_download", list_files)
    config = BASE_CONFIG | {"hook_point": "blocks.1.hook_resid_pre", "context_size": 128}
    hub(GPT2_SAE, {"cfg.json": config, "sae_weights.safetensors": SAE_LENS_TENSORS})
    snapshot = tmp_path / "models--openai-community--gpt2" / "snapshots" / "main"
    shutil.copytree(tiny_factory.model("gpt2"), snapshot)
    store = saeml.ingest(tmp_path / "store", SENTENCES[:1], model=snapshot, force=True)
    assert store.sql("SELECT sae FROM saes").fetchall() == [(GPT2_SAE,)]
    assert f"SAE for openai-community/gpt2: {GPT2_SAE}. {size}" in capsys.readouterr().err


def test_ingest_model_without_published_sae_raises_with_train_command(
    tiny_factory, tmp_path, run_cli, monkeypatch
):
    monkeypatch.delattr(catalog, "query_download_bytes")
    (path := tmp_path / "my texts.csv").write_text("id,body\n1,Good day.\n")
    model, arguments = tiny_factory.model("gpt2"), [tmp_path / "store", path, "--text-column=body"]
    error = run_cli("ingest", *arguments, "--model", model, fails=True)
    expected = ["saedb", "train", "my-sae", str(path), "--model", model, "--text-column", "body"]
    assert shlex.split(error.partition(" train one, run: ")[2]) == expected
    assert "saedb saes" in run_cli("ingest", *arguments, fails=True)
    assert not (tmp_path / "store").exists()
