"""Extract the selected option from a model's output, independently of its language.

Matching phrases such as "the answer is" would favor the best-covered languages, and language is
the variable that the studies compare. The parser therefore matches letters: an option reference is
a capital letter that is not adjacent to other Latin letters. The first line with one is parsed:

- If it also refers to another option ("B is wrong, so C"), it is ambiguous and gives no answer.
- If it only negates its option ("B is wrong", "not B"), it gives no answer.
- If it starts with an option label ("B: Plant A"), it quotes that option, and the rest is ignored.

Letters are skipped in option lists ("A, B, C or D"), abbreviations ("B.C."), units ("20 °C"),
vitamin names, sentence-initial words ("A cell is", "A resposta é B") and the pronoun in "I think".
A lowercase or non-Latin letter counts only if punctuation delimits it.
"""

import re
import string
import unicodedata
from functools import cache

from saeml_schema.errors import SaedbError

OPTION_LETTERS = string.ascii_uppercase
# Lowercase, Cyrillic, Arabic, Devanagari and Bengali forms. Devanagari and Bengali also enumerate
# options with their first consonants. Letters after E have only their lowercase form.
_FORMS_BY_LETTER = {letter: letter.lower() for letter in OPTION_LETTERS} | {
    "A": "a А أ ए क এ ক",
    "B": "b Б В ب बी ख বি খ",
    "C": "c Ц С ج सी ग সি গ",
    "D": "d Д د डी घ ডি ঘ",
    "E": "e Е هـ ई ङ ই ঙ",
}
_LETTER_BY_FORM = {
    form: letter for letter, forms in _FORMS_BY_LETTER.items() for form in forms.split()
}
_LATIN = "0-9A-Za-zÀ-ÖØ-öø-ɏ"
_OPENERS, _CLOSERS = r"""\s*_`"'“„«「(\[{$""", r"""*_`"'”“»」)\]}$"""
_DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_SENTENCE_START = re.compile(rf"(?:\A|[\n.!?。:])[{_OPENERS}]*\Z")
_NON_OPTION_PREFIX = re.compile(
    r"(?:°\s?|\d |\b[A-Z]\.|\bz\. ?|(?i:vitamin\w*|витамин\w*|فيتامين|विटामिन|ভিটামিন)[ -]|生素)\Z"
)
# Some letters are also words in a Latin-script language. "A cell is" and "A is right" differ only
# in the second word, so this lists words that never follow an article, for each such language.
_WORD_LETTERS = "AEIOSUY"
_WORDS_AFTER_OPTION = (
    "is|seems|because|ist|stimmt|scheint|wäre|weil|es|é|está|parece|sería|seria|porque|pois"
    "|est|semble|serait|parce|adalah|benar|yang|karena|je|izgleda|jer"
    "|has|appears|fits|describes|explains|best (?:describes|explains|fits)"
    "|muss|sollte|passt|debe|deve|doit|convient|harus|mora"
)
_ARTICLE_SUFFIX = re.compile(
    rf" (?!(?:{_WORDS_AFTER_OPTION}|would|was|must|should|could)\b)[A-Za-zÀ-ɏ]"
)
_PRONOUN_SUFFIX = re.compile(rf" (?!(?:{_WORDS_AFTER_OPTION}|and|or)\b)[A-Za-z]")  # follows "I"
# "Not" directly before a letter and "wrong" directly after it, in each template language.
_NEGATION_PREFIX = re.compile(
    r"(?i:\b(?:not|isn['’]t|nicht|no es|pas|não é|bukan|nije|није|ليس|ليست)(?: (?:la|el|a|o))?"
    rf"|不是)[{_OPENERS}]*\Z"
)
_NEGATION_SUFFIX = re.compile(
    rf"[{_CLOSERS}]*\s?(?:[选選][项項])?(?:"
    "is (?:wrong|incorrect|not (?:right|correct))|ist (?:falsch|nicht (?:richtig|korrekt))"
    "|es (?:incorrect|errónea)|no es correct|est (?:faux|fausse|incorrect)|n['’]est pas correct"
    "|(?:está|é) (?:errad|incorret)|não (?:está|é) corret|(?:adalah )?salah(?! satu)|tidak benar"
    "|је (?:нетач|погреш)|није тач|je (?:netač|pogreš)|nije tač"
    r"|(?:是?[错錯][误誤]?|是?不(?:[对對]|正[确確]))的?(?!\w)"
    "|خطأ|خاطئ|غير صحيح|गलत|(?:सही )?नहीं|ভুল|(?:সঠিক )?নয)"
)
_DELIMITER_SUFFIX = re.compile(rf"[):*]|[{_CLOSERS}]*[.。।!]?\s*\Z")
_LEADING_MARKUP = re.compile(rf"[{_OPENERS}]*")
_LABEL_SUFFIX = re.compile(rf"[{_CLOSERS}]*(?:[:。।]|\.[{_CLOSERS}]*\s)")


def strip_reasoning(output: str) -> str:
    """Return the text after a <think> block, which is empty if the block is unterminated."""
    return output.rpartition("</think>")[2].partition("<think>")[0]


def answer_in(output: str, n_options: int) -> str | None:
    """Return the option letter that a model's output selects, or None if absent or ambiguous.

    The rule is the same for every language. Text inside <think> is ignored.

    Args:
        output: The text that the model generated after the prompt.
        n_options: Number of options in the question, from 2 to 26.

    Example:
        >>> saeml.answer_in("La respuesta correcta es la B.", 4)
        'B'
        >>> saeml.answer_in("A cell is small.", 4) is None
        True
        >>> saeml.answer_in("B is wrong, so C", 4) is None
        True
    """
    if n_options not in range(2, len(OPTION_LETTERS) + 1):
        raise SaedbError(f"n_options must be from 2 to {len(OPTION_LETTERS)}, got {n_options}.")
    return _parse_answer(output, n_options)[0]


def is_answer_final(output: str, n_options: int) -> bool:
    """Return whether no continuation of `output` can change its parsed answer."""
    return _parse_answer(output, n_options)[1]


def _parse_answer(output: str, n_options: int) -> tuple[str | None, bool]:
    """Return the answer, and whether it is final."""
    text = unicodedata.normalize("NFKC", _DIRECTION_MARKS.sub("", strip_reasoning(output)))
    letter_pattern, list_pattern = _compile_patterns(int(n_options))
    for line in text.splitlines(keepends=True):
        list_offsets = {i for match in list_pattern.finditer(line) for i in range(*match.span())}
        matches = list(filter(_is_option_reference, letter_pattern.finditer(line)))
        if not (first := next((m for m in matches if m.start() not in list_offsets), None)):
            continue
        letter = _LETTER_BY_FORM.get(first[0], first[0])
        before, after = _get_context(first)
        if _LEADING_MARKUP.fullmatch(line[: first.start()]) and _LABEL_SUFFIX.match(after):
            return letter, True
        forms = [match[0] for match in matches[matches.index(first) :]]
        is_ambiguous = any(_LETTER_BY_FORM.get(form, form) != letter for form in forms)
        is_negated = _NEGATION_PREFIX.search(before) or _NEGATION_SUFFIX.match(after)
        return None if is_ambiguous or is_negated else letter, line.endswith("\n")
    return None, False


def _get_context(match: re.Match[str]) -> tuple[str, str]:
    """Return up to 40 characters before `match`, and the rest of its line."""
    return match.string[max(match.start() - 40, 0) : match.start()], match.string[match.end() :]


def _is_option_reference(match: re.Match[str]) -> bool:
    """Return whether an isolated letter refers to an option, and is not a word or a unit."""
    form, (before, after) = match[0], _get_context(match)
    if _NON_OPTION_PREFIX.search(before):
        return False
    starts_sentence = _SENTENCE_START.search(before)
    if form not in _LETTER_BY_FORM:  # a Latin capital
        if form == "I" and _PRONOUN_SUFFIX.match(after):
            return False
        return not (starts_sentence and form in _WORD_LETTERS and _ARTICLE_SUFFIX.match(after))
    is_label = starts_sentence and re.match(r"\.\s", after)
    # A lowercase a or e can be a word, as in a truncated "there is a" or in "a resposta é a: B".
    is_word = (
        form in _WORD_LETTERS.lower() and not starts_sentence and after.strip()[:1] in ("", ":")
    )
    return bool(is_label or (_DELIMITER_SUFFIX.match(after) and not is_word))


@cache
def _compile_patterns(n_options: int) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the patterns for an isolated option letter and for a list of such letters."""
    letters = OPTION_LETTERS[:n_options]
    boundary = rf"(?![{_LATIN}+#]|['’-][{_LATIN}]|\.[A-Z]\.|\s?=)"
    capital = rf"(?<![{_LATIN}])[{letters}]{boundary}"
    forms = "|".join(form for form, letter in _LETTER_BY_FORM.items() if letter in letters)
    alternate = rf"(?<![^{_OPENERS}:,])(?<!\w[('])(?:{forms})(?!\w)"  # excludes the a of f(a)
    # List separators: a comma, a slash, or a short word such as "or", "oder" or "或".
    comma, word = r"\s*[,،、/]\s*", r"(?:\s+[^\W\d]{1,4}\s+|\s?[^\0-\u024f\W]{1,2})"
    lists = [
        f"{element}(?:{comma}|{word}){element}(?:(?:{comma}|,?{word}){element})*"
        for element in (f"[(*]*{capital}[)*]*", alternate)
    ]
    return re.compile(f"{capital}|{alternate}"), re.compile("|".join(lists))
