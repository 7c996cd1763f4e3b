import json
from string import ascii_uppercase

import pytest
from transformers import AutoModelForCausalLM

import saeml
from saeml.data.settings import DATA_DIRECTORY
from saeml.experiments.multiple_choice.templates import read_bundled_templates
from saeml.experiments.prompt_reader import Prompt, read_prompts
from saeml.studies.triplet_reader import to_latin
from tiny_models import load_reference_model

OPTIONS = ["None", "1.50", "True", "a, b"]
OPTION_COLUMNS = dict(zip(["option_a", "option_b", "option_c", "option_d"], OPTIONS, strict=True))
CHOICES = [{"text": text, "label": str(index)} for index, text in enumerate(OPTIONS, 1)]
CSV_ROW = 'Why?,None,1.50,True,"a, b",C'
LAYOUTS = {
    "arc.jsonl": {"id": "q", "question": {"stem": "Why?", "choices": CHOICES}, "answerKey": "3"},
    "arc-hf.jsonl": {
        "id": "q",
        "question": "Why?",
        "choices": {"text": OPTIONS, "label": list("ABCD")},
        "answerKey": "C",
    },
    "m-arc.json": [
        {"id": "q", "instruction": "Why?", **OPTION_COLUMNS, "option_e": None, "answer": "C"}
    ],
    "mmlu-hf.jsonl": {"question": "Why?", "subject": "x", "choices": OPTIONS, "answer": 2},
    "global.json": {"sample_id": "q", "question": "Why?", **OPTION_COLUMNS, "answer": "c"},
    "astronomy_test.csv": f"{CSV_ROW}\n",
    "mmmlu.csv": f",Question,A,B,C,D,Answer,Subject\n0,{CSV_ROW},astronomy\n",
    "numbered.csv": f"question,choice0,choice1,choice2,choice3,answer\n{CSV_ROW}\n",
    "from-zero.csv": f"question,choice0,choice1,choice2,choice3,answer\n{CSV_ROW[:-1]}2\n",
    "by-text.json": [{"question": "Why?", "options": OPTIONS, "answer": "True"}],
    "labels.json": [
        {"question": "Why?", "label": list("1234"), "answer": "3"}
        | dict(zip("1234", OPTIONS, strict=True))
    ],
}


def write_file(path, content):
    path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def get_segment_texts(row, name):
    return [
        row["text"][span["start"] : span["stop"]]
        for span in row["segments"]
        if span["segment"] == name
    ]


@pytest.mark.parametrize("name", LAYOUTS)
def test_prompts_all_layouts_produce_same_prompt(tmp_path, name):
    (row,) = saeml.prompts(write_file(tmp_path / name, LAYOUTS[name]), language="en")
    assert row["text"].endswith(
        "\nQuestion:\nWhy?\nChoices:\nA: None\nB: 1.50\nC: True\nD: a, b\nAnswer:"
    )
    assert (row["answer"], get_segment_texts(row, "option"), get_segment_texts(row, "label")) == (
        "C",
        OPTIONS,
        list("ABCD"),
    )
    assert row["id"] in ("q", "0", f"{name.partition('.')[0]}/1")


def test_prompts_belebele_copa_and_empty_options_parse():
    answers = {f"mc_answer{index}": text for index, text in enumerate(OPTIONS, 1)}
    rows = saeml.prompts(
        [
            {
                "link": "l",
                "question_number": 2,
                "flores_passage": "So.",
                "question": "Why?",
                **answers,
                "correct_answer_num": "4",
            },
            {
                "premise": "Wet.",
                "choice1": "Rain",
                "choice2": "Sun",
                "question": "cause",
                "label": 0,
                "idx": 5,
            },
            {
                "id": 1,
                "question": "Why?",
                **OPTION_COLUMNS,
                "option_b": "",
                "answer": "D",
                "language": "English",
            },
        ],
        language="en",
    )
    assert [(row["id"], row["answer"], *get_segment_texts(row, "question")) for row in rows] == [
        ("l#2", "D", "So.\nWhy?"),
        (5, "A", "Wet. What was the cause?"),
        (1, "C", "Why?"),
    ]
    assert rows[2]["input_language"] == "English"


def test_prompts_invalid_questions_warn_or_raise(tmp_path):
    valid_row = LAYOUTS["arc.jsonl"]
    file = write_file(
        tmp_path / "a.jsonl",
        "\n".join(map(json.dumps, [valid_row, valid_row | {"answerKey": "@"}])),
    )
    with pytest.warns(saeml.SaedbWarning, match=r"Skipped .*line 2: answer key '@' matches none"):
        assert len(saeml.prompts(file, language="en")) == 1
    with pytest.raises(saeml.SaedbError, match="unknown layout, with the columns: q, gold"):
        saeml.prompts([{"q": "Why?", "gold": 1}], language="en")
    with pytest.raises(saeml.SaedbError, match="from 0 or from 1"):
        saeml.prompts([{"question": "Why?", **OPTION_COLUMNS, "answer": 2}], language="en")
    with pytest.raises(saeml.SaedbError, match=r"Unknown language 'xx'.*sr-Cyrl"):
        saeml.prompts([valid_row], language="xx")


def test_prompts_conditions_subjects_and_custom_language_apply(tmp_path, run_cli):
    files = [
        write_file(tmp_path / f"{name}_test.csv", CSV_ROW) for name in ("astronomy", "anatomy")
    ]
    output = run_cli(
        "prompts", *files, "--language", "DE_DE", "--headings", "en", "--reminder", "--stem"
    )
    (row,) = map(json.loads, output.splitlines())
    assert (row["language"], row["condition"], row["subject"]) == (
        "de",
        "EHP+reminder",
        "astronomy",
    )
    assert get_segment_texts(row, "heading") == ["Question", "Choices", "Answer"]
    assert row["text"].startswith("Lies")
    assert get_segment_texts(row, "reminder")[0].endswith("A, B, C, D.")
    template_path = write_file(
        tmp_path / "t.toml",
        '[sv]\ninstruction = "Svara {x}."\nquestion = "Fråga"\nchoices = "Val"\nanswer = "Svar"',
    )
    (row,) = saeml.prompts(files[0], language="sv", instruction="en", templates=template_path)
    assert (row["condition"], get_segment_texts(row, "heading")[0]) == ("ETI", "Fråga")


def test_prompts_multilingual_sheet_keeps_one_language():
    with pytest.warns(saeml.SaedbWarning, match="24 questions"):
        rows = saeml.prompts(DATA_DIRECTORY / "questions.tsv", language="de")
    assert {row["input_language"] for row in rows} == {"de"}


def test_serbian_templates_are_transliterations():
    templates = read_bundled_templates()
    assert len(templates) == 13
    assert to_latin(repr(templates["sr-Cyrl"])) == repr(templates["sr-Latn"])


@pytest.mark.parametrize(
    "model", [None, pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.download)]
)
def test_ingest_prompts_with_chat_template_preserves_segments(tiny_factory, tmp_path, model):
    from tiny_models import create_random_sae

    # The question contains heading words, so a text search would find the wrong spans.
    question = {"question": "Answer: which Question?", **OPTION_COLUMNS, "answer": "A"}
    rows = [
        saeml.prompts([question], language=name, reminder=True)[0]
        for name in read_bundled_templates()
    ]
    sae = create_random_sae(
        "TopKSAE", 576 if model else 32, k=2, metadata={"hook_name": "blocks.0.hook_resid_post"}
    )
    store = saeml.ingest(
        tmp_path / "store",
        rows,
        model=model or tiny_factory.model(),
        sae=sae,
        chat=True,
        force=True,
    )
    for sentence_id, row in enumerate(rows):
        tokens = store.sql(
            f"SELECT segment, start, stop FROM tokens WHERE sentence = {sentence_id}"
        ).fetchall()
        for name in ("instruction", "heading", "question", "label", "option", "reminder"):
            offsets = sorted(
                {
                    offset
                    for segment, start, stop in tokens
                    if segment == name
                    for offset in range(start, stop)
                }
            )
            actual = "".join(row["text"][offset] for offset in offsets)
            expected = "".join(get_segment_texts(row, name))
            assert "".join(actual.split()) == "".join(expected.split())
        assert all(start == stop for segment, start, stop in tokens if segment == "special")


@pytest.mark.parametrize(
    ("output", "letter"),
    [
        (" B", "B"),
        ("C: Eight", "C"),
        ("**A**", "A"),
        ("(D) heart", "D"),
        ("The answer is B.", "B"),
        ("Antwort: A\n", "A"),
        ("答案是C。", "C"),
        (" B, because", "B"),
        ("B - Milk", "B"),
        ("Die Antwort lautet B.", "B"),
        ("A, B, C, D.", None),
        ("A cell is small", None),
        ("Vitamin C.", None),
        ("E", None),
        ("", None),
        ("B.C. times", None),
        ("Because", None),
    ],
)
def test_parse_prediction_returns_letter_or_none(output, letter):
    prompt = Prompt("", "A", 4, None, "ZS", "", 1, None, "", "")
    assert prompt.parse_prediction(output) == letter
    for stop in range(len(output)):
        assert (
            not prompt.has_final_answer(output[:stop])
            or prompt.parse_prediction(output[:stop]) == letter
        )


def test_read_prompts_invalid_option_count_raises():
    with pytest.raises(saeml.SaedbError, match="expected 2 to 26 options, got 27"):
        read_prompts([[{"text": "Why?", "answer": "A", "n_options": 27}]])


def test_prompts_copa_xml_parses(tmp_path):
    item = (
        '<item id="{}" asks-for="cause" most-plausible-alternative="{}">'
        "<p>Wet.</p><a1>Rain</a1><a2>Sun</a2></item>"
    )
    file = write_file(
        tmp_path / "copa.xml", f"<corpus>{item.format(7, 1)}{item.format(8, 2)}</corpus>"
    )
    rows = saeml.prompts(file, language="en")
    assert [(row["answer"], *get_segment_texts(row, "option")) for row in rows] == [
        ("A", "Rain", "Sun"),
        ("B", "Rain", "Sun"),
    ]


def test_prompts_stem_filter_reads_subject_from_id():
    rows = [
        {"id": f"{name}/dev/0", "instruction": "Why?", **OPTION_COLUMNS, "answer": "A"}
        for name in ("anatomy", "astronomy")
    ]
    assert [row["id"] for row in saeml.prompts(rows, language="en", stem=True)] == [
        "astronomy/dev/0"
    ]


def test_prompts_custom_columns_parse_any_layout(tmp_path, run_cli):
    nested_row = {
        "ctx": "So.",
        "q": {"text": "Why?"},
        "ends": [{"t": text} for text in OPTIONS],
        "gold": 2,
    }
    layout = {
        "question_column": ["ctx", "q.text"],
        "option_column": "ends.t",
        "answer_column": "gold",
    }
    with pytest.raises(saeml.SaedbError, match="count_from=0 or count_from=1"):
        saeml.prompts([nested_row], language="en", **layout)
    (row,) = saeml.prompts([nested_row], language="en", count_from=0, **layout)
    assert (
        get_segment_texts(row, "question"),
        get_segment_texts(row, "option"),
        row["answer"],
    ) == (
        ["So.\nWhy?"],
        OPTIONS,
        "C",
    )
    with pytest.raises(saeml.SaedbError, match="no column 'key'"):
        saeml.prompts([nested_row], language="en", **layout | {"answer_column": "key"})

    sheet = write_file(tmp_path / "bare.csv", "12,What is 7 + 5?,11,12\n2,What is 1 + 1?,2,3\n")
    flags = "--no-header --question-column 2 --option-column 3,4 --answer-column 1 --language en"
    lines = run_cli("prompts", sheet, *flags.split()).splitlines()
    assert [json.loads(line)["answer"] for line in lines] == ["B", "A"]


@pytest.mark.parametrize(
    ("language", "texts", "expected"),
    [
        (
            "sr",
            ["Šta topi led?", "Шта је CH3COOH?", "Шта праве пчеле?", "2 + 2?"],
            "sr-Latn:Latn sr-Cyrl:Cyrl sr-Cyrl:Cyrl sr-Cyrl:Cyrl",
        ),
        ("sr-Latn", ["Шта праве пчеле?"], "sr-Latn:Cyrl"),
        ("zh", ["蜜蜂會做什麼？", "这是什么？", "DNA结构？"], "zh-Hant:Hant zh:Hans zh:Hans"),
        ("zh-TW", ["人口？"], "zh-Hant:Hant"),
        ("de", ["Was ist π?"], "de:Latn"),
    ],
)
def test_prompts_template_follows_question_script(language, texts, expected):
    rows = saeml.prompts(
        [{"question": text, "A": "1", "B": "2", "answer": "A"} for text in texts], language=language
    )
    assert [f"{row['language']}:{row['script']}" for row in rows] == expected.split()
    assert all(
        row["text"].startswith(read_bundled_templates()[row["language"]].instruction)
        for row in rows
    )


def test_prompts_crosses_wordings_and_positions():
    question = [{"question": "Why {label}?", "A": "x", "B": "y", "answer": "A"}]
    for language, template in read_bundled_templates().items():
        rows = saeml.prompts(
            question,
            language=language,
            wording="standard,short,polite,filler",
            instruction_position=["before", "after"],
        )
        assert len({row["text"] for row in rows}) == 8
        for row in rows:
            instruction = template.get_instruction(row["wording"])
            assert get_segment_texts(row, "instruction") == [instruction]
            suffix = f"B: y\n{instruction}\n{template.answer}:"
            assert row["text"].endswith(suffix) == (row["instruction_position"] == "after")
    with pytest.raises(saeml.SaedbError, match=r"Unknown wording 'rude'.*filler"):
        saeml.prompts(question, language="en", wording="rude")


def test_prompts_template_overrides_apply_and_name_condition(tmp_path):
    def build_prompt(text, **options):
        question = [{"question": "Why?", "A": "x", "B": "y", "answer": "A"}]
        file = write_file(tmp_path / "mine.toml", text)
        return saeml.prompts(question, language="de", templates=file, **options)[0]

    row = build_prompt('[de]\ninstruction = "Los."')
    assert (row["condition"], row["text"][:12]) == ("mine", "Los.\nFrage:\n")
    assert build_prompt('[de]\ninstruction = "Los."', headings="en")["condition"] == "mine+EHP"
    assert build_prompt('[de]\ninstruction = "Los."', condition="x")["condition"] == "x"
    assert build_prompt('[de.wordings]\nmine = "Los."', wording="mine")["condition"] == "ZS"
    bare = build_prompt(
        'condition = "bare"\nlayout = "{question} {options}"\noption_layout = "({label}) {option}"'
    )
    assert (bare["condition"], bare["text"], get_segment_texts(bare, "label")) == (
        "bare",
        "Why? (A) x\n(B) y",
        ["A", "B"],
    )
    assert bare["template"] != row["template"]
    for text, message in [
        ('layout = "{question}"', "is missing {options}"),
        ('layout = "{question.x} {options} {q}"', "Unknown field"),
        ('[de]\ninstrucion = "Los."', "unknown field `instrucion`"),
        ('[sv]\ninstruction = "Svara."', "missing required field"),
    ]:
        with pytest.raises(saeml.SaedbError, match=message):
            build_prompt(text)


def build_prompt_parts(*questions, **options):
    return [
        (*get_segment_texts(row, "question"), get_segment_texts(row, "option"), row["answer"])
        for row in saeml.prompts(*questions, language="en", **options)
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"passage": "It rains.", "options": ["Yes", "No"], "answer": "B"},
        {"passage": "It rains.", "options": ["(A)Yes", "(B)No"], "answer": None, "label": "B"},
        {"context": "It rains.", "A": "a) Yes", "B": "b) No", "C": None, "answer": "(b)"},
        {"Article": "It rains.", "options": ["A. Yes", "B. No"], "answer": "B. No"},
        {"story": "It rains.", "answers": ["（A）Yes", "（B）No"], "gold": 1},
        {"passage": "It rains.", "choices": ["Yes", "No"], "answer": [0, 1]},
        {"passage": "It rains.", "choices": ["Yes", "No"], "answer": "[False, True]"},
        {"passage": "It rains.", "choice0": "Yes", "choice1": "No", "answer": "[0 1]"},
        {"passage": "It rains.", "choices": ["Yes", "No"], "answer": ["B"]},
        {"passage": "It rains.", "mc1_targets": {"choices": ["Yes", "No"], "labels": [0, 1]}},
    ],
)
def test_prompts_passages_lettered_options_and_list_keys_parse(row):
    expected = ("It rains.\nDry?", ["Yes", "No"], "B")
    assert build_prompt_parts([{"question": "Dry?", **row}]) == [expected]


def test_prompts_passage_list_joins_paragraphs():
    row = {"context": ["Rain.", "Wind."], "question": "Dry?", "A": "Yes", "B": "No", "answer": "B"}
    assert build_prompt_parts([row]) == [("Rain.\nWind.\nDry?", ["Yes", "No"], "B")]


@pytest.mark.parametrize(("text", "expected"), [("Rain.", "Rain.\nDry?"), ("Q: Dry?", "Dry?")])
def test_prompts_text_column_is_passage_unless_it_has_question(text, expected):
    row = {"text": text, "question": "Dry?", "options": ["Yes", "No"], "answer": "B"}
    assert build_prompt_parts([row]) == [(expected, ["Yes", "No"], "B")]


@pytest.mark.parametrize(
    "columns",
    [
        {"options": ["(B) Yes", "(A) No"], "answer": "A"},
        {"options": "['Yes' 'No']", "answer": "B"},
        {"options": """["Yes", 'No']""", "answer": None, "label": ["B"]},
    ],
)
def test_prompts_shuffled_letters_and_exported_lists_parse(columns):
    row = {"context": {"contexts": ["Rain."]}, "question_stem": "Dry?", **columns}
    assert build_prompt_parts([row]) == [("Rain.\nDry?", ["Yes", "No"], "B")]


def test_prompts_text_keys_that_resemble_letters_select_by_text():
    rows = [{"question": "Type?", "options": ["B", "A", "O"], "answer": key} for key in "AO"]
    assert [answer for _, _, answer in build_prompt_parts(rows)] == ["B", "C"]


def test_prompts_initials_in_unlettered_file_stay():
    option_lists = [
        ["A. thaliana", "B. subtilis"],
        ["Yes", "No"],
        ["(B) Yes", "(A) No"],
        ["1", "2"],
    ]
    rows = [{"question": "Which?", "options": options, "answer": "A"} for options in option_lists]
    assert [options for _, options, _ in build_prompt_parts(rows)] == option_lists


def test_prompts_several_correct_options_skips_question():
    keys = [0, 1], [1, 1], [0, 0, 1]
    rows = [{"question": "Which?", "options": ["Oak", "Elm"], "answer": key} for key in keys]
    with pytest.warns(UserWarning, match="Skipped row [23]: answer key") as caught:
        assert (len(build_prompt_parts(rows)), len(caught)) == (1, 2)


def test_prompts_option_list_with_one_based_keys_raises():
    rows = [{"question": "Which?", "options": ["Oak", "Elm"], "answer": key} for key in (1, 2)]
    with pytest.raises(saeml.SaedbError, match="count_from=0 or count_from=1"):
        build_prompt_parts(rows)
    assert [answer for _, _, answer in build_prompt_parts(rows, count_from=1)] == ["A", "B"]


def test_prompts_26_options_parse_and_evaluate(tiny_factory, tmp_path):
    options = [f"n{index}" for index in range(26)]
    rows = [
        {"options": options, "answer": 25},
        dict(zip(ascii_uppercase, options, strict=True)) | {"answer": "Z"},
        {f"choice{index}": text for index, text in enumerate(options)} | {"answer": 25},
    ]
    headerless = write_file(tmp_path / "a.csv", ",".join(["Which?", *options, "Z"]))
    for questions in (headerless, *([{"question": "Which?", **row}] for row in rows)):
        assert build_prompt_parts(questions) == [("Which?", options, "Z")]

    prompts = saeml.prompts(headerless, language="en")
    result = saeml.eval(prompts, model=tiny_factory.model(), score="likelihood", per_question=True)
    _, backend = load_reference_model(tiny_factory.model())
    logits = AutoModelForCausalLM.from_pretrained(tiny_factory.model())(
        backend(prompts[0]["text"], return_tensors="pt").input_ids
    ).logits[0, -1]
    vocabulary = backend.get_vocab()
    scores = {
        letter: logits[[vocabulary[t] for t in (letter, f"Ġ{letter}") if t in vocabulary]]
        .exp()
        .sum()
        for letter in ascii_uppercase
    }
    assert result.rows()[0]["prediction"] == max(scores, key=scores.get)


@pytest.mark.parametrize(
    ("output", "letter"),
    [
        ("I think the answer is J.", "J"),
        ("I would say B", "B"),
        ("I'm sure that I know: Z", "Z"),
        ("The answer is I.", "I"),
        ("I is correct", "I"),
        ("I", "I"),
        ("(h)", "H"),
        ("O correto é K.", "K"),
        ("I or J", None),
        ("I cannot tell.", None),
    ],
)
def test_answer_in_26_options_distinguishes_letters_from_words(output, letter):
    assert saeml.answer_in(output, 26) == letter
