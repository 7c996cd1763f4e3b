"""Restores the lists that spreadsheets, data frames and columnar formats store in other forms."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from saeml_ingest.inputs.rows import Row, find_column

LIST_LITERAL = re.compile(r"\s*\[\s*(\{|-?[0-9]+\s*[\s,\]])")  # of objects or of integers
_TURNS_LITERAL = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value)["']\s*:""")
_NUMPY_INT_ARRAY = re.compile(r"\s*\[[-0-9\s]*\]\s*")


def parse_list_literal(row: Row, column: str, text: str) -> Any:
    """Parse a JSON list, or the `str` of a list or of a NumPy array, which has no commas."""
    if _NUMPY_INT_ARRAY.fullmatch(text):
        text = re.sub(r"(?<=[0-9])\s+(?=[-0-9])", ",", text)
    text = re.sub(r"\} *\r?\n *\{", "},{", text)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            if Ellipsis not in (value := parse(text.strip())):  # NumPy truncates long arrays
                return value
    raise row.build_error(f"the list in {column} is not valid JSON. Save the file as JSON Lines.")


def decode_json_containers(value: Any) -> Any:
    """Decode a JSON object or array in a string, or in each string of a list (Arrow's JSON type).

    Any other value is returned as it is.
    """
    if isinstance(value, list):
        return [decode_json_containers(item) if isinstance(item, str) else item for item in value]
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return json.loads(value)
    return value


def restore_list(row: Row, column: str, value: Any, is_list_column: bool = False) -> Any:
    """Return `value` as a Python list if it stores turns or token IDs, and otherwise unchanged.

    Unless `is_list_column`, a string is parsed only if it starts like a list of turns.
    """
    if type(value) is str:
        is_turns = _TURNS_LITERAL.match(value) and value.strip()[0] + value.rstrip()[-1] == "[]"
        if not (LIST_LITERAL.match(value) if is_list_column else is_turns):
            return value
        value = parse_list_literal(row, column, value)
    value = unwrap_batch(value)
    if isinstance(value, dict) and value and all(isinstance(value[key], list) for key in value):
        with suppress(ValueError):  # `datasets` stores a list of turns as one list per field
            turns = zip(*value.values(), strict=True)
            value = [dict(zip(value, turn, strict=True)) for turn in turns]
    is_json_typed = isinstance(value, list) and value and isinstance(value[0], str)
    return decode_json_containers(value) if is_json_typed else value


def restore_turns(row: Row, column: str, value: Any) -> Any:
    """Like `restore_list`, but a single turn, which may be serialized, becomes a list too."""
    if isinstance(value, str) and value.lstrip().startswith("{") and _TURNS_LITERAL.match(value):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError):
            decoded = decode_json_containers(value)
            decoded = ast.literal_eval(value.strip()) if decoded is value else decoded
            value = decoded if is_turn(decoded) else value
    value = restore_list(row, column, value)
    return [value] if is_turn(value) else value


def is_turn(value: object) -> bool:
    """Return whether `value` has a role, or is an item of OpenAI's Responses API that has none."""
    if not (type(value) is dict or isinstance(value, Mapping)):
        return False
    if "role" in value or find_column(map(str, value), "role", "from"):
        return True
    return str(value.get("type")).endswith(("reasoning", "_call", "_call_output"))


def is_turn_list(value: object) -> bool:
    return isinstance(value, list | tuple) and bool(value) and is_turn(value[0])


def unwrap_batch(value: Any) -> Any:
    """Remove the batch dimension of size 1 that a tokenizer adds when it returns tensors."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_singleton = isinstance(value, list) and len(value) == 1
    return list(value[0]) if is_singleton and isinstance(value[0], list | np.ndarray) else value


def strip_null_padding(row: Row, value: Any) -> Any:
    """Drop the null fields that a columnar format adds to objects. JSON nulls are kept."""
    if not row.is_null_padded or type(value) is str:
        return value
    if isinstance(value, Mapping):
        return {key: strip_null_padding(row, value[key]) for key in value if value[key] is not None}
    if isinstance(value, list | np.ndarray):
        elements = value.tolist() if isinstance(value, np.ndarray) else value
        return [strip_null_padding(row, element) for element in elements]
    return value
