"""Runs the commands `dask scheduler` and `dask worker` on 127.0.0.1."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

from distributed import Client

_HOST_OPTIONS = "--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
_START_TIMEOUT_SECONDS = 120


class Cluster:
    def __init__(self, cleanup):
        self._cleanup, self.workers = cleanup, []
        self._directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        path = self._directory / "scheduler.json"
        self._start_process("scheduler", "--port", "0", "--scheduler-file", path)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not (path.exists() and (text := path.read_text()).rstrip().endswith("\n}")):
            assert time.monotonic() < deadline, "The Dask scheduler did not start."
            time.sleep(0.05)
        self.address = json.loads(text)["address"]

    def add_workers(self, count, *, thread_count=1, **environment):
        """Start `count` workers, and wait until the scheduler has them all."""
        options = "--no-nanny", "--nthreads", str(thread_count), "--memory-limit", "0"
        for _ in range(count):
            self.workers.append(
                self._start_process("worker", self.address, *options, **environment)
            )
        with Client(self.address, set_as_default=False) as client:
            client.wait_for_workers(len(self.workers), timeout=_START_TIMEOUT_SECONDS)

    def kill_worker(self):
        (worker := self.workers.pop()).kill()
        worker.wait()

    def _start_process(self, *arguments, **environment):
        process = subprocess.Popen(
            [sys.executable, "-m", "dask", *arguments, *_HOST_OPTIONS],
            stderr=subprocess.DEVNULL,
            cwd=self._directory,
            env=os.environ | environment,
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process


@contextmanager
def run_cluster():
    """Yield a `Cluster` without workers. Its processes are killed on exit."""
    with ExitStack() as cleanup:
        yield Cluster(cleanup)
