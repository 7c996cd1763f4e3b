"""Maps a function over the tasks of a scan, in a thread pool or on a Dask cluster.

Results are yielded in task order wherever they are computed, so a reduction gives the same bits.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypeVar

from saeml_schema.cpu import count_available_cores
from saeml_schema.memory import get_tile_bytes
from saeml_schema.read.snapshot import Snapshot

T = TypeVar("T")
Task = TypeVar("Task")

_PROGRESS_DELAY_SECONDS = 0.5
_CHUNK_BYTES = 2**25  # the working memory of decoding and pooling one chunk
_scheduler = ContextVar[tuple[Path | str, str] | None]("scheduler", default=None)  # root, address


@contextmanager
def use_scheduler(root: Path | str, address: str | None) -> Iterator[None]:
    """Within the context, scan the store at `root` on the Dask scheduler at `address`, if any."""
    token = _scheduler.set((root, address) if address else None)
    try:
        yield
    finally:
        _scheduler.reset(token)


def map_tasks(
    snapshot: Snapshot, function: Callable[[Task], T], tasks: Sequence[Task], result_bytes: int = 0
) -> Iterator[T]:
    """Yield `function(task)` for each task that reads `snapshot`, on its scheduler if it has one.

    `function` may run in another process, and more than once. It must be picklable by cloudpickle,
    have no side effects and not use the `QueryContext`, which is not thread-safe. Pass
    `result_bytes` if a result is large, so that fewer are pending under a memory limit.
    """
    root, address = _scheduler.get() or (None, "")
    if root != snapshot.root or not tasks:  # another root is the temporary store of `text=`
        return map_in_threads(function, tasks, result_bytes)
    from saeml_query.engine.dask_tasks import map_on_cluster

    return _show_progress(map_on_cluster(address, snapshot, function, tasks), len(tasks))


def map_in_threads(
    function: Callable[[Task], T], tasks: Sequence[Task], result_bytes: int = 0
) -> Iterator[T]:
    """Like `map_tasks`, always in this process."""
    task_bytes = _CHUNK_BYTES + result_bytes
    max_bytes = task_bytes * min(count_available_cores(), len(tasks))
    if (thread_count := get_tile_bytes(max_bytes) // task_bytes) <= 1:
        return _show_progress(map(function, tasks), len(tasks))
    return _show_progress(_map_with_prefetch(function, tasks, thread_count), len(tasks))


def _map_with_prefetch(
    function: Callable[[Task], T], tasks: Sequence[Task], thread_count: int
) -> Iterator[T]:
    from concurrent.futures import Future, ThreadPoolExecutor

    with ThreadPoolExecutor(thread_count) as executor:
        futures: deque[Future[T]] = deque()
        for task in tasks:
            futures.append(executor.submit(function, task))
            if len(futures) > thread_count:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()


def _show_progress(results: Iterator[T], task_count: int) -> Iterator[T]:
    """Yield `results`, with a progress bar if they take long."""
    deadline = time.monotonic() + _PROGRESS_DELAY_SECONDS
    for done_count, result in enumerate(results, 1):
        yield result
        if time.monotonic() > deadline:
            from saeml_schema.progress import create_progress_bar

            with create_progress_bar(None, "chunk", task_count) as bar:
                bar.update(done_count)
                for next_result in results:
                    bar.update()
                    yield next_result
