"""Ingest from end to end: activations against an unbatched model, reruns and errors."""

import json
import shutil
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from datasets import Dataset
from huggingface_hub.errors import GatedRepoError
from sae_lens import SAE

import saeml
from random_stores import dump_store
from saeml_ingest.model import runner
from saeml_schema.format import csr_block
from sampling import sample_parameters
from tiny_models import (
    CONFIGS,
    SENTENCES,
    assert_same_features,
    compute_hidden_states,
    create_random_sae,
    load_reference_model,
    read_dense_activations,
    read_token_ids,
)


def assert_matches_model(store, model, sae, layer, sentences, /, **filters):
    for sentence in sentences:
        expected = sae.encode(compute_hidden_states(model, read_token_ids(store, sentence), layer))
        expected[0] = 0  # BOS
        assert_same_features(read_dense_activations(store, sentence, **filters), expected)


@pytest.mark.parametrize(
    "family",
    sample_parameters(CONFIGS, "gpt2", "neox", "llama", "gemma3-multimodal", "xlm-roberta"),
)
def test_ingest_activations_match_unbatched_model(tiny_factory, tmp_path, family):
    texts = ["Hi.", *SENTENCES[:6], " ".join(SENTENCES[:3])]
    store = saeml.ingest(
        tmp_path / "store", texts, sae=[tiny_factory.sae(family, 0), tiny_factory.sae(family, 1)]
    )
    tokenizer = load_reference_model(tiny_factory.model(family))[1]
    assert read_token_ids(store, 1) == [0] * (family == "gpt2") + tokenizer(texts[1]).input_ids
    for layer in (0, 1):
        sae = SAE.load_from_disk(tiny_factory.sae(family, layer))
        assert_matches_model(
            store, tiny_factory.model(family), sae, layer, range(len(texts)), layer=layer
        )


@pytest.mark.parametrize(
    "family",
    sample_parameters(
        (name for name in CONFIGS if name != "xlm-roberta"), "gpt2", "llama", "qwen3", "gemma2"
    ),
)
def test_prefix_caching_skips_tokens_and_matches_model(tiny_factory, tmp_path, family, monkeypatch):
    texts = [
        f"{SENTENCES[index % 2]} {SENTENCES[3]} {text}" for index, text in enumerate(SENTENCES[:30])
    ]
    model_inputs = []
    original_method = runner.ModelRunner._compute_hidden_states
    monkeypatch.setattr(
        runner.ModelRunner,
        "_compute_hidden_states",
        lambda self, ids, *rest: model_inputs.extend(ids) or original_method(self, ids, *rest),
    )
    store = saeml.ingest(tmp_path / "store", texts, sae=tiny_factory.sae(family), chat=True)
    assert sum(map(len, model_inputs)) < 0.6 * store.summary.tokens
    assert_matches_model(
        store,
        tiny_factory.model(family),
        SAE.load_from_disk(tiny_factory.sae(family)),
        1,
        [0, 1, 17, 29],
    )


@pytest.mark.download
@pytest.mark.parametrize(
    ("model", "width"),
    [
        ("openai-community/gpt2", 768),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", 576, marks=pytest.mark.exhaustive),
    ],
)
def test_ingest_pretrained_model_matches_unbatched_model(tmp_path, model, width):
    sae = create_random_sae(
        "TopKSAE",
        width,
        4096,
        k=32,
        metadata={"hook_name": "blocks.5.hook_resid_post", "prepend_bos": True},
    )
    texts = [*SENTENCES[:6], "नमस्ते 👩‍🔬 café"]
    store = saeml.ingest(tmp_path / "store", texts, model=model, sae=sae, force=True)
    assert_matches_model(store, model, sae, 5, range(len(texts)))
    load_reference_model.cache_clear()


def test_ingest_chat_tokens_match_apply_chat_template(tiny_factory, tmp_path):
    row = {"text": "  Say hi now ", "segments": [{"segment": "instruction", "start": 2, "stop": 8}]}
    store = saeml.ingest(tmp_path / "store", [row], sae=tiny_factory.sae(), chat=True)
    message = [{"role": "user", "content": row["text"]}]
    expected = load_reference_model(tiny_factory.model())[1].apply_chat_template(
        message, add_generation_prompt=True, return_dict=False
    )
    assert read_token_ids(store, 0) == expected
    segment_texts = store.sql(
        "SELECT segment, string_agg(token, '' ORDER BY position) FROM tokens GROUP BY 1"
    )
    assert dict(segment_texts.fetchall()) == {
        "instruction": "Say hi",
        "text": " now",
        "special": "<bos><turn>user\n<end>\n<turn>model\n",
    }


def test_ingest_bos_is_deduplicated_and_optional(tiny_factory, tmp_path):
    store = saeml.ingest(tmp_path / "a", ["<bos>The river", "The river"], sae=tiny_factory.sae())
    assert read_token_ids(store, 0) == read_token_ids(store, 1)
    assert not read_dense_activations(store, 0)[0].any()
    without_bos = saeml.ingest(tmp_path / "b", ["The river"], sae=tiny_factory.sae(), bos=False)
    assert read_token_ids(without_bos, 0) == read_token_ids(store, 1)[1:]
    assert read_dense_activations(without_bos, 0)[0].any()


@pytest.mark.parametrize(("family", "suffix_ids"), [("llama", []), ("xlm-roberta", [2])])
def test_ingest_long_text_matches_windowed_model(tiny_factory, tmp_path, family, suffix_ids):
    saes = [tiny_factory.sae(family, context=16), tiny_factory.sae(family, 0)]
    store = saeml.ingest(tmp_path / "store", [" ".join(SENTENCES[:3]), "Hi"], sae=saes)
    assert store.summary.windowed == 1
    ids, body_length = read_token_ids(store, 0), 15 - len(suffix_ids)
    body = ids[1 : len(ids) - len(suffix_ids)]
    sae = SAE.load_from_disk(saes[0])
    windows = [body[index : index + body_length] for index in range(0, len(body), body_length)]
    expected = torch.cat(
        [
            sae.encode(
                compute_hidden_states(tiny_factory.model(family), [0, *window, *suffix_ids], 1)
            )[1 : 1 + len(window)]
            for window in windows
        ]
    )
    assert_same_features(read_dense_activations(store, 0, layer=1)[1 : 1 + len(body)], expected)
    assert_matches_model(
        store, tiny_factory.model(family), SAE.load_from_disk(saes[1]), 0, [0], layer=0
    )


def test_ingest_multibyte_character_has_valid_token_spans(tiny_factory, tmp_path):
    text = "नमस्ते 👩 e\u0301"
    store = saeml.ingest(tmp_path / "store", [text], sae=tiny_factory.sae())
    spans = store.sql(
        "SELECT DISTINCT start, stop FROM tokens WHERE position > 0 ORDER BY ALL"
    ).fetchall()
    assert "".join(text[start:stop] for start, stop in spans) == text
    assert store.sql("SELECT script FROM sentences").fetchall() == [("Deva",)]
    assert not store.sql("FROM tokens WHERE contains(token, '\ufffd')").fetchall()


def test_ingest_rerun_adds_only_new_rows(tiny_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(csr_block, "TARGET_SHARD_ACTIVATIONS", 2000)
    path, file = tmp_path / "store", tmp_path / "texts.txt"
    lines = [*SENTENCES[:10], "", SENTENCES[0]]
    file.write_text("\n".join(lines), "utf-8")
    first = saeml.ingest(path, file, sae=tiny_factory.sae())
    assert first.sql("SELECT count(*), max(line) FROM sentences").fetchall() == [(11, 12)]
    manifest = (path / "manifest.json").read_bytes()
    rerun_summary = saeml.ingest(
        path, file, sae=shutil.copytree(tiny_factory.sae(), tmp_path / "moved")
    ).summary
    assert (rerun_summary.sentences, rerun_summary.already_stored) == (0, 11)
    assert (path / "manifest.json").read_bytes() == manifest

    file.write_text("\n".join([*lines, SENTENCES[0], "One more."]), "utf-8")
    saes = [tiny_factory.sae(), tiny_factory.sae(layer=0)]
    appended = saeml.ingest(path, file, sae=saes)
    fresh = saeml.ingest(tmp_path / "fresh", file, sae=saes)
    assert [row["sentences"] for row in appended.info()] == [13, 13]
    for layer in (0, 1):
        assert_same_features(
            *(store.matrix(layer=layer).values.toarray() for store in (appended, fresh))
        )
    appended.ingest(file, sae=tiny_factory.sae("gpt2"))
    assert appended.sql(
        "SELECT count(DISTINCT model), count(DISTINCT sentence) FROM tokens"
    ).fetchall() == [(2, 13)]
    appended.verify(recompute=5)
    assert str(tiny_factory.directory) not in (path / "manifest.json").read_text()


def test_ingest_different_file_with_same_name_raises(tiny_factory, tmp_path):
    (file := tmp_path / "dev.txt").write_text("Dobar dan.\nKruh.")
    store = saeml.ingest(tmp_path / "store", [str(file)], sae=tiny_factory.sae())
    file.write_text("Dobar dan.\nHljeb.")
    with pytest.raises(saeml.SaedbError, match="differs from the stored source"):
        store.ingest(file, sae=tiny_factory.sae())


def test_ingest_in_memory_inputs_give_same_store(tiny_factory, tmp_path):
    columns = {"text": SENTENCES[:3], "item": [1, 2, 3]}
    model, tokenizer = load_reference_model(tiny_factory.model())
    options = {
        "sae": SAE.load_from_disk(tiny_factory.sae()),
        "model": model,
        "tokenizer": tokenizer,
    }
    expected_output = model(torch.tensor([[0, 5, 9]])).last_hidden_state
    inputs = [columns, pd.DataFrame(columns), pl.DataFrame(columns), Dataset.from_dict(columns)]
    first, *others = (
        dump_store(saeml.ingest(tmp_path / str(index), rows, **options))
        for index, rows in enumerate(inputs)
    )
    assert len(first["sentences"]) == 3 and others == [first] * 3
    assert model(torch.tensor([[0, 5, 9]])).last_hidden_state.equal(expected_output)
    assert not any("forward" in vars(module) for module in model.modules())

    (tmp_path / "data").mkdir()
    pd.DataFrame(columns).to_parquet(tmp_path / "data" / "test.parquet")
    store = saeml.ingest(tmp_path / "hub", f"hf:{tmp_path / 'data'}:test", **options)
    assert store.sql("SELECT DISTINCT source FROM sentences").fetchall() == [("data:test",)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sae": "nothing"}, "neither a directory nor"),
        ({"sae": "gpt2-smal-res-jb:x"}, "closest: gpt2-small-res-jb"),
        ({"sae": "gpt2-small-res-jb:blocks.80.hook_resid_pre"}, "blocks.8.hook_resid_pre"),
        ({"hook": "blocks.1.hook_nothing"}, "Unknown hook.*hook_mlp_out"),
        ({"hook": "blocks.9.hook_resid_post"}, "last layer, 2"),
        ({"hook": "blocks.1.mlp.hook_post"}, "d_in=32.*width 48"),
        ({"text_column": "body"}, "no column 'body'.*text"),
        ({"context": 5000}, "from 2 to 1,024"),
        ({"device": "cuda:63"}, "not available"),
        ({"chat": True}, r"chat_template is \w+, but the store has None"),
        ({"dtype": "bfloat16"}, "dtype is bfloat16, but the store has float32"),
        ({"lossless": True}, "lossless is True, but the store has False"),
    ],
)
def test_ingest_invalid_option_leaves_store_unchanged(tiny_factory, tmp_path, options, message):
    store = saeml.ingest(tmp_path / "store", SENTENCES[:2], sae=tiny_factory.sae())
    expected_manifest = (store.path / "manifest.json").read_bytes()
    with pytest.raises(saeml.SaedbError, match=message):
        store.ingest(SENTENCES[2:4], **{"sae": tiny_factory.sae()} | options)
    assert (store.path / "manifest.json").read_bytes() == expected_manifest


def test_ingest_different_sae_with_same_name_raises(tiny_factory, tmp_path):
    store = saeml.ingest(tmp_path / "store", SENTENCES[:2], sae={"mine": tiny_factory.sae()})
    with pytest.raises(saeml.SaedbError, match="different SAE named mine: weights is"):
        store.ingest(SENTENCES[2:4], sae=f"mine={tiny_factory.sae(seed=1)}")


def test_ingest_invalid_row_raises_before_model_load(tiny_factory, tmp_path):
    rows = [{"text": "fine"}] * 50 + [
        {"text": "abc", "segments": [{"segment": "a", "start": 1, "stop": 9}]}
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(saeml.SaedbError, match=r"rows.jsonl, line 51: the span"):
        saeml.ingest(tmp_path / "store", file, sae="never loaded")
    assert not (tmp_path / "store").exists()


def test_ingest_mismatched_sae_raises_unless_forced(tiny_factory, tmp_path, cli_option_style):
    sae = SAE.load_from_disk(tiny_factory.sae())
    sae.W_dec.data *= -20
    with pytest.raises(saeml.SaedbError, match=r"worse than all zeros.*--force"):
        saeml.ingest(tmp_path / "store", SENTENCES[:9], sae=sae)
    (row,) = saeml.ingest(tmp_path / "store", SENTENCES[:9], sae=sae, force=True).info()
    assert row["explained_variance"] < 0 < row["l0"]


def test_ingest_nan_names_row_and_keeps_earlier_commits(tiny_factory, tmp_path, monkeypatch):
    monkeypatch.setattr(csr_block, "TARGET_SHARD_ACTIVATIONS", 500)
    model, tokenizer = load_reference_model.__wrapped__(tiny_factory.model())
    model.get_input_embeddings().weight.data[tokenizer("#").input_ids[-1]] = np.nan
    texts = [*SENTENCES[:8], "a # b", *SENTENCES[8:12]]
    with pytest.raises(saeml.SaedbError, match="NaN or infinity in python, row 9"):
        saeml.ingest(tmp_path / "store", texts, sae=tiny_factory.sae(), model=model)
    store = saeml.open(tmp_path / "store")
    store.verify()
    assert 0 < len(store.sql("FROM sentences")) <= 8


def test_ingest_gated_model_raises_with_login_hint(tiny_factory, tmp_path, monkeypatch):
    def raise_gated_error(*_, **__):
        raise OSError("401 Client Error.") from GatedRepoError("Restricted", response=Mock())

    sae = tiny_factory.sae()
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", raise_gated_error)
    with pytest.raises(saeml.SaedbError, match=r"google/gemma-2-2b is gated.*hf auth login"):
        saeml.ingest(tmp_path / "store", ["a"], sae=sae, model="gemma-2-2b")


def test_verify_recompute_detects_wrong_activations(tiny_factory, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(
            "saeml_schema.write.batch.round_values", lambda values: values * np.float32(1.05)
        )
        store = saeml.ingest(tmp_path / "store", SENTENCES[:6], sae=tiny_factory.sae())
    store.verify()
    with pytest.raises(saeml.DamagedStoreError, match="does not match its model"):
        store.verify(recompute=3)
