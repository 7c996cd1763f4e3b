"""The memory budget of a query, which `SAEDB_MEMORY_LIMIT` sets.

DuckDB gets half of the limit, and spills beyond it. Work that can be split uses tiles of at most a
quarter. Arrays that cannot be split are estimated first, and refused if they exceed the limit.
"""

import os
import re

from saeml_schema.errors import SaedbError

MEMORY_LIMIT_VARIABLE = "SAEDB_MEMORY_LIMIT"
_SIZE_PATTERN = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*([kmgt])(i?)b?\s*", re.I)
_DEFAULT_FRACTION = 0.8  # of physical memory, as in DuckDB


def read_configured_limit() -> int | None:
    """Return `SAEDB_MEMORY_LIMIT` in bytes, or None if it is not set."""
    if not (text := os.environ.get(MEMORY_LIMIT_VARIABLE)):
        return None
    if not (match := _SIZE_PATTERN.fullmatch(text)) or not float(match[1]):
        raise SaedbError(
            f"{MEMORY_LIMIT_VARIABLE} must be a size such as 500MB, 4GB or 2GiB, got {text!r:.60}."
        )
    base, exponent = 1024 if match[3] else 1000, 1 + "kmgt".index(match[2].lower())
    return int(float(match[1]) * base**exponent)


def get_memory_limit() -> int:
    """Return the limit in bytes, which by default is most of the physical memory."""
    if limit := read_configured_limit():
        return limit
    import psutil

    return int(_DEFAULT_FRACTION * psutil.virtual_memory().total)


def get_tile_bytes(max_bytes: int) -> int:
    """Return the size of one tile: `max_bytes`, or less under a low limit."""
    return min(max_bytes, limit // 4) if (limit := read_configured_limit()) else max_bytes


def check_memory(estimated_bytes: float, subject: str, *, hint: str) -> None:
    """Raise if `estimated_bytes` exceeds the limit. Call this before allocating.

    `subject` starts the message. `hint` is an imperative clause that names the option that helps.
    """
    # The first comparison saves a small query from importing psutil.
    if estimated_bytes > get_tile_bytes(2**28) and estimated_bytes > (limit := get_memory_limit()):
        raise SaedbError(
            f"{subject} needs about {_format_size(estimated_bytes)} of memory, but the limit is "
            f"{_format_size(limit)}. {hint}, or set "
            f"{MEMORY_LIMIT_VARIABLE}={_format_size(1.1 * estimated_bytes)} if the machine has it."
        )


def _format_size(byte_count: float) -> str:
    unit, divisor = ("GB", 1e9) if byte_count >= 1e9 else ("MB", 1e6)
    return f"{float(f'{byte_count / divisor:.2g}'):g}{unit}"
