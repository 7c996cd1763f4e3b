"""Load the bundled prompt templates with a user's overrides, and render prompts from them."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from saeml.data.settings import DATA_DIRECTORY, read_settings
from saeml.experiments.multiple_choice.answer_parser import OPTION_LETTERS
from saeml.experiments.multiple_choice.questions import Question
from saeml_ingest.inputs.script_detection import detect_script
from saeml_schema.errors import SaedbError, format_error, format_list, make_unknown_error

STANDARD_WORDING = "standard"  # the name of `Template.instruction`
BUNDLED_TEMPLATE = "bundled"
_FIELD_PATTERN = re.compile(r"\{(\w+)\}")
_DEFAULT_LAYOUT = (
    "{instruction}\n{question_heading}:\n{question}\n{choices_heading}:\n{options}\n"
    "{answer_heading}:"
)
_REQUIRED_FIELDS = {"layout": ["question", "options"], "option_layout": ["label", "option"]}
_ALLOWED_FIELDS = _REQUIRED_FIELDS | {"layout": _FIELD_PATTERN.findall(_DEFAULT_LAYOUT)}
_LANGUAGE_ALIASES = {"zh-tw": "zh-hant", "zh-hk": "zh-hant", "zh-mo": "zh-hant"}

_Fragment = tuple[str | None, str]  # (segment name, text)


class Template(msgspec.Struct, forbid_unknown_fields=True):
    instruction: str
    question: str
    choices: str
    answer: str
    reminder: str = ""
    cause: str = ""
    effect: str = ""
    wordings: dict[str, str] = {}  # alternative instructions, by name
    layout: str = _DEFAULT_LAYOUT
    option_layout: str = "{label}: {option}"

    def get_instruction(self, wording: str) -> str:
        wordings = {STANDARD_WORDING: self.instruction} | self.wordings
        if wording not in wordings:
            raise make_unknown_error("wording", wording, wordings)
        return wordings[wording]


class TemplateSet(NamedTuple):
    templates: dict[str, Template]
    name: str  # the override file's stem and content hash, or BUNDLED_TEMPLATE
    conditions: dict[str, str]  # the condition name for each template that the file renames


def read_bundled_templates() -> dict[str, Template]:
    return read_settings(DATA_DIRECTORY / "templates.toml", dict[str, Template], "templates")


def load_template_set(path: Path | None) -> TemplateSet:
    """Merge the file `path` over the bundled templates. Top-level layouts apply to all languages.

    Modifying a bundled template creates a condition, named by the `condition` key or the file stem.
    """
    defaults = read_bundled_templates()
    if path is None:
        return TemplateSet(defaults, BUNDLED_TEMPLATE, {})
    config = read_settings(path, dict[str, Any], "templates")
    name = f"{path.stem}-{hashlib.sha256(repr(config).encode()).hexdigest()[:6]}"
    condition = config.pop("condition", None)
    layouts = {key: config.pop(key) for key in _ALLOWED_FIELDS if key in config}
    canonical_names = {language.lower(): language for language in defaults}
    config = {canonical_names.get(key.lower(), key): table for key, table in config.items()}
    templates, conditions = {}, {}
    for language in defaults | config:
        base = msgspec.to_builtins(defaults.get(language, {}))
        try:
            table = msgspec.convert(config.get(language, {}), dict[str, Any])
            wordings = base.get("wordings", {}) | msgspec.convert(table.get("wordings", {}), dict)
            template = msgspec.convert(base | layouts | table | {"wordings": wordings}, Template)
        except msgspec.ValidationError as error:
            raise SaedbError(f"{path}, [{language}]: {format_error(error)}") from None
        _validate_layout("layout", template.layout, path)
        _validate_layout("option_layout", template.option_layout, path)
        templates[language] = template
        # Adding a wording changes no existing prompt, so it does not create a condition.
        original = defaults.get(language, template)
        existing_wordings = {key: template.wordings[key] for key in original.wordings}
        if condition or msgspec.structs.replace(template, wordings=existing_wordings) != original:
            conditions[language] = str(condition or path.stem)
    return TemplateSet(templates, name, conditions)


def _validate_layout(key: str, layout: str, path: Path) -> None:
    fields, allowed = _FIELD_PATTERN.findall(layout), _ALLOWED_FIELDS[key]
    if unknown_fields := [field for field in fields if field not in allowed]:
        raise make_unknown_error(f"field in the {key} of {path}:", unknown_fields[0], allowed)
    if missing := [f"{{{field}}}" for field in _REQUIRED_FIELDS[key] if field not in fields]:
        raise SaedbError(f"The {key} in {path} is missing {format_list(missing)}.")


def resolve_template_name(language: str, script: str, templates: dict[str, Template]) -> str:
    """Resolve a language tag: `DE_DE` to `de`, and `sr` or `zh` to the template in `script`."""
    names = {name.lower(): name for name in templates}
    tag = language.lower().replace("_", "-")
    base, *subtags = tag.split("-")
    # An explicit script or region subtag takes precedence over `script`.
    explicit_tags = [tag, _LANGUAGE_ALIASES.get(tag), f"{base}-{subtags[0]}"] if subtags else []
    if tag.startswith("zh-hans"):
        explicit_tags.append("zh")
    for candidate in (*explicit_tags, f"{base}-{script.lower()}", base):
        if candidate in names:
            return names[candidate]
    raise make_unknown_error("language", language, templates)


def detect_question_scripts(
    questions: list[Question], language: str, templates: dict[str, Template]
) -> list[tuple[str, str]]:
    """Return (question script, template script) for each question.

    Formulas and names add Latin letters to any language, so its non-Latin script takes precedence.
    A question in none of the language's scripts uses the majority script. Scripts are ISO 15924
    codes: Hani is Han that may be simplified or traditional, and Zyyy is text without letters.
    """
    base = re.split("[-_]", language.lower())[0]
    supported = {
        detect_script(template.instruction)
        for name, template in templates.items()
        if name.lower().partition("-")[0] == base
    }
    scripts = []
    for question in questions:
        text = " ".join([question.text, *question.options])
        non_latin = detect_script(re.sub("[\0-\u024f]+", " ", text))
        scripts.append(non_latin if non_latin in {*supported, "Hani"} else detect_script(text))
    if counts := Counter(script for script in scripts if script in supported):
        default = counts.most_common(1)[0][0]
    else:
        name = resolve_template_name(language, min(supported, default=""), templates)
        default = detect_script(templates[name].instruction)
    question_scripts = [default if script in ("Hani", "Zyyy") else script for script in scripts]
    template_scripts = [script if script in supported else default for script in scripts]
    return list(zip(question_scripts, template_scripts, strict=True))


def render_prompt(
    question: Question,
    template: Template,
    headings: Template,
    instruction: str,
    position: str,
    reminder: str,
) -> dict[str, Any]:
    """Return a prompt's `text` and `segments`. Spans come from the layout, not a text search."""
    question_text = question.text
    if relation := question.causal_relation:
        suffix = {"cause": template.cause, "effect": template.effect}.get(relation.lower())
        if not suffix:
            raise SaedbError(f"The template has no text for the causal relation {relation!r}.")
        question_text += f" {suffix}"
    letters, options = OPTION_LETTERS[: len(question.options)], list[_Fragment]()
    fields: dict[str, list[_Fragment]]
    for letter, option_text in zip(letters, question.options, strict=True):
        fields = {"label": [("label", letter)], "option": [("option", option_text)]}
        options += [*_expand_layout(template.option_layout, fields), (None, "\n")]
    fields = {
        "instruction": [("instruction", instruction)],
        "question_heading": [("heading", headings.question)],
        "question": [("question", question_text)],
        "choices_heading": [("heading", headings.choices)],
        "options": options[:-1],
        "answer_heading": [("heading", headings.answer)],
    }
    layout = template.layout
    if position == "after":
        layout = re.sub(r"\{instruction\}\s*", "", layout)
        layout = layout.replace("{options}", "{options}\n{instruction}")
    fragments = list(_expand_layout(layout, fields))
    if reminder:
        fragments += [(None, "\n"), ("reminder", reminder.replace("{letters}", ", ".join(letters)))]
    text, segments = "", []
    for segment, part in fragments:
        if segment and part:
            segments.append({"segment": segment, "start": len(text), "stop": len(text) + len(part)})
        text += part
    return {"text": text, "segments": segments}


def _expand_layout(layout: str, fields: dict[str, list[_Fragment]]) -> Iterator[_Fragment]:
    for index, part in enumerate(_FIELD_PATTERN.split(layout)):  # literals and fields alternate
        yield from fields[part] if index % 2 else [(None, part)]
