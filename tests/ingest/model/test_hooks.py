"""Compares hook points with TransformerLens's."""

import numpy as np
import pytest
import torch
import transformers

from saeml_ingest.model import loader
from saeml_ingest.model.batch_planner import Window
from saeml_ingest.model.hooks import resolve_hook_point
from saeml_ingest.model.runner import ModelRunner
from tiny_models import CONFIGS, run_transformer_lens

HOOK_NAMES = [
    "hook_resid_pre",
    "hook_resid_mid",
    "hook_resid_post",
    "hook_attn_out",
    "hook_mlp_out",
    "attn.hook_z",
    "mlp.hook_in",
    "ln2.hook_normalized",
]
IDS = np.array([0, 17, 250, 33, 9, 120, 45, 77, 301])


def run_with_hooks(name, hooks):
    model = loader.load_model(name, loader.load_config(name), torch.device("cpu"), layer_count=2)
    decoder = loader.get_decoder(model)
    points = [resolve_hook_point(decoder, hook) for hook in hooks]
    (hidden,) = ModelRunner(decoder, points, 2).run([Window(IDS, np.arange(len(IDS)))], set(points))
    return [hidden.values[point] for point in points]


@pytest.mark.parametrize("family", [name for name in CONFIGS if name != "xlm-roberta"])
def test_hook_points_match_transformer_lens(tiny_factory, family):
    cache = run_transformer_lens(tiny_factory.model(family), IDS)
    hooks = [
        f"blocks.1.{hook_name}"
        for hook_name in HOOK_NAMES
        if (family, hook_name) != ("neox", "hook_resid_mid")
    ]
    for hook, actual in zip(hooks, run_with_hooks(tiny_factory.model(family), hooks), strict=True):
        torch.testing.assert_close(actual, cache[hook].flatten(2), rtol=1e-3, atol=1e-4, msg=hook)


def test_encoder_hook_points_sum_to_residual_stream(tiny_factory):
    name = tiny_factory.model("xlm-roberta")
    pre, attention, mid, mlp, post = run_with_hooks(
        name,
        [
            f"blocks.1.hook_{hook_name}"
            for hook_name in ("resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post")
        ],
    )
    block = transformers.AutoModel.from_pretrained(name).encoder.layer[1]
    torch.testing.assert_close(block.attention.output.LayerNorm(pre + attention), mid)
    torch.testing.assert_close(block.output.LayerNorm(mid + mlp), post)


@pytest.mark.parametrize(
    ("family", "path", "hook_name"),
    [
        ("gpt2", "transformer.h.1", "hook_resid_post"),
        ("gpt2", "h.1.mlp", "hook_mlp_out"),
        ("gemma3-multimodal", "model.layers.1.output", "hook_resid_post"),
        ("llama", "model.layers.1.self_attn.o_proj.input", "attn.hook_z"),
        ("xlm-roberta", "roberta.encoder.layer.1", "hook_resid_post"),
    ],
)
def test_resolve_module_path_matches_hook_name(tiny_factory, family, path, hook_name):
    by_path, by_name = run_with_hooks(tiny_factory.model(family), [path, f"blocks.1.{hook_name}"])
    assert by_path.equal(by_name)


def test_hook_inside_mlp_disables_fusion(tiny_factory):
    pre_activation, post_activation = run_with_hooks(
        tiny_factory.model("gpt2"), ["h.1.mlp.c_fc", "blocks.1.mlp.hook_post"]
    )
    torch.testing.assert_close(
        torch.nn.functional.gelu(pre_activation, approximate="tanh"), post_activation
    )
