"""Omits the layers after the deepest hook, for the model types whose other layers are unaffected.

In some types, the layer count also sets a residual scale (MiniCPM3), a bias of the last layer
(GPT-NeoX-Japanese) or a weight's shape (Gemma 3n). So a type is loaded completely unless it is
listed here. The family test compares each listed type with its complete model.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# fmt: off
TRUNCATABLE_MODEL_TYPES = frozenset({
    "afmoe", "apertus", "arcee", "bamba", "bert", "biogpt", "bitnet", "bloom", "codegen", "cohere",
    "cohere2", "cohere2_moe", "cwm", "dbrx", "deepseek_v2", "deepseek_v3", "deepseek_v32",
    "diffllama", "dots1", "ernie4_5", "ernie4_5_moe", "exaone4", "exaone_moe", "falcon",
    "falcon_h1", "falcon_mamba", "flex_olmo", "gemma", "gemma2", "gemma3_text", "gemma4_text",
    "gemma4_unified_text", "glm", "glm4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa", "gpt2",
    "gpt_bigcode", "gpt_neo", "gpt_neox", "gpt_oss", "gptj", "granite", "granitemoe",
    "granitemoehybrid", "granitemoeshared", "helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "hy_v3",
    "hyperclovax", "jais2", "jamba", "jetmoe", "kimi_linear", "lfm2", "lfm2_moe", "llama",
    "llama4_text", "mamba", "mamba2", "mimo_v2_flash", "minimax_m2", "ministral", "ministral3",
    "mistral", "mixtral", "mpt", "nanochat", "nemotron", "olmo", "olmo2", "olmo3", "olmo_hybrid",
    "olmoe", "opt", "persimmon", "phi", "phi3", "phimoe", "qwen2", "qwen2_moe", "qwen3",
    "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe", "qwen3_next", "recurrent_gemma", "roberta",
    "seed_oss", "smollm3", "solar_open", "stablelm", "starcoder2", "vaultgemma", "xglm",
    "xlm-roberta", "youtu",
})
# fmt: on
# Gemma's per-layer embeddings and KV sharing, which the E2B and E4B models use.
_DEPTH_DEPENDENT_OPTIONS = ("hidden_size_per_layer_input", "num_kv_shared_layers")


def truncate_config(config: "PreTrainedConfig", layer_count: int | None) -> None:
    """Reduce `config` in place to `layer_count` layers, unless that could change those layers."""
    text_config = config.get_text_config()
    if layer_count is None or any(getattr(text_config, key, 0) for key in _DEPTH_DEPENDENT_OPTIONS):
        return
    if layer_count == 0 or text_config.model_type in TRUNCATABLE_MODEL_TYPES:
        text_config.num_hidden_layers = layer_count
        if vars(text_config).get("layer_types"):  # in some configs it is a derived property
            text_config.layer_types = text_config.layer_types[:layer_count]
