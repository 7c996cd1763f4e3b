"""Compares the logit lens and the nearest neighbours with untiled matmuls."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sae_lens import SAE

import saeml
from saeml_ingest.model import loader
from saeml_ingest.sae import lens
from saeml_schema.format.manifest_schema import Model
from tiny_configs import create_causal_model
from tiny_models import SENTENCES, create_random_sae

HOOK = "blocks.1.hook_resid_post"


def read_columns(store, table, columns, order):
    arrays = store.sql(f"SELECT {columns} FROM {table} ORDER BY feature, {order}").numpy()
    width = store.sql("SELECT width FROM saes").fetchall()[0][0]
    return [np.asarray(array).reshape(width, -1) for array in arrays.values()]


@torch.no_grad()
def assert_effects_match_matmul(store, name, sae, norm_path, gain_offset=0):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    rows, norm = sae.W_dec, model.get_submodule(norm_path)
    if isinstance(norm, torch.nn.LayerNorm):
        rows = rows - rows.mean(1, keepdim=True)
    effects = rows * (norm.weight + gain_offset) @ model.get_output_embeddings().weight.T
    effects = effects[:, : len(tokenizer)]
    values, ids = (effects - effects.mean(1, keepdim=True)).sort(descending=True)
    extreme_columns = [*range(10), *range(-10, 0)]
    ranks, tokens, actual = read_columns(
        store, "feature_logits", "rank, token, effect", "effect DESC"
    )
    assert (ranks == [*range(1, 11), *range(-10, 0)]).all()
    np.testing.assert_allclose(actual, values[:, extreme_columns], rtol=1e-3, atol=1e-6)
    for token, token_id in zip(tokens[:, [0, -1]].flat, ids[:, [0, -1]].flatten(), strict=True):
        text = tokenizer.decode(token_id)
        assert token == text or "\ufffd" in text  # part of a character is stored as its bytes


@pytest.mark.parametrize(
    ("family", "norm"),
    [
        ("gpt2", "transformer.ln_f"),
        ("neox", "gpt_neox.final_layer_norm"),
        ("llama", "model.norm"),
        ("gemma2", "model.norm"),
        ("gemma3-multimodal", "model.language_model.norm"),
    ],
)
def test_lens_effects_match_untiled_matmul(tiny_factory, tmp_path, monkeypatch, family, norm):
    monkeypatch.setattr(lens, "_TILE_ROWS", 40)
    monkeypatch.setattr(lens, "_TILE_COLUMNS", 99)  # the last tile has fewer than ten tokens
    store = saeml.ingest(
        tmp_path / "store", SENTENCES[:1], sae=tiny_factory.sae(family), force=True
    )
    store.lens()
    sae = SAE.load_from_disk(tiny_factory.sae(family))
    assert_effects_match_matmul(
        store, tiny_factory.model(family), sae, norm, gain_offset=int("gemma" in family)
    )


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_load_lm_head_with_per_layer_embeddings_uses_final_norm(tiny_factory, tmp_path, model_type):
    model = create_causal_model(model_type)
    model.save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_factory.model()).save_pretrained(tmp_path)
    head = lens._load_lm_head(Model(name="model"), str(tmp_path), torch.device("cpu"))
    torch.testing.assert_close(head.gain, model.model.norm.weight)


@pytest.mark.download
def test_lens_effects_on_gpt2_match_untiled_matmul(tmp_path):
    name, sae = (
        "openai-community/gpt2",
        create_random_sae(d_in=768, d_sae=24, metadata={"hook_name": HOOK}),
    )
    store = saeml.ingest(tmp_path / "store", SENTENCES[:1], sae=sae, model=name, force=True)
    store.lens(sae_from=sae)
    assert_effects_match_matmul(store, name, sae, "transformer.ln_f")


@given(st.integers(2, 60), st.integers(1, 20), st.booleans())
def test_find_nearest_neighbors_tiled_matches_all_cosines(width, tile_rows, has_zero_row):
    rows = torch.randn(width, 5, generator=torch.Generator().manual_seed(width))
    rows[0] *= not has_zero_row
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lens, "_TILE_ROWS", tile_rows)
        values, neighbors = lens.find_nearest_neighbors(rows)
    cosines = torch.cosine_similarity(rows[:, None], rows[None], dim=2).fill_diagonal_(-2)
    torch.testing.assert_close(values, cosines.topk(min(10, width - 1)).values)
    torch.testing.assert_close(values, cosines.gather(1, neighbors))
    assert all(len(set(row)) == len(row) for row in neighbors.tolist())


def test_lens_runs_once_without_layers_and_survives_pack(
    tiny_factory, tmp_path, run_cli, monkeypatch
):
    store = saeml.ingest(tmp_path / "store", SENTENCES[:2], sae={"custom": tiny_factory.sae()})
    models, load_model = [], loader.load_model
    monkeypatch.setattr(
        loader,
        "load_model",
        lambda *args, **kwargs: models.append(load_model(*args, **kwargs)) or models[-1],
    )
    run_cli("lens", store.path)
    assert store.lens() == []
    (model,) = models
    assert not any("layers" in name for name in model.state_dict())
    assert store.lens(force=True) == ["custom"]

    store.pack(tmp_path / "store.zip")
    pulled_store = saeml.pull(tmp_path / "store.zip", tmp_path / "received")
    assert len(pulled_store.sql("FROM feature_logits")) == 96 * 20
    (actual,) = read_columns(pulled_store, "feature_neighbours", "neighbour", "cosine DESC")
    rows = torch.nn.functional.normalize(SAE.load_from_disk(tiny_factory.sae()).W_dec)
    np.testing.assert_array_equal(actual, (rows @ rows.T).topk(11).indices[:, 1:])


@pytest.mark.parametrize(
    ("family", "hook", "output_hook", "has_effects"),
    [
        ("llama", "layers.1.mlp", None, True),
        ("gemma2", "blocks.1.mlp.hook_in", "blocks.1.hook_mlp_out", True),
        ("gemma2", "layers.1.mlp", None, False),
        ("llama", "blocks.1.attn.hook_z", None, False),
        ("xlm-roberta", HOOK, None, False),
    ],
)
def test_lens_outside_residual_stream_skips_effects(
    tiny_factory, tmp_path, recwarn, family, hook, output_hook, has_effects
):
    sae = create_random_sae(metadata={"hook_name": hook, "hook_name_out": output_hook})
    store = saeml.ingest(
        tmp_path / "s", SENTENCES[:1], sae=sae, model=tiny_factory.model(family), force=True
    )
    store.lens(sae_from=sae)
    assert len(store.sql("FROM feature_neighbours")) == 96 * 10
    assert len(store.sql("FROM feature_logits")) == 96 * 20 * has_effects
    assert any("no logit effects" in str(warning.message) for warning in recwarn) != has_effects


def test_lens_imported_activations_require_weights(tiny_factory, tmp_path):
    store = saeml.create(tmp_path / "store")
    store.append(["a"], [np.ones((1, 96), np.float32)], sae="imported", tokens=[["a"]])
    with pytest.raises(saeml.SaedbError, match=r"no known location.*sae_from="):
        store.lens()
    with pytest.raises(saeml.SaedbError, match="records no model"):
        store.lens(sae_from=tiny_factory.sae())
    assert store.lens(sae_from=tiny_factory.sae(), model=tiny_factory.model()) == ["imported"]


def test_lens_mismatched_weights_or_vocabulary_raises(tiny_factory, tmp_path):
    store = saeml.ingest(tmp_path / "store", SENTENCES[:1], sae=tiny_factory.sae())
    with pytest.raises(saeml.SaedbError, match="weights differ from those of the stored"):
        store.lens(sae_from=tiny_factory.sae(seed=1))
    other_directory = shutil.copytree(tiny_factory.model(), tmp_path / "other")
    tokenizer = transformers.AutoTokenizer.from_pretrained(other_directory)
    tokenizer.add_tokens(["another"])
    tokenizer.save_pretrained(other_directory)
    with pytest.raises(saeml.SaedbError, match=r"vocabulary of .* differs"):
        store.lens(model=other_directory)
    tuned_directory = shutil.copytree(tiny_factory.model(), tmp_path / "tuned")
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned_directory)
    model.get_input_embeddings().weight.data *= 1.1
    model.save_pretrained(tuned_directory)
    with pytest.raises(saeml.SaedbError, match=r"weights of .* differ from those that"):
        store.lens(model=tuned_directory)
    assert not store.refresh().sql("FROM feature_neighbours").fetchall()


def test_lens_after_float16_ingest_accepts_model(tiny_factory, tmp_path):
    store = saeml.ingest(tmp_path / "store", ["Hi."], sae=tiny_factory.sae(), dtype="float16")
    store.lens()
    assert store.refresh().logits(1).rows()
