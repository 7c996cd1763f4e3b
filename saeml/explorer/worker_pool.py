"""The pool of worker processes that render panels.

A query spends its time in DuckDB, NumPy and Numba kernels, which cannot be interrupted in a thread.
So it runs in a worker process, which is killed to cancel it or to enforce a limit.
"""

import asyncio
import os
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from shutil import rmtree
from typing import NamedTuple

import psutil

from saeml.explorer.worker_main import PanelRequest, PanelResponse, serve_panels
from saeml_schema.errors import SaedbError, format_error, option
from saeml_schema.worker_process import PIPE_ERRORS, WorkerProcess

_POLL_INTERVAL = 0.05  # seconds between checks of a busy worker's limits
_CANCEL_GRACE_PERIOD = 0.5  # seconds that a cancelled job runs before its worker is killed
_ACQUIRE_TIMEOUT = 0.3  # seconds that a job waits for an idle worker before a new one is started
_START_TIMEOUT = 60.0  # seconds that a worker may take to become ready


class QueryLimits(NamedTuple):
    timeout_seconds: float
    memory_gb: float


class Job(NamedTuple):
    request: PanelRequest
    is_cancelled: Callable[[], bool]
    on_progress: Callable[[int], Awaitable[None]]


class _Worker:
    """A worker process, and a thread that passes its replies to the event loop."""

    def __init__(self, pool: "WorkerPool") -> None:
        self._directory = tempfile.mkdtemp(dir=pool.directory)  # a killed process cannot clean up
        # A query keeps within SAEDB_MEMORY_LIMIT, and the interpreter needs memory beyond that.
        defaults = {"SAEDB_MEMORY_LIMIT": f"{pool.limits.memory_gb * 800:.0f}MB"}
        environment = defaults | dict(os.environ) | {"TMPDIR": self._directory}
        try:
            self._process = WorkerProcess(serve_panels, environment)
        except OSError:
            rmtree(self._directory)
            raise
        self.pid, self.start_time = self._process.pid, time.monotonic()
        self.replies: asyncio.Queue[int | PanelResponse | None] = asyncio.Queue()  # None: an exit
        self.is_ready, self.exited = False, asyncio.Event()
        self.send(pool.store_path)
        schedule = asyncio.get_running_loop().call_soon_threadsafe

        def read_replies() -> None:
            try:
                with suppress(*PIPE_ERRORS):
                    self._process.receive()  # "ready"
                    schedule(pool.release_worker, self)
                    while True:
                        schedule(self.replies.put_nowait, self._process.receive())
            finally:
                schedule(self.replies.put_nowait, None)
                schedule(self.exited.set)

        threading.Thread(target=read_replies, daemon=True).start()

    def send(self, message: str | PanelRequest) -> None:
        with suppress(*PIPE_ERRORS):  # `replies` reports the exit
            self._process.send(message)

    def measure_rss(self) -> int:
        try:
            return int(psutil.Process(self.pid).memory_info().rss)
        except psutil.NoSuchProcess:
            return 0

    async def terminate(self) -> None:
        self._process.kill()
        await self.exited.wait()
        self._process.close()
        rmtree(self._directory, ignore_errors=True)


@dataclass
class WorkerPool:
    store_path: str
    directory: Path  # parent of the workers' temporary directories
    limits: QueryLimits
    min_workers: int
    max_workers: int
    exclude_initial_rss: bool = False  # exempts memory held before a job, such as a loaded model

    def __post_init__(self) -> None:
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []  # the most recently used is last
        self._idle_event = asyncio.Event()
        self._last_workers: dict[str, _Worker] = {}  # by panel; each may have cached its scan

    def start_min_workers(self) -> None:
        with suppress(SaedbError):  # the next job tries again, and reports the error
            while len(self._workers) < self.min_workers:
                self._start_worker()

    async def close(self) -> None:
        self.min_workers = 0
        while self._workers:
            await self._discard_worker(next(iter(self._workers)))

    async def run_job(self, job: Job) -> PanelResponse | None:
        """Return None if cancelled. Raises if a limit is hit, or a worker dies or cannot start."""
        if not (worker := await self._acquire_worker(job)):
            return None
        response = None
        try:
            response = await self._wait_for_response(worker, job)
        finally:
            if response is None:
                await self._discard_worker(worker)
                self.start_min_workers()
            else:
                self._last_workers[job.request.panel] = worker
                self.release_worker(worker)
        return response

    def release_worker(self, worker: _Worker) -> None:
        worker.is_ready = True
        if worker in self._workers:
            self._idle.append(worker)
            self._idle_event.set()

    def _start_worker(self) -> _Worker:
        try:
            self._workers.add(worker := _Worker(self))
        except OSError as error:
            raise SaedbError(f"Cannot start a worker process: {format_error(error)}.") from None
        return worker

    async def _discard_worker(self, worker: _Worker) -> None:
        if worker in self._workers:  # several jobs may be waiting for one worker's start
            self._workers.remove(worker)
            self._idle = [other for other in self._idle if other is not worker]
            await worker.terminate()

    async def _acquire_worker(self, job: Job) -> _Worker | None:
        start_time, timeout = time.monotonic(), self.limits.timeout_seconds
        while not job.is_cancelled():
            if self._idle:
                preferred = self._last_workers.get(job.request.panel)
                index = self._idle.index(preferred) if preferred in self._idle else -1
                worker = self._idle.pop(index)
                if not worker.exited.is_set():
                    return worker
                await self._discard_worker(worker)
                continue
            waited_seconds = time.monotonic() - start_time
            if starting := [worker for worker in self._workers if not worker.is_ready]:
                await self._check_start(starting[0])
            elif waited_seconds > timeout and len(self._workers) >= self.max_workers:
                raise SaedbError(f"No idle worker after {timeout:g} seconds. Cancel another query.")
            elif len(self._workers) < self.max_workers and (
                waited_seconds > _ACQUIRE_TIMEOUT or not self._workers
            ):
                self._start_worker()
            self._idle_event.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL):
                    await self._idle_event.wait()
        return None

    async def _check_start(self, worker: _Worker) -> None:
        """Discard `worker` and raise, if it exited or hangs before it is ready."""
        if worker.exited.is_set():
            problem = "it exited"
        elif time.monotonic() - worker.start_time > _START_TIMEOUT:
            problem = f"it was not ready after {_START_TIMEOUT:g} seconds"
        else:
            return
        await self._discard_worker(worker)
        raise SaedbError(f"Cannot start a worker process: {problem}. See the terminal for errors.")

    async def _wait_for_response(self, worker: _Worker, job: Job) -> PanelResponse | None:
        timeout, memory_gb = self.limits
        last_uncancelled_time = start_time = time.monotonic()
        max_rss = memory_gb * 1e9 + (worker.measure_rss() if self.exclude_initial_rss else 0)
        worker.send(job.request)
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_INTERVAL):
                    reply = await worker.replies.get()
                if reply is None:
                    raise SaedbError(
                        f"The worker (PID {worker.pid}) exited. See the terminal for errors."
                    )
                if isinstance(reply, PanelResponse):
                    return reply
                await job.on_progress(reply)
            now = time.monotonic()
            if not job.is_cancelled():
                last_uncancelled_time = now
            if now - last_uncancelled_time > _CANCEL_GRACE_PERIOD:
                return None
            if now - start_time > timeout:
                raise _make_limit_error(f"after {timeout:g} seconds", "time_limit")
            if not job.request.may_load_model and worker.measure_rss() > max_rss:
                raise _make_limit_error(f"at {memory_gb:g} GB of memory", "memory_limit")


def _make_limit_error(limit_phrase: str, option_name: str) -> SaedbError:
    hint = f"Narrow the query, or start the explorer with a higher {option(option_name)}."
    return SaedbError(f"Stopped {limit_phrase}. {hint}")
