"""Conversations and token IDs, from input rows to stored tokens and activations."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset

import saeml
from saeml import SaedbError
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.sentences import parse_sentences
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_ingest.model.tokenizer import Tokenizer
from tiny_models import (
    CHAT_TEMPLATE,
    assert_same_features,
    compute_hidden_states,
    create_random_sae,
    load_reference_model,
    read_dense_activations,
    read_token_ids,
)

TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " user\n"},
    {"role": "assistant", "content": "Čaplja 👩‍🔬"},
    {"role": "user", "content": "user"},
    {"role": "assistant", "content": "assistant"},
]
SHARE_GPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}
SHARE_GPT = [{"from": SHARE_GPT_ROLES[turn["role"]], "value": turn["content"]} for turn in TURNS]
TURN_TEMPLATE = "{% for m in messages %}<turn>{{ m.role }}\nBODY<end>{% endfor %}"
TEMPLATES = {
    "trims whitespace": CHAT_TEMPLATE,
    "keeps whitespace": TURN_TEMPLATE.replace("BODY", "{{ m.content }}"),
    "joins the system message to the first turn": (
        "{% for m in messages[1:] %}<turn>{% if loop.first %}{{ messages[0].content }}\n\n"
        "{% endif %}{{ m.content | trim }}<end>{% endfor %}"
    ),
    "writes the last turn first": TURN_TEMPLATE.replace("BODY", "{{ m.content }}").replace(
        "in messages", "in messages[::-1]"
    ),
}


def read_sentences(*inputs):
    (source,) = open_sources(inputs, ReadOptions())
    return list(parse_sentences(source.iter_rows(), "file", None, {}))


def create_tokenizer(tiny_factory, template, chat=False, thinking=False):
    backend = copy.deepcopy(load_reference_model(tiny_factory.model())[1])
    backend.chat_template = template
    return Tokenizer(backend, causal=True, bos=None, chat=chat, thinking=thinking)


def test_parse_any_conversation_layout_gives_same_sentence(tmp_path):
    parts = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in TURNS]
    padded = pd.DataFrame({"messages": [[turn | {"name": None} for turn in TURNS]]})
    padded.to_parquet(tmp_path / "a.parquet")
    padded.to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / "a.json").write_text(json.dumps({"messages": TURNS}))
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(TURNS)}\n" * 2)
    (expected,) = read_sentences([{"messages": TURNS}])
    assert [(role, expected.text[start:stop]) for role, start, stop in expected.spans] == [
        (turn["role"], turn["content"]) for turn in TURNS
    ]
    for input_spec in ([{"conversations": SHARE_GPT}], [parts], padded, *tmp_path.iterdir()):
        assert read_sentences(input_spec)[0] == expected


def test_digest_different_token_inputs_differs():
    (chat,) = read_sentences([TURNS])
    segments = [dict(zip(("segment", "start", "stop"), span, strict=True)) for span in chat.spans]
    rows = [
        {"messages": TURNS},
        {"messages": [TURNS[0] | {"name": "a"}, *TURNS[1:]]},
        {"text": chat.text, "segments": segments},
        {"input_ids": [1, 2]},
        {"input_ids": [1, 3]},
        {"text": "[1, 2]"},
    ]
    assert len({read_sentences([row])[0].digest for row in rows}) == len(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [TURNS[0], {"content": "a"}]}, "turn 2 needs a role"),
        ({"messages": [{"role": "user", "body": "a"}]}, "turn 1 has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "non-text part"),
        ({"input_ids": [1, -100]}, "must be integers"),
        ({"input_ids": [1, 2.5]}, "must be integers"),
        (
            {"input_ids": [1, 2], "attention_mask": [1]},
            r"attention_mask has shape \(1,\), expected \(2,\)",
        ),
        ({"input_ids": "[1 2 ... 3]"}, "not valid JSON"),
        ({"input_ids": [1, 400]}, "row 1: The tokenizer has no token 400"),
        (
            {"messages": [TURNS[3], {"role": "judge", "content": "a"}]},
            "omits turn 2, whose role is 'judge'",
        ),
        ({"messages": TURNS}, "row 1: The chat template failed at turn 1: No system"),
    ],
)
def test_tokenize_invalid_row_raises_with_cause(tiny_factory, row, message):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('No system') }}"
        "{% elif m.role == 'user' %}{{ m.content }}{% endif %}{% endfor %}"
    )
    with pytest.raises(SaedbError, match=message):
        create_tokenizer(tiny_factory, template).tokenize_sentences(read_sentences([row]))


@pytest.mark.parametrize("template", TEMPLATES)
def test_tokenize_conversation_matches_template_and_spans(tiny_factory, template):
    tokenizer = pickle.loads(pickle.dumps(create_tokenizer(tiny_factory, TEMPLATES[template])))
    (sentence,), (_, table) = tokenizer.tokenize_sentences(read_sentences([TURNS]))
    expected = tokenizer.backend.apply_chat_template(TURNS, return_dict=False)
    assert table["token_id"].to_pylist() == expected
    content_tokens = [token for token in table.to_pylist() if not token["special"]]
    for turn, (_, start, stop) in zip(TURNS, sentence.spans, strict=True):
        ids = [token["token_id"] for token in content_tokens if start <= token["start"] < stop]
        assert tokenizer.backend.decode(ids).strip() == turn["content"].strip()


def test_tokenize_template_dropping_reasoning_keeps_spans(tiny_factory):
    template = TURN_TEMPLATE.replace("BODY", "{{ m.content.split('</think>')[-1].lstrip() }}")
    turns = [TURNS[3], {"role": "assistant", "content": "<think>Hm.</think>\n\nYes."}]
    (sentence,), (_, table) = create_tokenizer(tiny_factory, template).tokenize_sentences(
        read_sentences([turns])
    )
    content_tokens = [token for token in table.to_pylist() if not token["special"]]
    assert (
        "".join(sentence.text[token["start"] : token["stop"]] for token in content_tokens)
        == "userYes."
    )


def test_render_template_fixes_date_and_disables_thinking_by_default(tiny_factory):
    template = (
        "{{ strftime_now('%Y-%m-%d') }} {{ messages[0].content }}"
        "{% if enable_thinking is not defined or enable_thinking %} think{% endif %}"
    )
    for thinking, expected in ((False, "2024-07-26 Hi"), (True, "2024-07-26 Hi think")):
        tokenizer = create_tokenizer(tiny_factory, template, chat=True, thinking=thinking)
        assert tokenizer.backend.decode(tokenizer(["Hi"]).table["token_id"].to_pylist()) == expected


def test_parse_token_ids_with_mask_drops_padding():
    (actual,) = read_sentences([{"input_ids": [1, 1, 7, 8], "attention_mask": [0, 0, 1, 1]}])
    assert (actual.token_ids.tolist(), actual.columns) == ([7, 8], {})


def assert_matches_forward_pass(store, sentence, model, sae, layer, ids):
    assert read_token_ids(store, sentence) == ids
    expected = sae.encode(compute_hidden_states(model, ids, layer))
    bos_count = int(ids[0] == load_reference_model(model)[1].bos_token_id)
    assert_same_features(read_dense_activations(store, sentence)[bos_count:], expected[bos_count:])


def test_ingest_token_ids_stores_and_encodes_exactly(tiny_factory, tmp_path):
    backend, sae = (
        load_reference_model(tiny_factory.model())[1],
        create_random_sae(metadata={"hook_name": "blocks.1.hook_resid_post"}),
    )
    letter_ids = backend.convert_tokens_to_ids(list("the"))
    assert backend("the", add_special_tokens=False).input_ids != letter_ids
    rows = [
        letter_ids,
        [0, *letter_ids, 2, *backend("Љ", add_special_tokens=False).input_ids],
        [0, 2],
    ]
    for _ in range(2):
        store = saeml.ingest(
            tmp_path / "store", rows, sae=sae, model=tiny_factory.model(), bos=True
        )
    actual = store.sql("SELECT text, script FROM sentences ORDER BY sentence").fetchall()
    assert actual == [("the", "Latn"), ("theЉ", "Latn"), ("", "Zyyy")]
    for sentence, ids in enumerate(rows):
        assert_matches_forward_pass(store, sentence, tiny_factory.model(), sae, 1, ids)


def test_ingest_chat_store_accepts_chat_texts_and_another_model(tiny_factory, tmp_path):
    path = tmp_path / "store"
    saeml.ingest(path, [{"messages": TURNS}], sae=tiny_factory.sae())
    saeml.ingest(path, ["A question?"], sae=tiny_factory.sae(), chat=True)
    backend = create_tokenizer(tiny_factory, TEMPLATES["keeps whitespace"]).backend
    store = saeml.ingest(
        path, [{"messages": TURNS}], sae=tiny_factory.sae("gpt2"), tokenizer=backend
    )
    assert store.sql("SELECT count(*) FROM sentences").fetchall() == [(2,)]
    query = """SELECT string_agg(token, '' ORDER BY position) FROM tokens
        WHERE sentence = 0 AND segment = 'user' GROUP BY model ORDER BY 1"""
    assert store.sql(query).fetchall() == [(" user\nuser",), ("useruser",)]


def test_ingest_shared_system_message_uses_prefix_caching(tiny_factory, tmp_path):
    model, backend = load_reference_model(tiny_factory.model())
    system = {"role": "system", "content": "Answer with care, and name your sources. " * 8}
    chats = [[system, {"role": "user", "content": f"{number}?"}] for number in range(60)]
    token_counts = []
    with model.embed_tokens.register_forward_pre_hook(
        lambda _, args: token_counts.append(args[0].numel())
    ):
        store = saeml.ingest(tmp_path / "store", chats, sae=tiny_factory.sae(), model=model)
    assert 0 < sum(token_counts) < store.summary.tokens / 3
    ids = backend.apply_chat_template(chats[7], add_generation_prompt=True, return_dict=False)
    sae = create_random_sae()  # the weights of `tiny_factory.sae()`
    assert_matches_forward_pass(store, 7, tiny_factory.model(), sae, 1, ids)


@pytest.mark.download
def test_ingest_real_conversation_matches_forward_pass(tmp_path):
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    sae = create_random_sae(
        "TopKSAE", 576, 4096, k=32, metadata={"hook_name": "blocks.5.hook_resid_post"}
    )
    chats = [TURNS, TURNS[1:3], TURNS[:2]]
    store = saeml.ingest(tmp_path / "store", chats, model=model, sae=sae, force=True)
    backend = load_reference_model(model)[1]
    for sentence, turns in enumerate(chats):
        ends_with_user = turns[-1]["role"] == "user"
        ids = backend.apply_chat_template(
            turns, add_generation_prompt=ends_with_user, return_dict=False
        )
        assert_matches_forward_pass(store, sentence, model, sae, 5, ids)
    query = """SELECT segment, list(token_id ORDER BY position) FROM tokens
        WHERE sentence = 0 AND segment <> 'special' GROUP BY 1"""
    assert {role: backend.decode(ids).strip() for role, ids in store.sql(query).fetchall()} == {
        "system": "Be brief.",
        "user": "user\nuser",
        "assistant": "Čaplja 👩‍🔬assistant",
    }
    load_reference_model.cache_clear()


def read_single_sentence(input_spec, text_column=None):
    (source,) = open_sources([input_spec], ReadOptions(text_column=text_column))
    (sentence,) = parse_sentences(source.iter_rows(), source.name, text_column, {})
    return sentence


@pytest.mark.parametrize("container_type", [list, np.array])
def test_parse_list_in_pandas_csv_restores_values(tmp_path, container_type):
    row = {"chosen": TURNS, "input_ids": [*range(90, 130), 1], "attention_mask": [1] * 40 + [0]}
    pd.DataFrame([{name: container_type(value) for name, value in row.items()}]).to_csv(
        tmp_path / "a.csv"
    )
    assert read_single_sentence(tmp_path / "a.csv", "chosen").conversation.messages == TURNS
    assert read_single_sentence(tmp_path / "a.csv").token_ids.tolist() == list(range(90, 130))


@pytest.mark.parametrize("array", [np.arange(2000), np.array(TURNS * 400)])
def test_parse_truncated_numpy_array_raises(tmp_path, array):
    pd.DataFrame([{"messages": array}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(SaedbError, match="Save the file as JSON Lines"):
        read_single_sentence(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("column", "row"),
    [
        (None, {"input_ids": [[5, 6, 1]], "attention_mask": [[1, 1, 0]]}),
        ("a.input_ids", {"a": {"input_ids": [1, 5, 6], "attention_mask": [0, 1, 1]}}),
        (
            "chosen_input_ids",
            {
                "chosen_input_ids": [5, 6, 1],
                "chosen_attention_mask": [1, 1, 0],
                "attention_mask": [1, 0, 0],
            },
        ),
    ],
)
def test_parse_token_ids_uses_matching_mask(column, row):
    before = copy.deepcopy(row)
    assert read_single_sentence([row], column).token_ids.tolist() == [5, 6]
    assert row == before


@pytest.mark.parametrize("url", ["https://example.org/a.csv", "hf://datasets/a/b.csv"])
def test_open_url_raises(url):
    with pytest.raises(SaedbError, match="is a URL"):
        read_single_sentence(url)


def test_parse_columnar_tool_calls_drops_null_padding(tmp_path):
    def build_chat(**arguments):
        call = {"type": "function", "function": {"name": "look", "arguments": arguments}}
        turns = [TURNS[1], {"role": "assistant", "content": "", "tool_calls": [call]}]
        return {"messages": turns, "tools": [{"parameters": dict.fromkeys(arguments, "string")}]}

    def read_conversations(input_spec):
        return [sentence.conversation[:2] for sentence in read_sentences(input_spec)]

    rows, file = [build_chat(city="Split"), build_chat(word="more")], tmp_path / "chats.parquet"
    pd.DataFrame(rows).to_parquet(file)
    expected = [(row["messages"], row["tools"]) for row in rows]
    for input_spec in (rows, file, pd.read_parquet(file), Dataset.from_list(rows)):
        assert read_conversations(input_spec) == expected
    explicit_null = build_chat(city=None)
    assert read_conversations([explicit_null]) == [
        (explicit_null["messages"], explicit_null["tools"])
    ]
