"""Published SAE releases, with random weights in their real file formats."""

import re

import pytest
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.loading.pretrained_saes_directory import (
    get_norm_scaling_factor,
    get_repo_id_and_folder_name,
)

import saeml
from published_saes import (
    B_DEC,
    B_ENC,
    BASE_CONFIG,
    CPU,
    FEATURE_COUNT,
    LINEAR_TENSORS,
    SAE_LENS_TENSORS,
    THRESHOLD,
    W_DEC,
    W_ENC,
    apply_top_k,
    assert_ingest_matches,
    encode_jump_relu,
)
from saeml_ingest.sae.loader import load_sae, resolve_model
from tiny_models import (
    HIDDEN_SIZE,
    SENTENCES,
    assert_same_features,
    read_dense_activations,
    read_token_ids,
    run_transformer_lens,
)

pytestmark = pytest.mark.filterwarnings(r"ignore:\s*This SAE has non-empty")


@pytest.mark.parametrize("family", ["gemma3", "gemma3-multimodal"])
def test_ingest_gemma_scope_2_matches_reference(tiny_factory, tmp_path, hub, family):
    spec = "gemma-scope-2-270m-pt-res-all:layer_1_width_16k_l0_small"
    tensors = {name.lower(): tensor for name, tensor in SAE_LENS_TENSORS.items()} | {
        "threshold": THRESHOLD
    }
    config = {
        "architecture": "jump_relu",
        "model_name": "google/gemma-3-270m",
        "hf_hook_point_in": "model.layers.1.output",
    }
    hub(spec, {"params.safetensors": tensors, "config.json": config})
    row = assert_ingest_matches(tmp_path, spec, tiny_factory.model(family), 1, encode_jump_relu)
    assert (row["sae"], row["layer"], row["context"]) == (spec, 1, 1024)


def test_ingest_gemma_scope_matches_reference(tiny_factory, tmp_path, hub, monkeypatch):
    spec = "gemma-scope-2b-pt-res-canonical:layer_1/width_16k/canonical"
    hub(spec, {"params.npz": SAE_LENS_TENSORS | {"threshold": THRESHOLD}})

    def load_small_sae(cfg_overrides=None, **kwargs):
        # The loader takes the sizes from the release's name.
        sizes = {"d_in": HIDDEN_SIZE, "d_sae": FEATURE_COUNT}
        return loaders.gemma_2_sae_huggingface_loader(
            **kwargs, cfg_overrides=(cfg_overrides or {}) | sizes
        )

    monkeypatch.setitem(loaders.NAMED_PRETRAINED_SAE_LOADERS, "gemma_2", load_small_sae)
    row = assert_ingest_matches(tmp_path, spec, tiny_factory.model("gemma2"), 1, encode_jump_relu)
    assert row["neuronpedia_id"] == "gemma-2-2b/1-gemmascope-res-16k"


@pytest.mark.parametrize("by_repository", [False, True])
def test_ingest_llama_scope_applies_scaling_factor(tiny_factory, tmp_path, hub, by_repository):
    spec = "llama_scope_lxr_8x:l1r_8x"
    norm = HIDDEN_SIZE**0.5 / get_norm_scaling_factor(*spec.split(":"))
    config = {
        "d_model": HIDDEN_SIZE,
        "d_sae": FEATURE_COUNT,
        "hook_point_in": "blocks.1.hook_resid_post",
        "jump_relu_threshold": 0.3,
        "dataset_average_activation_norm": {"in": norm},
    }
    tensors = {
        "encoder.weight": W_ENC.T,
        "encoder.bias": B_ENC,
        "decoder.weight": W_DEC.T,
        "decoder.bias": B_DEC,
    }
    hub(spec, {"hyperparams.json": config, "checkpoints/final.safetensors": tensors})
    sae_spec = ":".join(get_repo_id_and_folder_name(*spec.split(":"))) if by_repository else spec
    sae = SAE.from_pretrained(*spec.split(":"))
    assert not sae.W_enc.float().allclose(W_ENC)
    assert (
        assert_ingest_matches(tmp_path, sae_spec, tiny_factory.model(), 1, sae.encode)["release"]
        == spec
    )


@pytest.mark.parametrize("as_directory", [False, True])
def test_ingest_res_jb_centers_input(tiny_factory, tmp_path, hub, as_directory):
    spec = "gpt2-small-res-jb:blocks.2.hook_resid_pre"
    config = {
        "d_in": HIDDEN_SIZE,
        "d_sae": FEATURE_COUNT,
        "dtype": "torch.float32",
        "model_name": "gpt2-small",
        "hook_point": "blocks.2.hook_resid_pre",
        "context_size": 128,
    }
    directory = hub(spec, {"cfg.json": config, "sae_weights.safetensors": SAE_LENS_TENSORS})

    def encode(x):
        return ((x - x.mean(1, keepdim=True) - B_DEC) @ W_ENC + B_ENC).relu()

    assert assert_ingest_matches(
        tmp_path, directory if as_directory else spec, tiny_factory.model("gpt2"), 1, encode
    )["centred"]


def test_ingest_openai_v5_omits_bos(tiny_factory, tmp_path, hub):
    spec = "gpt2-small-resid-post-v5-32k:blocks.1.hook_resid_post"
    config = {
        "d_in": HIDDEN_SIZE,
        "d_sae": FEATURE_COUNT,
        "dtype": "torch.float32",
        "model_name": "gpt2-small",
        "hook_name": "blocks.1.hook_resid_post",
        "context_size": 64,
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": 4},
        "normalize_activations": "layer_norm",
        "prepend_bos": False,
    }
    hub(spec, {"cfg.json": config, "sae_weights.safetensors": SAE_LENS_TENSORS})

    def encode(x):
        return apply_top_k(
            ((x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1e-5) - B_DEC) @ W_ENC
            + B_ENC
        )

    row = assert_ingest_matches(
        tmp_path, spec, tiny_factory.model("gpt2"), 1, encode, start_position=0
    )
    assert (row["bos"], row["context"]) == (False, 64)


@pytest.mark.parametrize(
    ("spec", "config", "centred"),
    [
        ("someone/saes:old", {"hook_point": "blocks.1.hook_resid_post"}, True),
        ("gpt2-small-res_sce-ajt:blocks.2.hook_resid_pre", {}, True),
        ("someone/saes:3.0", {"sae_lens_training_version": "3.0.0"}, True),
        ("someone/saes:3.19", {"sae_lens_training_version": "3.19.4"}, True),
        ("someone/saes:3.20", {"sae_lens_training_version": "3.20.0"}, False),
        ("someone/saes:converted", {"sae_lens_training_version": None}, False),
        (
            "someone/saes:opted-out",
            {
                "sae_lens_training_version": "3.5.0",
                "model_from_pretrained_kwargs": {"center_writing_weights": False},
            },
            False,
        ),
    ],
)
def test_load_legacy_sae_centers_input_for_every_spec_type(
    tiny_factory, tmp_path, hub, spec, config, centred
):
    config = BASE_CONFIG | {"hook_name": "blocks.1.hook_resid_post"} | config
    directory = hub(spec, {"cfg.json": config, "sae_weights.safetensors": SAE_LENS_TENSORS})
    sources = [spec] if "-ajt" in spec else [spec, directory]
    if "hook_point" not in config:  # sae-lens drops this key on loading
        sources.append(SAE.from_pretrained(*spec.split(":")))
        sources[-1].save_model(tmp_path / "saved")
        sources.append(tmp_path / "saved")
    assert {load_sae(source, CPU).training.weight_processing.centred for source in sources} == {
        centred
    }

    store = saeml.ingest(
        tmp_path / "s", SENTENCES[:1], sae=spec, model=tiny_factory.model("gpt2"), force=True
    )
    cache = run_transformer_lens(
        tiny_factory.model("gpt2"), read_token_ids(store, 0), center_writing_weights=centred
    )
    expected = ((cache["blocks.1.hook_resid_post"][0] - B_DEC) @ W_ENC + B_ENC).relu()
    assert_same_features(read_dense_activations(store, 0)[1:], expected[1:])


def publish_attention_sae(hub):
    spec = "gpt2-small-hook-z-kk:blocks.1.hook_z"
    repository, file = get_repo_id_and_folder_name(*spec.split(":"))
    config = {
        "act_size": HIDDEN_SIZE,
        "dict_size": FEATURE_COUNT,
        "act_name": "blocks.1.attn.hook_z",
    }
    hub(f"{repository}:.", {file: SAE_LENS_TENSORS, file.replace(".pt", "_cfg.json"): config})
    return spec


def test_ingest_attention_sae_subtracts_value_bias(tiny_factory, tmp_path, hub):
    spec, model = publish_attention_sae(hub), tiny_factory.model("gpt2")
    store = saeml.ingest(tmp_path / "store", SENTENCES[:1], sae=spec, model=model, force=True)
    options = SAE.from_pretrained(*spec.split(":")).cfg.metadata.model_from_pretrained_kwargs
    cache = run_transformer_lens(model, read_token_ids(store, 0), **options)
    heads = cache["blocks.1.attn.hook_z"][0]
    expected = ((heads.flatten(1) - B_DEC) @ W_ENC + B_ENC).relu()
    assert_same_features(read_dense_activations(store, 0)[1:], expected[1:])


def publish_distilled_sae(hub):
    spec = "llama_scope_r1_distill:l1r_800m_slimpajama"
    config = {
        "d_model": HIDDEN_SIZE,
        "expansion_factor": 2,
        "hook_point_in": "blocks.1.hook_resid_post",
    }
    tensors = LINEAR_TENSORS | {"decoder.bias": B_DEC, "log_jumprelu_threshold": THRESHOLD.log()}
    hub(spec, {"config.json": config, "sae_weights.safetensors": tensors})
    return spec


def publish_ajt_sae(hub):
    spec = "gpt2-small-res_sce-ajt:blocks.2.hook_resid_pre"
    config = BASE_CONFIG | {"hook_point": "blocks.2.hook_resid_pre"}
    hub(spec, {"cfg.json": config, "sae_weights.safetensors": SAE_LENS_TENSORS})
    return spec


def test_resolve_model_r1_distill_returns_distilled_model(hub):
    spec = publish_distilled_sae(hub)
    for source in (spec, SAE.from_pretrained(*spec.split(":"))):
        _, model = resolve_model(None, [load_sae(source, CPU)])
        assert model == "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"


@pytest.mark.parametrize(
    ("publish", "difference"),
    [
        (publish_attention_sae, "weights is"),
        (publish_ajt_sae, "centred is True, but the store has False"),
        (publish_distilled_sae, "model is distilled, but the store has base"),
    ],
)
def test_ingest_into_incorrect_version_0_1_store_raises(
    tiny_factory, tmp_path, hub, publish, difference
):
    spec, model = publish(hub), tiny_factory.model("gpt2")
    legacy_sae = SAE.from_pretrained(*spec.split(":"))  # keeps only the metadata that 0.1 used
    legacy_sae.cfg.metadata.model_from_pretrained_kwargs = None
    legacy_sae.cfg.metadata.neuronpedia_id = None
    old_model, new_model = (
        (("base", model), ("distilled", model)) if "r1" in spec else (model, model)
    )
    store = saeml.ingest(
        tmp_path / "s", SENTENCES[:2], sae={spec: legacy_sae}, model=old_model, force=True
    )
    with pytest.raises(saeml.SaedbError, match=f"SAE named {re.escape(spec)}: {difference}"):
        store.ingest(SENTENCES[2:4], sae=spec, model=new_model, force=True)
    assert len(store.refresh().sql("FROM sentences")) == 2
