"""Script detection for single texts, and resolution of ambiguous texts within a source."""

from itertools import count, islice

import pytest

from saeml_ingest.inputs.script_detection import detect_script
from saeml_ingest.inputs.sentences import parse_sentences
from saeml_ingest.inputs.source_resolver import iter_memory_rows


@pytest.mark.parametrize(
    ("text", "script"),
    [
        ("Čaša", "Latn"),
        ("Чаша iOS!!", "Cyrl"),
        ("你好", "Hani"),
        ("مرحبا", "Arab"),
        ("1990.", "Zyyy"),
        ("我们明天见面。", "Hans"),
        ("我們明天見面。", "Hant"),
        ("他們看着這個門。", "Hant"),  # 着 is Hong Kong's form, which Big5 lacks
        ("我们都很喜欢这家叫の的小饭馆。", "Hans"),
        ("すみません。", "Jpan"),
        ("新幹線の時刻表", "Jpan"),
        ("テレビとiPad番組", "Jpan"),
        ("横浜駅前図書館", "Jpan"),
        ("감사합니다", "Kore"),
        ("這是 Maria Novak 說的話。", "Hant"),
        ("Microsoft で働きます", "Jpan"),
        ("Barcelona에 갑니다", "Kore"),
        ("The sign said 歡迎 in red.", "Latn"),
        ("大韓民國은 나라다", "Kore"),
    ],
)
def test_detect_script_returns_dominant_script(text, script):
    assert detect_script(text) == script


def resolve_scripts(rows):
    return [
        sentence.script for sentence in parse_sentences(iter_memory_rows(rows), "file", None, {})
    ]


@pytest.mark.parametrize(
    ("texts", "scripts"),
    [
        (["你好", "Hello", "我们见面"], ["Hans", "Latn", "Hans"]),
        (["我們見面", "你好"], ["Hant", "Hant"]),
        (["你好", "我们见面", "我們見面"], ["Hani", "Hans", "Hant"]),
        (["東京", "はい", "いいえ", "どうも"], ["Jpan"] * 4),
        (["我们", "這個", "见面", "说话"], ["Hans", "Hant", "Hans", "Hans"]),
    ],
)
def test_resolve_ambiguous_text_follows_source(texts, scripts):
    assert resolve_scripts(texts) == scripts


def test_resolve_explicit_script_and_language_take_precedence():
    rows = [
        {"text": "你好", "script": "Hani"},
        {"text": "你好", "language": "zh-TW"},
        {"text": "東京", "language": "ja"},
        {"text": "我们见面"},
    ]
    assert resolve_scripts(rows) == ["Hani", "Hant", "Jpan", "Hans"]


def test_resolve_infinite_ambiguous_source_still_yields():
    sentences = parse_sentences(iter_memory_rows("你好" for _ in count()), "file", None, {})
    assert [sentence.line for sentence in islice(sentences, 2500)] == list(range(1, 2501))
