"""Locates the bundled data files, and parses TOML and JSON settings files."""

from pathlib import Path
from typing import TypeVar

from saeml_schema.errors import SaedbError, format_error

T = TypeVar("T")
DATA_DIRECTORY = Path(__file__).parent


def read_settings(path: Path, schema: type[T], description: str, is_json: bool = False) -> T:
    import msgspec  # lazy, because `saedb --help` imports this module

    decode = msgspec.json.decode if is_json else msgspec.toml.decode
    try:
        return decode(path.expanduser().read_text(encoding="utf-8-sig"), type=schema)
    except (OSError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise SaedbError(
            f"Could not read the {description} {path}: {format_error(error)}"
        ) from None
