"""Timing, peak memory measurement and Markdown table output for the benchmarks."""

import os
import subprocess
import sys
import time
from pathlib import Path

SAEDB = str(Path(sys.executable).with_name("saedb"))
WORK_DIRECTORY = Path(os.environ.get("SAEDB_BENCHMARK_FOLDER") or Path(__file__).parent / "work")


def time_call(function, repeats=1):
    """Return the minimum time of `repeats` calls in seconds, and the last result."""
    durations = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return min(durations), result


def run_measured_process(*command):
    """Run `command`. Return its wall time in seconds, its peak RSS in MB, and any error message."""
    # Use a small launcher process, since a child's peak RSS includes its parent's RSS at the fork.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "status = subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL).returncode;"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(time.perf_counter() - start, usage.ru_maxrss, status)"
    )
    process = subprocess.run(
        [sys.executable, "-c", launcher, *map(os.fspath, command)], capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    seconds, max_rss, status = map(float, process.stdout.split())
    error = (process.stderr.strip() or f"exit status {status:.0f}") if status else None
    return seconds, max_rss / (1e6 if sys.platform == "darwin" else 1e3), error


def measure_process(*command):
    """Run `command`, which must succeed. Return its wall time in seconds and its peak RSS in MB."""
    seconds, peak_mb, error = run_measured_process(*command)
    if error:
        raise RuntimeError(error)
    return seconds, peak_mb


def print_header(*column_names):
    print()
    print_row(*column_names)
    print("|---" * len(column_names) + "|")


def print_row(*values):
    print("| " + " | ".join(map(str, values)) + " |", flush=True)
