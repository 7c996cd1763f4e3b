"""Generates commands.md from the CLI help, and api.md from the docstrings.

A test fails when either is out of date.
"""

import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

import click

import saeml
from saeml.api.docstrings import parse_parameter_docs
from saeml.cli import main

COMMANDS_HEADER = """\
# Commands

`make docs` generates this page from every command's `--help`. `STORE` is a store's directory.
Commands that only read a store also accept [its URL](sharing.md#reading-a-store-in-place).
"""
API_HEADER = """\
# Python API

`make docs` generates this page from the docstrings, which `help` also shows. In the examples,
`saeml` has been imported and `store` is an open store. [Using saedb from Python](python.md) is a
shorter introduction.
"""
# Every public member of `Store` must be in `STORE_TOPICS` or `INTERNAL_MEMBERS`.
STORE_TOPICS = {
    "Opening and adding": "refresh headline ingest append import_delphi",
    "Reading": "info overview sql matrix sentence save_set sets",
    "Finding features": "lens find containing token match label focus tf hf features top show "
    "cooccur rank",
    "Comparing": "analyze probe jaccard compare diff correlate shared similar",
    "Browsing": "contents tables histogram split logits neighbours excerpts edit_set explore "
    "summarize_columns confined",
    "Editing and sharing": "verify pack push export merge compact annotate import_labels remove",
    "Experiments": "explain steer study",
}
INTERNAL_MEMBERS = {"local_path", "read_snapshot"}


def iter_commands(command, context):
    if isinstance(command, click.Group):
        for name, child in command.commands.items():
            yield from iter_commands(child, click.Context(child, context, name))
    else:
        yield command, context


def render_command_reference():
    root = click.Context(main, info_name="saedb", terminal_width=96, **main.context_settings)
    table, sections = ["| Command | Purpose |", "|---|---|"], []
    for command, context in iter_commands(main, root):
        path = context.command_path
        link = f"[`{path.removeprefix('saedb ')}`](#{path.replace(' ', '-')})"
        table.append(f"| {link} | {escape_table_cell(command.get_short_help_str(200))} |")
        sections.append(f"## {path}\n\n```text\n{command.get_help(context)}\n```\n")
    return "\n".join([COMMANDS_HEADER, *table, "", *sections])


def escape_tags(text):
    """Escape `<` outside backticks, where Markdown would parse <think> as an HTML tag."""
    return re.sub(r"(`.*?`)|<", lambda match: match[1] or "&lt;", text, flags=re.S)


def escape_table_cell(text):
    return escape_tags(text).replace("|", "\\|")


def list_parameters(name, function):
    """Return the parameters that a caller passes, which excludes a method's first."""
    parameters = list(inspect.signature(function).parameters.values())
    return parameters if name.startswith("saeml.") else parameters[1:]


def render_signature(name, function):
    """Render the signature without annotations, for brevity. The table lists the choices."""
    parameters = list_parameters(name, function)
    untyped = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    call = f"{name}{inspect.Signature(untyped)}"
    call = re.sub(r"<(?:built-in )?function (\w+).*?>", r"\1", call)
    return textwrap.fill(call, 88, subsequent_indent="    ", break_on_hyphens=False)


def render_parameter_table(name, function):
    docs, rows = parse_parameter_docs(function), []
    for parameter in list_parameters(name, function):
        choices = re.search(r"Literal\[(.*?)\]", str(parameter.annotation))
        suffix = f" One of `{choices[1].replace(', ', '`, `')}`." if choices else ""
        rows.append(f"| `{parameter.name}` | {escape_table_cell(docs[parameter.name] + suffix)} |")
    return "\n".join(["| Parameter | Meaning |", "|---|---|", *rows]) if rows else ""


def render_entry(name, member):
    description, _, example = inspect.getdoc(member).partition("\nExample:\n")
    paragraphs = description.strip().replace("Returns:\n    ", "Returns: ").split("\n\n")
    blocks = [escape_tags(text) for text in paragraphs if not text.startswith("Args:")]
    if inspect.isfunction(member):
        signature = f"```text\n{render_signature(name, member)}\n```"
        blocks = [signature, *blocks, render_parameter_table(name, member)]
    if example:
        example = re.sub(r" *# doctest: .*", "", textwrap.dedent(example).strip())
        blocks.append(f"```pycon\n{example}\n```")
    return "\n\n".join([f"### {name}", *filter(None, blocks)]) + "\n"


def iter_public_members(cls):
    for name, member in vars(cls).items():
        is_documented = isinstance(member, property) and member.__doc__
        if not name.startswith("_") and (inspect.isfunction(member) or is_documented):
            yield name, member


def render_api_reference():
    sections = defaultdict(list)
    exports = {name: getattr(saeml, name) for name in saeml.__all__}
    for name, member in exports.items():
        if inspect.isfunction(member):
            sections["Functions"].append((f"saeml.{name}", member))
    store_members = dict(pair for cls in saeml.Store.__mro__ for pair in iter_public_members(cls))
    for topic, names in STORE_TOPICS.items():
        sections[f"Store: {topic}"] = [
            (f"store.{name}", store_members.pop(name)) for name in names.split()
        ]
    unlisted = store_members.keys() - INTERNAL_MEMBERS
    assert not unlisted, f"Add these members of Store to STORE_TOPICS: {sorted(unlisted)}"
    for name, member in iter_public_members(saeml.Result):
        sections["Results"].append((f"result.{name}", member))
    for name, member in exports.items():
        if inspect.isclass(member):
            sections["Classes and errors"].append((f"saeml.{name}", member))

    table, blocks = ["| Topic | Names |", "|---|---|"], []
    for title, entries in sections.items():
        links = [
            f"[`{name.partition('.')[2]}`](#{name.replace('.', '').lower()})" for name, _ in entries
        ]
        table.append(f"| {title} | {', '.join(links)} |")
        blocks += [f"## {title}\n", *(render_entry(*entry) for entry in entries)]
    return "\n".join([API_HEADER, *table, "", *blocks])


def render_references():
    return {"commands.md": render_command_reference(), "api.md": render_api_reference()}


if __name__ == "__main__":
    for name, text in render_references().items():
        Path(__file__).with_name(name).write_text(text, encoding="utf-8")
