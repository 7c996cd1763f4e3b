"""Compares `steer` and `eval --ablate` with a naive loop over questions and settings."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from sae_lens import SAE

import saeml
from harness import print_header, print_row, time_call
from saeml.experiments.prompt_reader import read_prompts
from workloads import SMOL, create_calibrated_sae, load_tokenizer

_QUESTION_COUNT = 24
_LAYER = 14


def benchmark_interventions(options):
    prompts = saeml.prompts(options.questions, language="en", limit=_QUESTION_COUNT)
    sae_path = create_calibrated_sae(SMOL, _LAYER, "jumprelu", 16_384, options)
    _measure_steering(prompts, sae_path)
    _measure_ablation(prompts, sae_path)


def _load_model():
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)


def _ingest_prompts(directory, prompts, sae_path):
    path = Path(directory, "store")
    return saeml.ingest(path, prompts, sae=sae_path, chat=True, force=True, progress=False)


def _tokenize_chat(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def _measure_steering(prompts, sae_path):
    model, tokenizer = _load_model(), load_tokenizer(SMOL)
    with tempfile.TemporaryDirectory() as directory:
        store = _ingest_prompts(directory, prompts, sae_path)
        arguments = {
            "model": model,
            "sae_from": sae_path,
            "subsets": 2,
            "alpha": [100, 1000],
            "new_tokens": 8,
            "progress": False,
        }
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=directory):  # an empty generation cache
            path = Path(directory, "steering.json")
            seconds, trials = time_call(lambda: store.steer(prompts, path, **arguments).rows())
    seconds_per_answer = seconds / (len(prompts) * (len(trials) + 1))  # plus the unsteered run

    trial = next(trial for trial in trials if trial["kind"] == "ATF")
    features = list(map(int, trial["features"].split()))
    vector = trial["alpha"] * SAE.load_from_disk(sae_path).W_dec.detach()[features].sum(0)
    model.model.layers[_LAYER].register_forward_hook(lambda _, __, output: output + vector)

    def is_correct(prompt):
        inputs = _tokenize_chat(tokenizer, prompt.text)
        ids = model.generate(**inputs, do_sample=False, max_new_tokens=8)
        output = tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)
        return prompt.parse_prediction(output) == prompt.answer

    seconds, accuracy = time_call(lambda: np.mean(list(map(is_correct, read_prompts([prompts])))))
    assert accuracy == trial["accuracy"]
    print_header("Tuning ATF on SmolLM2", "ms a question and setting", "Against generate")
    print_row(
        f"{len(prompts)} questions, {len(trials) + 1} settings",
        f"{1000 * seconds_per_answer:.0f}",
        f"{seconds / len(prompts) / seconds_per_answer:.1f}×",
    )


def _measure_ablation(prompts, sae_path):
    """The baseline ablates only the feature set, since each control set would take as long."""
    model = _load_model()
    with tempfile.TemporaryDirectory() as directory:
        store = _ingest_prompts(directory, prompts, sae_path)
        features = [row["feature"] for row in store.features(limit=60)][50:]
        store.save_set("targets", features)
        arguments = {"model": model, "store": store, "ablate": "targets", "sae_from": sae_path}
        with mock.patch.dict(os.environ, XDG_CACHE_HOME=directory):
            seconds, rows = time_call(
                lambda: saeml.eval(prompts, progress=False, **arguments).rows()
            )
    run_count = rows[1]["controls"] + 2  # the controls, the feature set and the unmodified model
    seconds_per_answer = seconds / (len(prompts) * run_count)

    sae, tokenizer = SAE.load_from_disk(sae_path), load_tokenizer(SMOL)

    def subtract_features(_module, _inputs, output):  # except at position 0, which is BOS
        output[:, 1:] -= sae.encode(output[:, 1:])[..., features] @ sae.W_dec[features]

    model.model.layers[_LAYER].register_forward_hook(subtract_features)

    @torch.inference_mode()
    def compute_log_probability(prompt):
        logits = model(**_tokenize_chat(tokenizer, prompt["text"]), logits_to_keep=1).logits[0, -1]
        answer_ids = [tokenizer.encode(prefix + prompt["answer"])[0] for prefix in ("", " ")]
        return float(logits.log_softmax(-1)[answer_ids].logsumexp(0))

    seconds, mean = time_call(lambda: np.mean(list(map(compute_log_probability, prompts))))
    assert abs(mean - rows[1]["log_probability"]) < 1e-2
    print_header("Ablating on SmolLM2", "ms a question and set", "Against a plain loop")
    print_row(
        f"{len(prompts)} questions, {rows[1]['controls']} controls, layer {_LAYER} of 30",
        f"{1000 * seconds_per_answer:.0f}",
        f"{seconds / len(prompts) / seconds_per_answer:.1f}×",
    )
