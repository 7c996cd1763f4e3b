"""The caller's reduced-precision flags do not affect a store, and are restored afterwards."""

from contextlib import suppress

import pytest
import torch

import saeml
from devices import assert_same_rows
from saeml_ingest.model.runner import ModelRunner
from saeml_ingest.model.torch_flags import use_full_precision
from tiny_models import SENTENCES

CUBLAS = torch.backends.cuda.matmul


@pytest.fixture(autouse=True)
def restore_default_flags():
    yield
    torch.set_float32_matmul_precision("highest")
    torch.set_default_dtype(torch.float32)


def read_flags():
    global_precision = None
    with suppress(RuntimeError):
        global_precision = torch.get_float32_matmul_precision()
    backends = CUBLAS, getattr(torch.backends.mkldnn, "matmul", None)
    backend_precisions = [getattr(backend, "fp32_precision", None) for backend in backends]
    reduced_precision = CUBLAS.allow_bf16_reduced_precision_reduction
    return global_precision, reduced_precision, torch.get_default_dtype(), backend_precisions


@pytest.mark.parametrize(
    "set_flag",
    [
        lambda: None,
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: torch.set_default_dtype(torch.bfloat16),
        lambda: setattr(CUBLAS, "allow_tf32", True),
        lambda: hasattr(CUBLAS, "fp32_precision") and setattr(CUBLAS, "fp32_precision", "tf32"),
    ],
)
def test_use_full_precision_sets_and_restores_flags(set_flag):
    set_flag()
    expected_flags = read_flags()
    with use_full_precision(torch.device("cpu")):
        assert read_flags()[:3] == ("highest", False, torch.float32) and not CUBLAS.allow_tf32
    assert read_flags() == expected_flags


def test_ingest_under_autocast_and_tf32_uses_full_precision(tiny_factory, tmp_path, monkeypatch):
    expected = saeml.ingest(tmp_path / "a", SENTENCES[:4], sae=tiny_factory.sae())
    tf32_values, original_forward = set(), ModelRunner._forward_with_early_exit
    monkeypatch.setattr(
        ModelRunner,
        "_forward_with_early_exit",
        lambda *args: tf32_values.add(CUBLAS.allow_tf32) or original_forward(*args),
    )
    torch.set_float32_matmul_precision("high")
    with torch.autocast("cpu"):
        store = saeml.ingest(tmp_path / "b", SENTENCES[:4], sae=tiny_factory.sae())
    assert_same_rows(store, expected)
    assert tf32_values == {False} and CUBLAS.allow_tf32
