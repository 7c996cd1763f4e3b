"""Simulates a GPU on the CPU, and compares the stores of different runs."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from saeml_ingest.model import devices
from saeml_ingest.model.device_profiles import DEVICE_PROFILES
from saeml_ingest.run.subprocess_pool import SubprocessPool
from tiny_models import assert_same_features

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def simulate_gpu(monkeypatch, **overrides):
    """Give the CPU the CUDA profile. `overrides` apply to a real GPU too."""
    profile = replace(DEVICE_PROFILES["cuda"], **overrides)
    monkeypatch.setitem(DEVICE_PROFILES, "cpu", profile)
    monkeypatch.setitem(DEVICE_PROFILES, "cuda", profile)
    monkeypatch.setattr(devices, "has_hardware_bfloat16", lambda: True)
    # Wait for the subprocesses, since a short run would finish before they start.
    wait_until_ready = property(
        lambda self: all(future.result() is None for future in self._start_futures)
    )
    monkeypatch.setattr(SubprocessPool, "is_ready", wait_until_ready)


def assert_same_rows(store, expected):
    store.verify()
    tokens = "(SELECT sentence, line FROM sentences) JOIN tokens USING (sentence)"
    for table in ("sentences", tokens):
        query = f"SELECT * EXCLUDE (sentence) FROM {table} ORDER BY ALL"
        assert store.sql(query).fetchall() == expected.sql(query).fetchall()
    for row in expected.info():
        matrices = []
        for current_store in (store, expected):
            values, keys = current_store.matrix(sae=row["sae"], special=True)
            lines = dict(current_store.sql("SELECT sentence, line FROM sentences").fetchall())
            matrices.append(
                values[np.argsort(keys["sentence"].map(lines), kind="stable")].toarray()
            )
        assert_same_features(*matrices)
