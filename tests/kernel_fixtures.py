"""A fixture that runs a test with each kernel backend."""

import pytest


@pytest.fixture(params=["numpy", "numba"])
def kernel_backend(request, monkeypatch):
    """With Numba, blocks are also small, so that partial results must be merged."""
    from saeml_query.engine import pooling

    if request.param == "numba":
        monkeypatch.setattr(pooling, "MAX_NUMPY_ACTIVATIONS", -1)
        monkeypatch.setattr(pooling, "BLOCK_ACTIVATIONS", 500)
        monkeypatch.setattr(pooling, "_MAX_PENDING_ROWS", 30)
        monkeypatch.setattr("saeml_schema.format.csr_block.CHUNK_ACTIVATIONS", 500)
