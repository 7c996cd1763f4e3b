"""The executor interface, and the executor that encodes in the calling process."""

import gc
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

import psutil

from saeml_ingest.model.device_profiles import get_device_profile
from saeml_ingest.process import release_freed_memory
from saeml_ingest.run.config import CalibrationSample, EncoderConfig, EncoderInfo
from saeml_ingest.run.subprocess_pool import SubprocessPool
from saeml_schema.cpu import count_available_cores
from saeml_schema.write.append import AppendPlan, StagedParts, stage_batch
from saeml_schema.write.batch import Batch

ProgressCallback = Callable[[int], object]  # receives the number of newly encoded tokens
_MAX_WRITERS = 12
_BYTES_PER_WRITER = 6 * 2**30  # of system memory; a writer and its chunk use about half


class Executor(Protocol):
    """Encodes batches and stages their files. The caller commits them."""

    info: EncoderInfo

    @property
    def worker_count(self) -> int:
        """The number of model replicas."""

    @property
    def max_pending_batches(self) -> int:
        """The number of batches that may be encoding or staging concurrently."""

    def tune(self, total_tokens: int) -> None:
        """Enable the optimizations whose start-up cost a run of `total_tokens` amortizes."""

    def submit(
        self, directory: Path, batch: Batch, plan: Future[AppendPlan], on_progress: ProgressCallback
    ) -> Future[StagedParts]:
        """Encode `batch` and stage it in `directory`."""


class LocalExecutor:
    """Encodes in the calling thread, and stages in the background while the next batch runs."""

    worker_count = 1

    def __init__(
        self,
        config: EncoderConfig,
        sample: CalibrationSample,
        cleanup: ExitStack,
        executors_per_host: int = 1,
    ) -> None:
        from saeml_ingest.run.encoder import ActivationEncoder

        self.encoder = ActivationEncoder(config, sample)
        self.info = self.encoder.info
        self._cleanup = cleanup
        # A quarter of the cores are reserved for kernel launches and tokenization.
        max_by_memory = psutil.virtual_memory().total // _BYTES_PER_WRITER
        writer_count = min(count_available_cores() * 3 // 4, max_by_memory) // executors_per_host
        self._writer_count = max(min(writer_count, _MAX_WRITERS), 1)
        thread_count = 1 if self.info.device_type == "cpu" else self._writer_count
        self._threads = ThreadPoolExecutor(thread_count)
        cleanup.callback(self._threads.shutdown, cancel_futures=True)
        # Until the writer processes start, more than four threads only contend for the GIL.
        self.max_pending_batches = 1 + min(thread_count, 4)
        self._writer_pool: SubprocessPool[StagedParts] | None = None

    def unload(self) -> None:
        """Free the model's memory. Batches that are being staged are unaffected."""
        import torch

        del self.encoder
        gc.collect()
        torch.cuda.empty_cache()

    def tune(self, total_tokens: int) -> None:
        self.encoder.compile_if_worthwhile(total_tokens)
        min_tokens = get_device_profile(self.info.device_type).subprocess_min_tokens
        if not self._writer_pool and total_tokens >= min_tokens:
            self._writer_pool = SubprocessPool(stage_batch, self._writer_count, self._cleanup)

    def submit(
        self, directory: Path, batch: Batch, plan: Future[AppendPlan], on_progress: ProgressCallback
    ) -> Future[StagedParts]:
        encoded = self.encoder.encode(batch, on_progress)
        if (pool := self._writer_pool) and pool.is_ready:
            self.max_pending_batches = pool.worker_count + 1
            return self._threads.submit(
                lambda: pool.submit(directory, encoded, plan.result()).result()
            )
        staged = self._threads.submit(lambda: stage_batch(directory, encoded, plan.result()))
        release_freed_memory()
        staged.add_done_callback(lambda _: release_freed_memory())
        return staged
