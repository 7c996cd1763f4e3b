"""Compares an SAE's input with TransformerLens's, under each weight processing option."""

import pytest
import torch

import saeml
from saeml_ingest.model.hooks import resolve_hook_point
from saeml_ingest.sae.input_transforms import LEGACY_PROCESSING_OPTIONS
from saeml_ingest.sae.loader import load_sae
from tiny_models import create_random_sae, load_reference_model, run_transformer_lens

IDS = [0, 17, 250, 33, 9, 120, 45]
HOOK_NAMES = ["hook_resid_pre", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "attn.hook_z"]
HOOK_NAMES += ["mlp.hook_in", "ln2.hook_normalized", "mlp.hook_post"]


def load_random_sae(hook, options):
    metadata = {"hook_name": hook, "model_from_pretrained_kwargs": options}
    with pytest.warns(UserWarning, match="model_from_pretrained_kwargs"):
        return load_sae(create_random_sae(metadata=metadata), torch.device("cpu"))


@pytest.mark.parametrize(
    "options", [LEGACY_PROCESSING_OPTIONS, *({name: True} for name in LEGACY_PROCESSING_OPTIONS)]
)
@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen2", "gemma2"])
def test_input_transform_matches_transformer_lens(tiny_factory, family, options):
    cache = run_transformer_lens(tiny_factory.model(family), IDS, **options)
    decoder = load_reference_model(tiny_factory.model(family))[0]
    for hook in (f"blocks.1.{hook_name}" for hook_name in HOOK_NAMES):
        loaded, captured = load_random_sae(hook, options), []
        hook_point = resolve_hook_point(decoder, loaded.hook)
        with torch.no_grad(), hook_point.register_hook(captured.append):
            decoder(torch.tensor([IDS]))
        actual = loaded.build_input_transform(decoder)(captured[0])
        torch.testing.assert_close(actual, cache[hook].flatten(2), rtol=1e-3, atol=2e-4, msg=hook)


def test_load_sae_with_refactored_attention_raises():
    with pytest.raises(saeml.SaedbError, match="cannot reproduce"):
        load_random_sae("blocks.1.attn.hook_z", {"refactor_factored_attn_matrices": True})
