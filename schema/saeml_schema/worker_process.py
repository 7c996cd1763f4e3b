"""A worker process that exchanges pickled messages with its parent over stdin and stdout.

Unlike `multiprocessing`, it never imports the user's `__main__`, so scripts need no guard. Unlike
loky, one worker can be killed without breaking its pool, and a worker exits as soon as its stdin
closes, so a killed parent leaves no orphans. Pickle protocol 5 writes an array's buffer directly to
the pipe, without holding the GIL.
"""

import os
import pickle
import pkgutil
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue
from typing import IO, Any

# What `Channel.send` and `Channel.receive` raise once the other process has exited.
PIPE_ERRORS = (OSError, EOFError, pickle.UnpicklingError)


class Channel:
    """One end of a parent-worker connection. Any thread may send; receiving is not thread-safe."""

    def __init__(self, output: IO[bytes], receive: Callable[[], Any]) -> None:
        self.receive = receive
        self._output, self._lock = output, threading.Lock()

    def send(self, message: object) -> None:
        with self._lock:
            pickle.dump(message, self._output, 5)
            self._output.flush()


class WorkerProcess(Channel):
    """Runs the module-level function `main` in a new interpreter, with `environment`."""

    def __init__(self, main: Callable[[Channel], None], environment: Mapping[str, str]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, f"{main.__module__}:{main.__name__}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            start_new_session=True,  # SIGINT from the terminal is for the parent to handle
        )
        self.pid = self._process.pid
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin and stdout
        super().__init__(stdin, lambda: pickle.load(stdout))

    def kill(self) -> None:
        """Kill the worker. A thread blocked in `send` or `receive` raises one of `PIPE_ERRORS`."""
        self._process.kill()

    def close(self) -> None:
        """Reap the killed process and close its pipes, which no thread may still be using."""
        self._process.wait()
        with suppress(BrokenPipeError), self._process:
            pass


def _run_worker(main_name: str) -> None:
    # Duplicate the descriptors, since Python cannot exit or fork while a thread reads `sys.stdin`.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # redirect libraries' prints to stderr, away from the replies
    messages: SimpleQueue[Any] = SimpleQueue()

    def read_requests() -> None:  # in a thread, to detect the parent's exit during a long call
        try:
            while True:
                messages.put(pickle.load(requests))
        finally:
            os._exit(0)

    threading.Thread(target=read_requests, daemon=True).start()
    try:
        with suppress(BrokenPipeError):  # the parent has exited
            pkgutil.resolve_name(main_name)(Channel(replies, messages.get))
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


if __name__ == "__main__":
    _run_worker(sys.argv[1])
