import io
import shlex
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st
from sae_lens import SAE, SAETrainer, TopKTrainingSAE
from sae_lens.saes.sae import SAEMetadata

import saeml
from saeml.cli import main
from saeml_ingest.model import loader
from saeml_ingest.model.batch_planner import TokenAffixes, split_into_windows
from saeml_ingest.model.runner import ModelRunner
from saeml_ingest.training import hidden_states, optimization, trainer
from saeml_ingest.training.corpus import WindowCorpus
from saeml_ingest.training.hidden_states import HiddenStateExtractor, ShuffledBuffer
from tiny_models import HIDDEN_SIZE, SENTENCES, compute_hidden_states

SMALL = {"width": 32, "k": 4, "tokens": 512}


def build_corpus(texts, context_length=8):
    """`texts` are lists of token IDs from 1, to which this prepends the BOS token 0."""
    ids = np.concatenate([[0, *text] for text in texts])
    lengths = np.array([len(text) + 1 for text in texts])
    windows = split_into_windows(ids, lengths, TokenAffixes((0,), ()), context_length)
    return WindowCorpus(io.BytesIO(), windows, max_tokens=10**6)


@pytest.fixture
def extracted_windows(monkeypatch):
    """The windows of each call of `HiddenStateExtractor.extract`."""
    calls, extract = [], HiddenStateExtractor.extract

    def record_call(self, windows):
        calls.append(windows)
        return extract(self, windows)

    monkeypatch.setattr(HiddenStateExtractor, "extract", record_call)
    return calls


def test_train_reports_explained_variance_of_saved_sae_on_unseen_windows(
    tiny_factory, tmp_path, extracted_windows
):
    model, rng_state = tiny_factory.model("gpt2"), torch.get_rng_state()
    with torch.no_grad():
        summary = saeml.train(tmp_path / "sae", SENTENCES * 2, model=model, width=64, k=8, layer=1)
    assert torch.equal(rng_state, torch.get_rng_state())
    training, held_out = extracted_windows
    assert not {w.ids.tobytes() for w in training} & {w.ids.tobytes() for w in held_out}

    sae = SAE.load_from_disk(summary.directory)
    x = torch.cat([compute_hidden_states(model, w.ids.tolist(), 1)[1:] for w in held_out])
    expected = 1 - (sae(x) - x).square().sum() / (x - x.mean(0)).square().sum()
    assert summary.explained_variance == pytest.approx(expected.item(), abs=0.01)
    assert summary.explained_variance > 0.5 and summary.dead_features < 8
    assert (summary.held_out_tokens, summary.tokens) == (len(x), 128 * 64)
    assert (sae.cfg.metadata.prepend_bos, sae.cfg.metadata.context_size) == (True, 512)


def test_train_command_prints_ingest_command_that_runs(tiny_factory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame({"a question": SENTENCES[:15], "reply": SENTENCES[15:30]}).to_csv(
        "texts.csv", index=False
    )
    arguments = ["train", "sae", "texts.csv", "--model", tiny_factory.model(), "--k", "8"]
    arguments += ["--turn", "user=a question", "--turn", "assistant=reply", "--width", "32"]
    output = CliRunner().invoke(main, arguments, catch_exceptions=False).stderr
    assert "held-out tokens" in output and "Dead features" in output
    result = CliRunner().invoke(main, shlex.split(output.partition("Next, run: saedb")[2]))
    assert result.exit_code == 0, result.output
    store = saeml.open("study.saedb")
    assert store.sql("SELECT layer, width FROM saes").fetchall() == [(1, 32)]


def test_ingest_defaults_to_revision_of_training(tiny_factory, tmp_path, monkeypatch):
    model, revisions, load_model = tiny_factory.model(), [], loader.load_model
    first, second = (
        saeml.train(tmp_path / name, SENTENCES[:30], model=model, revision=name, **SMALL)
        for name in ("step1", "step2")
    )

    def record_revision(name, config, device, dtype, revision, *arguments):
        revisions.append(revision)
        return load_model(name, config, device, dtype, revision, *arguments)

    monkeypatch.setattr(loader, "load_model", record_revision)
    other_model = tiny_factory.model("gpt2")
    cases = [{}, {"model": model}, {"revision": "main"}, {"model": other_model}]
    for index, options in enumerate(cases):
        saeml.ingest(tmp_path / str(index), SENTENCES[:1], sae=first, force=True, **options)
    assert revisions == ["step1", "step1", "main", None]
    with pytest.raises(saeml.SaedbError, match=r"different revisions .*step1.*step2"):
        saeml.ingest(tmp_path / "both", SENTENCES[:1], sae=[first, second])


def test_train_same_seed_gives_same_weights_and_reads_infinite_input(tiny_factory, tmp_path):
    def train_weights(name, seed):
        texts = (f"{SENTENCES[n % 100]} {n}" for n in range(10**12))
        model = tiny_factory.model("xlm-roberta")
        summary = saeml.train(tmp_path / name, texts, model=model, seed=seed, **SMALL)
        return (summary.directory / "sae_weights.safetensors").read_bytes()

    assert train_weights("a", 0) == train_weights("b", 0) != train_weights("c", 1)


def test_train_out_of_memory_halves_batch_then_raises(tiny_factory, tmp_path, monkeypatch):
    run, max_batch_tokens = ModelRunner.run, 256

    def run_with_memory_limit(self, *arguments):
        if self.batch_tokens > max_batch_tokens:
            raise torch.OutOfMemoryError
        return run(self, *arguments)

    monkeypatch.setattr(ModelRunner, "run", run_with_memory_limit)
    options = {"model": tiny_factory.model(), **SMALL}
    assert saeml.train(tmp_path / "a", SENTENCES[:30], **options).tokens == 512
    max_batch_tokens = 0
    with pytest.raises(saeml.SaedbError, match="ran out of memory"):
        saeml.train(tmp_path / "b", SENTENCES[:30], **options)


class IdentityExtractor:
    """Uses each token's ID as its hidden state."""

    def __init__(self):
        self.sizes = []

    def extract(self, windows):
        states = torch.tensor(np.concatenate([w.ids[w.rows >= 0] for w in windows]))
        self.sizes.append(len(states))
        return states


@pytest.mark.parametrize(("capacity", "is_cached"), [(1000, True), (100, False)])
def test_buffer_repeats_input_shuffled_within_capacity(monkeypatch, capacity, is_cached):
    monkeypatch.setattr(hidden_states, "BUFFER_BYTES", 4 * capacity)
    corpus, extractor = build_corpus(np.arange(1, 401).reshape(80, 5)), IdentityExtractor()
    buffer = ShuffledBuffer(
        corpus, np.arange(80), hidden_size=1, batch_size=20, step_count=60, seed=0
    )
    batches = torch.stack(list(buffer.iter_batches(extractor)))
    assert Counter(batches.flatten().tolist()) == dict.fromkeys(range(1, 401), 3)
    assert (batches.amax(1) - batches.amin(1)).min() > 200
    assert extractor.sizes == ([400] if is_cached else [100] * 12)


@given(
    st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=20), min_size=1, max_size=30),
    st.integers(1, 5),
    st.integers(1, 30),
)
def test_corpus_split_is_disjoint_and_buffer_yields_every_step(texts, batch_size, capacity):
    corpus = build_corpus([*texts, [4] * 5, [5] * 5])
    windows = corpus.read_windows(np.arange(len(corpus.token_counts)))
    assert [i for w in windows for i in w.ids[w.rows >= 0]][:-10] == [i for t in texts for i in t]
    training, held_out = corpus.split_held_out()
    contents = [window.ids.tobytes() for window in windows]
    held_out_contents = {contents[index] for index in held_out}
    assert training.tolist() == [i for i, c in enumerate(contents) if c not in held_out_contents]
    batch_size = min(batch_size, corpus.token_counts[training].sum())
    hidden_size = hidden_states.BUFFER_BYTES // 4 // capacity
    options = {"hidden_size": hidden_size, "batch_size": batch_size, "step_count": 9, "seed": 0}
    batches = ShuffledBuffer(corpus, training, **options).iter_batches(IdentityExtractor())
    assert list(map(len, batches)) == [batch_size] * 9


def test_fit_with_attention_sinks_matches_fit_without():
    generator = torch.Generator().manual_seed(0)
    clean = 50 + torch.randn(2048, 4, generator=generator) @ torch.randn(4, 16, generator=generator)
    with_sinks = clean.clone()
    with_sinks[::20, 0] += 3000

    def fit(x):
        normalizer = optimization.Normalizer(x)
        sae = optimization.create_sae(normalizer(x), SAEMetadata(), width=32, k=6, seed=0)
        options = {"batch_size": 128, "step_count": 80, "on_progress": lambda _: None}
        optimization.fit_sae(sae, x.split(128) * 5, normalizer, **options)
        reported = optimization.evaluate_sae(sae, x, normalizer).explained_variance
        actual = 1 - (sae(clean) - clean).square().mean() / clean.var(0).mean()
        assert reported == pytest.approx(actual.item(), abs=0.01)
        return reported

    assert fit(with_sinks) > fit(clean) - 0.05 > 0.8


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (
            SENTENCES[:9],
            {"width": None},
            rf"{4 * HIDDEN_SIZE} features needs at least 1,280 .*width=",
        ),
        ([SENTENCES[0]] * 50, {}, "at least 2 different context windows"),
        ([""], {}, "has 0 tokens"),
        ([{"a": "x", "b": "y"}], {}, "no column"),
        (SENTENCES, {"layer": 3}, "last layer, 2"),
        (SENTENCES, {"layer": -1}, "layer= must be at least 0"),
        (SENTENCES, {"k": 33}, "at most the width, 32"),
        (SENTENCES, {"context": 2000}, "at most 1,024"),
        (SENTENCES, {"width": 10**12}, "Pass a smaller width="),
    ],
)
def test_train_invalid_request_raises_before_loading_model(
    tiny_factory, tmp_path, monkeypatch, texts, options, message
):
    monkeypatch.delattr(trainer, "load_on_device")
    with pytest.raises(saeml.SaedbError, match=message):
        saeml.train(tmp_path / "sae", texts, model=tiny_factory.model(), **SMALL | options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["sae", "sae/cfg.json", "sae/cfg.json/new"])
def test_train_into_existing_path_raises_and_keeps_it(tmp_path, path):
    (tmp_path / "sae").mkdir()
    (tmp_path / "sae/cfg.json").write_text("mine")
    with pytest.raises(saeml.SaedbError, match=r"already exists|not a writable directory"):
        saeml.train(tmp_path / path, SENTENCES, model="unused")
    assert (tmp_path / "sae/cfg.json").read_text() == "mine"


@pytest.mark.parametrize(
    ("owner", "method"), [(SAETrainer, "step"), (TopKTrainingSAE, "save_inference_model")]
)
def test_train_interrupted_leaves_no_files(
    tiny_factory, tmp_path, monkeypatch, run_cli, owner, method
):
    original = getattr(owner, method)

    def raise_interrupt(*arguments):
        original(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, method, raise_interrupt)
    (path := tmp_path / "texts.txt").write_text("\n".join(SENTENCES[:30]), "utf-8")
    options = [f"--{name}={value}" for name, value in SMALL.items()]
    arguments = [tmp_path / "sae", path, "--model", tiny_factory.model(), *options]
    assert "No SAE was written" in run_cli("train", *arguments, fails=True)
    assert list(tmp_path.iterdir()) == [path]
