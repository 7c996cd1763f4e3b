"""Derives a click command from the Python function that it calls.

Choices, defaults and help are therefore declared once, in the function's signature and the `Args:`
section of its docstring, and the command cannot diverge from them.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import click

from saeml.api.docstrings import parse_parameter_docs

Function = Callable[..., Any]
Settings = Mapping[str, Any]  # keyword arguments for `click.option` or `click.argument`

_DEFAULT_METAVARS = {
    **dict.fromkeys(["where", "left", "right", "outcomes"], "SQL"),
    **dict.fromkeys(["on", "by", "unlike", "cluster"], "COLUMN"),
    **dict.fromkeys(["question_column", "option_column", "answer_column"], "COLUMN"),
    **dict.fromkeys(["design", "templates", "steer"], "FILE"),
    **dict.fromkeys(["headings", "instruction"], "LANGUAGE"),
    **dict.fromkeys(["only", "without", "ablate"], "SET"),
    **dict.fromkeys(["sae", "segment", "source", "table", "wording", "condition"], "NAME"),
    **dict.fromkeys(
        ["layer", "feature", "add", "drop", "port", "recompute", "k", "min_count"], "N"
    ),
    **dict.fromkeys(["target", "covariate"], "COLUMN"),
    "label": "PATTERN",
    "rows": "KEY",
    "turn": "ROLE=COLUMN",
    "column_type": "NAME=TYPE",
    "date_format": "FORMAT",
    "label_column": "COLUMN",
    "sae_from": "SAE",
}


def define_command(
    function: Function, *positional: str, skip: Collection[str] = (), **overrides: Settings
) -> Callable[[Function], click.Command]:
    """Like `click.command`, with the parameters of `function`, except those in `skip`.

    A leading `self` or `store` becomes the argument STORE. The parameters named in `positional`,
    and `*args`, become arguments, and the rest become options. `overrides` has click settings,
    such as `metavar` or `help`, by parameter name; the key `names` replaces an option's flags.
    """
    parameters, docs = inspect.signature(function).parameters, parse_parameter_docs(function)
    options, arguments = [], []

    def format_flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')}" if match[1] in parameters else match[1]

    for index, (name, parameter) in enumerate(parameters.items()):
        override = overrides.get(name, {})
        if name in skip:
            continue
        if index == 0 and name in ("self", "store"):
            options.append(click.argument("store", required=parameter.default is parameter.empty))
        elif name in positional or parameter.kind is parameter.VAR_POSITIONAL:
            arguments.append(click.argument(name, **_infer_argument(parameter), **override))
        else:
            settings = _infer_option(parameter, override)
            if "help" not in settings:
                suffix = " May be repeated." if settings.get("multiple") else ""
                settings["help"] = re.sub(r"`(\w+)`", format_flag, docs[name]) + suffix
            options.append(click.option(*settings.pop("names"), name, **settings))

    def create_command(callback: Function) -> click.Command:
        for decorator in reversed(options + arguments):
            callback = decorator(callback)
        return click.command(callback)

    return create_command


def _infer_argument(parameter: inspect.Parameter) -> Settings:
    types = set(_flatten_annotation(parameter.annotation)) - {NoneType}
    return {
        "type": int if types - {Sequence} == {int} else str,
        "nargs": -1 if Sequence in types or parameter.kind is parameter.VAR_POSITIONAL else 1,
        "required": parameter.default is parameter.empty,
    }


def _infer_option(parameter: inspect.Parameter, override: Settings) -> dict[str, Any]:
    flag, default = parameter.name.replace("_", "-"), parameter.default
    members = list(_flatten_annotation(parameter.annotation))
    types = set(members) - {NoneType}
    if types == {bool}:
        names = [f"--{flag}" if default is False else f"--{flag}/--no-{flag}"]
        return {"names": names, "is_flag": True, "default": default, **override}
    settings: dict[str, Any] = {"names": [f"--{flag}"], "required": default is parameter.empty}
    if choices := [member for member in members if isinstance(member, str)]:
        settings["type"] = click.Choice(list(dict.fromkeys(choices)))
    elif types in ({int}, {float}):
        settings["type"] = types.pop()
    if not choices and parameter.name in _DEFAULT_METAVARS:
        settings["metavar"] = _DEFAULT_METAVARS[parameter.name]
    if override.get("multiple", Sequence in types):
        # An omitted option must reach the function as the parameter's default, not as ().
        settings |= {"multiple": True, "callback": lambda _, __, values: values or default}
    elif default is not parameter.empty:
        settings["default"] = default
    return settings | dict(override)


def _flatten_annotation(annotation: Any) -> Iterator[Any]:
    """Yield the types and literals in `annotation`: `Sequence[int]` yields Sequence and int."""
    origin = get_origin(annotation)
    if origin is Literal:
        yield from get_args(annotation)
    elif origin in (Union, UnionType, Sequence):
        if origin is Sequence:
            yield Sequence
        for member in get_args(annotation):
            yield from _flatten_annotation(member)
    else:
        yield object if isinstance(annotation, str) else annotation
