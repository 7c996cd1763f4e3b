"""Shrinks the default config of any transformers model type to a tiny size."""

import dataclasses

import torch
import transformers

LAYER_COUNT = 5
_MAX_PARAMETERS = 5_000_000
# Each value replaces the config fields of these names, unless their default is None.
_FIELD_NAMES_BY_VALUE = {
    400: "vocab_size vocab_size_per_layer_input",
    LAYER_COUNT: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    32: """hidden_size n_embd d_model emb_dim embedding_size word_embed_proj_dim lru_width
        input_embedding_size output_embedding_size embedding_dim attention_hidden_size""",
    48: """intermediate_size ffn_dim d_ff dff d_inner dim_ff ffn_hidden_size decoder_ffn_dim
        encoder_ffn_dim intermediate_size_mlp dense_intermediate_size mlp_intermediate_size""",
    16: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank
        o_lora_rank index_head_dim mamba_d_head mamba_head_dim""",
    8: """head_dim global_head_dim swa_head_dim v_head_dim qk_rope_head_dim qk_nope_head_dim d_head
        dim_head kv_channels linear_key_head_dim linear_value_head_dim linear_head_dim
        hidden_size_per_layer_input laurel_rank mamba_d_state state_size ssm_state_size
        chunk_size mamba_chunk_size""",
    6: "sliding_window window_size attention_window_size attention_chunk_size",
    4: """num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads
        decoder_attention_heads encoder_attention_heads swa_num_attention_heads
        swa_num_key_value_heads linear_num_key_heads linear_num_value_heads linear_num_heads
        mamba_n_heads mamba_num_heads index_n_heads num_experts num_local_experts n_routed_experts
        moe_num_experts zero_expert_num rotary_dim""",
    2: "num_experts_per_tok moe_k moe_topk num_kv_shared_layers o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0.2: "initializer_range init_std",
}
_VALUES = {name: value for value, names in _FIELD_NAMES_BY_VALUE.items() for name in names.split()}
# These also replace a default of None.
_FIXED_VALUES = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "is_decoder": True}
_GEMMA_LAYERS = {"layer_types": [*["sliding_attention", "full_attention"] * 2, "full_attention"]}
_ZAMBA_LAYERS = {"layers_block_type": ["mamba", "hybrid", "mamba", "hybrid", "mamba"]}
_OVERRIDES = {
    **dict.fromkeys(["gemma3n_text", "gemma4_text", "gemma4_unified_text"], _GEMMA_LAYERS),
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(["zamba", "zamba2"], _ZAMBA_LAYERS),
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [1, 1, 2],
            }
        }
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"num_experts_per_tok": 2, "n_routed_experts": 4, "n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 2], [["global"], 1]]},
    "lfm2_moe": {"layer_types": [*["conv", "full_attention"] * 2, "conv"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"num_key_value_heads": 2, "head_dim": 24},
    "nemotron": {"num_key_value_heads": 2},
    "phi4_multimodal_audio": {"num_blocks": 1, "chunk_size": -1, "nemo_conv_channels": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 5},
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _build_fields(config_class):
    fields = {}
    for field in dataclasses.fields(config_class):
        if field.name in _VALUES and field.default is not None:
            fields[field.name] = _VALUES[field.name]
        elif field.name in _FIXED_VALUES:
            fields[field.name] = _FIXED_VALUES[field.name]
    if config_class.sub_configs:
        default_config = config_class()
        for name in config_class.sub_configs:
            if (sub_config := getattr(default_config, name, None)) is not None:
                fields[name] = create_config(type(sub_config))
    if "qk_rope_head_dim" in fields:  # from which `head_dim` is derived
        fields.pop("head_dim", None)
    return fields | _OVERRIDES.get(config_class.model_type, {})


def create_config(config_class, **overrides):
    return config_class(**_build_fields(config_class) | overrides)


def create_causal_model(model_type, **overrides):
    """Return a random model in eval mode. Raises if the type has no valid config of this size."""
    config = create_config(transformers.CONFIG_MAPPING[model_type], **overrides)
    with torch.device("meta"):
        parameter_count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if parameter_count > _MAX_PARAMETERS:
        raise ValueError(f"The model still has {parameter_count:,} parameters.")
    torch.manual_seed(0)
    has_softcap = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if has_softcap else {}
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)
    with torch.no_grad():
        for tensor in model.parameters():
            if tensor.ndim == 1 or not tensor.any():  # so that gains, biases and routers matter
                tensor += 0.2 * torch.randn_like(tensor)
    return model.eval()
