"""A pool of worker processes that tokenize and write, so that the device never waits for Python.

Threads would hold the GIL while the main thread has kernels to launch.
"""

import os
import pickle
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Generic, TypeVar

from saeml_ingest.process import release_freed_memory
from saeml_schema.errors import SaedbError
from saeml_schema.worker_process import PIPE_ERRORS, Channel, WorkerProcess

T = TypeVar("T")


class SubprocessPool(Generic[T]):
    """`count` processes that run `function`. They start in the background; `cleanup` kills them."""

    def __init__(self, function: Callable[..., T], count: int, cleanup: ExitStack) -> None:
        self.worker_count = count
        self._pickled_function = pickle.dumps(function, protocol=5)
        self._workers: list[WorkerProcess] = []
        self._idle: SimpleQueue[WorkerProcess] = SimpleQueue()
        self._lock, self._is_closed = threading.Lock(), False
        self._threads = ThreadPoolExecutor(count)  # each blocks on one worker
        cleanup.callback(self._close)
        self._start_futures = [
            self._threads.submit(lambda: self._idle.put(self._start_worker())) for _ in range(count)
        ]

    @property
    def is_ready(self) -> bool:
        """Whether every worker has started. Until then, the caller runs the function itself."""
        return all(start.done() and not start.exception() for start in self._start_futures)

    def submit(self, *arguments: object) -> "Future[T]":
        return self._threads.submit(self._call_with_retry, arguments)

    def _start_worker(self) -> WorkerProcess:
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with self._lock:
            if self._is_closed:
                raise EOFError
            self._workers.append(worker := WorkerProcess(_serve_calls, environment))
        worker.send(self._pickled_function)
        worker.receive()  # "ready"
        return worker

    def _call_with_retry(self, arguments: tuple[object, ...]) -> T:
        worker = self._idle.get()
        try:
            try:
                worker.send(arguments)
                reply: T | Exception = worker.receive()
            except PIPE_ERRORS:
                worker.kill()
                worker = self._start_worker()
                worker.send(arguments)
                reply = worker.receive()
        except PIPE_ERRORS:
            raise SaedbError(
                "A worker process died twice on one batch, probably out of memory. Committed "
                "rows are kept: run the same command again to resume."
            ) from None
        finally:
            self._idle.put(worker)
        if isinstance(reply, Exception):
            raise reply
        return reply

    def _close(self) -> None:
        with self._lock:
            self._is_closed = True
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.close()


def _serve_calls(parent: Channel) -> None:
    """The worker's main function. It fails silently: the parent falls back or retries."""
    with suppress(Exception):
        function = pickle.loads(parent.receive())
        parent.send("ready")
        while True:
            parent.send(_call_or_return_error(function, parent.receive()))
            release_freed_memory()


def _call_or_return_error(function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    try:
        return function(*arguments)
    except Exception as error:
        error.add_note(f"In a worker process:\n{traceback.format_exc()}")
        return error
