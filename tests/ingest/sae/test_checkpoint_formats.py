"""Compares sparsify and dictionary_learning checkpoints with those libraries' formulas."""

import pytest
import torch
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders as loaders

import saeml
from published_saes import (
    B_DEC,
    B_ENC,
    CPU,
    FEATURE_COUNT,
    LINEAR_TENSORS,
    SAE_LENS_TENSORS,
    SPARSIFY_TENSORS,
    THRESHOLD,
    W_DEC,
    W_ENC,
    apply_top_k,
    assert_ingest_matches,
    encode_jump_relu,
)
from saeml_ingest.sae.loader import load_sae
from tiny_models import (
    HIDDEN_SIZE,
    SENTENCES,
    assert_same_features,
    compute_hidden_states,
    load_reference_model,
    read_dense_activations,
    read_token_ids,
)


@pytest.mark.parametrize("as_directory", [False, True])
def test_ingest_sparsify_hooks_named_module(tiny_factory, tmp_path, hub, as_directory):
    spec, name = "someone/saes:layers.1.mlp", tiny_factory.model("gemma2")
    tensors = {"encoder.weight": W_ENC.T, "encoder.bias": B_ENC, "W_dec": W_DEC, "b_dec": B_DEC}
    directory = hub(
        spec,
        {
            "cfg.json": {"d_in": HIDDEN_SIZE, "num_latents": FEATURE_COUNT, "k": 4},
            "sae.safetensors": tensors,
        },
    )
    outputs = []

    def encode(_):
        return apply_top_k((outputs[-1] - B_DEC) @ W_ENC + B_ENC)

    mlp = load_reference_model(name)[0].layers[1].mlp
    with mlp.register_forward_hook(lambda _, __, output: outputs.append(output[0])):
        row = assert_ingest_matches(tmp_path, directory if as_directory else spec, name, 1, encode)
    assert row["hook"] == "layers.1.mlp"


def apply_group_max(values):
    groups = values.relu().view(len(values), 4, -1)
    return (groups * (groups == groups.amax(2, keepdim=True))).flatten(1)


@pytest.mark.parametrize(
    ("family", "module", "config"),
    [
        ("gpt2", "h.1", {}),
        ("gpt2", "h.1.mlp", {"activation": "groupmax"}),
        ("xlm-roberta", "encoder.layer.1", {}),
        ("llama", "layers.1.mlp/seed1", {"transcode": True, "skip_connection": True}),
    ],
)
def test_ingest_sparsify_variants_match_reference(
    tiny_factory, tmp_path, hub, family, module, config
):
    name, spec = tiny_factory.model(family), f"someone/saes:run/{module}"
    config = {"d_in": HIDDEN_SIZE, "expansion_factor": 2, "num_latents": 0, "k": 4} | config
    hub("someone/saes:run", {"config.json": {"model": name, "ctx_len": 99}})
    hub(
        spec,
        {
            "cfg.json": config,
            "sae.safetensors": SPARSIFY_TENSORS | {"W_skip": torch.eye(HIDDEN_SIZE)},
        },
    )
    store = saeml.ingest(tmp_path / "store", SENTENCES[:1], sae=spec, force=True)

    captured = []
    hooked_module = load_reference_model(name)[0].get_submodule(module.partition("/")[0])
    with hooked_module.register_forward_hook(
        lambda _, args, output: captured.extend([args[0][0], output[0]])
    ):
        compute_hidden_states(name, read_token_ids(store, 0), 1)
    values = (captured[0] if "transcode" in config else captured[1] - B_DEC) @ W_ENC + B_ENC
    expected = (apply_group_max if "activation" in config else apply_top_k)(values)
    assert_same_features(read_dense_activations(store, 0)[1:-1], expected[1:-1])
    assert store.sql("SELECT layer, context FROM saes").fetchall() == [(1, 99)]


@pytest.mark.parametrize("signed", [False, True])
def test_load_sparsify_hash_matches_sae_lens(hub, signed):
    config = {"d_in": HIDDEN_SIZE, "num_latents": FEATURE_COUNT, "k": 4, "signed": signed}
    directory = hub(
        "someone/saes:layers.1", {"cfg.json": config, "sae.safetensors": SPARSIFY_TENSORS}
    )
    expected = SAE.load_from_disk(
        directory, dtype="float32", converter=loaders.sparsify_disk_loader
    )
    assert load_sae(directory, CPU).hash_weights() == load_sae(expected, CPU).hash_weights()


def encode_gated(x):
    values = (x - B_DEC) @ W_ENC
    return (values + B_ENC > 0) * (THRESHOLD.exp() * values - B_ENC).relu()


def encode_with_threshold(x):
    return (values := (x - B_DEC) @ W_ENC + B_ENC) * (values > 0.5)


THRESHOLD_TENSORS = {"b_dec": B_DEC, "k": torch.tensor(4), "threshold": torch.tensor(0.5)}
GATE_TENSORS = {"gate_bias": B_ENC, "mag_bias": -B_ENC, "r_mag": THRESHOLD, "decoder_bias": B_DEC}


@pytest.mark.parametrize(
    ("name", "tensors", "encode"),
    [
        (
            "AutoEncoder",
            LINEAR_TENSORS | {"bias": B_DEC},
            lambda x: ((x - B_DEC) @ W_ENC + B_ENC).relu(),
        ),
        (
            "AutoEncoder",
            LINEAR_TENSORS | {"decoder.bias": B_DEC},
            lambda x: (x @ W_ENC + B_ENC).relu(),
        ),
        (
            "AutoEncoderTopK",
            LINEAR_TENSORS | THRESHOLD_TENSORS,
            lambda x: apply_top_k((x - B_DEC) @ W_ENC + B_ENC),
        ),
        ("BatchTopKSAE", LINEAR_TENSORS | THRESHOLD_TENSORS, encode_with_threshold),
        ("MatryoshkaBatchTopKSAE", SAE_LENS_TENSORS | THRESHOLD_TENSORS, encode_with_threshold),
        ("JumpReluAutoEncoder", SAE_LENS_TENSORS | {"threshold": THRESHOLD}, encode_jump_relu),
        (
            "GatedAutoEncoder",
            {"encoder.weight": W_ENC.T, "decoder.weight": W_DEC.T} | GATE_TENSORS,
            encode_gated,
        ),
    ],
)
def test_ingest_dictionary_learning_matches_reference(
    tiny_factory, tmp_path, hub, name, tensors, encode
):
    trainer = {"dict_class": name, "k": 4, "layer": 1, "submodule_name": "resid_post_layer_1"}
    config = {"trainer": trainer, "buffer": {"ctx_len": 128, "io": "out"}}
    directory = hub("someone/saes:trainer_0", {"config.json": config, "ae.pt": tensors})
    row = assert_ingest_matches(tmp_path, directory, tiny_factory.model(), 1, encode)
    assert row["context"] == 128


@pytest.mark.parametrize(("family", "has_bos"), [("gpt2", False), ("llama", True)])
def test_ingest_dictionary_learning_adds_bos_only_if_tokenizer_does(
    tiny_factory, tmp_path, hub, family, has_bos
):
    config = {"trainer": {"layer": 1, "lm_name": tiny_factory.model(family)}}
    directory = hub("someone/saes:0", {"config.json": config, "ae.pt": SAE_LENS_TENSORS})
    store = saeml.ingest(tmp_path / "store", SENTENCES[:1], sae=directory, force=True)
    tokenizer = load_reference_model(tiny_factory.model(family))[1]
    assert (ids := read_token_ids(store, 0)) == tokenizer(SENTENCES[0]).input_ids
    assert (ids[0] == tokenizer.bos_token_id) == has_bos


class Payload:
    def __reduce__(self):
        return print, ("This must not run.",)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"ae.pt": Payload()}, "Could not load the SAE"),
        ({"ae.pt": LINEAR_TENSORS}, "missing key 'b_dec'"),
        ({"ae.pt": SAE_LENS_TENSORS}, "has no hook_name"),
        ({"ae.pt": SAE_LENS_TENSORS | THRESHOLD_TENSORS}, "dict_class"),
        (
            {"cfg.json": {"k": 4, "activation": "new"}, "sae.safetensors": SPARSIFY_TENSORS},
            "activation='new' is not one of",
        ),
        (
            {"h.0/sae.safetensors": SPARSIFY_TENSORS, "h.1/sae.safetensors": SPARSIFY_TENSORS},
            "subdirectory: h.0, h.1",
        ),
        ({"cfg.json": {}}, "has no SAE"),
    ],
)
def test_load_invalid_checkpoint_raises_with_reason(hub, capsys, files, message):
    with pytest.raises(saeml.SaedbError, match=message):
        load_sae(hub("someone/saes:h.1", files), CPU)
    assert not capsys.readouterr().out


def test_load_sae_from_file_path_raises(hub):
    with pytest.raises(saeml.SaedbError, match="Pass the directory"):
        load_sae(hub("someone/saes:h.1", {"ae.pt": SAE_LENS_TENSORS}) / "ae.pt", CPU)
