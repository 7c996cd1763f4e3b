"""Keeps a worker's latest results, so that paging, sorting or downloading one needs no new scan."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from saeml_schema.errors import collect_warnings, warn

P = ParamSpec("P")
T = TypeVar("T")
_MAX_ENTRIES = 8
# (snapshot, method name, arguments) -> (result, warnings), with the most recently used last.
_entries: dict[tuple[object, str, str], tuple[Any, list[str]]] = {}


def cached(method: Callable[P, T]) -> Callable[P, T]:
    """Wrap a bound method of a store. Its result and warnings are reused until the next commit."""

    @functools.wraps(method)
    def call_cached(*args: P.args, **kwargs: P.kwargs) -> T:
        snapshot = method.__self__.snapshot  # type: ignore[attr-defined]
        key = snapshot, method.__name__, repr((args, kwargs))
        entry = _entries.pop(key, None)
        for old_key in list(_entries):
            if old_key[0] is not snapshot or len(_entries) >= _MAX_ENTRIES:
                del _entries[old_key]
        if entry is None:
            with collect_warnings(messages := list[str]()):
                entry = method(*args, **kwargs), messages
        _entries[key] = entry
        for message in entry[1]:
            warn(message)
        result: T = entry[0]
        return result

    return call_cached
