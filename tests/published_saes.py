"""Random SAE weights in published checkpoint formats, and reference encoders for them."""

import torch

import saeml
from tiny_models import (
    HIDDEN_SIZE,
    SENTENCES,
    assert_same_features,
    compute_hidden_states,
    read_dense_activations,
    read_token_ids,
)

FEATURE_COUNT = 64
torch.manual_seed(0)
W_ENC = torch.randn(HIDDEN_SIZE, FEATURE_COUNT) / 5
W_DEC = torch.randn(FEATURE_COUNT, HIDDEN_SIZE) / 5
B_ENC = torch.randn(FEATURE_COUNT) / 5
B_DEC = torch.randn(HIDDEN_SIZE) / 5
THRESHOLD = torch.rand(FEATURE_COUNT)
SAE_LENS_TENSORS = {"W_enc": W_ENC, "W_dec": W_DEC, "b_enc": B_ENC, "b_dec": B_DEC}
LINEAR_TENSORS = {"encoder.weight": W_ENC.T, "encoder.bias": B_ENC, "decoder.weight": W_DEC.T}
SPARSIFY_TENSORS = {
    "encoder.weight": W_ENC.T,
    "encoder.bias": B_ENC,
    "W_dec": W_DEC,
    "b_dec": B_DEC,
}
BASE_CONFIG = {
    "d_in": HIDDEN_SIZE,
    "d_sae": FEATURE_COUNT,
    "dtype": "torch.float32",
    "model_name": "gpt2-small",
}
CPU = torch.device("cpu")


def assert_ingest_matches(tmp_path, spec, model, layer, encode, start_position=1, **options):
    store = saeml.ingest(
        tmp_path / "store", SENTENCES[:3], sae=spec, model=model, force=True, **options
    )
    for sentence_id in range(3):
        expected = encode(compute_hidden_states(model, read_token_ids(store, sentence_id), layer))
        actual = read_dense_activations(store, sentence_id)
        assert_same_features(actual[start_position:], expected[start_position:])
    return store.sql("FROM saes").rows()[0]


def encode_jump_relu(x):
    values = x @ W_ENC + B_ENC
    return values * (values > THRESHOLD)


def apply_top_k(values):
    return values.relu() * (values >= values.topk(4).values[:, -1:])
