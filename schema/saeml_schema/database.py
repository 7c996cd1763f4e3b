"""Opens fork-safe DuckDB connections, and quotes SQL literals and identifiers."""

import atexit
import ctypes
import glob
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import duckdb

from saeml_schema.memory import read_configured_limit

Connection = duckdb.DuckDBPyConnection

_open_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def _detach_connections() -> None:
    """Leak every connection in a forked child: without DuckDB's threads, closing one deadlocks."""
    for connection in _open_connections:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(connection))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_detach_connections)


def make_fork_safe(connection: Connection) -> Connection:
    _open_connections.add(connection)
    return connection


def connect(memory_limit: str | None = None) -> Connection:
    """Open an in-memory database that spills to the temporary, not the working, directory."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "temp_directory": str(Path(tempfile.gettempdir(), f"saedb-{os.urandom(8).hex()}")),
        "python_enable_replacements": False,
    }
    if memory_limit:
        config["memory_limit"] = memory_limit
    elif limit := read_configured_limit():
        config["memory_limit"] = f"{limit // 2}B"  # the other half is for NumPy's arrays
    return make_fork_safe(duckdb.connect(config=config))


@cache
def get_duckdb_safe_directory(directory: str) -> str:
    """Return `directory`, or a symlink to it if DuckDB would parse part of its path as syntax."""
    if os.name == "nt" or not set(directory) & set(",?\\"):
        return directory
    atexit.register(shutil.rmtree, parent := tempfile.mkdtemp(prefix="saedb-"), ignore_errors=True)
    Path(parent, "link").symlink_to(directory)
    return f"{parent}/link"


def quote_literal(value: str | int | float | None) -> str:
    if value is None:
        return "NULL"
    if isinstance(value, str):
        return "'" + value.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"
    if isinstance(value, float):
        return f"'{float(value)!r}'::DOUBLE"
    return str(value)


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""').replace("\0", "") + '"'


def build_parquet_scan(paths: Iterable[str]) -> str:
    # A parent directory's name may look like a glob or like a Hive partition (lang=sr).
    literals = ", ".join(quote_literal(glob.escape(path)) for path in paths)
    return f"read_parquet([{literals}], hive_partitioning = false)"
