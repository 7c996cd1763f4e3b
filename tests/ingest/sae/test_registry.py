"""Checks every SAE in sae-lens's registry, offline.

Configs come from sae-lens's converters, most of which need only the SAE's name. Those that read a
file get a mock config, whose hook is derived from the SAE's ID or release.
"""

import json
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.saes.sae import SAEMetadata

import saeml
from saeml_ingest.model.hooks import parse_layer_index, resolve_hook_point
from saeml_ingest.model.loader import get_decoder, resolve_model_alias
from saeml_ingest.sae.input_transforms import WeightProcessing
from saeml_ingest.sae.loader import TrainingInfo
from saeml_ingest.sae.registry import find_entry, list_entries
from tiny_models import CONFIGS

FAMILIES = {"gpt2": "gpt2", "pythia": "neox", "gemma-2-": "gemma2", "gemma-3-": "gemma3"}
FAMILIES |= {"Qwen3-": "qwen3", "Qwen2": "qwen2", "Llama": "llama"}
LLAMA_SCOPE_HOOKS = {"lxa": "hook_attn_out", "lxm": "hook_mlp_out"}
CENTERED_RELEASES = r"gpt2-small-(res-jb.*|mlp-tm|.*-ajt)"


def build_mock_config(entry):
    """Return the fields that the converters read from an SAE's files."""
    layer = int(re.search(r"\d+", entry.id)[0])
    hook_name = LLAMA_SCOPE_HOOKS.get(entry.release[12:15], "hook_resid_post")
    match = re.match(
        r"blocks\.\d+\.(mlp\.hook_in|hook_resid_(pre|mid|post)|hook_\w+_out)", entry.id
    )
    hook = match[0] if match else f"blocks.{layer}.{hook_name}"
    size_keys = (
        "d_in",
        "d_sae",
        "act_size",
        "dict_size",
        "expansion_factor",
        "jump_relu_threshold",
    )
    # These releases have a Weights & Biases config, which wraps each value in {"value": ...}.
    wandb_keys = ("d_model", "d_feature", "batch_size") if "mwhanna" in entry.release else ()
    sae_keys = ("exp_factor", "n_heads", "n_attn_layers", "bottleneck_factor", "sae_diff_type")
    trainer = {"layer": layer, "dict_class": "", "activation_dim": 1, "dict_size": 1, "lm_name": ""}
    return (
        dict.fromkeys((*size_keys, "d_model"), 1)
        | dict.fromkeys(wandb_keys, {"value": 1})  # noqa: RUF024
        | {"hook_name": hook, "hook_point_in": hook, "act_name": f"blocks.{layer}.attn.hook_z"}
        | {"dataset_average_activation_norm": {"in": 1}, "model_name": None}
        | {"feature_input_hook": "ln2.hook_normalized", "feature_output_hook": "hook_mlp_out"}
        | {"trainer": trainer, "buffer": {"ctx_len": 1}, "evaluation": {"steps": 1}}
        | {"model": {"inference_integrator": "etd1", "input_dim": 1, "num_latents": 1}}
        | {"llm": {"dimin": 1}, "data": {"dtype": "float32"}}
        | {"sae": dict.fromkeys((*sae_keys, "kval_topk", "tied_weights", "scaling_factor"), 1)}
    )


@pytest.fixture(scope="module")
def training_infos(tmp_path_factory):
    config_path, infos = tmp_path_factory.mktemp("registry") / "cfg.json", {}

    def download(repo_id, filename, **_):
        if "gemma-scope-2-" in repo_id:  # its converter works without a config file
            raise LocalEntryNotFoundError(filename)
        config_path.write_text(json.dumps(build_mock_config(entry)))
        return str(config_path)

    def get_shapes(repo_id, filename):
        layer = Path(filename).stem.rpartition("_")[2]
        return {"w_enc": [1, 1], "w_dec": [1, 1], f"b_enc_{layer}": [1], f"b_dec_{layer}": [1]}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loaders, "hf_hub_download", download)
        patch.setattr(loaders, "get_safetensors_tensor_shapes", get_shapes)
        for entry in list_entries():
            metadata = SAEMetadata(**loaders.load_sae_config_from_huggingface(*entry)["metadata"])
            infos[entry] = TrainingInfo.from_metadata(metadata, entry), metadata.model_name
    return infos


@cache
def build_deep_decoder(family):
    config = CONFIGS[family]()
    config.num_hidden_layers = 64
    if getattr(config, "layer_types", None):
        config.layer_types = ["full_attention"] * 64
    with torch.device("meta"):
        return get_decoder(transformers.AutoModel.from_config(config))


def test_training_info_resolves_model_hook_and_processing(training_infos):
    assert len(training_infos) > 13_000
    for model, hook in {(training.model, training.hook) for training, _ in training_infos.values()}:
        name = resolve_model_alias(model)
        assert re.fullmatch(r"[\w.-]+/[\w.-]+", name), model
        if family := next((FAMILIES[key] for key in FAMILIES if key in name), None):
            resolve_hook_point(build_deep_decoder(family), hook)
        else:  # no tiny model exists, so the hook must be one that every model type supports
            assert re.fullmatch(r"blocks\.\d+\.(hook_resid_(pre|post)|mlp\.hook_in)", hook), name
    for entry, (training, _) in training_infos.items():
        is_folded = entry.release == "gpt2-small-hook-z-kk"
        is_centered = bool(re.fullmatch(CENTERED_RELEASES, entry.release))
        assert training.weight_processing == WeightProcessing(is_centered, is_folded, is_folded), (
            entry
        )
        if layer := re.search(r"layer_?(\d+)", entry.id):
            assert parse_layer_index(training.hook) == int(layer[1]), entry


def test_training_info_dictionary_learning_releases_follow_tokenizer_bos(training_infos):
    releases = {e.release: training.prepend_bos for e, (training, _) in training_infos.items()}
    assert releases["sae_bench_pythia70m_sweep_topk_ctx128_0730"] is None
    assert releases["qwen2.5-7b-instruct-andyrdt"] is None
    assert releases["gemma-scope-2b-pt-res"] is True


def test_catalog_layer_and_site_match_converter_hook(training_infos):
    hook_patterns = {
        "residual": "resid",
        "attention": "attn",
        "mlp": "mlp_out",
        "embedding": "embed",
        "transcoder": "hook_in|hook_normalized",
    }
    for row in saeml.saes().rows():
        hook = training_infos[find_entry(row["id"])][0].hook
        assert row["layer"] == parse_layer_index(hook), row
        assert re.search(hook_patterns[row["site"]], hook), row


def test_training_info_overrides_only_wrong_converter_models(training_infos):
    release_models = {
        (entry.release, training.model, converter_model)
        for entry, (training, converter_model) in training_infos.items()
    }
    overrides = {
        release: resolve_model_alias(model)
        for release, model, converter_model in release_models
        if converter_model and resolve_model_alias(model) != resolve_model_alias(converter_model)
    }
    assert overrides == {"llama_scope_r1_distill": "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"}


def test_find_entry_by_repository_matches_files_or_raises():
    ambiguous_counts = Counter()
    for entry in list_entries():
        repository, path = entry.hub_path
        assert find_entry(str(entry)) == entry
        assert find_entry(f"{repository}:{path}").hub_path == entry.hub_path
        try:
            assert find_entry(f"{repository}:{entry.id}").hub_path == entry.hub_path
        except saeml.SaedbError as error:
            ambiguous_counts[f"{repository}:{entry.id}"] += 1
            assert str(entry) in str(error)
    assert ambiguous_counts["google/gemma-scope-2-1b-pt:layer_12_width_16k_l0_small"] == 4


def test_registry_aliases_share_neuronpedia_id(training_infos):
    def get_neuronpedia_id(spec):
        return training_infos[find_entry(spec)][0].neuronpedia_id

    alias_id = get_neuronpedia_id("gemma-scope-2b-pt-res:layer_12/width_16k/average_l0_82")
    assert alias_id == "gemma-2-2b/12-gemmascope-res-16k"
    assert get_neuronpedia_id("gemma-scope-9b-pt-res:layer_2/width_16k/average_l0_8") is None
    paths_with_neuronpedia_id = {
        entry.hub_path for entry, (training, _) in training_infos.items() if training.neuronpedia_id
    }
    for entry, (training, _) in training_infos.items():
        assert bool(training.neuronpedia_id) == (entry.hub_path in paths_with_neuronpedia_id), entry
