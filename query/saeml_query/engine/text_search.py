"""Finds a word, a phrase or a regular expression in the selected sentences' texts.

DuckDB's regular expressions are fast, but have only ASCII word boundaries and return no offsets.
They therefore only select candidate texts, in which the `regex` package locates the matches.
"""

import math
import time
import unicodedata
from array import array
from collections import Counter
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np
import regex

from saeml_query.arguments import NoMatchError
from saeml_query.engine.selection import Selection
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError, format_list, option
from saeml_schema.memory import check_memory

MAX_PATTERN_LENGTH = 1_000
MAX_OCCURRENCES = 10_000_000
_BYTES_PER_OCCURRENCE = 120  # 60 while sorting, in the half of the limit that DuckDB leaves
MAX_REPEAT_PRODUCT = 100_000  # `regex` unrolls counted repeats in memory
# The timeout is a token bucket, capped at BASE_TIMEOUT_SECONDS and refilled per character.
BASE_TIMEOUT_SECONDS, _TIMEOUT_SECONDS_PER_CHAR = 2.0, 1e-5

# Scripts without spaces between words. Line_Break=SA covers Thai, Lao, Khmer and related scripts.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=SA}"
WORD_CHARACTER = rf"[^\W{_UNSPACED}]"
_APOSTROPHES, _I_VARIANTS = "'’", "iIİı"
_MAX_SAMPLE_TEXTS, _MAX_SAMPLE_CHARS = 5_000, 1_000_000  # for suggestions


class Occurrences(NamedTuple):
    """Non-overlapping matches, sorted by sentence ID and offset."""

    sentence_ids: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def find_occurrences(selection: Selection, pattern: str, is_regex: bool, case: bool) -> Occurrences:
    """Return the matches of `pattern`, or raise `NoMatchError` with suggestions."""
    if not (isinstance(pattern, str) and pattern.strip()) or regex.search(r"\p{Cs}", pattern):
        raise SaedbError(f"The pattern must be non-empty UTF-8 text, got {pattern!r:.60}.")
    if (length := len(pattern)) > MAX_PATTERN_LENGTH:
        raise SaedbError(f"Pattern length must be at most {MAX_PATTERN_LENGTH:,}, got {length:,}.")
    context, flags = selection.context, 0 if case else regex.IGNORECASE
    sentences = context.require_table("sentences")
    texts = f"(SELECT sentence, text FROM {sentences} WHERE {selection.where})"
    if is_regex:
        expression, candidates = _compile_user_regex(pattern, flags), texts
    else:
        expression = regex.compile(_build_word_regex(pattern), flags)
        candidates = f"(FROM {texts} WHERE {_build_candidate_condition(pattern)})"
    if not len(matches := _search_texts(selection, expression, candidates)):
        raise _build_no_match_error(selection, texts, pattern, is_regex, case)
    order = np.argsort(matches[:, 0], kind="stable")  # a sentence's matches are already sorted
    return Occurrences(*(column[order] for column in matches.T))


def _list_unicode_forms(phrase: str) -> list[str]:
    phrase = " ".join(phrase.split())
    nfc, nfd = unicodedata.normalize("NFC", phrase), unicodedata.normalize("NFD", phrase)
    return list(dict.fromkeys([phrase, nfc, nfd]))


def _needs_boundary(char: str) -> bool:
    return bool(regex.match(WORD_CHARACTER, char))


def _build_word_regex(phrase: str) -> str:
    char_classes = {" ": r"\s+"} | dict.fromkeys(_APOSTROPHES, f"[{_APOSTROPHES}]")
    return "|".join(
        (f"(?<!{WORD_CHARACTER})" if _needs_boundary(form[0]) else "")
        + "".join(char_classes.get(char, regex.escape(char)) for char in form)
        + (f"(?!{WORD_CHARACTER})" if _needs_boundary(form[-1]) else "")
        for form in _list_unicode_forms(phrase)
    )


def _build_candidate_condition(phrase: str) -> str:
    """Return an SQL condition that selects a small superset of `_build_word_regex`'s matches."""
    char_classes = {" ": r"[\s\v\x1c-\x1f\x85\p{Z}]+"}
    for variants in (_APOSTROPHES, _I_VARIANTS):
        char_classes |= dict.fromkeys(variants, f"[{variants}]")
    forms = _list_unicode_forms(phrase)
    substring = "|".join(
        "".join(char_classes.get(char, rf"\x{{{ord(char):x}}}") for char in form) for form in forms
    )
    prefix = "(?:^|[^a-z])" if all(_needs_boundary(form[0]) for form in forms) else ""
    suffix = "(?:$|[^a-z])" if all(_needs_boundary(form[-1]) for form in forms) else ""
    # The first pattern is redundant, but rejects most texts several times faster.
    patterns = map(quote_literal, (substring, f"{prefix}(?:{substring}){suffix}"))
    return " AND ".join(f"regexp_matches(text, {pattern}, 'i')" for pattern in patterns)


def _compile_user_regex(pattern: str, flags: int) -> regex.Pattern:
    counts = regex.findall(r"\{(\d+)[,}]", regex.sub(r"\s|#.*\n", "", pattern))
    if math.prod(max(int(count), 1) for count in counts) > MAX_REPEAT_PRODUCT:
        raise SaedbError(f"The counts in {pattern!r} multiply to more than {MAX_REPEAT_PRODUCT:,}.")
    try:
        return regex.compile(pattern, flags)
    except (regex.error, RecursionError, ValueError, KeyError) as error:
        raise SaedbError(
            f"{pattern!r} is not a regular expression ({error}). "
            f"To search for it literally, omit {option('regex', True)}."
        ) from None


def _search_texts(selection: Selection, expression: regex.Pattern, texts: str) -> np.ndarray:
    """Return a row (sentence, start, stop) for each non-empty match."""
    cursor, matches = selection.context.execute(f"FROM {texts}"), array("q")
    timeout = BASE_TIMEOUT_SECONDS
    while batch := cursor.fetchmany(1_000):
        for sentence_id, text in batch:
            timeout = min(timeout, BASE_TIMEOUT_SECONDS) + len(text) * _TIMEOUT_SECONDS_PER_CHAR
            start_time = time.thread_time()
            try:
                for match in expression.finditer(text, timeout=max(timeout, 0)):
                    if match.end() > match.start():
                        matches.extend((sentence_id, *match.span()))
            except (TimeoutError, MemoryError):
                raise SaedbError(
                    f"The regular expression timed out at sentence {sentence_id}, or ran out of "
                    "memory. Avoid nested quantifiers, as in (a+)+, and a leading .*"
                ) from None
            timeout -= time.thread_time() - start_time
            if len(matches) > 3 * MAX_OCCURRENCES:  # three integers per match
                raise SaedbError(
                    f"The pattern occurs more than {MAX_OCCURRENCES:,} times. "
                    f"Filter the sentences with {option('where')}."
                )
        check_memory(
            len(matches) // 3 * _BYTES_PER_OCCURRENCE,
            f"Holding the first {len(matches) // 3:,} occurrences",
            hint=f"Filter the sentences with {option('where')}",
        )
    return np.frombuffer(matches, np.int64).reshape(-1, 3)


def _build_no_match_error(
    selection: Selection, texts: str, pattern: str, is_regex: bool, case: bool
) -> NoMatchError:
    subject = "selected sentence" if selection.is_filtered else "sentence"
    message = f"No {subject} has {'a match of ' if is_regex else ''}{pattern!r}."
    query = (regex.sub(r"\\\w|[^\w\s]", "", pattern) if is_regex else pattern).strip().lower()
    words = [word for word, _ in _count_sample_words(selection, texts, query).most_common()]
    superstrings = [word for word in words if query and query in word.lower()][:5]
    by_lowercase = {word.lower(): word for word in reversed(words)}
    close_matches = [
        by_lowercase[word]
        for term in query.split()[:3]
        for word in get_close_matches(term, by_lowercase, cutoff=0.5)
    ]
    if suggestions := list(dict.fromkeys(superstrings + close_matches)):
        message += f" The nearest words are: {format_list(suggestions)}."
    else:
        message += f" Common words are: {format_list(words[:8])}."
    if case and query in by_lowercase:
        message += f" For a case-insensitive search, omit {option('case', True)}."
    elif not is_regex and (superstrings or regex.search(r"[\\|*+\[^$]", pattern)):
        message += f" For part of a word, or a regular expression, pass {option('regex', True)}."
    return NoMatchError(message)


def _count_sample_words(selection: Selection, texts: str, query: str) -> Counter[str]:
    """Count the words in a sample of `texts`; in unspaced scripts, n-grams as long as `query`."""
    sample = ""
    for condition in (f"contains(lower(text), {quote_literal(query)})", "true"):
        sql = f"SELECT text[:10000] FROM {texts} WHERE {condition} LIMIT {_MAX_SAMPLE_TEXTS}"
        rows = selection.context.execute(sql).fetchall()
        sample += "\n".join(text for (text,) in rows)[:_MAX_SAMPLE_CHARS] + "\n"
    counts = Counter(regex.findall(f"{WORD_CHARACTER}+", sample))
    if not counts or regex.search(f"[{_UNSPACED}]", query):
        ngram = f"[{_UNSPACED}]{{{min(max(len(query), 1), 8)}}}"
        counts.update(regex.findall(ngram, sample, overlapped=True))
    return counts
