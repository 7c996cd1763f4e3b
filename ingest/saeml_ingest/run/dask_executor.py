"""Ingest on Dask. Each worker loads the model once and stages shards; the driver commits them."""

import logging
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TypeVar

from distributed import Client, KilledWorker, LocalCluster, get_worker, secede

from saeml_ingest.process import preserve_environment, tune_process
from saeml_ingest.run.config import CalibrationSample, EncoderConfig, EncoderInfo
from saeml_ingest.run.executor import LocalExecutor, ProgressCallback
from saeml_schema.cpu import count_available_cores
from saeml_schema.errors import SaedbError, format_error
from saeml_schema.write.append import AppendPlan, StagedParts
from saeml_schema.write.batch import Batch

_Result = TypeVar("_Result")

# Worker process state: the current job's executor by job key, and the stack that releases it.
_worker_executors: dict[str, LocalExecutor] = {}
_worker_cleanup = ExitStack()
_worker_lock = threading.Lock()  # a worker may have several threads


class DaskExecutor:
    def __init__(
        self,
        config: EncoderConfig,
        sample: CalibrationSample,
        cleanup: ExitStack,
        workers: int | None,
        scheduler: str | None,
        gpu_indices: Sequence[int] = (),
    ) -> None:
        """Local `workers` are assigned round-robin to `gpu_indices` (default: all visible GPUs)."""
        if not config.is_loadable_by_name:
            raise SaedbError("Dask workers need the model and SAEs as names or paths, not objects.")
        try:
            address = scheduler or cleanup.enter_context(_start_local_cluster(workers or 1))
            self._client = cleanup.enter_context(Client(address, set_as_default=False))
        except (OSError, ValueError) as error:
            action = f"reach the Dask scheduler {scheduler}" if scheduler else "start Dask workers"
            raise SaedbError(f"Could not {action}: {format_error(error)}") from None
        if scheduler:
            cleanup.callback(self._client.run, _unload_worker, on_error="ignore")
        self._executor = self._client.get_executor(pure=False)
        job = _Job(config, sample, workers, gpu_indices)
        self.info = self._submit(job.load_info).result()
        self._job = replace(job, expected_hashes=_get_weight_hashes(self.info))

    @property
    def worker_count(self) -> int:
        return max(len(self._client.nthreads()), 1)

    @property
    def max_pending_batches(self) -> int:
        # A GPU encodes several batches in the time that one takes to stage.
        return self.worker_count * (2 if self.info.device_type == "cpu" else 6)

    def tune(self, total_tokens: int) -> None:
        self._job = replace(self._job, tokens_per_worker=total_tokens // self.worker_count)

    def submit(
        self, directory: Path, batch: Batch, plan: Future[AppendPlan], on_progress: ProgressCallback
    ) -> Future[StagedParts]:
        staged = self._submit(self._job.run_batch, directory, batch, plan.result())
        staged.add_done_callback(lambda _: on_progress(len(batch.tokens)))
        return staged

    def _submit(self, task: Callable[..., _Result], *args: object) -> Future[_Result]:
        """Run `task(*args)` on a worker. The returned future raises the task's `SaedbError`."""
        local_future: Future[_Result] = Future()

        def on_done(remote_future: Future[_Result | SaedbError]) -> None:
            try:
                if isinstance(result := remote_future.result(), SaedbError):
                    raise result
                local_future.set_result(result)
            except KilledWorker:
                message = "Several Dask workers died on the same batch. Give them more memory."
                local_future.set_exception(SaedbError(message))
            except BaseException as error:
                local_future.set_exception(error)

        self._executor.submit(_run_task, task, *args).add_done_callback(on_done)
        return local_future


def _run_task(task: Callable[..., _Result], *args: object) -> _Result | SaedbError:
    """Return a `SaedbError` as a value, because Dask logs a raised error with the task's input."""
    try:
        return task(*args)
    except SaedbError as error:
        return error


@contextmanager
def _start_local_cluster(workers: int) -> Iterator[LocalCluster]:
    # `multiprocessing` reimports the user's script in each worker, unless its spec is named
    # `__main__`. Workers do not need the script, and it may have no `__main__` guard.
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        with (
            preserve_environment(),
            LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                memory_limit=0,  # a limit would restart the worker that holds a large model
                silence_logs=logging.CRITICAL,
            ) as cluster,
        ):
            yield cluster
    finally:
        main.__spec__ = spec


@dataclass(frozen=True)
class _Job:
    """The state of an ingest that is pickled with each task. Its methods run on a worker."""

    config: EncoderConfig
    sample: CalibrationSample
    local_worker_count: int | None  # None on an external scheduler
    gpu_indices: Sequence[int]
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    driver_pid: int = field(default_factory=os.getpid)
    expected_hashes: list[tuple[str | None, str | None]] | None = None  # from the first worker
    tokens_per_worker: int = 0  # an estimate, for the whole run

    def load_info(self) -> EncoderInfo:
        with _worker_lock:
            return self._load_executor().info

    def run_batch(self, directory: Path, batch: Batch, plan: AppendPlan) -> StagedParts:
        if not directory.is_dir():
            raise SaedbError(f"A worker cannot access {directory.parents[1]}. Use shared storage.")
        plan_future: Future[AppendPlan] = Future()
        plan_future.set_result(plan)
        with _worker_lock:
            executor = self._load_executor()
            executor.tune(self.tokens_per_worker)
            staged = executor.submit(directory, batch, plan_future, lambda _: None)
        secede()  # the worker may encode the next batch while this one is staged
        return staged.result()

    def _load_executor(self) -> LocalExecutor:
        if self.key not in _worker_executors:
            _unload_worker()
            config = self._configure_worker()
            executor = LocalExecutor(
                config, self.sample, _worker_cleanup, self.local_worker_count or 1
            )
            if self.expected_hashes not in (None, _get_weight_hashes(executor.info)):
                raise SaedbError("Two workers loaded different weights for the same model or SAE.")
            _worker_executors[self.key] = executor
        return _worker_executors[self.key]

    def _configure_worker(self) -> EncoderConfig:
        """Tune the worker process, limit its threads, and return `config` with the worker's GPU."""
        if is_subprocess := os.getpid() != self.driver_pid:  # False in a cluster of threads
            tune_process()
        if not self.local_worker_count:
            return self.config
        import torch

        from saeml_ingest.model.devices import count_visible_gpus

        if is_subprocess:
            torch.set_num_threads(max(count_available_cores() // self.local_worker_count, 1))
        if self.local_worker_count > 1 and (gpu_count := count_visible_gpus(self.config.device)):
            gpu_indices = self.gpu_indices or range(gpu_count)
            gpu_index = gpu_indices[int(get_worker().name) % len(gpu_indices)]
            return replace(self.config, device=f"cuda:{gpu_index}")
        return self.config


def _get_weight_hashes(info: EncoderInfo) -> list[tuple[str | None, str | None]]:
    return [(sae.weights, sae.model_weights) for sae in info.saes]


def _unload_worker() -> None:
    _worker_executors.clear()
    _worker_cleanup.close()
