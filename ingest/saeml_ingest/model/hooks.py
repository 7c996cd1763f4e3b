"""Resolves hook names, in TransformerLens's style or as module paths, to a model's modules.

A hook such as `blocks.5.hook_mlp_out` has a layer index and a name. A table per model type maps
the name to a module path within the layer, followed by a side of that module: `mlp.output`.
"""

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from saeml_schema.errors import SaedbError, format_list

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BLOCK_LIST = r"(?:^|\.)(?:blocks|h|layers|layer)"
_BLOCK_HOOK = re.compile(_BLOCK_LIST + r"\.(\d+)(?:\.(.+))?$")


def _build_paths(mlp_norm: str, attn: str, attn_proj: str, mlp_proj: str) -> dict[str, str]:
    """Build a hook table from module names. `attn_proj` and `mlp_proj` are output projections."""
    return {
        "hook_resid_mid": f"{mlp_norm}.input",
        "hook_attn_out": f"{attn}.output",
        "hook_mlp_out": "mlp.output",
        "attn.hook_z": f"{attn}.{attn_proj}.input",
        "ln2.hook_normalized": f"{mlp_norm}.normalized",
        "mlp.hook_post": f"mlp.{mlp_proj}.input",
    }


_COMMON_PATHS = {"hook_resid_pre": "input", "hook_resid_post": "output", "mlp.hook_in": "mlp.input"}
_LLAMA_PATHS = _build_paths("post_attention_layernorm", "self_attn", "o_proj", "down_proj")
# Gemma normalizes the attention and MLP outputs, and TransformerLens hooks the normalized values.
_GEMMA_PATHS = _LLAMA_PATHS | {
    "hook_resid_mid": "pre_feedforward_layernorm.input",
    "hook_attn_out": "post_attention_layernorm.output",
    "hook_mlp_out": "post_feedforward_layernorm.output",
    "ln2.hook_normalized": "pre_feedforward_layernorm.normalized",
}
DECODER_HOOK_PATHS = {
    "gpt2": _build_paths("ln_2", "attn", "c_proj", "c_proj"),
    "gpt_neox": _build_paths("post_attention_layernorm", "attention", "dense", "dense_4h_to_h"),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _LLAMA_PATHS),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA_PATHS),
}
_BERT_PATHS = {
    "hook_resid_mid": "attention.output",
    "hook_attn_out": "attention.output.dense.output",
    "hook_mlp_out": "output.dense.output",
    "attn.hook_z": "attention.output.dense.input",
    "mlp.hook_in": "intermediate.input",
    "mlp.hook_post": "intermediate.output",
}
_HOOK_PATHS = DECODER_HOOK_PATHS | dict.fromkeys(["bert", "roberta", "xlm-roberta"], _BERT_PATHS)


def parse_layer_index(hook: str) -> int | None:
    """Return the layer that `hook` is in, or None for a hook such as `hook_embed`."""
    return int(match[1]) if (match := _BLOCK_HOOK.search(hook)) else None


def count_required_layers(hooks: Sequence[str]) -> int | None:
    """Return the number of leading layers that `hooks` need, or None for the whole model."""
    layers = [layer for hook in hooks if (layer := parse_layer_index(hook)) is not None]
    return 1 + max(layers) if len(layers) == len(hooks) else None


def check_layer(hook: str, layer_count: int) -> None:
    if (parse_layer_index(hook) or 0) >= layer_count:
        raise SaedbError(f"The hook {hook} is past the model's last layer, {layer_count - 1}.")


def has_residual_width(hook: str) -> bool:
    """Return whether `hook` is the residual stream, or an output that is added to it."""
    return bool(re.search(r"(hook_(resid_\w+|attn_out|mlp_out|embed)|\.\d+)$", hook))


def writes_to_residual(model_type: str, hook: str) -> bool:
    """Return whether a vector at `hook` enters the residual stream unchanged.

    Gemma's `layers.5.mlp` has the residual width, but a norm follows it.
    """
    table = _HOOK_PATHS.get(model_type, {})
    paths = {"input", "output", *(table[name] for name in table if has_residual_width(name))}
    if match := _BLOCK_HOOK.search(hook):
        return has_residual_width(hook) or bool({match[2], f"{match[2]}.output"} & paths)
    return hook.rpartition(".")[2] in ("hook_embed", "embed_tokens", "embed_in", "wte")


def find_blocks(decoder: "PreTrainedModel") -> nn.ModuleList:
    """Return the transformer blocks, whose attribute name varies by model type."""
    for path, module in decoder.named_modules():
        # XLM has a list per sublayer, and an image or audio encoder may have as many layers.
        if (
            isinstance(module, nn.ModuleList)
            and len(module) == decoder.config.num_hidden_layers
            and re.search(_BLOCK_LIST + "$", path)
            and not re.search("vision|visual|image|audio", path)
        ):
            return module
    raise SaedbError(f"Could not find the layers of this {decoder.config.model_type} model.")


class HookPoint(NamedTuple):
    """A module's input or output, where hidden states can be read or replaced."""

    module: nn.Module
    side: str  # "input", "output", or "normalized": a norm's result before its gain and bias
    stream: int | None = None  # an index into the first axis, if that stacks residual streams

    def register_hook(self, hook_fn: Callable[[Tensor], Tensor | None]) -> RemovableHandle:
        """Call `hook_fn` on the hidden states in each forward pass. A result replaces them."""

        def apply_hook(value: Tensor) -> Tensor | None:
            if self.stream is None:
                return hook_fn(value)
            result = hook_fn(value[self.stream])
            return None if result is None else value.select_scatter(result, 0, self.stream)

        def on_input(_: nn.Module, args: tuple, kwargs: dict[str, Tensor]) -> object:
            value = args[0] if args else kwargs["hidden_states"]
            result = apply_hook(self._normalize(value) if self.side == "normalized" else value)
            if result is None:
                return None
            if args:
                return (result, *args[1:]), kwargs
            return args, kwargs | {"hidden_states": result}

        def on_output(_: nn.Module, __: object, output: Tensor | tuple | list) -> object:
            result = apply_hook(output[0] if isinstance(output, tuple | list) else output)
            if result is not None and isinstance(output, tuple | list):
                return (result, *output[1:])
            return result

        if self.side == "output":
            return self.module.register_forward_hook(on_output)
        return self.module.register_forward_pre_hook(on_input, with_kwargs=True)

    def _normalize(self, value: Tensor) -> Tensor:
        value = value.float()
        if isinstance(self.module, nn.LayerNorm):
            value = value - value.mean(-1, keepdim=True)
        eps = getattr(self.module, "eps", None) or self.module.variance_epsilon
        return value * torch.rsqrt(value.square().mean(-1, keepdim=True) + eps)


def resolve_hook_point(decoder: "PreTrainedModel", hook: str) -> HookPoint:
    paths = _COMMON_PATHS | _HOOK_PATHS.get(decoder.config.model_type, {})
    if getattr(decoder.config, "use_parallel_residual", False):
        paths.pop("hook_resid_mid", None)
    if hook == "hook_embed":
        return HookPoint(decoder.get_input_embeddings(), "output")
    if match := _BLOCK_HOOK.search(hook):
        blocks, name = find_blocks(decoder), match[2] or "hook_resid_post"
        check_layer(hook, len(blocks))
        point = _find_hook_point(blocks[int(match[1])], paths.get(name, name), name in paths)
        if point and "vision" not in hook:
            if point.module in blocks:  # Gemma 3n's attention and MLP read one of its four streams
                return point._replace(stream=getattr(decoder.config, "altup_active_idx", None))
            return point
    else:
        for path in (hook, hook.partition(".")[2]):  # with or without the wrapper module's name
            if path and (point := _find_hook_point(decoder, path, requires_side=False)):
                return point
    raise SaedbError(
        f"Unknown hook {hook!r} for a {decoder.config.model_type} model. Use a module path, "
        f"or blocks.N. followed by one of: {format_list(paths)}."
    )


def _find_hook_point(root: nn.Module, path: str, requires_side: bool) -> HookPoint | None:
    modules = dict(root.named_modules())
    parent, _, side = path.rpartition(".")
    # BERT has modules named `output`, so a user's path is first tried as a module path.
    if not requires_side and path in modules:
        return HookPoint(modules[path], "output")
    if side in ("input", "output", "normalized") and parent in modules:
        return HookPoint(modules[parent], side)
    return None
