"""The probe that selects a batching mode, the fallbacks, and out-of-memory errors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import saeml
from devices import assert_same_rows
from saeml_ingest.model import batching
from saeml_ingest.model.batching import BatchingMode
from saeml_ingest.model.generation import GenerationRequest, TextGenerator
from saeml_ingest.model.hooks import resolve_hook_point
from saeml_ingest.model.runner import ModelRunner
from tiny_configs import create_causal_model
from tiny_models import HIDDEN_SIZE, SENTENCES

HOOK = "blocks.1.hook_resid_post"
TEXTS = [f"{SENTENCES[0]} {SENTENCES[3]} {text}" for text in SENTENCES[:8]]
VECTOR = 5 * np.random.default_rng(0).normal(size=HIDDEN_SIZE).astype(np.float32)
MPS_MESSAGE = "MPS backend out of memory (MPS allocated: 17.90 GiB, max allowed: 18.13 GiB)."


def load_model(tiny_factory, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_factory.model(), dtype=dtype)


def drop_arguments(module, *names):
    """Make `module` ignore keyword arguments, as transformers does after it renames one."""
    module.register_forward_pre_hook(
        lambda _, args, kwargs: (args, {key: kwargs[key] for key in kwargs if key not in names}),
        with_kwargs=True,
    )


def generate_all(generator, segment=None):
    spans = [("tail", 20, 100)]
    requests = [GenerationRequest(text, "", lambda _: False, spans) for text in TEXTS[:4]]
    batches = generator.generate(requests, [None, VECTOR], HOOK, 3, segment)
    return sorted(
        row for indices, outputs in batches for row in zip(indices, *outputs, strict=True)
    )


def test_ingest_ignored_kv_cache_warns_and_matches(tiny_factory, tmp_path):
    model, options = load_model(tiny_factory), {"sae": tiny_factory.sae()}
    expected = saeml.ingest(tmp_path / "a", TEXTS, **options)
    drop_arguments(model.model, "cache", "past_key_values")
    with pytest.warns(saeml.SaedbWarning, match=r"prefix caching \(relative error.*padded batches"):
        assert_same_rows(saeml.ingest(tmp_path / "b", TEXTS, model=model, **options), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_probe_detects_ignored_kv_cache_but_not_rounding(tiny_factory, dtype):
    model = load_model(tiny_factory, dtype)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits - 100)  # as in GPT-2
    points = [resolve_hook_point(model.model, HOOK)]
    assert ModelRunner(model.model, points, 2).mode is BatchingMode.PREFIX_CACHED
    assert TextGenerator(model).mode is BatchingMode.PREFIX_CACHED
    drop_arguments(model.model, "cache", "past_key_values")
    with pytest.warns(saeml.SaedbWarning, match="does not reproduce"):
        assert ModelRunner(model.model, points, 2).mode is BatchingMode.PADDED
        assert TextGenerator(model).mode is BatchingMode.UNBATCHED


def test_probe_model_that_amplifies_rounding_keeps_prefix_caching(tiny_factory):
    decoder = load_model(tiny_factory).model

    def select_mode(error_scale):
        """Every output has a relative error of 1%, for a change of one epsilon in the input."""

        def run_probe(mode):
            ids = torch.arange(8)
            ratios = decoder.embed_tokens(ids) / decoder.embed_tokens.weight[ids]
            rounding_errors = (ratios - 1) / torch.finfo(torch.float32).eps
            mode_error = 0 if mode is BatchingMode.UNBATCHED else error_scale
            return [1 + 0.01 * (rounding_errors.detach() + mode_error)]

        return batching.select_batching_mode(decoder, run_probe)

    assert select_mode(2) is BatchingMode.PREFIX_CACHED
    with pytest.warns(saeml.SaedbWarning, match="relative error 0.05"):
        assert select_mode(5) is BatchingMode.UNBATCHED


@pytest.mark.download
def test_probe_pythia_in_bfloat16_keeps_prefix_caching():
    decoder = transformers.AutoModel.from_pretrained(
        "EleutherAI/pythia-70m-deduped", dtype=torch.bfloat16
    )
    points = [resolve_hook_point(decoder, "blocks.5.attn.hook_z")]
    assert ModelRunner(decoder, points, 6).mode is BatchingMode.PREFIX_CACHED
    drop_arguments(decoder, "cache", "past_key_values")
    with pytest.warns(saeml.SaedbWarning, match="does not reproduce"):
        assert ModelRunner(decoder, points, 6).mode is BatchingMode.PADDED


@pytest.mark.parametrize("segment", [None, "tail"])
def test_generate_ignored_attention_mask_runs_unbatched_and_matches(tiny_factory, segment):
    model = load_model(tiny_factory)
    expected = generate_all(TextGenerator(model), segment)
    assert any(baseline != steered for _, baseline, steered in expected)
    drop_arguments(model.model, "attention_mask")
    with pytest.warns(saeml.SaedbWarning, match="one sequence at a time"):
        assert generate_all(TextGenerator(model), segment) == expected


def test_generate_out_of_memory_halves_batch(tiny_factory):
    generator = TextGenerator(load_model(tiny_factory))
    expected, max_rows = generate_all(generator), 2

    def limit_memory(_, args):
        if len(args[0]) > max_rows:
            raise RuntimeError(MPS_MESSAGE)

    generator.decoder.embed_tokens.register_forward_pre_hook(limit_memory)
    assert generate_all(generator) == expected
    max_rows = 0
    with pytest.raises(saeml.SaedbError, match="ran out of memory on prompts of up to"):
        generate_all(generator)


def test_intervention_on_gemma3n_changes_only_active_stream(tiny_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_factory.model())
    generator, inputs = TextGenerator(create_causal_model("gemma3n_text"), tokenizer), []
    generator.decoder.layers[2].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    for vector in (None, VECTOR):
        with generator.apply_intervention(HOOK, vector):
            generator.model(torch.tensor([[0, 9, 40]]))
    torch.testing.assert_close(inputs[1][0], inputs[0][0] + torch.from_numpy(VECTOR))
    assert inputs[1][1:].equal(inputs[0][1:])


@pytest.mark.parametrize(
    ("model_type", "hook", "message"),
    [
        ("gemma3_text", "layers.1.self_attn.q_norm", r"has shape \[1, 4, 16, 8\]"),
        ("llama", "layers", "never calls the hooked ModuleList"),
    ],
)
def test_runner_unusable_hook_raises(model_type, hook, message):
    decoder = create_causal_model(model_type).base_model
    with pytest.raises(saeml.SaedbError, match=message):
        ModelRunner(decoder, [resolve_hook_point(decoder, hook)], None)


@given(
    st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), max_size=12),
    st.sampled_from(BatchingMode),
    st.integers(0, 13),
)
def test_plan_groups_partitions_sequences_and_isolates_long_ones(sequences, mode, max_length):
    arrays = list(map(np.array, sequences))
    groups = batching.plan_groups(arrays, mode, batch_tokens=1, max_length=max_length)
    assert sorted(index for _, indices in groups for index in indices) == list(range(len(arrays)))
    for prefix_length, indices in groups:
        assert len({tuple(sequences[index][:prefix_length]) for index in indices}) == 1
        assert mode is BatchingMode.PREFIX_CACHED or not prefix_length
        if mode is BatchingMode.UNBATCHED or any(len(arrays[i]) > max_length for i in indices):
            assert (prefix_length, len(indices)) == (0, 1)
