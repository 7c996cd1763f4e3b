"""Compares the prefilter and the dense fallback with each SAE's `encode`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import saeml
from devices import needs_gpu, simulate_gpu
from saeml_ingest.model import onednn
from saeml_ingest.sae.prefilter import FloatPrefilter, Int8Prefilter, PrefilterEncoder
from saeml_ingest.sae.sparse import CooActivations, compress_on_device
from tiny_models import (
    SENTENCES,
    assert_same_features,
    compute_hidden_states,
    create_random_sae,
    read_dense_activations,
    read_token_ids,
)

needs_int8 = pytest.mark.skipif(not onednn.has_int8_matmul(), reason="needs x86")


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        ("cpu", torch.float32),
        pytest.param("cpu", torch.int8, marks=needs_int8),
        ("simulated gpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=needs_gpu),
    ],
)
@pytest.mark.parametrize("offset", [0, 300])
@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("StandardSAE", {}),
        ("JumpReLUSAE", {"apply_b_dec_to_input": False}),
        ("TopKSAE", {"k": 20}),
        ("TopKSAE", {"k": 20, "rescale_acts_by_decoder_norm": True}),
    ],
)
@torch.no_grad()
def test_prefilter_encoder_across_tiles_matches_dense(
    class_name, config, offset, device, dtype, monkeypatch
):
    if device == "simulated gpu":
        simulate_gpu(monkeypatch, prefilter_max_scores=2**21, prefilter_tile_features=4096)
    sae = create_random_sae(class_name, 64, 5003, **config)
    x = torch.randn(1100, 64) * torch.logspace(-2, 1, 1100)[:, None]
    x[:, :2] += offset  # outlier dimensions, as in Gemma
    x[5] = 0
    sae.b_dec[:2] += offset
    sae.b_enc -= 0.5
    expected = sae.encode(x)
    encoder = PrefilterEncoder(sae.to("cuda") if device == "cuda" else sae, x[::9], dtype)
    rows, features, values = (column.cpu().numpy() for column in encoder(x))
    actual = np.zeros((1100, 5003), np.float32)
    actual[rows, features] = values
    assert_same_features(actual, expected, max_mismatch_fraction=2e-5)
    assert (actual != 0).sum(1).max() <= config.get("k", 5003)


@torch.no_grad()
def test_prefilter_worst_case_rounding_keeps_features():
    sae = create_random_sae("JumpReLUSAE", 8, 8)
    near_one = 1 + 0.99 * 2**-8  # bfloat16 rounds this down to 1
    for tensor in sae.parameters():
        tensor.zero_()
    sae.W_enc[0], sae.threshold[:] = near_one, near_one**2 - 1e-5
    x = torch.eye(8)[:1] * near_one
    assert len(PrefilterEncoder(sae, x, torch.bfloat16)(x).values) == 8


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.int8, marks=needs_int8)])
@given(st.integers(0, 1000), st.integers(1, 4), st.floats(0, 3))
def test_prefilter_score_bounds_exact_value_within_two_margins(dtype, seed, width, sigma):
    torch.manual_seed(seed)  # the worst case occurs in low dimensions
    x, weights = (torch.randn(64, width) * (sigma * torch.randn(64, width)).exp() for _ in "xw")
    prefilter_class, argument = (
        (Int8Prefilter, x[:9]) if dtype == torch.int8 else (FloatPrefilter, dtype)
    )
    tiles, margin, scale = prefilter_class([weights], [torch.zeros(64)], argument)(x)
    scores, exact = next(tiles).double(), x.double() @ weights.double().T / scale
    rounding = 2**-8 * scores.abs() * (dtype == torch.bfloat16)  # preserves the sign
    assert (scores + rounding >= exact).all() and (scores - rounding <= exact + 2 * margin).all()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float32, pytest.param(torch.int8, marks=needs_int8)]
)
@given(st.integers(0, 1000), st.integers(1, 9), st.floats(0, 2), st.booleans(), st.booleans())
def test_prefilter_keeps_features_above_float32_noise(
    dtype, seed, width, sigma, apply_b_dec, is_top_k
):
    class_name, config = ("TopKSAE", {"k": 3}) if is_top_k else ("JumpReLUSAE", {})
    sae = create_random_sae(class_name, width, 43, seed, apply_b_dec_to_input=apply_b_dec, **config)
    x = torch.randn(16, width)
    for tensor in (x, sae.requires_grad_(False).W_enc, sae.b_enc, sae.b_dec):
        tensor *= (sigma * torch.randn_like(tensor)).exp()
    sae.b_dec *= 100
    x += sae.b_dec
    inputs = (x - sae.b_dec * apply_b_dec).double()
    exact = inputs @ sae.W_enc.double() + sae.b_enc
    noise = 2**-20 * (inputs.abs() @ sae.W_enc.abs().double() + sae.b_enc.abs())
    if is_top_k:
        cutoff = (exact + noise).topk(4).values[:, -1:]
    else:  # the first token is barely above every threshold
        cutoff = sae.threshold.copy_(exact[0] - 2 * noise[0])
    is_active = torch.zeros(16, 43, dtype=torch.bool)
    is_active[PrefilterEncoder(sae, x, dtype)(x)[:2]] = True
    assert is_active[exact - noise > cutoff.clamp(min=0)].all()


@pytest.mark.skipif(not onednn.should_use_int8(), reason="needs x86 without AMX")
@pytest.mark.parametrize(("threshold", "expected_class"), [(3, Int8Prefilter), (0, FloatPrefilter)])
def test_choose_prefilter_uses_int8_only_for_sparse_sae(monkeypatch, threshold, expected_class):
    monkeypatch.setattr("saeml_ingest.model.devices.has_hardware_bfloat16", lambda: False)
    sae = create_random_sae()
    sae.threshold.data[:] = threshold
    assert type(PrefilterEncoder(sae, torch.randn(99, 32))._prefilter) is expected_class


@given(st.integers(0, 1000), st.integers(1, 12), st.floats(0, 1))
def test_compress_on_device_csr_and_csc_match_dense(seed, row_count, density):
    rng = np.random.default_rng(seed)
    values = rng.random((row_count, 7), np.float32) * (rng.random((row_count, 7)) < density)
    features, rows = (indices.astype(np.int32) for indices in values.T.nonzero())
    coo = CooActivations(*map(torch.from_numpy, (rows, features, values[rows, features])))
    token_rows = rng.integers(row_count, size=9)
    for matrix in compress_on_device(coo, token_rows, values.shape):
        assert matrix.has_canonical_format and (matrix.toarray() == values[token_rows]).all()


@pytest.mark.parametrize(
    ("class_name", "config"),
    [
        ("StandardSAE", {}),
        ("TopKSAE", {"k": 5}),
        ("TopKSAE", {"k": 5, "normalize_activations": "layer_norm"}),
        ("StandardSAE", {"normalize_activations": "constant_norm_rescale"}),
        ("AbsTopKSAE", {"k": 5}),
        ("GatedSAE", {}),
        ("MatchingPursuitSAE", {"max_iterations": 3}),
        ("TemporalSAE", {"n_heads": 2, "bottleneck_factor": 2, "kval_topk": 5}),
        ("Transcoder", {"d_out": 32, "apply_b_dec_to_input": False}),
    ],
)
def test_ingest_each_architecture_matches_sae_encode(tiny_factory, tmp_path, class_name, config):
    sae = create_random_sae(
        class_name, metadata={"hook_name": "blocks.1.hook_resid_post"}, **config
    )
    store = saeml.ingest(
        tmp_path / "store", SENTENCES[:5], model=tiny_factory.model(), sae=sae, force=True
    )
    for sentence_id in range(5):
        expected = sae.encode(
            compute_hidden_states(tiny_factory.model(), read_token_ids(store, sentence_id), 1)[None]
        )[0]
        assert_same_features(read_dense_activations(store, sentence_id)[1:], expected[1:])


def test_ingest_without_onednn_matches_packed(tiny_factory, tmp_path, monkeypatch):
    packed = saeml.ingest(tmp_path / "a", SENTENCES[:5], sae=tiny_factory.sae("gpt2"))
    monkeypatch.setattr(onednn, "_can_pack", lambda dtype: False)
    monkeypatch.setattr("saeml_ingest.model.devices.has_hardware_bfloat16", lambda: False)
    unpacked = saeml.ingest(tmp_path / "b", SENTENCES[:5], sae=tiny_factory.sae("gpt2"))
    assert_same_features(unpacked.matrix().values.toarray(), packed.matrix().values.toarray())
