"""Detects the script of a text, as an ISO 15924 code.

Unicode assigns each letter a script, but Han characters are shared by simplified Chinese (Hans),
traditional Chinese (Hant), Japanese (Jpan) and Korean (Kore). Kana identify Jpan, and Hangul
Kore. Otherwise the script is that of the national character set that encodes most of the text. A
Hans/Hant tie gives Hani, which `ScriptResolver` resolves from the rest of the source.
"""

import re
from collections import Counter, defaultdict
from functools import cache

from fontTools.unicodedata import script

_NEUTRAL_SCRIPTS = {"Zyyy", "Zinh", "Zzzz"}  # Common, Inherited and Unknown
_ASCII_LETTER = re.compile("[A-Za-z]")
_CJK_CODECS = {"Hans": "gb2312", "Hant": "big5", "Jpan": "shift_jis", "Kore": "euc_kr"}
_LANGUAGE_TAGS = {
    "Hans": re.compile(r"(zh|zho|cmn)[-_](hans|cn|sg)\b", re.IGNORECASE),
    "Hant": re.compile(r"(zh|zho|cmn|yue)[-_](hant|tw|hk|mo)\b", re.IGNORECASE),
    "Jpan": re.compile(r"(ja|jpn)($|[-_])", re.IGNORECASE),
    "Kore": re.compile(r"(ko|kor)($|[-_])", re.IGNORECASE),
}
# Chinese may quote kana or Hangul, so Jpan and Kore need a syllable per this many Han characters.
_MAX_HAN_PER_SYLLABLE = 8
# English has about three letters for each character of its Chinese translation.
_CJK_WEIGHTS = dict.fromkeys([*_CJK_CODECS, "Hani"], 3)


@cache
def _get_unicode_script(character: str) -> str | None:
    code = script(character) if character.isalpha() else None
    return None if code in _NEUTRAL_SCRIPTS else code


def _count_unicode_scripts(text: str) -> Counter[str]:
    counts = Counter(map(_get_unicode_script, text))
    del counts[None]
    return counts  # type: ignore[return-value]


def count_letters_by_script(text: str) -> Counter[str]:
    """Count the letters of each script. Han is counted with any accompanying kana or Hangul."""
    counts = _count_unicode_scripts(text)
    han_count, kana_count = counts.pop("Hani", 0), counts.pop("Hira", 0) + counts.pop("Kana", 0)
    syllable_counts = {"Jpan": kana_count, "Kore": counts.pop("Hang", 0)}
    counts.update({code: count for code, count in syllable_counts.items() if count})
    if han_count:
        code = max(syllable_counts, key=syllable_counts.__getitem__)
        has_syllables = syllable_counts[code] * _MAX_HAN_PER_SYLLABLE >= han_count
        counts[code if has_syllables else _classify_han(text)[0]] += han_count
    return counts


def detect_script(text: str) -> str:
    """Return the script with most letters, or Zyyy for none. CJK characters have weight 3."""
    if text.isascii() and _ASCII_LETTER.search(text):
        return "Latn"
    counts = count_letters_by_script(text)
    return max(counts, key=lambda code: counts[code] * _CJK_WEIGHTS.get(code, 1), default="Zyyy")


def _classify_han(text: str) -> tuple[str, set[str]]:
    """Return the most likely script of the Han characters in `text`, and all candidate scripts."""
    han = "".join(character for character in text if _get_unicode_script(character) == "Hani")
    coverage = {code: len(han.encode(codec, "ignore")) for code, codec in _CJK_CODECS.items()}
    chinese_coverage = max(coverage["Hans"], coverage["Hant"])
    candidates = {code for code in coverage if coverage[code] >= chinese_coverage}
    # Shift JIS also encodes most traditional forms, so require a Japanese-only form, such as 駅.
    if coverage["Jpan"] > chinese_coverage and any(map(_is_japanese_only, han)):
        return "Jpan", candidates
    if coverage["Hans"] == coverage["Hant"]:
        return "Hani", candidates
    return "Hans" if coverage["Hans"] > coverage["Hant"] else "Hant", candidates


@cache
def _is_japanese_only(character: str) -> bool:
    codes = [code for code, codec in _CJK_CODECS.items() if character.encode(codec, "ignore")]
    return codes == ["Jpan"]


class ScriptResolver:
    """Resolves ambiguous CJK texts from the script counts of their source, per `language`."""

    def __init__(self) -> None:
        self._counts: defaultdict[str | None, Counter[str]] = defaultdict(Counter)

    def record(self, code: str, language: str | None) -> bool:
        """Count one text's script, and return whether `resolve` might change it."""
        if code in _CJK_CODECS:
            self._counts[language][code] += 1
        return code in _CJK_CODECS or code == "Hani"

    def resolve(self, text: str, code: str, language: str | None) -> str:
        """Return the script implied by `language`, or else used by over two thirds of its texts.

        Return `code` if there is no such script, or if the characters of `text` rule it out.
        """
        counts = self._counts[language]
        tag_scripts = [name for name, tag in _LANGUAGE_TAGS.items() if tag.match(language or "")]
        scripts = tag_scripts or [name for name in counts if 3 * counts[name] > 2 * counts.total()]
        if not scripts or (expected := scripts[0]) == code:
            return code
        letters = _count_unicode_scripts(text)
        if any(letters[name] for name in ("Hira", "Kana", "Hang")):
            return expected if count_letters_by_script(text)[expected] and letters["Hani"] else code
        return expected if expected in _classify_han(text)[1] else code
