"""Context windows, calibration warnings, and the process state after an ingest."""

import os
import pickle
import warnings
from dataclasses import replace

import pytest
import torch
from sae_lens import SAE

import saeml
from devices import assert_same_rows
from saeml_ingest import process
from saeml_ingest.model.device_profiles import DEVICE_PROFILES
from saeml_ingest.sae import hooked_sae
from saeml_schema.cpu import count_available_cores
from tiny_models import (
    SENTENCES,
    assert_same_features,
    compute_hidden_states,
    read_dense_activations,
    read_token_ids,
)

LONG_TEXT = " ".join(SENTENCES[:2])
SEGMENTED_ROW = {"text": LONG_TEXT, "segments": [{"segment": "question", "start": 0, "stop": 9}]}


@pytest.mark.parametrize(
    ("rows", "options", "windowed"),
    [
        ([SEGMENTED_ROW, {"text": LONG_TEXT + "!"}], {}, 1),
        ([LONG_TEXT], {"chat": True}, 0),
        ([{"messages": [{"role": "user", "content": LONG_TEXT}]}], {}, 0),
    ],
)
def test_ingest_chat_or_segmented_text_is_not_windowed(
    tiny_factory, tmp_path, rows, options, windowed
):
    sae_path = tiny_factory.sae(context=16)
    store = saeml.ingest(tmp_path / "store", rows, sae=sae_path, **options)
    assert store.summary.windowed == windowed
    expected = SAE.load_from_disk(sae_path).encode(
        compute_hidden_states(tiny_factory.model(), read_token_ids(store, 0), 1)
    )
    assert_same_features(read_dense_activations(store, 0)[1:], expected[1:])
    store.verify(recompute=2)


def test_ingest_explicit_context_windows_every_text(tiny_factory, tmp_path):
    store = saeml.ingest(tmp_path / "store", [SEGMENTED_ROW], sae=tiny_factory.sae(), context=16)
    assert store.summary.windowed == 1
    store.verify(recompute=1)


@pytest.mark.parametrize(("first_row", "windowed"), [(SEGMENTED_ROW, 1), ({"text": LONG_TEXT}, 0)])
def test_ingest_existing_store_keeps_prompt_windowing(tiny_factory, tmp_path, first_row, windowed):
    later_rows, sae_path = [SEGMENTED_ROW | {"text": LONG_TEXT + "!"}], tiny_factory.sae(context=16)
    store = saeml.ingest(tmp_path / "store", [first_row], sae=sae_path, context=16)
    assert store.ingest(later_rows, sae=sae_path).summary.windowed == windowed
    assert (store.contents().saes[0].whole_context is None) == bool(windowed)
    store.verify(recompute=2)
    if not windowed:
        with pytest.raises(saeml.SaedbError, match="Leave out context="):
            store.ingest(["Hi."], sae=sae_path, context=16)


def test_ingest_context_without_stored_long_prompt_is_accepted(tiny_factory, tmp_path):
    sae_path = tiny_factory.sae(context=16)
    store = saeml.ingest(tmp_path / "store", [LONG_TEXT], sae=sae_path)
    assert store.ingest([SEGMENTED_ROW], sae=sae_path, context=16).summary.windowed == 1
    assert store.contents().saes[0].whole_context is None


def test_merge_mixed_prompt_windowing_raises(tiny_factory, tmp_path):
    sae_path = tiny_factory.sae(context=16)
    windowed = saeml.ingest(tmp_path / "windowed", [SEGMENTED_ROW], sae=sae_path, context=16)
    unwindowed = saeml.ingest(
        tmp_path / "unwindowed", [SEGMENTED_ROW | {"text": LONG_TEXT + "!"}], sae=sae_path
    )
    unsegmented = saeml.ingest(tmp_path / "plain", ["Hi."], sae=sae_path)
    with pytest.raises(saeml.SaedbError, match="and the other in windows"):
        windowed.merge(unwindowed.path)
    for target, source in ((windowed, unsegmented), (unsegmented, windowed)):
        target.merge(source.path)
        assert target.refresh().contents().saes[0].whole_context is None


def test_ingest_very_long_text_encodes_in_bounded_parts(tiny_factory, tmp_path, monkeypatch):
    texts = ["Hi.", " ".join(SENTENCES * 3), "Bye."]
    expected = saeml.ingest(tmp_path / "a", texts, sae=tiny_factory.sae(context=64))
    monkeypatch.setitem(
        DEVICE_PROFILES, "cpu", replace(DEVICE_PROFILES["cpu"], shard_activations=20_000)
    )
    row_counts, encode = [], hooked_sae._encode_windows
    monkeypatch.setattr(
        hooked_sae,
        "_encode_windows",
        lambda *args: row_counts.append(len(args[3])) or encode(*args),
    )
    assert_same_rows(
        saeml.ingest(tmp_path / "b", texts, sae=tiny_factory.sae(context=64), device="cpu"),
        expected,
    )
    assert max(row_counts) < 4200 < expected.summary.tokens / 2  # 4,096 tokens and one window


def test_ingest_negative_explained_variance_warns_before_commit(tiny_factory, tmp_path):
    sae = SAE.load_from_disk(tiny_factory.sae("gpt2"))
    with warnings.catch_warnings(action="error", category=saeml.SaedbWarning):
        with pytest.raises(
            saeml.SaedbWarning, match=r"explained variance of -\d\.\d\d at blocks.1"
        ):
            saeml.ingest(tmp_path / "store", SENTENCES[:9], sae=sae)
        assert not saeml.create(tmp_path / "store").sql("FROM sentences").fetchall()
        saeml.ingest(tmp_path / "store", SENTENCES[:9], sae=sae, force=True)


def test_ingest_library_call_preserves_process_state(tiny_factory, tmp_path, monkeypatch):
    class Allocator:  # has no `mallopt`, so changing an allocator setting fails
        def malloc_trim(self, _):
            pass

    def get_process_state():
        backends = torch.backends.cuda, torch.backends.cuda.matmul, torch.backends.mkldnn
        return (
            dict(os.environ),
            (torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype()),
            (backends[0].cudnn_sdp_enabled(), backends[1].allow_tf32, backends[2].enabled),
        )

    monkeypatch.setattr(process, "_GLIBC", Allocator())
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    sae, expected_state = tiny_factory.sae("gpt2"), get_process_state()
    saeml.ingest(tmp_path / "store", SENTENCES[:3], sae=sae).verify(recompute=1)
    assert get_process_state() == expected_state


def test_count_available_cores_respects_affinity_and_slurm(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("SLURM_CPUS_PER_TASK", raising=False)
    assert count_available_cores() == 8
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    assert count_available_cores() == 4


def test_pickle_store_after_text_query_gives_same_result(tiny_factory, tmp_path):
    store = saeml.ingest(tmp_path / "store", SENTENCES[:2], sae=tiny_factory.sae())
    expected = store.show(text="A new text.").rows()
    assert (
        expected and pickle.loads(pickle.dumps(store)).show(text="A new text.").rows() == expected
    )
