from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sae_lens import SAE

import saeml
from saeml.experiments.ablation import FeatureEdit, sample_control_sets
from saeml.experiments.prompt_reader import read_prompts
from saeml.experiments.sentence_filters import build_zero_shot_filter
from saeml_ingest.model import loader
from saeml_ingest.model.generation import TextGenerator
from saeml_ingest.model.hooks import find_blocks
from tiny_models import SENTENCES, create_random_sae, read_dense_activations

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")


def build_prompts(start=0, stop=6, **options):
    rows = [
        {
            "question": SENTENCES[index],
            "A": "x",
            "B": "yy",
            "C": "z",
            "answer": "ABC"[index % 3],
            "half": index % 2,
        }
        for index in range(start, stop)
    ]
    return saeml.prompts(rows, language="en", **options)


def ingest_with_feature_set(path, rows, sae, set_size=3, **options):
    store = saeml.ingest(path / "store", rows, sae=sae, **options)
    features = [row["feature"] for row in store.features(segment="instruction", limit=set_size)]
    store.save_set("s", features)
    return store, features


@torch.no_grad()
def iter_reference_scores(store, model_name, sae, rows, features, target, segment, layer=1):
    """Yield (prediction, log-probability, KL) per prompt, from an unbatched reference hook."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        model_name, dtype=torch.float32, attn_implementation="eager"
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    block = find_blocks(loader.get_decoder(model))[layer]
    for sentence_id, row in enumerate(rows):
        tokens = store.sql(f"FROM tokens WHERE sentence = {sentence_id} ORDER BY position").df()
        ids = torch.tensor(tokens["token_id"].tolist())[None]
        token_mask = torch.tensor(
            (tokens["segment"] == segment).tolist() if segment else [True] * len(tokens)
        )
        token_mask[0] &= bool(ids[0, 0] != tokenizer.bos_token_id)

        def apply_edit(_, __, hidden, token_mask=token_mask):
            values = sae.encode(hidden)
            clamped_values = values.clone()
            clamped_values[..., features] = target
            return hidden + token_mask[:, None] * (sae.decode(clamped_values) - sae.decode(values))

        baseline = model(ids).logits[0, -1].double().log_softmax(-1)
        with block.register_forward_hook(apply_edit):
            log_probs = model(ids).logits[0, -1].double().log_softmax(-1)
        letter_ids = [
            [tokenizer.encode(form, add_special_tokens=False) for form in (letter, f" {letter}")]
            for letter in "ABC"
        ]
        letter_log_probs = np.array(
            [
                log_probs[[token_ids[0] for token_ids in forms if len(token_ids) == 1]].logsumexp(0)
                for forms in letter_ids
            ]
        )
        kl = float((baseline.exp() * (baseline - log_probs)).sum())
        yield "ABC"[letter_log_probs.argmax()], letter_log_probs["ABC".index(row["answer"])], kl


def assert_matches_reference(store, model_name, sae, rows, features, target, segment, layer=1):
    edit_options = {"clamp": f"s={target}"} if target else {"ablate": "s"}
    outcomes = saeml.eval(
        rows,
        model=model_name,
        store=store,
        at=segment,
        controls=2,
        per_question=True,
        **edit_options,
    ).df()
    assert len(outcomes) == 4 * len(rows)  # the baseline, the edit and two controls
    for _, group in outcomes.groupby("intervention", sort=False, dropna=False):
        text = group["intervention"].iloc[0]
        edited_features = (
            [] if pd.isna(text) else list(map(int, text.split("(")[1].split(")")[0].split()))
        )
        assert "control" in str(text) or edited_features in ([], sorted(features))
        scores = iter_reference_scores(
            store, model_name, sae, rows, edited_features, target, segment, layer
        )
        letters, log_probabilities, kls = zip(*scores, strict=True)
        assert tuple(group["prediction"]) == letters
        np.testing.assert_allclose(group["log_probability"], log_probabilities, atol=2e-4)
        np.testing.assert_allclose(group["kl"], kls, rtol=1e-2, atol=1e-7)
        assert edited_features != sorted(features) or min(kls) > 0


@pytest.mark.parametrize(
    ("family", "target", "segment"),
    [
        ("gemma2", 0, None),
        ("gemma3", 30, "heading"),
        ("llama", 0, "instruction"),
        ("llama", 9, None),
    ],
)
def test_eval_edits_and_controls_match_reference(tiny_factory, tmp_path, family, target, segment):
    rows = build_prompts(0, 3, instruction_position=["before", "after"])
    layer = 0  # the tiny Gemmas' last layer has a 6-token window that covers no segment
    store, features = ingest_with_feature_set(
        tmp_path, rows, tiny_factory.sae(family, layer), chat=True
    )
    sae = SAE.load_from_disk(tiny_factory.sae(family, layer))
    assert_matches_reference(
        store, tiny_factory.model(family), sae, rows, features, target, segment, layer
    )


@pytest.mark.download
@pytest.mark.exhaustive
def test_eval_edits_on_real_model_match_reference(tmp_path):
    metadata = {"hook_name": "blocks.14.hook_resid_post", "model_name": REAL_MODEL}
    sae = create_random_sae(
        "TopKSAE", 576, k=8, metadata=metadata, rescale_acts_by_decoder_norm=True
    )
    sae.save_model(tmp_path / "sae")
    store, features = ingest_with_feature_set(
        tmp_path, rows := build_prompts(0, 2), tmp_path / "sae", chat=True, force=True
    )
    assert_matches_reference(store, REAL_MODEL, sae, rows, features, 0, "instruction", 14)
    assert_matches_reference(store, REAL_MODEL, sae, rows, features, 60, None, 14)


@pytest.mark.parametrize("bos", [True, False])
def test_ablate_removes_stored_activations(tiny_factory, tmp_path, monkeypatch, bos):
    """One value of `bos` overrides the tokenizer's default."""
    store, features = ingest_with_feature_set(
        tmp_path, rows := build_prompts(0, 1), tiny_factory.sae(), set_size=20, bos=bos
    )
    deltas, compute_delta = [], FeatureEdit.__call__

    def record_delta(edit, hidden):
        deltas.append(compute_delta(edit, hidden))
        return deltas[-1]

    monkeypatch.setattr(FeatureEdit, "__call__", record_delta)
    saeml.eval(rows, model=tiny_factory.model(), store=store, ablate="s", controls=0)
    decoder = SAE.load_from_disk(tiny_factory.sae()).W_dec.detach().numpy()
    expected = -np.asarray(read_dense_activations(store, 0))[:, features] @ decoder[features]
    # BOS has no stored activations. The reference tests check that it is not edited.
    np.testing.assert_allclose(
        torch.cat(deltas, 1)[0, int(bos) :].cpu(), expected[int(bos) :], atol=2e-3
    )

    # Unmodified and steered runs share the baseline outcomes, so they must use the same BOS.
    def score_baseline(**options):
        outcomes = saeml.eval(rows, model=tiny_factory.model(), score="likelihood", **options)
        return outcomes.df()["log_probability"][0]

    stored_score = store.sql("FROM outcomes WHERE intervention IS NULL").df()["log_probability"][0]
    store.steer(
        build_prompts(5, 6), tmp_path / "s.json", feature=features[0], alpha=0, new_tokens=1
    )
    assert score_baseline(store=store) == score_baseline(steer=tmp_path / "s.json") == stored_score


def test_ablate_windowed_prompts_warns(tiny_factory, tmp_path):
    store, _ = ingest_with_feature_set(
        tmp_path, rows := build_prompts(0, 1), tiny_factory.sae(), context=16
    )
    with pytest.warns(saeml.SaedbWarning, match="1 of 1 prompts are longer than the 16 tokens"):
        saeml.eval(rows, model=tiny_factory.model(), store=store, ablate="s", controls=0)


def test_ablate_unwindowed_prompts_does_not_warn(tiny_factory, tmp_path, recwarn):
    store, _ = ingest_with_feature_set(
        tmp_path, rows := build_prompts(0, 1), tiny_factory.sae(context=16)
    )
    saeml.eval(rows, model=tiny_factory.model(), store=store, ablate="s", controls=0)
    assert not any("are longer than" in str(warning.message) for warning in recwarn)


@pytest.fixture(scope="module")
def store(tiny_factory, tmp_path_factory):
    return ingest_with_feature_set(
        tmp_path_factory.mktemp("sets"), build_prompts(), tiny_factory.sae()
    )[0]


def test_ablate_p_values_count_controls_with_larger_effect(tiny_factory, store):
    rows = build_prompts(10, 16)
    options = {"model": tiny_factory.model(), "store": store, "ablate": "s"}
    table = saeml.eval(rows, by="half", controls=9, **options).df()
    assert table["condition"].tolist() == ["ZS", "ZS+ablate s", "ZS+control"] * 2
    assert table["half"].tolist() == [0] * 3 + [1] * 3 and set(table["questions"]) == {3}
    outcomes = saeml.eval(rows, by="half", controls=9, per_question=True, **options).df()
    outcomes = outcomes[outcomes["half"] == 0].fillna({"intervention": ""})
    means = outcomes.groupby("intervention", sort=False)[
        ["correct", "log_probability", "kl"]
    ].mean()
    change = (means - means.iloc[0]).to_numpy()
    p = (1 + (abs(change[2:]) >= abs(change[1]) - 1e-12).sum(0)) / 10
    names = ["accuracy_change", "log_probability_change", "kl"]
    assert table.loc[1, [*names, "p_accuracy", "p", "p_kl"]].tolist() == pytest.approx(
        [*change[1], *p]
    )
    assert table.loc[2, names].tolist() == pytest.approx(change[2:].mean(0))


@pytest.mark.parametrize("options", [{}, {"ablate": "s", "controls": 2}])
def test_eval_both_scorings_equals_separate_runs(tiny_factory, store, options):
    def run_eval(score, **overrides):
        arguments = (
            {"model": tiny_factory.model(), "store": store, "new_tokens": 2} | options | overrides
        )
        return saeml.eval(build_prompts(10, 14), score=score, **arguments).df()

    both, predictions = run_eval("both"), []
    for score in ("generate", "likelihood"):
        expected, actual = run_eval(score), both[both["scoring"] == score].reset_index()
        pd.testing.assert_frame_equal(actual[expected.columns], expected, check_dtype=False)
        predictions.append(run_eval(score, per_question=True)["prediction"][:4].fillna(""))
    assert both["disagree"][0] == (predictions[0] != predictions[1]).sum() > 0


def test_ablate_controls_reuse_layers_below_hook(tiny_factory, store, monkeypatch):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_factory.model())
    monkeypatch.setattr(TextGenerator, "mode", TextGenerator(model).mode)  # not counting the probe
    call_counts = Counter()
    for layer, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *_, layer=layer: call_counts.update([layer]))
    saeml.eval(build_prompts(20, 26), model=model, store=store, ablate="s", controls=5)
    # Seven variants run above the hook: the baseline, the ablation and five controls.
    assert call_counts[2] == 7 * call_counts[1] == 7 * call_counts[0] > 0


def test_clamp_generation_matches_transformers_generate(tiny_factory, store):
    rows, sae = build_prompts(30, 33), SAE.load_from_disk(tiny_factory.sae())
    features = store.sql("FROM feature_sets").df()["feature"].tolist()
    options = {
        "model": tiny_factory.model(),
        "store": store,
        "clamp": ("s", 40),
        "score": "generate",
    }
    outcomes = saeml.eval(rows, new_tokens=5, controls=1, per_question=True, **options).df()
    generator = TextGenerator(tiny_factory.model())

    def clamp(_, __, hidden):
        start = int(hidden.shape[1] > 1)  # the prefill starts with BOS
        activations = sae.encode(hidden[:, start:])[..., features]
        hidden[:, start:] += (40 - activations) @ sae.W_dec[features]

    generator.decoder.layers[1].register_forward_hook(clamp)
    for row, output in zip(rows, outcomes["output"][3:6], strict=True):
        inputs = generator.tokenizer.backend(row["text"], return_tensors="pt").to(
            generator.model.device
        )
        ids = generator.model.generate(**inputs, do_sample=False, max_new_tokens=5)
        generated_ids = ids[0, inputs.input_ids.shape[1] :]
        assert generator.tokenizer.backend.decode(generated_ids, skip_special_tokens=True) == output
    assert "p" in saeml.eval(rows, new_tokens=5, controls=1, **options).columns


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ablate": "t"}, "Unknown feature set 't'. Available: s"),
        ({"ablate": "s", "model": "some/other-model"}, "has features of llama, not of some/other"),
        ({"ablate": "s", "sae": "other"}, "Unknown SAE 'other'"),
        ({"ablate": "s", "at": "reminder"}, "no segment 'reminder'. Available: instruction"),
        ({"ablate": "s", "clamp": "s=1"}, "only one of"),
        ({"ablate": "s", "store": None}, "that contains the feature set"),
        ({"clamp": "s"}, "such as tf=5"),
        ({"clamp": "s=nan"}, "such as tf=5"),
        ({"at": "instruction"}, "requires ablate="),
        ({"by": "topic"}, "Unknown column for by=: 'topic'"),
    ],
)
def test_eval_invalid_arguments_raise_before_model_load(
    tiny_factory, store, monkeypatch, options, message
):
    monkeypatch.setattr(TextGenerator, "__init__", None)
    with pytest.raises(saeml.SaedbError, match=message):
        saeml.eval(build_prompts(), **{"model": tiny_factory.model(), "store": store} | options)


def test_sample_control_sets_matches_density_and_norm():
    rng = np.random.default_rng(0)
    density, norms = 10 ** rng.uniform(-5, -1, 5000), rng.uniform(0.3, 3, 5000)
    density[::2] = 0
    for features in ([11], [1, 3, 5, 7]):
        controls = sample_control_sets(features, density, norms, 20, 0)
        assert len(set(map(tuple, controls))) == 20
        for control in controls:
            assert len(set(control) - set(features)) == len(features)
            for values in (density, norms):
                assert abs(np.log(np.sort(values[control]) / np.sort(values[features]))).max() < 0.5
    assert len(sample_control_sets([1, 3], density[:14] > 0, norms[:14], 10, 0)) == 10
    with pytest.raises(saeml.SaedbError, match="only 10 control sets"):
        sample_control_sets([1, 3], density[:14], norms[:14], 11, 0)


def test_eval_with_store_defaults_to_ingest_settings(tiny_factory, tmp_path):
    options = {"chat": True, "dtype": "bfloat16"}
    store, _ = ingest_with_feature_set(
        tmp_path, rows := build_prompts(0, 2), tiny_factory.sae(), **options
    )

    def score_likelihood(**arguments):
        return saeml.eval(
            rows, model=tiny_factory.model(), score="likelihood", **arguments
        ).fetchall()

    assert score_likelihood(store=store) == score_likelihood(**options) != score_likelihood()
    assert score_likelihood(store=store, chat=False, dtype="float32") == score_likelihood()


def test_zero_shot_filter_excludes_filler_unless_requested(tiny_factory, tmp_path):
    store, _ = ingest_with_feature_set(
        tmp_path, build_prompts(0, 2, wording=["standard", "filler"]), tiny_factory.sae()
    )
    for where, expected in ((None, "standard"), ("wording = 'filler'", "filler")):
        sql = f"SELECT DISTINCT wording FROM sentences WHERE {build_zero_shot_filter(store, where)}"
        assert store.sql(sql).fetchall() == [(expected,)]


def test_parse_prediction_letter_before_option_text_is_not_article():
    question = {"question": "What do bees make?", "A": "Honey", "B": "Milk", "answer": "A"}
    (prompt,) = read_prompts([saeml.prompts([question], language="en")])
    outputs = ["Answer: A Honey", "Answer: B Milk", "A must be right", "A cell is small"]
    assert list(map(prompt.parse_prediction, outputs)) == ["A", "B", "A", None]


@pytest.mark.parametrize(
    ("options", "output", "expected"),
    [
        (["cell", "cell wall"], "A cell wall protects the plant, so B.", "B"),
        (["cell", "cell wall"], "A cellulose layer does.\nAnswer: B", "B"),
        (["It broke.", "It fell."], "A It broke. That is why.", "A"),
        (["正确", "错误"], "答案：B 错误", "B"),
        (["正确", "错误"], "B) 错误", "B"),
        (["甲", "乙"], "答案是B 不对称", "B"),
        (["甲", "乙"], "B是错误的。", None),
    ],
)
def test_parse_prediction_quoted_option_requires_clause_boundary(options, output, expected):
    question = {"question": "Which?", "A": options[0], "B": options[1], "answer": "A"}
    (prompt,) = read_prompts([saeml.prompts([question], language="en")])
    assert prompt.parse_prediction(output) == expected
    assert not prompt.has_final_answer("A cell")
