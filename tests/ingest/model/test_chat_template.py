"""Rendering and alignment, with model-written templates that have the habits of published ones."""

import copy
import json
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import saeml
from saeml import SaedbError
from saeml_ingest.inputs.sentences import parse_sentences
from saeml_ingest.inputs.source_resolver import iter_memory_rows
from saeml_ingest.model.tokenizer import Tokenizer
from saeml_schema.errors import SaedbWarning
from tiny_models import load_reference_model

JSON_CALL = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}}'
XML_CALL = (
    "<f={{ c.name }}>{% for k, v in c.arguments | dictsort %}<p={{ k }}>{{ v }}</p>{% endfor %}</f>"
)
LAST_REASONING = "{% if loop.last %}{{ m.thinking }}<turn>{% endif %}{{ m.content }}"
USER = {"role": "user", "content": "When?"}


def build_template(content="{{ m.content }}", call=JSON_CALL):
    return (
        f"{{% for m in messages %}}<turn>{content}{{% for call in m.tool_calls %}}"
        f"{{% set c = call.function %}}<turn>{call}{{% endfor %}}<end>{{% endfor %}}"
    )


def build_reply(content="", *argument_lists, **fields):
    calls = [
        {"type": "function", "function": {"name": "tide", "arguments": arguments}}
        for arguments in argument_lists
    ]
    return {"role": "assistant", "content": content, **fields} | (
        {"tool_calls": calls} if calls else {}
    )


@pytest.fixture(scope="module")
def backend(tiny_factory):
    return copy.deepcopy(load_reference_model(tiny_factory.model())[1])


def tokenize(backend, template, turns, thinking=False, **columns):
    """Return the token IDs, and the decoded tokens of each span."""
    backend.chat_template = template
    (sentence,) = parse_sentences(iter_memory_rows([{"messages": turns, **columns}]), "f", None, {})
    table = Tokenizer(backend, True, None, False, thinking)([sentence]).table
    tokens = [token for token in table.to_pylist() if not token["special"]]
    id_lists = [
        [token["token_id"] for token in tokens if start <= token["start"] <= token["stop"] <= stop]
        for _, start, stop in sentence.spans
    ]
    assert sum(map(len, id_lists)) == len(tokens)
    assert {token["start"] for token in tokens}.isdisjoint(stop for _, _, stop in sentence.spans)
    return table["token_id"].to_pylist(), list(map(backend.decode, id_lists))


TEXTS = st.text('ab "\\\n\t\x01{}é😀', min_size=1, max_size=12).filter(str.strip)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(TEXTS, st.dictionaries(TEXTS, TEXTS | st.integers(), max_size=2), st.booleans())
def test_tokenize_escaped_text_stays_in_its_span(backend, result, arguments, ensure_ascii):
    content = f"{{{{ (m.content | tojson(ensure_ascii={ensure_ascii}))[1:-1] }}}}"
    template = build_template(content, "{{ c.name }}<turn>{{ c.arguments | tojson }}")
    turns = [USER, build_reply("", arguments, arguments), {"role": "tool", "content": result}]
    ids, texts = tokenize(backend, template, turns)
    assert ids == backend.apply_chat_template(turns, return_dict=False)
    call = "tide" + json.dumps(arguments, ensure_ascii=False)
    assert texts == ["When?", call, call, json.dumps(result, ensure_ascii=ensure_ascii)[1:-1]]


def test_tokenize_escaped_text_has_exact_offsets(backend):
    backend.chat_template, text = build_template("{{ m.content | tojson }}"), '"a"\n\x01 the\\'
    (sentence,) = parse_sentences(iter_memory_rows([[USER | {"content": text}]]), "f", None, {})
    tokens = Tokenizer(backend, True, None, False)([sentence]).table.to_pylist()
    sources = {token["token"]: text[token["start"] : token["stop"]] for token in tokens}
    assert (sources["a"], sources["n"], sources["1"], sources[" the"]) == (
        "a",
        "\n",
        "\x01",
        " the",
    )


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (JSON_CALL, 'tide{"port": "Vis", "days": 3}'),
        (XML_CALL, "tidedays>3</p><p=port>Vis"),
        ("{{ c.name }}<turn>{{ '' + c.arguments }}", 'tide{"port": "Vis", "days": 3}'),
    ],
)
def test_tokenize_tool_call_in_any_syntax_is_one_span(backend, call, expected):
    turns = [USER, build_reply("", '{"port":"Vis","days":3}')]
    assert tokenize(backend, build_template(call=call), turns)[1] == ["When?", expected]


def test_tokenize_trimming_template_keeps_whitespace_of_tool_results(backend):
    template = build_template("{{ m.content if m.role == 'tool' else m.content | trim }}")
    turns = [USER | {"content": " When?\n"}, {"role": "tool", "content": " Noon.\n"}]
    assert tokenize(backend, template, turns)[1] == ["When?", " Noon.\n"]


@pytest.mark.parametrize(
    ("content", "reply"),
    [
        ("{{ m.content }}", build_reply("<think>\nHm.\n</think>\n\nYes.")),
        ("{# </think> #}{{ m.content }}", build_reply("Yes.", reasoning_content="Hm.")),
    ],
)
def test_tokenize_template_without_reasoning_key_gets_think_tags(backend, content, reply):
    ids, texts = tokenize(backend, build_template(content), [USER, reply])
    assert backend.decode(ids).endswith("<turn><think>\nHm.\n</think>\n\nYes.<end>")
    assert texts == ["When?", "Hm.", "Yes."]


def test_tokenize_template_without_calls_gets_tagged_turns_verbatim(backend):
    call = "{'arguments': {'port': 'Vis'}, 'name': 'tide'}"
    call_block, result_block = (
        f"<tool_call>\n{call}\n</tool_call>",
        "<tool_response>\nNoon\n</tool_response>",
    )
    turns = [
        USER,
        build_reply(f"<think>\nHm\n</think>\n Wait\n{call_block}\n{call_block}\n"),
        USER | {"content": f"{result_block}\n{result_block}\n"},
        build_reply(f"{call_block}{result_block}\n<think>\nSo\n</think>\nYes\n"),
        USER,
        build_reply("<think>\nNo"),
    ]
    template = "{% for m in messages %}<turn>{{ m.role }}<turn>{{ m.content }}<end>{% endfor %}"
    ids, texts = tokenize(backend, template, turns)
    assert ids == backend.apply_chat_template(turns, return_dict=False)
    assert list(map(str.strip, texts)) == [
        *("When?", "Hm", "Wait", call, call, "Noon", "Noon"),
        *(call, "Noon", "So", "Yes", "When?", "No"),
    ]


def test_tokenize_pruned_reasoning_warns_once(backend):
    turns = [USER, build_reply("A", reasoning="One."), USER, build_reply("B", reasoning="Two.")]
    with warnings.catch_warnings(record=True, action="always", category=SaedbWarning) as caught:
        _, texts = tokenize(backend, build_template(LAST_REASONING), turns * 2)
    assert texts[-6:] == ["When?", "", "A", "When?", "Two.", "B"]
    (warning,) = caught
    assert "The first is the reasoning of turn 2, in row 1" in str(warning.message)


@pytest.mark.parametrize(
    ("template", "reply", "message"),
    [
        (build_template(), build_reply("A", reasoning="Hm."), "omits the reasoning of turn 2"),
        (
            build_template("{{ m.reasoning if enable_thinking }}{{ m.content }}"),
            build_reply("A", reasoning="Hm."),
            "reasoning of turn 2. It renders reasoning only with thinking=True",
        ),
        (build_template(call=""), build_reply("", {}), "omits the call of tide in turn 2"),
        (build_template(call="{{ c.name }}"), build_reply("", {"a": 1}), "call of tide in turn 2"),
        (
            build_template(call=f"{{% if loop.first %}}{JSON_CALL}{{% endif %}}"),
            build_reply("", {}, {}),
            "omits the call of tide in turn 2",
        ),
        (
            build_template("{{ m.content if not m.tool_calls }}"),
            build_reply("Wait.", {}),
            "omits the text beside the tool call of turn 2",
        ),
        (
            build_template(call="{{ raise_exception('One call') if loop.index > 1 }}"),
            build_reply("", {}, {}),
            "failed at turn 2: One call",
        ),
    ],
)
def test_tokenize_unsupported_part_raises_with_row_and_turn(backend, template, reply, message):
    with pytest.raises(SaedbError, match=f"f, row 1: The chat template .*{message}"):
        tokenize(backend, template, [USER, reply, USER, build_reply("B")], system="Be brief.")


def test_tokenize_template_without_tools_raises(backend):
    with pytest.raises(SaedbError, match="row 1: The chat template omits the tools"):
        tokenize(backend, build_template(), [USER], tools=[{"name": "tide"}])


def test_show_text_on_thinking_store_gives_ingested_tokens(tiny_factory, tmp_path):
    model, backend = map(copy.deepcopy, load_reference_model(tiny_factory.model()))
    backend.chat_template += "{{ ' think' if enable_thinking else ' answer' }}"
    for component in (model, backend):
        component.save_pretrained(tmp_path / "model")
    options = {"sae": tiny_factory.sae(), "model": tmp_path / "model", "chat": True}
    store = saeml.ingest(tmp_path / "store", ["When?"], thinking=True, **options)
    expected = store.show(0, feature=0, special=True).df()["token"].tolist()
    assert "".join(expected).endswith(" think")
    assert store.show(text="When?", feature=0, special=True).df()["token"].tolist() == expected
