"""Runs the tasks of a scan on Dask workers, which read the store themselves.

A scan's function is sent once, as the result of a task. Unlike scattered data, the scheduler can
recompute that after a worker dies. Each scan has its own connection, so a store holds no client.
"""

import pickle
import uuid
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Generic, TypeVar

import cloudpickle
from distributed import Client, Future, KilledWorker, get_worker

from saeml_schema.errors import SaedbError, format_error, option
from saeml_schema.read.snapshot import Snapshot

T = TypeVar("T")
Task = TypeVar("Task")

CONNECT_TIMEOUT_SECONDS = 10.0
WORKER_TIMEOUT_SECONDS = 60.0  # for a cluster without workers to get one
_POLL_SECONDS = 1.0
_PENDING_TASKS_PER_THREAD = 8


@dataclass(frozen=True)
class _WorkerFailure:
    """Returned and not raised, because Dask logs a raised error with the task's arguments."""

    worker_address: str
    message: str


class _Job(Generic[Task, T]):
    """A pickled function, which each worker unpickles once."""

    def __init__(self, payload: bytes, driver_version: str) -> None:
        self._payload, self._driver_version = payload, driver_version

    def __reduce__(self) -> tuple[type, tuple[bytes, str]]:
        return _Job, (self._payload, self._driver_version)

    @cached_property
    def _function(self) -> Callable[[Task], T]:
        if (worker_version := version("saeml")) != self._driver_version:
            raise SaedbError(f"It has saedb {worker_version}, expected {self._driver_version}.")
        function: Callable[[Task], T] = pickle.loads(self._payload)
        return function

    def run_task(self, task: Task) -> T | _WorkerFailure:
        try:
            return self._function(task)
        except Exception as error:
            message = format_error(error).partition(" Run: ")[0]  # the store needs no repair
            return _WorkerFailure(get_worker().address, message)


def check_scheduler(address: str) -> None:
    """Raise unless a Dask scheduler answers at `address`."""
    if not (isinstance(address, str) and address):  # Dask would start a local cluster
        raise SaedbError(
            f"{option('scheduler')} must be an address like tcp://HOST:8786, got {address!r:.60}."
        )
    _connect_client(address).close()


def _connect_client(address: str) -> Client:
    try:
        return Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise SaedbError(
            f"Could not reach the Dask scheduler {address}: {format_error(error).rstrip('.')}. "
            f"Start one with `dask scheduler`, or omit {option('scheduler')}."
        ) from None


def map_on_cluster(
    address: str, snapshot: Snapshot, function: Callable[[Task], T], tasks: Sequence[Task]
) -> Iterator[T]:
    """Yield `function(task)` in order. See `tasks.map_tasks`."""
    with _connect_client(address) as client:
        results = _iter_results(client, cloudpickle.dumps(function), tasks)
        for task in tasks:
            with _translate_dask_errors(address):
                result: T | _WorkerFailure = next(results)
            if isinstance(result, _WorkerFailure):
                function(task)  # raises here too if the store is damaged or the snapshot is stale
                raise SaedbError(
                    f"The Dask worker {result.worker_address} cannot read the store "
                    f"{snapshot.root}: {result.message.rstrip('.')}. Every worker needs this "
                    "version of saedb, and the store at the same path or URL."
                )
            yield result


def _iter_results(
    client: Client, payload: bytes, tasks: Sequence[Task]
) -> Iterator[T | _WorkerFailure]:
    """Keep a bounded window of tasks submitted, which follows the cluster's size."""
    name, submitted_count = f"saedb-scan-{uuid.uuid4().hex}", 0
    with warnings.catch_warnings(action="ignore"):  # Dask advises scattering a large argument
        job = client.submit(_Job, payload, version("saeml"), key=f"job-{name}")
    futures: deque[Future] = deque()
    window_size = 0
    for _ in tasks:
        if submitted_count < len(tasks) and len(futures) <= window_size // 2:
            window_size = _PENDING_TASKS_PER_THREAD * _wait_for_threads(client)
            batch = tasks[submitted_count : submitted_count + max(window_size - len(futures), 0)]
            keys = [(name, submitted_count + index) for index in range(len(batch))]
            futures += client.map(_Job.run_task, [job] * len(batch), batch, key=keys)
            submitted_count += len(batch)
        yield _wait_for_result(client, futures.popleft())


def _wait_for_threads(client: Client) -> int:
    """Return the number of worker threads, once there is one."""
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise SaedbError(
            f"The Dask scheduler {client.scheduler.address} has had no workers for "
            f"{WORKER_TIMEOUT_SECONDS:g} s. Start one with `dask worker ADDRESS`."
        ) from None
    return max(int(sum(client.nthreads().values())), 1)


def _wait_for_result(client: Client, future: Future) -> T | _WorkerFailure:
    while True:
        with suppress(TimeoutError):  # a large result may take longer than one poll to transfer
            result: T | _WorkerFailure = future.result(None if future.done() else _POLL_SECONDS)
            return result
        _wait_for_threads(client)


@contextmanager
def _translate_dask_errors(address: str) -> Iterator[None]:
    try:
        yield
    except SaedbError:
        raise
    except KilledWorker:
        raise SaedbError("Several Dask workers died on one task. Give them more memory.") from None
    except Exception as error:
        raise SaedbError(
            f"The scan failed on the Dask scheduler {address}: {format_error(error).rstrip('.')}. "
            "The scheduler and its workers must be running, with this version of saedb installed."
        ) from None
