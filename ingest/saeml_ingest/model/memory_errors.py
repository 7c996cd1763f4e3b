"""Recognizes out-of-memory errors, which have an exception type of their own only on CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_MESSAGES = (
    "MPS backend out of memory",
    "Invalid buffer size",  # MPS: one tensor exceeds Metal's maximum buffer length
    "DefaultCPUAllocator: ",  # "can't allocate memory", or "not enough memory" on Windows
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and any(message in str(error) for message in _MESSAGES)
    )


@contextmanager
def suppress_out_of_memory() -> Iterator[None]:
    """Like `suppress(torch.OutOfMemoryError)`, for every device type."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        # The traceback and this generator's frame form a cycle, which would keep tensors alive.
        error.__traceback__ = None
