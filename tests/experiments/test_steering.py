import hashlib
import json
import shutil
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from sae_lens import SAE

import saeml
from devices import simulate_gpu
from saeml.experiments.prompt_reader import Prompt
from saeml_ingest.model import loader
from saeml_ingest.model.batching import BatchingMode
from saeml_ingest.model.generation import GenerationRequest, TextGenerator
from saeml_ingest.model.hooks import find_blocks
from saeml_ingest.model.split_bfloat16 import SplitBfloat16Linear
from saeml_schema.format.table_schemas import get_side_table_schema
from saeml_schema.write.writer import open_writer
from tiny_models import HIDDEN_SIZE, SENTENCES

HOOK = "blocks.1.hook_resid_post"
pytestmark = pytest.mark.filterwarnings("ignore:.*name no option", "ignore:No trial was chosen")


def build_prompts(start, stop, language="de"):
    rows = [
        {"id": index, "question": SENTENCES[index], "A": "x", "B": "yy", "answer": "AB"[index % 2]}
        for index in range(start, stop)
    ]
    return saeml.prompts(rows, language=language)


@torch.no_grad()
def generate_reference(model_name, texts, vector=None, chat=False, new_tokens=6, layer=1):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer, outputs = transformers.AutoTokenizer.from_pretrained(model_name), []
    block = find_blocks(loader.get_decoder(model))[layer]
    with (
        nullcontext()
        if vector is None
        else block.register_forward_hook(lambda _, __, out: out + torch.tensor(vector))
    ):
        for text in texts:
            turn = [{"role": "user", "content": text}]
            ids = (
                tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
                if chat
                else tokenizer(text).input_ids
            )
            ids = torch.tensor([ids])
            generated_ids = model.generate(
                ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=new_tokens
            )
            outputs.append(
                tokenizer.decode(generated_ids[0, ids.shape[1] :], skip_special_tokens=True)
            )
    return outputs


@pytest.mark.parametrize(
    "family", ["gpt2", "neox", "llama", "qwen3", "gemma2", "gemma3", "gemma3-multimodal"]
)
def test_generate_batched_matches_unbatched_reference(tiny_factory, family):
    texts = [row["text"] for row in build_prompts(0, 8)] + ["Hi", SENTENCES[1]]
    shift = np.random.default_rng(0).normal(size=HIDDEN_SIZE).astype(np.float32)
    vectors = [3 * shift, None, 0 * shift, -shift]
    generator, actual = TextGenerator(tiny_factory.model(family)), [{} for _ in vectors]
    assert generator.mode is BatchingMode.PREFIX_CACHED
    is_prefill = []
    find_blocks(generator.decoder)[0].mlp.register_forward_hook(
        lambda _, __, out: is_prefill.append(out.shape[1] > 1)
    )
    requests = [GenerationRequest(text, "", lambda _: False) for text in texts]
    batches = list(generator.generate(requests, vectors, HOOK, 6))
    for indices, outputs in batches:
        for outputs_by_index, batch_outputs in zip(actual, outputs, strict=True):
            outputs_by_index.update(zip(indices, batch_outputs, strict=True))
    for vector, outputs in zip(vectors, actual, strict=True):
        assert [outputs[index] for index in range(len(texts))] == generate_reference(
            tiny_factory.model(family), texts, vector
        )
    assert actual[1] == actual[2] != actual[0]
    assert sum(is_prefill) <= len(batches) + len(vectors)  # once per batch, plus the shared prefix


@pytest.mark.parametrize("family", ["gemma2", "gemma3", "llama"])
def test_steer_hidden_states_match_equation_5(tiny_factory, tmp_path, family):
    store = saeml.ingest(
        tmp_path / "store", build_prompts(0, 3, "en"), sae=tiny_factory.sae(family)
    )
    store.steer(
        build_prompts(3, 5),
        out := tmp_path / "choice.json",
        feature=np.array([3, 7]),
        suppress=11,
        alpha=2.5,
    )
    trial, control = (json.loads(out.read_text())[key] for key in ("atf", "control"))
    assert np.linalg.norm(control["direction"]) == pytest.approx(
        np.linalg.norm(trial["direction"]), rel=1e-5
    )
    assert not set(control["features"]) & {3, 7, 11}
    generator, hidden_states = TextGenerator(tiny_factory.model(family)), []
    generator.decoder.layers[2].register_forward_pre_hook(
        lambda _, arguments: hidden_states.append(arguments[0].cpu())
    )
    for vector in (None, np.float32(trial["alpha"]) * np.array(trial["direction"], np.float32)):
        with generator.apply_intervention(HOOK, vector):
            generator.model(torch.tensor([[0, 9, 40, 77]], device=generator.model.device))
    rows = SAE.load_from_disk(tiny_factory.sae(family)).W_dec.detach()
    torch.testing.assert_close(
        hidden_states[1], hidden_states[0] + 2.5 * (rows[3] + rows[7] - rows[11])
    )


@pytest.mark.download
@pytest.mark.exhaustive
def test_eval_real_model_matches_reference_predictions():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    rows = build_prompts(0, 3, "en") + build_prompts(3, 6)
    actual = saeml.eval(rows, model=name, chat=True, new_tokens=8, per_question=True).rows()
    expected = generate_reference(name, [row["text"] for row in rows], chat=True, new_tokens=8)
    assert all(
        full_output.startswith(row["output"])
        for full_output, row in zip(expected, actual, strict=True)
    )
    parser = Prompt("", "A", 2, None, "ZS", "", 1, None, "", "")
    assert [row["prediction"] for row in actual] == [
        parser.parse_prediction(output) for output in expected
    ]
    assert any(row["prediction"] for row in actual)


def test_eval_interrupted_run_resumes_and_saves_outcomes(tiny_factory, tmp_path, monkeypatch):
    rows = build_prompts(20, 24) + build_prompts(20, 22, "en")
    store = saeml.ingest(tmp_path / "store", rows, sae=tiny_factory.sae())
    requested_texts = []

    def generate_with_interrupt(self, requests, *_):
        for index, request in enumerate(requests):
            requested_texts.append(request.text)
            if len(requested_texts) == 3:
                raise KeyboardInterrupt
            yield [index], [["A" if "Frage" in request.text else "no idea"]]

    monkeypatch.setattr(TextGenerator, "generate", generate_with_interrupt)
    with pytest.raises(KeyboardInterrupt):
        saeml.eval(rows, model=tiny_factory.model(), store=store)
    for _ in range(2):
        with pytest.warns(saeml.SaedbWarning, match="2 of 6 outputs name no option.*no idea"):
            de, en = saeml.eval(rows, model=tiny_factory.model(), store=store)
    assert len(requested_texts) == 7  # six prompts, and the interrupted one again
    assert (de["accuracy"], de["no_option"], de["chance"]) == (0.5, 0, 0.5)
    assert (en["accuracy"], en["no_option"]) == (0, 2)
    assert (de["ci_low"], de["ci_high"]) == pytest.approx((0.150, 0.850), abs=1e-3)
    result = store.sql(
        "SELECT count(DISTINCT sentence) FROM outcomes JOIN activations USING (sentence) WHERE "
        "correct"
    )
    assert (len(store.sql("FROM outcomes")), result.fetchall()) == (6, [(2,)])


def test_steer_selects_best_trial_and_rejects_leaked_questions(
    tiny_factory, tmp_path, monkeypatch, run_cli
):
    store = saeml.ingest(tmp_path / "store", build_prompts(0, 4, "en"), sae=tiny_factory.sae())
    validation, test, out = build_prompts(30, 34), build_prompts(40, 43), tmp_path / "choice.json"
    options = {"p": 0.4, "subsets": 3, "alpha": [0, 1, 50]}
    with monkeypatch.context() as patch:
        answers = [row["answer"] for row in validation]
        patch.setattr(
            "saeml.experiments.inference._compute_outputs",
            lambda _, __, options: [
                answers if index == 3 else ["?"] * 4 for index in range(len(options.interventions))
            ],
        )
        trials = store.steer(validation, out, **options).rows()
        assert trials == store.steer(validation, out, **options).rows()
    assert [(row["kind"], row["alpha"], row["accuracy"]) for row in trials[:2]] == [
        ("ATF", 1, 1),
        ("control", 0, 0),
    ]
    assert len(trials) == 18  # three subsets and three controls, at three alphas
    assert set(json.loads(out.read_text())["atf"]["features"]) <= {
        row["feature"] for row in store.tf(p=0.4)
    }

    steered = saeml.eval(
        test, model=tiny_factory.model(), steer=out, control=True, per_question=True
    ).rows()
    baseline = saeml.eval(test, model=tiny_factory.model(), per_question=True).rows()
    assert [row["condition"] for row in steered] == ["ZS+ATF"] * 3 + ["ZS+control"] * 3
    # The control's chosen alpha is 0.
    assert [row["output"] for row in steered[3:]] == [row["output"] for row in baseline]
    with pytest.raises(saeml.SaedbError, match="1 test questions are validation questions too"):
        saeml.eval(build_prompts(33, 36, "en"), model=tiny_factory.model(), steer=out)
    for options in ({"steer": out}, {"store": store}):
        with pytest.raises(saeml.SaedbError, match=r"other weights|different model named llama"):
            saeml.eval(test, model=f"llama={tiny_factory.model('qwen2')}", **options)
    with pytest.raises(saeml.SaedbError, match="for llama, not for gemma2"):
        saeml.eval(test, model=tiny_factory.model("gemma2"), steer=out)


def mock_generation(monkeypatch, reply):
    """Make every model generate `reply(request)`, and bypass the shared output cache."""
    monkeypatch.setattr("saeml.experiments.inference._append_cache", lambda *_: None)
    monkeypatch.setattr("saeml.experiments.inference._read_cache", lambda _: {})
    monkeypatch.setattr(
        TextGenerator,
        "generate",
        lambda _, requests, interventions, *__: [
            (range(len(requests)), [list(map(reply, requests))] * len(interventions))
        ],
    )


def test_generate_linear_attention_supports_early_stopping(tiny_factory, tmp_path):
    config = transformers.Qwen3_5TextConfig(
        vocab_size=400,
        hidden_size=HIDDEN_SIZE,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        initializer_range=0.2,
        layer_types=["linear_attention", "full_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=2,
        pad_token_id=1,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(tiny_factory.model()).save_pretrained(tmp_path)
    texts = SENTENCES[:3]
    requests = [
        GenerationRequest(text, "", lambda _, index=index: index == 1)
        for index, text in enumerate(texts)
    ]
    ((indices, (outputs,)),) = TextGenerator(str(tmp_path)).generate(requests, [None], None, 6)
    actual = dict(zip(indices, outputs, strict=True))
    expected = generate_reference(tmp_path, texts, layer=0)
    assert (actual[0], actual[2]) == (expected[0], expected[2])
    assert len(actual[1]) < len(expected[1])


def test_eval_thinking_is_off_by_default(tiny_factory):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_factory.model())
    tokenizer.chat_template += "{{ '<think></think>' if enable_thinking is false else '<think>' }}"
    options = {"model": tiny_factory.model(), "tokenizer": tokenizer, "chat": True, "new_tokens": 2}
    off, on = (
        saeml.eval(build_prompts(0, 1), thinking=thinking, per_question=True, **options).rows()[0]
        for thinking in (False, True)
    )
    assert not off["output"].startswith("<think>") and on["output"].startswith("<think>")
    assert (off["condition"], on["condition"], on["prediction"]) == ("ZS", "ZS+thinking", None)


def test_eval_default_output_limit_counts_characters(tiny_factory, monkeypatch):
    # Each token is one byte, so the option letter comes after 38 tokens.
    generator, reply = TextGenerator(tiny_factory.model()), "الإجابة الصحيحة هي B."
    monkeypatch.setattr(TextGenerator, "mode", generator.mode)  # a probe would consume `ids`
    backend = generator.tokenizer.backend
    ids = iter([*backend.encode(reply, add_special_tokens=False), backend.eos_token_id])
    generator.model.lm_head.register_forward_hook(
        lambda _, __, out: out.index_fill(-1, torch.tensor(next(ids), device=out.device), 1e4)
    )
    (row,) = saeml.eval(build_prompts(50, 51, "ar"), model=generator.model, per_question=True)
    assert (row["output"], row["prediction"]) == (reply, "B")


def test_eval_distinct_steerings_save_distinct_conditions(tiny_factory, tmp_path, monkeypatch):
    mock_generation(monkeypatch, lambda _: "A")
    store = saeml.ingest(tmp_path / "store", build_prompts(0, 3, "en"), sae=tiny_factory.sae())
    for options in ({"feature": 3}, {"feature": 3, "alpha": 2}, {"suppress": 7}, {"suppress": 7}):
        store.steer(build_prompts(3, 5), out := tmp_path / "s.json", **{"alpha": 1} | options)
        saeml.eval(
            build_prompts(5, 7), model=tiny_factory.model(), steer=out, control=True, store=store
        )
    saeml.eval(build_prompts(5, 7), model=tiny_factory.model(), name="mine", store=store)
    counts = store.sql("SELECT condition, count(*) FROM outcomes GROUP BY ALL").fetchall()
    assert dict(counts) == {"ZS+amplify 3": 4, "ZS+suppress 7": 2, "ZS+control": 6, "mine": 2}


def test_steer_unparsed_outputs_choose_no_trial(tiny_factory, tmp_path, monkeypatch):
    mock_generation(monkeypatch, lambda _: "Hm")
    rows = build_prompts(0, 3, "en")
    reminder_rows = saeml.prompts(
        [{"question": "Why?", "A": "x", "B": "y", "answer": "A"}], language="en", reminder=True
    )
    store = saeml.ingest(tmp_path / "store", rows + reminder_rows, sae=tiny_factory.sae())
    with pytest.warns(saeml.SaedbWarning, match="No trial was chosen.*no output names an option"):
        trials = store.steer(
            build_prompts(3, 5),
            out := tmp_path / "s.json",
            p=0.4,
            alpha=1,
            subsets=99,
            max_features=1,
        ).df()
    assert not trials["chosen"].any() and json.loads(out.read_text())["atf"]["alpha"] == 0
    # The candidates are the report's TF features, which exclude the prompts with a reminder.
    candidates = set(trials.loc[trials["kind"] == "ATF", "features"].map(int))
    assert candidates == set(store.tf(p=0.4, where="condition = 'ZS'").df()["feature"])
    assert candidates != set(store.tf(p=0.4).df()["feature"])


def test_eval_designs_are_pooled_only_with_by(tiny_factory, monkeypatch):
    mock_generation(monkeypatch, lambda request: "A" if "please" in request.text else "B")
    questions = [{"question": text, "A": "x", "B": "y", "answer": "A"} for text in SENTENCES[:4]]
    rows = saeml.prompts(questions, language="en", wording=["short", "polite"])
    per_wording = saeml.eval(rows, model=tiny_factory.model()).df()
    assert per_wording[["wording", "accuracy"]].to_numpy().tolist() == [["short", 0], ["polite", 1]]
    (pooled,) = saeml.eval(rows, model=tiny_factory.model(), by="language")
    assert (pooled["language"], pooled["questions"]) == ("en", 8)
    assert pooled["ci_low"] == pytest.approx(0.150, abs=1e-3)  # of four questions, not eight


def test_log_probs_split_bfloat16_matches_float32(tiny_factory, tmp_path, monkeypatch):
    model_directory = shutil.copytree(tiny_factory.model(), tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.bfloat16)
    (model_directory / "model.safetensors").unlink()
    model.save_pretrained(model_directory)
    requests = [GenerationRequest(row["text"], "", bool) for row in build_prompts(0, 2)]

    def compute_log_probs():
        generator = TextGenerator(str(model_directory), device="cpu")
        ((_, actual),) = generator.compute_log_probs(
            requests, [np.ones(HIDDEN_SIZE, np.float32)], HOOK, "AB"
        )
        return actual, any(
            isinstance(module, SplitBfloat16Linear) for module in generator.model.modules()
        )

    expected, _ = compute_log_probs()
    simulate_gpu(monkeypatch)
    actual, is_split = compute_log_probs()
    assert is_split
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_eval_rerun_replaces_legacy_outcome(tiny_factory, tmp_path, monkeypatch):
    mock_generation(monkeypatch, lambda _: "A")
    (row,), store = build_prompts(0, 1), saeml.create(tmp_path / "store")
    legacy_row = {"model": "llama", "chat": False, "condition": "ZS", "prediction": "B"}
    legacy_row["text_md5"] = hashlib.md5(row["text"].encode()).hexdigest()
    with open_writer(store.path) as writer:
        writer.upsert_rows(
            "outcomes", pa.Table.from_pylist([legacy_row], get_side_table_schema("outcomes"))
        )
    saeml.eval([row], model=tiny_factory.model(), store=store)
    assert store.sql("SELECT prediction, scoring FROM outcomes").fetchall() == [("A", "generate")]


def test_log_probs_ignore_caller_autocast(tiny_factory):
    generator = TextGenerator(tiny_factory.model(), device="cpu")
    requests = [GenerationRequest(SENTENCES[0], "", bool)]
    expected = list(generator.compute_log_probs(requests, [None], None, "AB"))
    with torch.autocast("cpu"):
        assert list(generator.compute_log_probs(requests, [None], None, "AB")) == expected
