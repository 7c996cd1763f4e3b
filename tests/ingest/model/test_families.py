"""Compares each causal model type of transformers with its complete, unbatched model.

A type passes if it matches, is an expected failure if saedb refuses it with a reason, and is
skipped if transformers cannot build or run it at a tiny size. `-rxs` lists the reasons.
"""

import itertools
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from saeml import SaedbError
from saeml_ingest.model import hooks, loader
from saeml_ingest.model.batch_planner import TokenAffixes, split_into_windows
from saeml_ingest.model.batching import BatchingMode
from saeml_ingest.model.devices import load_on_device
from saeml_ingest.model.generation import GenerationRequest, TextGenerator
from saeml_ingest.model.runner import ModelRunner
from saeml_ingest.model.truncation import TRUNCATABLE_MODEL_TYPES
from saeml_schema.errors import format_error
from tiny_configs import create_causal_model
from tiny_models import SENTENCES

pytestmark = pytest.mark.filterwarnings("ignore:.*does not reproduce its unbatched outputs")

SAMPLE = ["llama", "gemma3n_text", "gemma4_text", "minicpm3", "rwkv", "stablelm"]
_LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
# Name: (model type, config overrides).
VARIANTS = {
    "gemma4-dense": (
        "gemma4_text",
        {
            "hidden_size_per_layer_input": 0,
            "num_kv_shared_layers": 0,
            "use_bidirectional_attention": "vision",
        },
    ),
    "bert-generation-encoder": ("bert-generation", {"is_decoder": False}),
    "llama-bidirectional": ("llama", {"is_causal": False}),
    # The switch is within the lengths of the windows, and of the prompts with their answers.
    "phi3-longrope": (
        "phi3",
        {"rope_parameters": _LONG_ROPE, "original_max_position_embeddings": 24},
    ),
    "stablelm-parallel": ("stablelm", {"use_parallel_residual": True}),
}
FAMILIES = [
    pytest.param(name, marks=() if name in SAMPLE or name in VARIANTS else pytest.mark.exhaustive)
    for name in [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VARIANTS]
]
HIDDEN_STATE_INDICES = {
    "blocks.0.hook_resid_post": 1,
    "blocks.2.hook_resid_pre": 2,
    "blocks.2.hook_resid_post": 3,
}
_RNG = np.random.default_rng(0)
_PREFIX = _RNG.integers(4, 400, 12)
SEQUENCES = [np.r_[_PREFIX, _RNG.integers(4, 400, length)] for length in (1, 3, 8, 9, 14, 20)]


class Family(NamedTuple):
    name: str
    directory: str
    model: transformers.PreTrainedModel
    hidden_states: list[tuple[torch.Tensor, ...]]  # per sequence


@torch.no_grad()
def run_unbatched(model, ids):
    ids = torch.tensor(np.array([ids]))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    return model(**inputs, output_hidden_states=True, use_cache=False)


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    model_type, overrides = VARIANTS.get(request.param, (request.param, {}))
    directory = tmp_path_factory.mktemp("family")
    try:
        model = create_causal_model(model_type, **overrides)
        hidden_states = [run_unbatched(model, ids).hidden_states for ids in SEQUENCES]
        model.save_pretrained(directory)
    except Exception as error:
        if is_required(request.param):
            raise
        pytest.skip(f"{model_type} is not constructible at a tiny size: {format_error(error)}")
    return Family(request.param, str(directory), model, hidden_states)


def is_required(name):
    return name in SAMPLE or name in VARIANTS or name in TRUNCATABLE_MODEL_TYPES


@contextmanager
def allow_refusal(family):
    try:
        yield
    except SaedbError as error:
        if is_required(family.name):
            raise
        pytest.xfail(str(error))


def assert_expected_mode(mode, config, record_property):
    """A fallback gives correct results, so it would hide a broken prefix cache."""
    record_property("mode", mode.name)
    is_known_decoder = config.model_type in hooks.DECODER_HOOK_PATHS and loader.is_causal(config)
    assert (mode is BatchingMode.PREFIX_CACHED) == is_known_decoder


def get_reference_state(family, sequence_index, state_index):
    states = family.hidden_states[sequence_index]
    # In some releases, these types do not record the embeddings, so their entries start later.
    if family.name in ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"):
        embeddings = family.model.get_input_embeddings().weight[SEQUENCES[sequence_index]]
        state_index -= not states[0][0].equal(embeddings)
    state = states[state_index]
    return state[0, 0] if family.name.startswith("gemma3n") else state[0]


def test_hidden_states_match_complete_model(family, record_property):
    with allow_refusal(family):
        config = loader.load_config(family.directory)
        decoder = loader.get_decoder(load_on_device(family.directory, config, "cpu", layer_count=3))
        points = [hooks.resolve_hook_point(decoder, hook) for hook in HIDDEN_STATE_INDICES]
        runner = ModelRunner(decoder, points, 3)
    assert_expected_mode(runner.mode, decoder.config, record_property)
    runner.batch_tokens = 256  # small enough for the common prefix to be cached
    ids, lengths = np.concatenate(SEQUENCES), np.array(list(map(len, SEQUENCES)))
    windows = split_into_windows(ids, lengths, TokenAffixes((), ()), 64)
    batches = list(runner.run(windows, set(points)))
    for point, state_index in zip(points, HIDDEN_STATE_INDICES.values(), strict=True):
        expected = torch.cat(
            [get_reference_state(family, index, state_index) for index in range(len(SEQUENCES))]
        )
        actual = torch.full_like(expected, torch.nan)
        for batch in batches:
            actual[batch.rows] = batch.values[point][batch.token_mask]
        assert (actual - expected).flatten(1).norm(dim=1).max() < 1e-4 * expected.norm(dim=-1).max()

    # Statistics treat a common prefix as one observation if the model is causal.
    first, last = (get_reference_state(family, index, 3)[: len(_PREFIX)] for index in (0, 3))
    assert loader.is_causal(decoder.config) == bool((first - last).norm() < 1e-4 * first.norm())


def create_request(text, token_count):
    steps = itertools.count(1)
    return GenerationRequest(text, "", lambda _: next(steps) == token_count)


def test_generate_matches_complete_model(family, tiny_factory, record_property):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_factory.model())
    text_ids = tokenizer(" ".join(SENTENCES[:3]), add_special_tokens=False).input_ids
    texts = [tokenizer.decode(text_ids[:length]) for length in (3, 12, 22, 28)]
    token_counts = [3, 2, 4, 2]  # so that rows leave the batch at different steps
    expected = []
    for text, token_count in zip(texts, token_counts, strict=True):
        ids = tokenizer(text).input_ids
        for _ in range(token_count):
            ids.append(int(run_unbatched(family.model, ids).logits[0, -1].argmax()))
        expected.append(tokenizer.decode(ids[-token_count:], skip_special_tokens=True))
    requests = list(map(create_request, texts, token_counts))
    actual = [None] * len(texts)
    if family.name in ("bert-generation-encoder", "llama-bidirectional"):
        with pytest.raises(SaedbError, match="is an encoder"):
            TextGenerator(family.directory, tokenizer)
        return
    with allow_refusal(family):
        generator = TextGenerator(family.directory, tokenizer, device="cpu")
        generator._eos_ids = set()
        for indices, (outputs,) in generator.generate(requests, [None], None, 4):
            for index, output in zip(indices, outputs, strict=True):
                actual[index] = output
    assert actual == expected
    assert_expected_mode(generator.mode, generator.decoder.config, record_property)
