"""Importing Delphi's activation caches."""

import shutil

import numpy as np
import pytest

import saeml
from random_stores import dump_store
from tiny_models import SENTENCES, compute_hidden_states, load_reference_model, save_delphi_cache


def test_import_delphi_cache_matches_reference_activations(tiny_factory, tmp_path):
    import torch
    from sae_lens import SAE

    from delphi_cache import import_latent_cache

    model, tokenizer = load_reference_model(tiny_factory.model())
    sae = SAE.load_from_disk(tiny_factory.sae())
    tokens = torch.tensor(
        [tokenizer(f"{text} नमस्ते {text}").input_ids[:40] for text in SENTENCES[:8]]
    )
    cache = import_latent_cache()(model, {"layers.1": sae.encode}, batch_size=4)
    cache.run(tokens.numel(), tokens)
    cache.save_splits(5, tmp_path / "latents")
    store = saeml.create(tmp_path / "store").import_delphi(
        tmp_path / "latents", model=tiny_factory.model()
    )
    expected = torch.cat(
        [sae.encode(compute_hidden_states(tiny_factory.model(), row.tolist(), 1)) for row in tokens]
    )
    assert store.matrix(special=True).values.toarray() == pytest.approx(
        expected.detach().numpy(), rel=1e-3
    )
    assert (
        store.sql("SELECT text FROM sentences ORDER BY sentence")
        .fetchall()[0][0]
        .startswith(SENTENCES[0])
    )
    assert store.sql("SELECT layer, width FROM saes").fetchall() == [(1, 96)]
    assert dump_store(store) == dump_store(
        store.import_delphi(tmp_path / "latents", model=tiny_factory.model())
    )


def test_import_failure_leaves_no_changes(tiny_factory, run_cli, store_copy, tmp_path):
    for hook, value in (("layers.0", 1), ("layers.1", np.nan)):
        save_delphi_cache(tmp_path / "latents" / hook, value)
    before = (store_copy.path / "manifest.json").read_bytes()
    for store in (tmp_path / "new", store_copy.path):
        command = ("import", "delphi", store, tmp_path / "latents", "--model", tiny_factory.model())
        assert "NaN or infinity" in run_cli(*command, fails=True)
    assert not (tmp_path / "new").exists()
    assert (store_copy.path / "manifest.json").read_bytes() == before


def test_import_into_store_with_same_model_adds_suffix(docs_directory, tmp_path):
    save_delphi_cache(tmp_path / "latents" / "layers.0")
    store = saeml.open(shutil.copytree(docs_directory / "study.saedb", tmp_path / "store"))
    for _ in range(2):
        store.import_delphi(tmp_path / "latents", model=str(docs_directory / "llama"))
    assert store.sql("SELECT model FROM saes WHERE layer = 0").fetchall() == [("llama-delphi",)]
    rows = store.sql("SELECT position, feature FROM activations WHERE layer = 0").fetchall()
    assert rows == [(1, 2)]
