"""Reproduces the effect of TransformerLens's weight processing on an SAE's input.

Weight processing preserves the logits but changes some hidden states, and an SAE needs the same
input as in training. saedb runs the original weights, and transforms the hidden states instead:

- `center_writing_weights` subtracts each token's mean from the residual stream and from what is
  added to it. TransformerLens applies it only to models with LayerNorm, which ignores that mean.
- `fold_ln` moves a norm's gain and bias into the next weights, so the MLP's input lacks them.
- `fold_value_biases` moves the value bias past the heads. Attention weights sum to one, so each
  head's output loses exactly that bias, which after `fold_ln` includes the norm's contribution.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from packaging.version import Version
from torch import Tensor, nn

from saeml_ingest.model.hooks import find_blocks, has_residual_width, parse_layer_index
from saeml_schema.errors import SaedbError

if TYPE_CHECKING:
    from sae_lens.saes.sae import SAEMetadata
    from transformers import PreTrainedConfig, PreTrainedModel

# Before 3.20, sae-lens trained with TransformerLens's defaults and did not record them.
LEGACY_PROCESSING_OPTIONS = dict.fromkeys(
    ["center_writing_weights", "fold_ln", "fold_value_biases"], True
)


def get_processing_options(metadata: "SAEMetadata") -> dict[str, object]:
    """Return the options that TransformerLens loaded the model with, according to `metadata`."""
    version, options = metadata.sae_lens_training_version, metadata.model_from_pretrained_kwargs
    is_legacy = version and Version(version) < Version("3.20")
    return (LEGACY_PROCESSING_OPTIONS if is_legacy else {}) | (options or {})


class InputTransform(NamedTuple):
    """Maps hidden states [..., width], with heads concatenated, to an SAE's input."""

    subtracts_mean: bool = False
    value_bias: Tensor | None = None  # subtracted from every token

    def __call__(self, x: Tensor) -> Tensor:
        if self.value_bias is not None:
            x = x - self.value_bias.to(x.device)
        return x - x.mean(-1, keepdim=True) if self.subtracts_mean else x


class WeightProcessing(NamedTuple):
    """The processing that affects one hook. `LoadedSae.hash_weights` hashes these field names."""

    centred: bool = False  # center_writing_weights
    without_value_bias: bool = False  # fold_value_biases
    without_norm_bias: bool = False  # fold_value_biases and fold_ln

    @classmethod
    def from_options(cls, hook: str, options: Mapping[str, object]) -> Self:
        if not hook.endswith("attn.hook_z"):
            return cls(bool(options.get("center_writing_weights")) and has_residual_width(hook))
        if options.get("refactor_factored_attn_matrices"):
            raise SaedbError(
                f"This SAE reads {hook} after TransformerLens's refactor_factored_attn_matrices, "
                "which saedb cannot reproduce."
            )
        is_folded = bool(options.get("fold_value_biases"))
        return cls(False, is_folded, is_folded and bool(options.get("fold_ln")))

    def build_transform(self, decoder: "PreTrainedModel", hook: str) -> InputTransform:
        blocks = find_blocks(decoder)
        if self.without_value_bias:
            block, fold_ln = blocks[parse_layer_index(hook)], self.without_norm_bias
            return InputTransform(value_bias=_compute_value_bias(block, decoder.config, fold_ln))
        has_layer_norm = any(isinstance(module, nn.LayerNorm) for module in blocks.modules())
        return InputTransform(subtracts_mean=self.centred and has_layer_norm)


@torch.no_grad()
def _compute_value_bias(
    block: nn.Module, config: "PreTrainedConfig", fold_ln: bool
) -> Tensor | None:
    """Return the constant term of each head's value vectors, concatenated over heads."""
    head_count = config.num_attention_heads

    def add_norm_bias(norm: nn.Module, weight: Tensor, bias: Tensor) -> Tensor:
        if fold_ln and getattr(norm, "bias", None) is not None:
            return bias.float() + weight.float() @ norm.bias.float()
        return bias.float()

    if config.model_type == "gpt2":  # layout: [qkv, head, d_head]
        qkv = block.attn.c_attn
        return add_norm_bias(block.ln_1, qkv.weight.T, qkv.bias).view(3, -1)[2]
    if config.model_type == "gpt_neox":  # layout: [head, qkv, d_head]
        qkv = block.attention.query_key_value
        bias = add_norm_bias(block.input_layernorm, qkv.weight, qkv.bias)
        return bias.view(head_count, 3, -1)[:, 2].flatten()
    v_proj = getattr(getattr(block, "self_attn", None), "v_proj", None)
    # An encoder has no `self_attn` and is not processed. Most Llama-style decoders have no bias.
    if v_proj is None or v_proj.bias is None:
        return None
    bias = v_proj.bias.float().view(config.num_key_value_heads, -1)
    return bias.repeat_interleave(head_count // len(bias), dim=0).flatten()
