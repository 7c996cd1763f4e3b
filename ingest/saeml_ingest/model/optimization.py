"""Runs an optimized implementation, and falls back to the plain one if it raises or disagrees."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from saeml_ingest.model.memory_errors import is_out_of_memory
from saeml_schema.errors import format_error, warn

T = TypeVar("T")


@dataclass
class Optimization:
    name: str  # the subject of the warning
    remaining_checks: int = 1  # the calls that are still to be compared with the plain path
    is_enabled: bool = True

    def run(
        self,
        *,
        optimized: Callable[[], T],
        plain: Callable[[], T],
        find_mismatch: Callable[[T], str | None],
    ) -> T:
        """Return the result of `optimized`, or of `plain` from its first failure on.

        `find_mismatch` describes how a result differs from the plain one, or returns None.
        An out-of-memory error propagates, because the caller then halves the batch.
        """
        if not self.is_enabled:
            return plain()
        try:
            result = optimized()
        except Exception as error:  # the type varies: no C compiler, an old GPU, a new torch
            if is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {format_error(error)}"
        else:
            if not self.remaining_checks:
                return result
            if not (mismatch := find_mismatch(result)):
                self.remaining_checks -= 1
                return result
            cause = mismatch
        result = plain()  # if this raises too, the optimization was not the cause
        self.disable(cause)
        return result

    def disable(self, cause: str) -> None:
        self.is_enabled = False
        warn(f"{self.name} failed ({cause}), so this run uses the plain path, which is slower.")
