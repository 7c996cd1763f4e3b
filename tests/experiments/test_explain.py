import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest

import saeml
from saeml.experiments import autointerp
from saeml.experiments.autointerp import _compute_detection_score, _parse_label

ANIMALS = ["cat", "dog", "owl"]
API_KEY = "sk-not-a-real-key-123"


def generate_oracle_reply(prompt):
    """Label a feature with its marked word, and detect the excerpts that contain that word."""
    if match := re.search(r"\d\. .*<<(.*?)>>", prompt):
        return f'<think>Hm.</think>\nLabel:\n"{match[1]}"\nThat is my label.'
    word = re.search("responds to: (.*)", prompt)[1]
    return ", ".join(re.findall(rf"^(\d+)\. .*{re.escape(word)}", prompt, re.M))


@pytest.fixture
def server():
    """A mock LLM server. `reply` gives a content, a choice, a status or (status, body)."""
    state = SimpleNamespace(reply=generate_oracle_reply, prompts=[], keys=set(), requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.prompts.append(prompt := request["messages"][0]["content"])
            state.keys.add(key := self.headers["Authorization"])
            reply = state.reply(prompt)
            state.requests.append((request, self.headers))
            if "max_tokens" in request and request["model"] == "reasoner":
                reply = 400, {"error": {"param": "max_tokens", "code": "unsupported_parameter"}}
            elif isinstance(reply, int):
                reply = reply, {"error": key}
            elif not isinstance(reply, tuple):
                choice = reply if isinstance(reply, dict) else {"message": {"content": reply}}
                reply = 200, {"choices": [choice]}
            status, body = reply
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Retry-After-Ms", "1")
            self.send_header("Location", f"{state.url}/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        state.url = f"http://127.0.0.1:{http.server_port}/v1"
        yield state
        http.shutdown()


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Features 0 to 2 fire on an animal each, 3 fires once, 4 never, and 5 in every text."""
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    tokens = [["The ", ANIMALS[index % 3], f" number {index}.", " End"] for index in range(45)]
    values = np.zeros((45, 4, 6))
    values[range(45), 1, np.arange(45) % 3] = 1 + np.arange(45)
    values[0, 2, 3] = values[:, 3, 5] = 1
    store = saeml.create(tmp_path / "store")
    store.append(["".join(parts) for parts in tokens], list(values), tokens=tokens, sae="s")
    return store


def explain(store, server, **options):
    options = {"key_variable": "OPENAI_API_KEY", "explainer": "m"} | options
    return store.explain(url=server.url, **options).fetchall()


def test_explain_scores_held_out_examples_and_does_not_store_key(store, server, run_cli):
    messages = []
    assert explain(store, server, dry_run=True, say=messages.append)[0][2] is None
    assert "up to 8 requests" in messages[0] and not server.prompts
    key_flags = "--key-variable", "OPENAI_API_KEY"
    run_cli("explain", store.path, "--url", server.url, "--explainer", "m", *key_flags)
    assert store.refresh().sql(
        "SELECT label, score, source FROM labels ORDER BY feature"
    ).fetchall() == [
        *((animal, 1, "model:m") for animal in ANIMALS),
        ("number 0.", None, "model:m"),
    ]

    def find_cat_examples(marker):
        text = "\n".join(prompt for prompt in server.prompts if marker in prompt)
        return set(re.findall(r"cat(?:>>)? (number \d+)", text))

    labeling, detection = find_cat_examples("<<cat>>"), find_cat_examples("responds to: cat")
    assert len(labeling | detection) == len(labeling) + len(detection) == 15
    assert "number 42" in labeling  # the max-activating example
    assert len(server.prompts) == 7 and server.keys == {f"Bearer {API_KEY}"}
    assert not any(
        API_KEY.encode() in path.read_bytes() for path in store.path.rglob("*") if path.is_file()
    )


@pytest.mark.parametrize("detection_reply", ["none", " ".join(map(str, range(1, 30)))])
def test_explain_constant_guess_scores_chance_and_sanitizes_label(store, server, detection_reply):
    label = f"<script>{{label}}'); DROP TABLE labels \ud800 {API_KEY}"
    server.reply = lambda prompt: label if "<<" in prompt else detection_reply
    ((*_, saved_label, score, _),) = explain(store, server, feature=0)
    assert (saved_label, score) == ("<script>{label}'); DROP TABLE labels ? [key]", 0.5)
    assert "<script>" not in store.top(0).html()


def test_explain_other_server_receives_no_openai_credentials(store, server, monkeypatch):
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: private")
    explain(store, server, feature=0, key_variable=None)
    assert server.keys == {"Bearer none"}
    assert not any("private" in str(headers) for _, headers in server.requests)


def test_explain_label_is_deleted_with_its_example_also_during_request(store, server):
    def remove_example_then_reply(prompt):
        if "<<dog" in prompt:
            saeml.open(store.path).remove(where="sentence = 43")
        return generate_oracle_reply(prompt)

    server.reply = remove_example_then_reply
    explain(store, server, limit=3, concurrency=1)
    store.remove(where="sentence = 42")
    assert store.sql("SELECT label FROM labels").fetchall() == [("owl",)]


def test_explain_dense_feature_is_labelled_only_when_named(store, server):
    assert [row[1] for row in explain(store, server, limit=0, dry_run=True)] == [0, 1, 2, 3]
    assert explain(store, server, feature=5, save=False)[0][2] == "End"
    assert not store.refresh().sql("FROM labels").rows()


@pytest.mark.parametrize(
    "bad_reply",
    [
        "",
        "I'm sorry, but I can't help with that.",
        {"message": {"content": None, "refusal": "No."}},
        {"message": {"content": "Let me see. Excerpt 1"}, "finish_reason": "length"},
    ],
)
def test_explain_incomplete_reply_gives_null_and_is_retried(store, server, bad_reply):
    def generate_reply(prompt):
        is_bad = "<<cat" in prompt or "responds to: dog" in prompt
        return bad_reply if is_bad else generate_oracle_reply(prompt)

    server.reply = generate_reply
    with pytest.warns(saeml.SaedbWarning, match="got no (label|score): 1"):
        rows = explain(store, server, limit=3)
    assert [row[2:4] for row in rows] == [(None, None), ("dog", None), ("owl", 1)]
    server.prompts.clear()
    server.reply = generate_oracle_reply
    assert [row[2:4] for row in explain(store, server, limit=3)] == [(name, 1) for name in ANIMALS]
    assert len(server.prompts) == 3


@pytest.mark.parametrize(
    "refusal",
    [
        "I can't help with that.",
        {"message": {"content": None, "refusal": "No."}},
        (400, {"error": {"code": "content_filter"}}),
    ],
)
def test_explain_initial_refusals_do_not_stop_run(store, server, monkeypatch, refusal):
    monkeypatch.setattr(autointerp, "_MAX_INITIAL_FAILURES", 2)
    server.reply = lambda prompt: generate_oracle_reply(prompt) if "owl" in prompt else refusal
    with pytest.warns(saeml.SaedbWarning, match="got no label: 2"):
        rows = explain(store, server, limit=3, concurrency=1)
    assert [row[2] for row in rows] == [None, None, "owl"]


def test_explain_initial_truncations_stop_run(store, server, monkeypatch):
    monkeypatch.setattr(autointerp, "_MAX_INITIAL_FAILURES", 2)
    server.reply = lambda _: {"message": {"content": ""}, "finish_reason": "length"}
    with pytest.raises(saeml.SaedbError, match=r"truncated\. Raise new_tokens="):
        explain(store, server, limit=3, concurrency=1)
    assert len(server.prompts) == 2


def test_explain_reasoning_model_gets_its_limit_and_content_parts_are_read(store, server):
    server.reply = lambda prompt: [
        {"type": "thinking", "thinking": []},
        {"type": "text", "text": generate_oracle_reply(prompt)},
    ]
    rows = explain(store, server, feature=0, explainer="reasoner", new_tokens=50)
    assert rows[0][2:4] == ("cat", 1) and server.requests[-1][0]["max_completion_tokens"] == 50


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (404, "model_not_found", "does not have the model of explainer='m'"),
        (429, "insufficient_quota", "quota is used up"),
        (429, "rate_limit_exceeded", "lower concurrency="),
    ],
)
def test_explain_server_error_stops_at_once_with_cause(store, server, status, code, message):
    server.reply = lambda _: (status, {"error": {"code": code}})
    with pytest.raises(saeml.SaedbError, match=message):
        explain(store, server, concurrency=1, retries=0)
    assert len(server.prompts) == 1


def test_explain_after_failure_keeps_labels_and_resumes(store, server):
    server.reply = lambda prompt: 401 if "<<owl" in prompt else generate_oracle_reply(prompt)
    with pytest.raises(saeml.SaedbError, match="Check the key in OPENAI_API_KEY") as caught:
        explain(store, server, concurrency=1)
    assert API_KEY not in str(caught.value) and len(store.refresh().sql("FROM labels")) == 2
    retryable_statuses = [429, 503]
    server.prompts.clear()
    server.reply = lambda prompt: (
        retryable_statuses.pop() if retryable_statuses else generate_oracle_reply(prompt)
    )
    assert [row[2] for row in explain(store, server, limit=3)] == ANIMALS
    assert len(server.prompts) == 2 + 2  # two retries, then the missing label and its score


def test_explain_concurrent_requests_survive_one_refusal(store, server):
    barrier = threading.Barrier(3, timeout=20)

    def generate_reply(prompt):
        if "<<" in prompt:
            barrier.wait()
        return 400 if "<<dog" in prompt else generate_oracle_reply(prompt)

    server.reply = generate_reply
    with pytest.warns(saeml.SaedbWarning, match="got no label: 1"):
        assert [row[2] for row in explain(store, server, limit=3)] == ["cat", None, "owl"]


def test_explain_feature_set_keeps_imported_label_precedence(store, server):
    store.import_labels([{"feature": 1, "label": "mine"}])
    store.save_set("pets", [0, 1, 4], sae="s")
    with pytest.warns(saeml.SaedbWarning, match="never fire"):
        assert [row[1] for row in explain(store, server, only="pets")] == [0, 1]
    assert [row["label"] for row in store.features(feature=[0, 1])] == ["cat", "mine"]


def test_explain_respects_url_and_where_and_ignores_redirects(store, server, run_cli):
    assert "--url" in run_cli("explain", store.path, "--explainer", "m", fails=True)
    with pytest.raises(saeml.SaedbError, match=r"must be an HTTP\(S\) URL such as"):
        store.explain(url="", explainer="m")
    explain(store, server, feature=0, where="sentence < 30")
    assert max(map(int, re.findall(r"number (\d+)", "".join(server.prompts)))) < 30
    server.prompts.clear()
    server.reply = lambda _: 307
    with pytest.raises(saeml.SaedbError, match="failed"):
        explain(store, server, feature=1)
    assert len(server.prompts) == 1


@pytest.mark.parametrize("reply", ["1, 2, 3, 5", "1-3, 5", "1–3 and 5.", "Excerpts 1 to 3, 5"])
def test_detection_score_number_range_includes_all_members(reply):
    assert _compute_detection_score(reply, (True, True, True, False, True, False)) == 1


@pytest.mark.parametrize("reply", ["Label: **nouns**", '**Label:** "nouns"', "Label:\n\nnouns"])
def test_parse_label_strips_label_prefix(reply):
    assert _parse_label(reply) == "nouns"


def test_sample_examples_long_active_texts_get_negatives_of_same_length_and_offset(tmp_path):
    # The feature fires on the last token of 20 long texts. Of the other 200 texts, 20 are long.
    tokens = [["x" * (300 if index < 40 else 9), f" {index:03}."] for index in range(220)]
    values = np.zeros((220, 2, 1))
    values[:20, 1, 0] = 1
    store = saeml.create(tmp_path / "store")
    store.append(list(map("".join, tokens)), list(values), tokens=tokens, sae="s")
    detection = autointerp.ExampleSampler(store, None, 0).sample_examples("s", 0).detection
    assert sorted(is_active for _, is_active in detection) == [False] * 10 + [True] * 10
    assert {(len(text), text[-1]) for text, _ in detection} == {(85, ".")}
