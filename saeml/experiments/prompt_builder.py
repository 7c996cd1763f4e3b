"""`prompts`: convert multiple-choice questions to segmented prompts."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_args

from saeml.api.docstrings import document_common_parameters
from saeml.api.queries import PathLike
from saeml_ingest.inputs.read_options import FileFormat, InputSpec, ReadOptions
from saeml_schema.errors import SaedbError, option

Position = Literal["before", "after"]


@document_common_parameters
def prompts(
    *files: InputSpec,
    language: str,
    headings: str | None = None,
    instruction: str | None = None,
    instruction_position: Position | Sequence[Position] = "before",
    wording: str | Sequence[str] = "standard",
    condition: str | None = None,
    reminder: bool = False,
    stem: bool = False,
    subject: str | Sequence[str] = (),
    templates: PathLike | None = None,
    limit: int | None = None,
    question_column: str | Sequence[str] = (),
    option_column: str | Sequence[str] = (),
    answer_column: str | None = None,
    count_from: int | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    rows: str | None = None,
    read_as: FileFormat | None = None,
    output: PathLike | None = None,
) -> list[dict[str, Any]]:
    """Convert multiple-choice questions to prompts whose parts are annotated as segments.

    The rows are valid input for `ingest` and `eval`, and keep each question's ID and other columns.

    Args:
        *files: Files, datasets or lists of rows that contain the questions.
        language: The questions' language: en, de, zh, es, fr, pt, id, ar, hi, bn or sr. Serbian
            and Chinese use the template in each question's script, unless you specify one: sr-Latn.
        headings: Write the headings in this language instead. With en, the condition is EHP.
        instruction: Write the instruction in this language instead. With en, the condition is ETI.
        instruction_position: Put the instruction before the question (the default) or after it.
        wording: The instruction's wording: standard (the default), short, polite, or filler (an
            unrelated sentence). Each question gets a prompt per wording and position.
        condition: Custom condition name for these prompts.
        reminder: End each prompt with a reminder of the option letters.
        stem: Keep only MMLU's STEM subjects.
        subject: Keep only this subject.
        templates: A TOML file that overrides template lines or layouts, or adds languages.
        limit: Maximum number of questions, taken from the start.
        question_column: The question's column, for a custom layout. Several columns are joined,
            such as a passage and its question. A dotted path selects a nested value.
        option_column: One column per option, or one column that contains a list of options.
        answer_column: The column with the correct option's letter, number or text.
        count_from: Whether numeric answer keys start at 0 or 1, if it cannot be inferred.
        output: Write the rows to this file, as JSON Lines.

    Example:
        >>> question = {"question": "What do bees make?", "A": "Honey", "B": "Milk", "answer": "A"}
        >>> print(saeml.prompts([question], language="en")[0]["text"])
        Read the following multiple-choice question and reply with the letter of the correct option.
        Question:
        What do bees make?
        Choices:
        A: Honey
        B: Milk
        Answer:
    """
    from saeml.experiments.multiple_choice import questions as parser
    from saeml.experiments.multiple_choice import templates as renderer
    from saeml_ingest.inputs.files import write_json_lines
    from saeml_query.arguments import check_choice, to_list

    for position in (positions := to_list(instruction_position)):
        check_choice("position", position, get_args(Position))
    if not (designs := list(dict.fromkeys(product(to_list(wording), positions)))):
        raise SaedbError(f"{option('wording')} and {option('instruction_position')} need a value.")
    if count_from not in (None, 0, 1):
        raise SaedbError(f"{option('count_from')} must be 0 or 1, got {count_from!r}.")
    layout_arguments = question_column, option_column, answer_column
    columns = [list(map(str, to_list(names))) for names in layout_arguments]
    if any(columns) and not all(columns):
        raise SaedbError(f"A custom layout requires all of {parser.CUSTOM_LAYOUT_FLAGS}.")
    layout = parser.CustomLayout(columns[0], columns[1], columns[2][0]) if all(columns) else None
    template_path = Path(templates) if templates else None
    by_name, template_set_name, conditions = renderer.load_template_set(template_path)

    read_options = ReadOptions(encoding, header, rows=rows, read_as=read_as)
    questions = list(parser.read_questions(files, read_options, layout, count_from))
    questions = parser.filter_by_language(questions, language)
    subjects = [subject] if isinstance(subject, str) else list(subject)
    if subjects or stem:
        subjects += parser.STEM_SUBJECTS if stem else ()
        questions = parser.filter_by_subject(questions, subjects)
    if not (questions := questions[: limit or None]):
        raise SaedbError("No questions remain: every row was invalid or filtered out.")

    prompt_rows = []
    scripts = renderer.detect_question_scripts(questions, language, by_name)
    for question, (script, template_script) in zip(questions, scripts, strict=True):
        names = [
            renderer.resolve_template_name(tag or language, template_script, by_name)
            for tag in (language, headings, instruction)
        ]
        template, heading_template, instruction_template = (by_name[name] for name in names)
        reminder_text = instruction_template.reminder if reminder else ""
        if reminder and not reminder_text:
            raise SaedbError(f"The template {names[2]} has no reminder.")
        for wording_name, position in designs:
            instruction_text = instruction_template.get_instruction(wording_name)
            row = {
                "id": question.id,
                "language": names[0],
                "script": script,
                "condition": condition or _format_condition(names, conditions, reminder),
                "wording": wording_name,
                "instruction_position": position,
                "template": template_set_name,
                **renderer.render_prompt(
                    question, template, heading_template, instruction_text, position, reminder_text
                ),
                "answer": question.answer,
                "n_options": len(question.options),
                "question_hash": question.content_hash,
            }
            inputs = question.columns.items()
            row |= {f"input_{key}" if key.lower() in row else key: value for key, value in inputs}
            prompt_rows.append(row)
    if output:
        write_json_lines(Path(output), prompt_rows, files)
    return prompt_rows


def _format_condition(template_names: list[str], conditions: dict[str, str], reminder: bool) -> str:
    """Name the condition: ZS (zero-shot), EHP (English headings) or ETI (English instruction)."""
    language, headings, instruction = template_names
    base = next((conditions[name] for name in template_names if name in conditions), "ZS")
    codes = [] if base == "ZS" else [base]
    for code, part, name in (("EHP", "headings", headings), ("ETI", "instruction", instruction)):
        if name != language:
            codes.append(code if name == "en" else f"{part}={name}")
    return "+".join(codes or ["ZS"]) + ("+reminder" if reminder else "")
