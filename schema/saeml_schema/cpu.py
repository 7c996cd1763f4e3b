"""Detects the CPU allocation of this process."""

import os


def count_available_cores() -> int:
    """Count the usable cores, as limited by the CPU affinity mask and by a Slurm allocation."""
    affinity = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
    core_count = len(affinity) or os.cpu_count() or 1
    return min(core_count, int(os.environ.get("SLURM_CPUS_PER_TASK") or core_count))
