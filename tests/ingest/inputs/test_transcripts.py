"""Transcript layouts, from input files to tokens and segments. The samples are model-written."""

import copy
import json
import struct
import zlib
from itertools import groupby
from zipfile import ZIP_DEFLATED, ZipFile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import saeml
from saeml import SaedbError
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.sentences import parse_sentences
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_schema.errors import SaedbWarning
from tiny_models import load_reference_model

# Like Llama 3.1's, it escapes tool results.
TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content | tojson if m.role == 'tool' else m.content }}{% for call in m.tool_calls %}"
    "<turn>{{ call.function.name }} {{ call.function.arguments | tojson }}{% endfor %}<end>"
    "{% endfor %}"
)
SYSTEM, QUESTION, REASONING, COMMENT = "Be brief.", "When is high tide?", "Look it up.", "Wait."
RESULT, REPLY, ARGUMENTS = '{"high": "noon", "low": "dusk"}', "At noon.", {"port": "Šolta"}
SCHEMA = {"type": "object", "properties": {"port": {"type": "string"}}}
FUNCTION = {"name": "tide", "description": "Looks up the tide.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SEGMENTS = [
    ("system", SYSTEM),
    ("user", QUESTION),
    ("reasoning", REASONING),
    ("assistant", COMMENT),
    ("tool_call", 'tide {"port": "Šolta"}'),
    ("tool", RESULT),
    ("assistant", REPLY),
]


def build_turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def build_parts(text, part_type="text", key="text"):
    return [{"type": part_type, key: text}]


def build_openai_turns(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [
        build_turn("system", SYSTEM),
        build_turn("user", QUESTION),
        build_turn("assistant", COMMENT, reasoning_content=REASONING, tool_calls=[call]),
        build_turn("tool", RESULT, tool_call_id="c1"),
        build_turn("assistant", REPLY),
    ]


OPENAI_TURNS = build_openai_turns(json.dumps(ARGUMENTS))
RESPONSES_ITEMS = [
    build_turn("user", build_parts(QUESTION, "input_text")),
    {"type": "reasoning", "id": "r1", "summary": build_parts(REASONING, "summary_text")},
    build_turn("assistant", build_parts(COMMENT, "output_text"), type="message"),
    {"type": "function_call", "call_id": "c1", "name": "tide", "arguments": json.dumps(ARGUMENTS)},
    {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    build_turn("assistant", build_parts(REPLY, "output_text"), type="message"),
]
RESPONSES_SETTINGS = {"instructions": SYSTEM, "tools": [{"type": "function", **FUNCTION}]}
ANTHROPIC_REQUEST = {
    "system": build_parts(SYSTEM),
    "tools": [{"name": "tide", "description": FUNCTION["description"], "input_schema": SCHEMA}],
    "messages": [
        build_turn("user", QUESTION),
        build_turn(
            "assistant",
            [
                {"type": "thinking", "thinking": REASONING, "signature": "x"},
                *build_parts(COMMENT),
                {"type": "tool_use", "id": "c1", "name": "tide", "input": ARGUMENTS},
            ],
        ),
        build_turn(
            "user", [{"type": "tool_result", "tool_use_id": "c1", "content": build_parts(RESULT)}]
        ),
        build_turn("assistant", build_parts(REPLY, key="value")),
    ],
}
CALL_JSON = json.dumps({"name": "tide", "arguments": ARGUMENTS})
THINK_BLOCK = f"<think>\n{REASONING}\n</think>\n\n"
CALL_BLOCK = f"<tool_call>\n{CALL_JSON}\n</tool_call>"
RESULT_BLOCK = f"<tool_response>\n{RESULT}\n</tool_response>"
INSPECT_SAMPLE = {
    "id": 1,
    "epoch": 1,
    "input": QUESTION,
    "messages": [
        *OPENAI_TURNS[:2],
        build_turn(
            "assistant",
            [*build_parts("attachment://a1", "reasoning", "reasoning"), *build_parts(COMMENT)],
            tool_calls=[{"id": "c1", "function": "tide", "arguments": ARGUMENTS}],
        ),
        build_turn("tool", RESULT, tool_call_id="c1", function="tide"),
        build_turn("assistant", REPLY, id="m5"),
    ],
    "scores": {"match": {"value": "C"}},
    "events": [
        {"event": "model", "tools": [], "output": {}},
        {
            "event": "model",
            "tools": [FUNCTION | {"description": "attachment://a2"}],
            "output": {"choices": [{"message": {"id": "m5"}}]},
        },
        {"event": "model", "tools": [{"name": "grade"}], "output": {}},
    ],
    "attachments": {"a1": REASONING, "a2": FUNCTION["description"]},
}


def build_share_gpt_row(*assistant_turns):
    turns = [("human", QUESTION), *assistant_turns, ("observation", RESULT), ("gpt", REPLY)]
    conversations = [{"from": role, "value": value} for role, value in turns]
    return {"conversations": conversations, "system": SYSTEM, "tools": json.dumps([FUNCTION])}


LAYOUTS = {
    "openai.jsonl": {"messages": OPENAI_TURNS, "tools": TOOLS},
    "openai-legacy.jsonl": {
        "functions": [FUNCTION],
        "messages": [
            build_turn("developer", SYSTEM),
            OPENAI_TURNS[1],
            build_turn("assistant", COMMENT, reasoning=REASONING, function_call=CALL_JSON),
            build_turn("function", RESULT, name="tide", tool_calls=[], reasoning_content=""),
            build_turn("assistant", REPLY, tool_calls=[], refusal=None),
        ],
    },
    "openai-batch.jsonl": {"custom_id": "a", "body": {"messages": OPENAI_TURNS, "tools": TOOLS}},
    "openai-log.json": {
        "request": {"messages": OPENAI_TURNS[:-1], "tools": TOOLS},
        "response": {"choices": [{"index": 0, "message": OPENAI_TURNS[-1]}]},
    },
    "responses.json": {"input": RESPONSES_ITEMS, **RESPONSES_SETTINGS},
    "responses-log.jsonl": {"input": QUESTION, "output": RESPONSES_ITEMS[1:], **RESPONSES_SETTINGS},
    "anthropic.json": ANTHROPIC_REQUEST,
    "anthropic-batch.jsonl": {"custom_id": "a", "params": ANTHROPIC_REQUEST},
    "share-gpt.json": [
        build_share_gpt_row(("gpt", THINK_BLOCK + COMMENT), ("function_call", CALL_JSON))
    ],
    "llama-factory.jsonl": build_share_gpt_row(
        ("function_call", f"{THINK_BLOCK}{COMMENT}\n<tool_call>{CALL_JSON}</tool_call>")
    ),
    "hermes.jsonl": {
        "tools": TOOLS,
        "conversations": [
            {"from": "system", "value": SYSTEM},
            {"from": "human", "value": QUESTION},
            {"from": "gpt", "value": f"{THINK_BLOCK}{COMMENT}\n{CALL_BLOCK}\n"},
            {"from": "tool", "value": f"{RESULT_BLOCK}\n"},
            {"from": "gpt", "value": REPLY},
        ],
    },
    "rollout.jsonl": {
        "tools": TOOLS,
        "messages": [
            *OPENAI_TURNS[:2],
            build_turn("assistant", f"{THINK_BLOCK}{COMMENT}{CALL_BLOCK}{RESULT_BLOCK}\n{REPLY}"),
        ],
    },
    "pair-log.jsonl": [
        {"messages": OPENAI_TURNS[:-1], "tools": TOOLS},
        {"choices": [{"message": OPENAI_TURNS[-1]}]},
    ],
    "inspect.json": {"version": 2, "eval": {}, "samples": [INSPECT_SAMPLE], "reductions": [{}]},
}


def write_eval_log(path, samples, is_zstd=False):
    """Write a ZIP archive. `zipfile` cannot compress with Zstandard, so patch a member's header."""
    with ZipFile(path, "w") as archive:
        archive.writestr("header.json", "{}")
        for sample in samples:
            name = f"samples/{sample['id']}_epoch_{sample['epoch']}.json"
            data = json.dumps(sample).encode()
            if not is_zstd:
                archive.writestr(name, data, ZIP_DEFLATED)
                continue
            frames = [pa.compress(chunk, "zstd", True) for chunk in (data[:50], data[50:])]
            archive.writestr(name, b"".join(frames))
            member = archive.getinfo(name)
            member.compress_type, member.file_size, member.CRC = 93, len(data), zlib.crc32(data)
    return path


def read_sentences(input_spec, text_column=None, turns=()):
    (source,) = open_sources([input_spec], ReadOptions(text_column=text_column, turns=turns))
    return list(parse_sentences(source.iter_rows(), "file", text_column, {}, turns))


def get_segments(sentence):
    return [(name, sentence.text[start:stop]) for name, start, stop in sentence.spans]


def read_segments(*arguments, **options):
    return [row and get_segments(row) for row in read_sentences(*arguments, **options)]


@pytest.fixture
def backend(tiny_factory):
    tokenizer = copy.deepcopy(load_reference_model(tiny_factory.model())[1])
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def test_ingest_every_layout_gives_template_tokens_and_segments(tiny_factory, backend, tmp_path):
    directory = tmp_path / "logs"
    directory.mkdir()
    for name, content in LAYOUTS.items():
        (directory / name).write_text(json.dumps(content))
    write_eval_log(directory / "deflate.eval", [INSPECT_SAMPLE])
    write_eval_log(directory / "zstd.eval", [INSPECT_SAMPLE], is_zstd=True)
    json_list = pa.ListArray.from_arrays([0, 1], pa.array([json.dumps(TOOLS[0])], pa.json_()))
    table = pa.table({"messages": [OPENAI_TURNS], "tools": json_list})
    pq.write_table(table, directory / "json-typed.parquet")

    store = saeml.ingest(tmp_path / "store", directory, sae=tiny_factory.sae(), tokenizer=backend)
    expected_ids = backend.apply_chat_template(
        build_openai_turns(ARGUMENTS), tools=TOOLS, return_dict=False
    )
    query = """SELECT source, list(token_id ORDER BY position), list(segment ORDER BY position)
        FROM tokens JOIN sentences USING (sentence) GROUP BY 1"""
    rows = store.sql(query).fetchall()
    assert {source for source, _, _ in rows} == {path.name for path in directory.iterdir()}
    expected_segments = [*SEGMENTS[:5], ("tool", json.dumps(RESULT)[1:-1]), SEGMENTS[6]]
    for source, ids, segments in rows:
        assert ids == expected_ids, source
        runs = groupby(zip(segments, ids, strict=True), key=lambda token: token[0])
        decoded = [(name, backend.decode([token_id for _, token_id in run])) for name, run in runs]
        assert [run for run in decoded if run[0] != "special"] == expected_segments, source


def test_parse_json_typed_parquet_equals_json_lines(tmp_path):
    columns = {"messages": OPENAI_TURNS, "tools": TOOLS}
    arrays = {
        name: pa.ListArray.from_arrays([0, len(rows)], pa.array(map(json.dumps, rows), pa.json_()))
        for name, rows in columns.items()
    }
    pq.write_table(pa.table(arrays), tmp_path / "a.parquet")
    assert read_sentences(tmp_path / "a.parquet") == read_sentences([columns])


def test_digest_plain_conversation_is_stable():
    """Release 0.2.0 gave these digests, so the sources that it ingested resume."""
    turns = [build_turn("user", QUESTION, name="Ana"), build_turn("assistant", "", weight=0)]
    rows = [{"messages": turns, "system": SYSTEM, "tools": TOOLS, "n": 1}]
    pair = {"prompt": QUESTION, "chosen": turns, "rejected": turns[:1]}
    digests = [read_sentences(rows)[0].digest, read_sentences([pair], "chosen")[0].digest]
    assert digests == ["11551e748aa13fceb13af779", "6a9b00451651d3c15d77d633"]


def test_read_eval_log_sorts_samples_and_flattens_scores(tmp_path):
    keys = [(10, 2), (10, 1), (9, 1)]
    samples = [INSPECT_SAMPLE | {"id": sample_id, "epoch": epoch} for sample_id, epoch in keys]
    sentences = read_sentences(write_eval_log(tmp_path / "a.eval", samples))
    assert [(row.columns["id"], row.columns["epoch"]) for row in sentences] == keys[::-1]
    assert (sentences[0].columns["score_match"], "events" in sentences[0].columns) == ("C", False)


def test_read_eval_log_damaged_raises(tmp_path):
    path = write_eval_log(tmp_path / "a.eval", [INSPECT_SAMPLE], is_zstd=True)
    checksum = struct.pack("<I", zlib.crc32(json.dumps(INSPECT_SAMPLE).encode()))
    for content in (path.read_bytes().replace(checksum, bytes(4)), path.read_bytes()[:-30]):
        path.write_bytes(content)
        with pytest.raises(SaedbError, match=r"a\.eval as an Inspect log"):
            read_sentences(path)


USER, GOOD, BAD = OPENAI_TURNS[1], OPENAI_TURNS[-1], build_turn("assistant", "No idea.")
PAIRS = {
    "turn lists": {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
    "single turns": {"conversations": [USER], "chosen": GOOD, "rejected": BAD},
    "texts": {"prompt": QUESTION, "chosen": REPLY, "rejected": "No idea."},
    "alpaca": {"instruction": QUESTION, "input": "", "chosen": REPLY, "rejected": "No idea."},
    "serialized": {"prompt": str([USER]), "chosen": str(GOOD), "rejected": json.dumps(BAD)},
    "repeated prompt": {
        "prompt": QUESTION,
        "messages": [USER, GOOD],
        "chosen": [USER, GOOD],
        "rejected": [USER, BAD],
    },
    "openai": {
        "input": {"messages": [USER]},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "ms-swift": {"messages": [USER, GOOD], "rejected_response": "No idea."},
    "hh-rlhf prompt": {
        "prompt": f"\n\nHuman: {QUESTION}\n\nAssistant:",
        "chosen": f" {REPLY}",
        "rejected": " No idea.",
    },
    "hh-rlhf": {
        "chosen": f"\n\nHuman: {QUESTION}\n\nAssistant: {REPLY}",
        "rejected": f"\n\nHuman: {QUESTION}\n\nAssistant: No idea.",
    },
}


@pytest.mark.parametrize("layout", PAIRS)
def test_parse_preference_row_gives_two_conversations(layout):
    chosen, rejected = read_sentences([PAIRS[layout]])
    assert get_segments(chosen) == [("user", QUESTION), ("assistant", REPLY)]
    assert get_segments(rejected) == [("user", QUESTION), ("assistant", "No idea.")]
    assert [row.columns["preference"] for row in (chosen, rejected)] == ["chosen", "rejected"]
    assert chosen.columns["pair"] == rejected.columns["pair"]
    if layout not in ("hh-rlhf", "openai", "ms-swift"):
        assert read_segments([PAIRS[layout]], "rejected") == [get_segments(rejected)]


def test_ingest_preference_pairs_resumes_inside_a_pair(tiny_factory, tmp_path):
    path, file = tmp_path / "store", tmp_path / "pairs.jsonl"
    file.write_text("".join(json.dumps(PAIRS["texts"] | {"prompt": text}) + "\n" for text in "ab"))
    for max_tokens, sentence_count in ((1, 1), (None, 4)):
        store = saeml.ingest(path, file, sae=tiny_factory.sae(), max_tokens=max_tokens)
        assert store.sql("SELECT count(*) FROM sentences").fetchall() == [(sentence_count,)]
    query = "SELECT list(line ORDER BY preference) FROM sentences GROUP BY pair ORDER BY 1"
    assert store.sql(query).fetchall() == [([1, 2],), ([3, 4],)]


def test_parse_alpaca_row_gives_conversation():
    row = {"instruction": "Fix it.", "input": "It leave.", "output": "It left.", "id": 7}
    (sentence,) = read_sentences([row | {"system": SYSTEM, "history": [["Hi.", "Hello."]]}])
    assert get_segments(sentence) == [
        ("system", SYSTEM),
        ("user", "Hi."),
        ("assistant", "Hello."),
        ("user", "Fix it.\nIt leave."),
        ("assistant", "It left."),
    ]
    assert sentence.columns == {"id": 7, "system": SYSTEM}
    (plain,) = read_sentences([row], "output")
    assert (plain.text, plain.conversation) == ("It left.", None)


def test_ingest_turn_option_builds_conversation(tiny_factory, tmp_path, run_cli):
    file = tmp_path / "a.csv"
    file.write_text("id,Passage,q,a\n1,It rains.,Wet?,Yes.\n2,,Dry?,007\n")
    turns = "--turn user=passage --turn human=q --turn assistant=4".split()  # noqa: SIM905
    run_cli("ingest", tmp_path / "store", file, "--sae", tiny_factory.sae(), *turns)
    store = saeml.open(tmp_path / "store")
    assert store.sql("SELECT id, text FROM sentences ORDER BY id").fetchall() == [
        (1, "It rains.\nWet?\n\nYes."),
        (2, "Dry?\n\n007"),
    ]


def test_parse_turn_columns_reads_nested_values_and_turn_lists():
    row = {"past": [USER, BAD], "q": "Sure?", "reply": {"why": REASONING, "text": REPLY}}
    turns = [("user", "past"), ("user", "q"), ("reasoning", "reply.why"), ("gpt", "reply.text")]
    (sentence,) = read_sentences([row], turns=turns)
    assert sentence.conversation.messages == [
        USER,
        BAD,
        build_turn("user", "Sure?"),
        GOOD | {"reasoning_content": REASONING},
    ]
    assert row["reply"] == {"why": REASONING, "text": REPLY}
    with pytest.raises(SaedbError, match="row 1: no column 'x' for turn"):
        read_sentences([row], turns=[("user", "x")])
    with pytest.raises(SaedbError, match="only one of turn= and text_column="):
        read_sentences([row], "q", turns)


BATCH_LOGS = {
    "result.message.content.0.text": [
        {"custom_id": "a", "result": {"type": "expired"}},
        {"custom_id": "b", "result": {"message": build_turn("assistant", build_parts(REPLY))}},
        {"custom_id": "c", "result": {"type": "errored", "error": {"type": "overloaded_error"}}},
    ],
    "response.body.choices.0.message.content": [
        {"response": None, "error": {"code": "batch_expired"}},
        {"response": {"body": {"choices": [{"message": GOOD}]}}, "error": None},
        {"response": {"status_code": 400, "body": {"error": {"message": "Bad."}}}, "error": None},
    ],
}


@pytest.mark.parametrize("text_column", BATCH_LOGS)
def test_parse_batch_log_skips_failed_requests(text_column):
    rows = BATCH_LOGS[text_column]
    assert read_segments(rows) == [None, [("assistant", REPLY)], None]
    assert [row and row.text for row in read_sentences(rows, text_column)] == [None, REPLY, None]
    with pytest.raises(SaedbError, match="row 2: no column 'reply'"):
        read_sentences(rows, "reply")


def test_parse_selected_column_missing_in_some_rows_skips_them():
    rows = [{"id": 1}, {"id": 2, "body": "a"}, {"id": 3}]
    assert [row and row.text for row in read_sentences(rows, "body")] == [None, "a", None]


def test_parse_instructions_precede_developer_turn():
    row = {"instructions": SYSTEM, "input": [build_turn("developer", "Use tools."), USER]}
    assert read_segments([row]) == [[SEGMENTS[0], ("system", "Use tools."), SEGMENTS[1]]]


def test_parse_response_with_several_choices_gives_each():
    row = {"messages": [USER], "choices": [{"message": GOOD}, {"message": BAD}]}
    assert [(row.columns["choice"], row.text) for row in read_sentences([row])] == [
        (0, f"{QUESTION}\n\n{REPLY}"),
        (1, f"{QUESTION}\n\nNo idea."),
    ]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"content": [*build_parts(None), REPLY]}, [("assistant", REPLY)]),
        ({"content": None, "refusal": "No."}, [("assistant", "No.")]),
        ({"content": "Hm.\n</think>\nYes."}, [("reasoning", "Hm."), ("assistant", "Yes.")]),
        ({"tool_calls": [{"name": "now", "arguments": ""}]}, [("tool_call", "now {}")]),
        ({"tool_calls": [{"name": "f", "arguments": '{"a": '}]}, [("tool_call", 'f {"a": ')]),
        (
            {"tool_calls": [{"type": "custom", "custom": {"name": "sh", "input": "ls"}}]},
            [("tool_call", 'sh {"input": "ls"}')],
        ),
        (
            {"role": "tool", "content": "", "error": {"type": "timeout", "message": "Slow."}},
            [("tool", "Error: Slow.")],
        ),
        ({"content": "<think>\nHm, so"}, [("reasoning", "Hm, so")]),
        ({"role": "user", "content": RESULT_BLOCK * 2}, [("tool", RESULT)] * 2),
        ({"role": "user", "content": f"Is {RESULT_BLOCK}"}, [("user", f"Is {RESULT_BLOCK}")]),
        ({"role": "system", "content": CALL_BLOCK}, [("system", CALL_BLOCK)]),
        ({"content": f"```{CALL_BLOCK}```"}, [("assistant", f"```{CALL_BLOCK}```")]),
        ({"role": "tool", "content": "Slow.", "status": "error"}, [("tool", "Error: Slow.")]),
        *(
            (
                {"content": [{"type": "tool_result", "content": text, "is_error": is_error}]},
                [("tool", expected)],
            )
            for text, is_error, expected in [
                ("Slow.", True, "Error: Slow."),
                ("Error 5", True, "Error 5"),
                (None, True, "Error"),
                ("Slow.", False, "Slow."),
            ]
        ),
        ({"role": "tool", "content": [{"n": 1}]}, [("tool", '[{"n": 1}]')]),
        (
            {
                "content": [
                    {"type": "server_tool_use", "id": "s", "name": "find", "input": {}},
                    {"type": "web_search_tool_result", "tool_use_id": "s", "content": [{"n": 1}]},
                    *build_parts(REPLY),
                ]
            },
            [("tool_call", "find {}"), ("tool", '[{"n": 1}]'), ("assistant", REPLY)],
        ),
    ],
)
def test_parse_uncommon_turn_keeps_all_text(turn, expected):
    assert read_segments([[{"role": "assistant", **turn}]]) == [expected]


def test_parse_malformed_inline_call_warns():
    text = "<tool_call>tide(</tool_call>"
    with pytest.warns(SaedbWarning, match="stay in the segment assistant"):
        assert read_segments([[build_turn("assistant", text)]]) == [[("assistant", text)]]


@pytest.mark.parametrize("filename", ["a.jsonl", "a.json"])
def test_parse_request_response_lists_give_one_conversation_each(tmp_path, filename):
    request, expected = {"messages": [USER]}, [("user", QUESTION), ("assistant", REPLY)]
    lines = [json.dumps([request, reply, {"n": 1}]) + "\n" for reply in (COMPLETION, ["Timeout"])]
    (path := tmp_path / filename).write_text(lines[0])
    assert read_segments(path) == [expected]
    path.write_text("".join(lines * 2))
    assert read_segments(path) == [expected, None] * 2
    path.write_text(json.dumps([request, request]))
    assert read_segments(path) == [expected[:1]] * 2


def test_parse_encrypted_reasoning_warns():
    turn = build_turn("assistant", [{"type": "redacted_thinking", "data": "x"}, REPLY])
    with pytest.warns(SaedbWarning, match="encrypted reasoning"):
        assert read_segments([[turn]]) == [[("assistant", REPLY)]]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"type": "web_search_call"}, "unsupported type 'web_search_call'"),
        ({"from": "function_call", "value": "tide()"}, r"the tool call 'tide\(\)', expected"),
        (build_turn("user", [{"type": "tool_result", "content": [{"type": "image"}]}]), "'image'"),
    ],
)
def test_parse_unreadable_turn_raises_with_row_and_turn(turn, message):
    with pytest.raises(SaedbError, match=f"row 1: turn 2 .*{message}"):
        read_sentences([[USER, turn]])


def test_parse_preference_pair_id_omits_replies_and_distinguishes_rows():
    def read_pair_ids(*rows, source="a"):
        (rows_source,) = open_sources([list(rows)], ReadOptions())
        sentences = parse_sentences(rows_source.iter_rows(), source, None, {})
        return [sentence.columns["pair"] for sentence in sentences][::2]

    row = PAIRS["texts"]
    first, second = read_pair_ids(row, row)
    assert (first[:2], second[:2]) == ("1-", "2-")
    assert read_pair_ids(row | {"chosen": "Secret.", "rejected": "Secret too."}) == [first]
    assert first not in read_pair_ids(row, source="b") + read_pair_ids(row | {"prompt": "Why?"})


CALL = {"name": "tide", "arguments": ARGUMENTS}
CALL_SEGMENT = SEGMENTS[4]


def test_parse_llama_factory_parts_keeps_reasoning_call_and_result():
    parts = build_parts(REASONING, "reasoning", "value")
    parts += build_parts(json.dumps(CALL), "tool_call", "value")
    result = build_turn("user", build_parts(RESULT, "tool_result", "value"))
    assert read_segments([{"messages": [USER, build_turn("assistant", parts), result]}]) == [
        [("user", QUESTION), ("reasoning", REASONING), CALL_SEGMENT, ("tool", RESULT)]
    ]


@pytest.mark.parametrize("content", [None, COMMENT])
def test_parse_response_message_keeps_reasoning_and_calls(content):
    reply = build_turn("assistant", content, reasoning_content=REASONING, tool_calls=[CALL])
    comment = [("assistant", content)] if content else []
    assert read_segments([{"messages": [USER], "response": reply}]) == [
        [("user", QUESTION), ("reasoning", REASONING), *comment, CALL_SEGMENT]
    ]


def test_parse_tool_result_list_of_strings_gives_json():
    (segments,) = read_segments([{"messages": [USER, build_turn("tool", ["noon", "dusk"])]}])
    assert segments[-1] == ("tool", '["noon", "dusk"]')


def test_parse_tool_call_unknown_arguments_key_raises():
    reply = build_turn("assistant", "", tool_calls=[{"name": "tide", "params": ARGUMENTS}])
    with pytest.raises(SaedbError, match="turn 2 calls tide without the key arguments"):
        read_sentences([{"messages": [USER, reply]}])


COMPLETION = {"choices": [{"message": GOOD}]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER], "response": REPLY},
        {"conversations": [USER], "completion": [GOOD]},
        {"messages": [USER, GOOD], "response": "A column."},
        {"input": [USER], "output": REPLY},
        {"request": {"messages": [USER]}, "response": {"message": GOOD, "done": True}},
        {"request": {"messages": [USER]}, "response": json.dumps(COMPLETION)},
    ],
)
def test_parse_reply_in_another_column_gives_assistant_turn(row):
    rows = [row, {"conversations": [USER, GOOD]}]
    assert read_segments(rows) == [[("user", QUESTION), ("assistant", REPLY)]] * 2


@pytest.mark.parametrize(
    "turns",
    [
        [GOOD | {"reasoning_details": build_parts(REASONING, "reasoning.text")}],
        [GOOD | {"thinking_blocks": build_parts(REASONING, "thinking", "thinking")}],
        [build_turn("assistant", REASONING, channel="analysis"), GOOD | {"channel": "final"}],
    ],
)
def test_parse_gateway_reasoning_and_system_prompt_give_segments(turns):
    assert read_segments([{"system_prompt": SYSTEM, "messages": [USER, *turns]}]) == [
        [("system", SYSTEM), ("user", QUESTION), ("reasoning", REASONING), ("assistant", REPLY)]
    ]


def test_parse_text_blocks_around_call_are_separated():
    parts = [*build_parts("One."), {"type": "tool_use", **CALL}, *build_parts("Two.")]
    (segments,) = read_segments([{"messages": [USER, build_turn("assistant", parts)]}])
    assert segments[1:] == [("assistant", "One.\nTwo."), CALL_SEGMENT]


@pytest.mark.parametrize(
    ("row", "column"),
    [
        ({"messages": [USER], "response": {"answer": REPLY}}, "response"),
        ({"instruction": QUESTION, "reasoning": REASONING, "output": REPLY}, "reasoning"),
    ],
)
def test_parse_unread_reply_or_reasoning_column_warns(row, column):
    with pytest.warns(SaedbWarning, match=f"column {column} is stored, but is not part"):
        (sentence,) = read_sentences([row])
    assert sentence.columns == {column: row[column]}
