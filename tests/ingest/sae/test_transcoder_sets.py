"""Transcoder sets in circuit-tracer's and Gemma Scope 2's layouts, with random weights."""

import json
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

import saeml
from published_saes import CPU
from saeml_ingest.model.runner import ModelRunner
from saeml_ingest.sae import checkpoint_formats
from saeml_ingest.sae.loader import load_sae, load_saes
from saeml_ingest.sae.transcoder_sets import split_layer_selection
from tiny_models import (
    HIDDEN_SIZE,
    SENTENCES,
    assert_same_features,
    load_reference_model,
    read_dense_activations,
    read_token_ids,
)

LAYERS, WIDTH, K = range(3), 48, 40  # a large k selects negative values too
_generator = torch.Generator().manual_seed(0)
W_ENC = torch.randn(3, WIDTH, HIDDEN_SIZE, generator=_generator) / 5
W_DEC = torch.randn(3, WIDTH, 3, HIDDEN_SIZE, generator=_generator)  # input, feature, output layer
B_ENC = torch.randn(3, WIDTH, generator=_generator) / 5
B_DEC = torch.randn(3, HIDDEN_SIZE, generator=_generator)
THRESHOLD = torch.rand(3, WIDTH, generator=_generator) - torch.tensor([[0], [0], [0.5]])
ACTIVATIONS = {
    "relu": lambda values, layer: values.relu(),
    "jumprelu": lambda values, layer: values * (values > THRESHOLD[layer]),
    "topk": lambda values, layer: values * (values >= values.topk(K).values[:, -1:]),
}


def write_files(directory, files):
    for name, content in files.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".safetensors"):
            save_file({key: tensor.contiguous() for key, tensor in content.items()}, path)
        elif name.endswith(".npz"):
            np.savez(path, **{key: tensor.numpy() for key, tensor in content.items()})
        else:
            path.write_text((json.dumps if name.endswith(".json") else yaml.dump)(content))
    return directory


def build_config(kind="transcoder_set", hook="mlp.hook_in", **keys):
    hooks = {"feature_input_hook": hook, "feature_output_hook": "mlp.hook_out"}
    return {"config.yaml": {"model_kind": kind, **hooks, **keys}}


def build_per_layer_files(has_threshold=False, **config):
    files = build_config(**config)
    for n in LAYERS:
        tensors = {"W_enc": W_ENC[n], "W_dec": W_DEC[n, :, n], "b_enc": B_ENC[n], "b_dec": B_DEC[n]}
        threshold = {"activation_function.threshold": THRESHOLD[n]} if has_threshold else {}
        files[f"layer_{n}.safetensors"] = tensors | threshold | {"W_skip": torch.eye(HIDDEN_SIZE)}
    return files


def build_cross_layer_files(**config):
    files = build_config("cross_layer_transcoder", **config)
    for n in LAYERS:
        tensors = {"W_enc": W_ENC, "b_enc": B_ENC, "b_dec": B_DEC, "threshold": THRESHOLD}
        files[f"W_enc_{n}.safetensors"] = {f"{key}_{n}": value[n] for key, value in tensors.items()}
        files[f"W_dec_{n}.safetensors"] = {f"W_dec_{n}": W_DEC[n, :, n:]}
    return files


def build_gemma_scope_files(template, keys=("w_enc", "w_dec")):
    """`template` is the path of a layer's weights."""
    return {
        template.format(n): {
            keys[0]: W_ENC[n].T,
            keys[1]: W_DEC[n] if "params_layer" in template else W_DEC[n, :, n],
            "b_enc": B_ENC[n],
            "b_dec": B_DEC[n],
            "threshold": THRESHOLD[n],
        }
        for n in LAYERS
    }


GEMMA_PER_LAYER = "transcoder_all/layer_{}_width_16k_l0_small/params.safetensors"
GEMMA_CROSS_LAYER = "clt/width_262k_l0_medium/params_layer_{}.safetensors"
# By layout: the files, the set's subdirectory, and the activation function.
LAYOUTS = {
    "relu": (build_per_layer_files(), "", "relu"),
    "jumprelu": (build_per_layer_files(has_threshold=True), "", "jumprelu"),
    "topk": (build_per_layer_files(activation="topk", k=K), "", "topk"),
    "cross-layer": (build_cross_layer_files(), "", "jumprelu"),
    "npz-references": (
        build_gemma_scope_files("{}/params.npz", ("W_enc", "W_dec"))
        | build_config(transcoders=[f"{n}/params.npz" for n in LAYERS]),
        "",
        "jumprelu",
    ),
    "gemma": (
        build_gemma_scope_files(GEMMA_PER_LAYER),
        "transcoder_all/layer_*_width_16k_l0_small",
        "jumprelu",
    ),
    "gemma-cross-layer": (
        build_gemma_scope_files(GEMMA_CROSS_LAYER),
        "clt/width_262k_l0_medium",
        "jumprelu",
    ),
}


def encode_reference(x, layer, activation):
    return ACTIVATIONS[activation](x @ W_ENC[layer].T + B_ENC[layer], layer)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("is_remote", [False, True])
def test_load_set_matches_reference_encoder_and_decoder(tmp_path, hub, layout, is_remote):
    files, subdirectory, activation = LAYOUTS[layout]
    directory = write_files(tmp_path / "someone" / "set", files)
    spec = f"someone/set:{subdirectory}".rstrip(":") if is_remote else directory / subdirectory
    saes, x = load_saes([spec], CPU), torch.randn(20, HIDDEN_SIZE, generator=_generator)
    assert [sae.hook for sae in saes] == [f"blocks.{n}.mlp.hook_in" for n in LAYERS]
    assert not list((tmp_path / "cache").rglob("W_dec_*"))
    for n, sae in enumerate(saes):
        assert set(sae.sae.state_dict()) == {"W_enc", "b_enc", "threshold"}
        torch.testing.assert_close(sae.sae.encode(x), encode_reference(x, n, activation))
        decoder = W_DEC[n, :, n:].sum(1) if "cross-layer" in layout else W_DEC[n, :, n]
        torch.testing.assert_close(sae.get_decoder_directions(), decoder)
        assert sae.release == (f"{spec}#{n}" if is_remote else None)
        assert load_sae(sae.location, CPU).hash_weights() == sae.hash_weights()


@pytest.mark.parametrize(
    ("family", "layout", "module"),
    [("llama", "cross-layer", "post_attention_layernorm"), ("gemma3", "gemma", "mlp")],
)
def test_ingest_set_runs_one_forward_pass_and_matches_reference(
    tiny_factory, tmp_path, monkeypatch, family, layout, module
):
    name, (files, subdirectory, activation) = tiny_factory.model(family), LAYOUTS[layout]
    if family == "llama":
        files = build_cross_layer_files(hook="hook_resid_mid", model_name=name)
    spec = str(write_files(tmp_path / "set", files) / subdirectory)
    hook_counts, run = [], ModelRunner.run

    def count_hooks(self, windows, hook_points, *args, **kwargs):
        hook_counts.append(len(hook_points))
        return run(self, windows, hook_points, *args, **kwargs)

    monkeypatch.setattr(ModelRunner, "run", count_hooks)
    model = None if family == "llama" else name
    store = saeml.ingest(tmp_path / "store", SENTENCES[:2], sae={"t": spec}, model=model)
    assert hook_counts == [3, 3]  # the calibration, and the texts
    assert store.sql("SELECT sae, layer FROM saes ORDER BY layer").fetchall() == [
        (f"t#{n}", n) for n in LAYERS
    ]
    reference, inputs = load_reference_model(name)[0], []
    for n, block in enumerate(reference.layers):
        with block.get_submodule(module).register_forward_pre_hook(lambda _, a: inputs.extend(a)):
            reference(torch.tensor([read_token_ids(store, 1)]))
        expected = encode_reference(inputs.pop()[0], n, activation)
        assert_same_features(read_dense_activations(store, 1, layer=n)[1:], expected[1:])

    # These reload one layer, from its cached location or from the whole set.
    assert store.lens(layer=0) + store.lens(layer=1, sae_from=spec) == ["t#0", "t#1"]
    assert store.sql("SELECT count(*) FROM feature_logits").fetchall() == [(2 * WIDTH * 20,)]
    store.save_set("s", [1], layer=1)
    prompts = [{"text": "A?", "answer": "A", "options": ["A", "B"]}]
    with pytest.raises(saeml.SaedbError, match="t#1 is a transcoder"):
        saeml.eval(prompts, model=name, store=store, ablate="s")


def test_load_set_with_layer_selection_downloads_only_those_layers(tmp_path, hub):
    write_files(tmp_path / "someone/set/v2/big", build_per_layer_files())
    saes = load_saes(["someone/set/big@v2#0,2", "one=someone/set:big@v2#2"], CPU)
    assert [sae.name for sae in saes] == ["someone/set/big@v2#0", "someone/set/big@v2#2", "one"]
    downloaded = {path.stem for path in (tmp_path / "cache").rglob("*.safetensors")}
    assert downloaded == {"layer_0", "layer_2"}


def test_load_hub_set_over_memory_downloads_one_layer(tmp_path, hub, monkeypatch):
    write_files(tmp_path / "someone/set", build_per_layer_files())
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=1))
    with pytest.raises(saeml.SaedbError, match="Ingest a few layers at a time"):
        load_saes(["someone/set"], CPU)
    assert [path.stem for path in (tmp_path / "cache").rglob("*.safetensors")] == ["layer_0"]


def test_load_set_with_hub_references_finds_model_and_neuronpedia_id(tmp_path, hub):
    template = "transcoder_all/layer_{}_width_262k_l0_small_affine/params.safetensors"
    repo_id = "google/gemma-scope-2-270m-it"
    write_files(tmp_path / repo_id, build_gemma_scope_files(template))
    uris = [f"hf://{repo_id}/{template.format(n)}" for n in (0, 1, 2, 2)]
    saes = load_saes([write_files(tmp_path / "set", build_config(transcoders=uris))], CPU)
    assert [sae.name for sae in saes] == ["set#0", "set#1", "set#2"]
    native = load_sae(f"{repo_id}:{template.format('*').rpartition('/')[0]}#1", CPU)
    assert native.hash_weights() == saes[1].hash_weights()
    assert (native.training.model, native.metadata.context_size) == ("google/gemma-3-270m-it", 1024)

    write_files(tmp_path / "mwhanna/qwen3-4b-transcoders", build_per_layer_files())
    registered = load_sae("mwhanna/qwen3-4b-transcoders#2", CPU)
    assert registered.training.neuronpedia_id == "qwen3-4b/2-transcoder-hp"


@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9)), min_size=1, max_size=4))
def test_split_layer_selection_returns_union_of_ranges(ranges):
    selection = ",".join(f"{start}-{start + n}" if n else str(start) for start, n in ranges)
    expected = {start + offset for start, n in ranges for offset in range(n + 1)}
    assert split_layer_selection(f"a/b:c#{selection}") == ("a/b:c", sorted(expected))


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (build_per_layer_files(), "#2-4", "has no layer 3, 4"),
        (build_per_layer_files(), "", "got a set. Select a layer: .*set#0"),
        (build_per_layer_files(activation="topk"), "", "needs a k"),
        (build_per_layer_files(activation="gelu"), "", "activation='gelu'"),
        (build_per_layer_files(kind="other"), "", "model_kind"),
        (build_config(), "", "no weights of any layer"),
        (build_config(transcoders=["a.safetensors"]), "", "has no file .*a.safetensors"),
        (build_config() | {"layer_0.safetensors": {"b_enc": B_ENC}}, "", "missing key 'W_enc'"),
        (build_gemma_scope_files("params_layer_{}.safetensors"), "", "is a crosscoder"),
        ({"config.json": {"trainer": {"dict_class": "BatchTopKCrossCoder"}}}, "", "a crosscoder"),
        (
            build_gemma_scope_files("resid_post/layer_{}_x/params.safetensors"),
            "/resid_post/layer_*_x",
            "matches no transcoders",
        ),
    ],
)
def test_load_invalid_set_raises_with_reason(tmp_path, files, suffix, message):
    with pytest.raises(saeml.SaedbError, match=message):
        load_sae(f"{write_files(tmp_path / 'set', files)}{suffix}", CPU)


def test_load_hub_set_with_reference_outside_repository_raises(tmp_path, hub):
    local_path = write_files(tmp_path / "local", build_per_layer_files()) / "layer_0.safetensors"
    write_files(tmp_path / "someone/set", build_config(transcoders=[str(local_path)]))
    with pytest.raises(saeml.SaedbError, match="outside the repository someone/set"):
        load_sae("someone/set", CPU)


def test_load_hub_crosscoder_raises_before_download(monkeypatch):
    monkeypatch.delattr(checkpoint_formats, "snapshot_download")
    with pytest.raises(saeml.SaedbError, match="is a crosscoder"):
        load_sae("google/gemma-scope-2-1b-pt:crosscoder/layer_7_13_17_22_width_65k_l0_big", CPU)


def test_load_set_larger_than_memory_raises_with_layer_selection(tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=W_ENC.nbytes - 1))
    directory = write_files(tmp_path / "set", build_per_layer_files())
    with pytest.raises(saeml.SaedbError, match=r"a few layers at a time, such as .*set#0-"):
        load_saes([directory], CPU)
    assert len(load_saes([f"{directory}#0-1"], CPU)) == 2
