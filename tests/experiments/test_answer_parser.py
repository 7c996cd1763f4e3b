import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import saeml
from saeml.experiments.multiple_choice.answer_parser import is_answer_final
from saeml.experiments.multiple_choice.templates import read_bundled_templates

# Model-written. # stands for the letter.
PHRASINGS = {
    "en": "The answer is # because it is|# is correct|I pick option #.|It's #, yes|A guess is #",
    "de": "Die Antwort lautet #.|# ist richtig|# stimmt|Option #, weil es stimmt"
    "|Richtig wäre z. B. #",
    "zh": "答案是#选项|选#|正确答案为：#。|#是正确的|我认为应该选择（#）",
    "zh-Hant": "答案是#選項|正確答案為「#」|#才對",
    "es": "La respuesta correcta es la #.|# es la correcta|La # porque sí|A mi juicio, la #",
    "fr": "La bonne réponse est la #.|C'est #|# est correcte|D'après moi, le choix # convient",
    "pt": "A resposta é a letra #.|# é a correta|A opção # está certa|E a resposta é #"
    "|A certa é a: #|# está correta",
    "id": "Jawaban yang benar adalah #.|# adalah jawabannya|Saya memilih # saja|Jawabannya #",
    "ar": "الإجابة الصحيحة هي #|الخيار # هو الصحيح|# صحيح|أختار \u200f(#)",
    "hi": "सही उत्तर # है।|# सही है|विकल्प # सही उत्तर है|उत्तर: #|उत्तर-# है",
    "bn": "সঠিক উত্তর হলো #।|# সঠিক|উত্তর-#|আমি # বেছে নিচ্ছি",
    "sr-Cyrl": "Тачан одговор је #.|# је тачно|А ја бирам опцију # јер је тачна",
    "sr-Latn": "Tačan odgovor je #.|# je tačno|A ja biram opciju # jer je tačna",
}
MARKUP = r"#|**#**|(#)|#) yes|#. Yes|\boxed{#}|<think>D. No</think>#"


def assert_parses_to(output, letter):
    assert saeml.answer_in(output, 4) == letter, output
    for stop in range(len(output)):  # stopping early never changes the answer
        if is_answer_final(output[:stop], 4):
            assert saeml.answer_in(output[:stop], 4) == letter, output[:stop]


@pytest.mark.parametrize("language", read_bundled_templates())
def test_answer_in_any_language_returns_letter(language):
    for phrasing in PHRASINGS[language].split("|") + MARKUP.split("|"):
        for letter in "ABC":
            assert_parses_to(phrasing.replace("#", letter), letter)


@pytest.mark.parametrize(
    "output",
    [
        "b",
        " b.",
        "b) Milk",
        "the answer is b",
        "Ｂ",
        "Одговор: Б",
        "الإجابة: ب",
        "उत्तर: बी",
        "उत्तर: (ख)",
        "উত্তর: খ",
        "Option B",
    ],
)
def test_answer_in_alternate_letter_form_returns_letter(output):
    assert_parses_to(output, "B")


# Model-written. Option # is negated, and D is selected.
NEGATIONS = {
    "en": "# is wrong, so D|Not #. The answer is D.|(#) fails this simple test, so (D)",
    "de": "# ist falsch, also D|Es ist nicht #, sondern D.",
    "zh": "#是错的，所以选D|不是#。答案是D",
    "zh-Hant": "#不對，應該選D",
    "es": "# es incorrecta, así que la D|No es la #. Es la D.",
    "fr": "# est fausse, donc D|Ce n'est pas #, c'est D",
    "pt": "# está errada, então D|Não é a #, é a D",
    "id": "# adalah salah, jadi D|Bukan #, melainkan D",
    "ar": "# خطأ، إذن D|ليس # بل الخيار D",
    "hi": "# गलत है, इसलिए D|उत्तर # नहीं है। उत्तर D है।",
    "bn": "# ভুল, তাই D",
    "sr-Cyrl": "# је нетачно, дакле D|Није #, него D",
    "sr-Latn": "# je netačno, dakle D|Nije #, nego D",
}


@pytest.mark.parametrize("language", read_bundled_templates())
def test_answer_in_two_options_on_line_returns_none(language):
    for phrasing in NEGATIONS[language].split("|"):
        for letter in "ABC":
            assert_parses_to(phrasing.replace("#", letter), None)
    assert_parses_to("B is wrong, so C or D", None)


@pytest.mark.parametrize("language", read_bundled_templates())
def test_answer_in_negated_option_returns_none(language):
    for phrasing in NEGATIONS[language].split("|")[:2]:
        first_clause = re.split("[,，،.。।]| بل", phrasing)[0]
        for letter in "ABC":
            assert_parses_to(first_clause.replace("#", letter) + ".", None)


@pytest.mark.parametrize(
    "output",
    [
        "B: Plant A grows",
        "**B.** Both A and C",
        "The answer is B.\nA is wrong",
        "B is not a mammal",
        "B adalah salah satu planet",
        "B\n\nQuestion: Why?\nA: So",
        "Of A, B, C and D, I pick B. B is sweet.",
    ],
)
def test_answer_in_unrelated_letters_returns_answer(output):
    assert_parses_to(output, "B")


def test_answer_in_unopened_think_block_skips_reasoning():
    assert saeml.answer_in("D: no, rather</think> B", 4) == "B"


@pytest.mark.parametrize(
    "output",
    [
        "<think>The answer is B.",
        "A or B",
        "Entweder A oder B.",
        "A、B、C或D",
        "A, B, C, or D",
        "a, b, c, d",
        "It boils at 100 °C.",
        "La vitamina C ayuda",
        "维生素C",
        "Vitamin-C",
        "Hepatitis-B-Virus",
        "A resposta não sei",
        "There is a",
        "f(a) is small",
        "C'est difficile",
        "C++ is",
        "А он не зна",
    ],
)
def test_answer_in_non_option_letters_returns_none(output):
    assert_parses_to(output, None)


@given(st.text("ABab .,:\n()*or", max_size=12), st.text("ABab .,:\n()*or", max_size=6))
def test_is_answer_final_true_is_stable_under_continuation(prefix, suffix):
    if is_answer_final(prefix, 4):
        assert saeml.answer_in(prefix + suffix, 4) == saeml.answer_in(prefix, 4)
