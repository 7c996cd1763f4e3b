"""Tiny random models and SAEs saved to disk, and unoptimized reference implementations."""

from functools import cache
from pathlib import Path

import numpy as np
import sae_lens
import torch
import transformers
from sae_lens.saes.sae import SAEMetadata
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import saeml

HIDDEN_SIZE = 32
_TRIPLETS_PATH = Path(saeml.__file__).parent / "data" / "triplets.tsv"
SENTENCES = [
    text
    for line in _TRIPLETS_PATH.read_text("utf-8").splitlines()[1:]
    for text in line.split("\t")[1:]
]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
_BASE_CONFIG = {
    "vocab_size": 400,
    "hidden_size": HIDDEN_SIZE,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 1024,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
}
_GQA_CONFIG = _BASE_CONFIG | {"num_key_value_heads": 2, "head_dim": 8}
_SLIDING_WINDOW_CONFIG = _GQA_CONFIG | {
    "sliding_window": 6,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
}
_VISION_CONFIG = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 8,
}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**_BASE_CONFIG),
    "neox": lambda: transformers.GPTNeoXConfig(**_BASE_CONFIG),
    "neox-serial": lambda: transformers.GPTNeoXConfig(**_BASE_CONFIG, use_parallel_residual=False),
    "llama": lambda: transformers.LlamaConfig(**_GQA_CONFIG),
    "qwen2": lambda: transformers.Qwen2Config(**_GQA_CONFIG),
    "qwen3": lambda: transformers.Qwen3Config(**_GQA_CONFIG),
    "gemma2": lambda: transformers.Gemma2Config(
        **_SLIDING_WINDOW_CONFIG, attn_logit_softcapping=2.0, query_pre_attn_scalar=1
    ),
    "gemma3": lambda: transformers.Gemma3TextConfig(**_SLIDING_WINDOW_CONFIG),
    "gemma3-multimodal": lambda: transformers.Gemma3Config(
        text_config=_SLIDING_WINDOW_CONFIG, vision_config=_VISION_CONFIG, mm_tokens_per_image=4
    ),
    "xlm-roberta": lambda: transformers.XLMRobertaConfig(**_BASE_CONFIG),
}


def _train_tokenizer(family):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<bos>", "<pad>", "<end>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(SENTENCES, trainer)
    if family != "gpt2":
        template = "<bos> $A <end>" if family == "xlm-roberta" else "<bos> $A"
        tokenizer.post_processor = processors.TemplateProcessing(
            template, special_tokens=[("<bos>", 0), ("<end>", 2)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<bos>",
        pad_token="<pad>",
        eos_token="<end>",
        chat_template=CHAT_TEMPLATE,
    )


def create_random_sae(
    class_name="JumpReLUSAE", d_in=HIDDEN_SIZE, d_sae=96, seed=0, metadata=None, **config
):
    torch.manual_seed(seed)
    sae = getattr(sae_lens, class_name)(
        getattr(sae_lens, class_name + "Config")(
            d_in=d_in, d_sae=d_sae, metadata=SAEMetadata(**(metadata or {})), **config
        )
    )
    with torch.no_grad():
        for name, tensor in sae.named_parameters():
            tensor.normal_(0, d_in**-0.5)
            if name == "threshold":
                tensor.uniform_(0.5, 1.5)
        if hasattr(sae, "W_enc"):  # a small tied decoder reconstructs better than zeros do
            sae.W_dec.copy_(sae.W_enc.T * 0.05 * (0.5 + torch.rand(d_sae, 1)))
            sae.b_dec.mul_(0.01)
    return sae


class TinyModelFactory:
    def __init__(self, directory):
        self.directory = directory
        self.model = cache(self._create_model)
        self.sae = cache(self._create_sae)

    def _create_model(self, family="llama"):
        torch.manual_seed(0)
        model_class = (
            transformers.AutoModel if family == "xlm-roberta" else transformers.AutoModelForCausalLM
        )
        model = model_class.from_config(CONFIGS[family]())
        with torch.no_grad():
            for tensor in model.parameters():
                if tensor.ndim == 1:  # so that a norm's gain and bias matter
                    tensor += 0.2 * torch.randn_like(tensor)
        model.save_pretrained(self.directory / family)
        _train_tokenizer(family).save_pretrained(self.directory / family)
        return str(self.directory / family)

    def _create_sae(self, family="llama", layer=1, hook="hook_resid_post", seed=0, context=None):
        metadata = {
            "model_name": self.model(family),
            "hook_name": f"blocks.{layer}.{hook}",
            "prepend_bos": True,
            "context_size": context,
        }
        directory = self.directory / f"{family}-{layer}-{hook}-{seed}-{context}"
        create_random_sae(seed=seed, metadata=metadata).save_model(directory)
        return str(directory)


def save_delphi_cache(directory, value=1.0):
    """Write one module's directory in Delphi's format, with a single activation."""
    directory.mkdir(parents=True)
    arrays = {
        "tokens": np.array([[0, 40, 41], [0, 0, 0]]),
        "locations": np.array([[0, 1, 2]], np.uint16),
        "activations": np.array([value], np.float16),
    }
    save_file(arrays, directory / "0_7.safetensors")


@cache
def load_reference_model(name):
    model = transformers.AutoModel.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    return model, transformers.AutoTokenizer.from_pretrained(name)


@torch.no_grad()
def compute_hidden_states(name, ids, layer):
    """Return one text's residual stream after `layer`, which must not be the last layer."""
    model, _ = load_reference_model(name)
    return model(torch.tensor([ids]), output_hidden_states=True).hidden_states[layer + 1][0]


def run_transformer_lens(name, ids, **options):
    """Return TransformerLens's activation cache, with the weight processing in `options`."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = transformers.AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")
    bridge = build_bridge_from_module(model, type(model).__name__, hf_config=model.config)
    if any(options.values()):
        steps = ("fold_ln", "center_writing_weights", "center_unembed", "fold_value_biases")
        bridge.process_weights(**dict.fromkeys(steps, False) | options)
    return bridge.run_with_cache(torch.as_tensor(ids)[None])[1]


def read_token_ids(store, sentence_id):
    rows = store.sql(
        f"SELECT token_id FROM tokens WHERE sentence = {sentence_id} ORDER BY position"
    )
    return [token_id for (token_id,) in rows.fetchall()]


def read_dense_activations(store, sentence_id, **filters):
    return store.matrix(where=f"sentence = {sentence_id}", special=True, **filters).values.toarray()


def assert_same_features(actual, expected, max_mismatch_fraction=0.002):
    """Assert values within 0.1%, and the same active features except a few near a threshold."""
    expected = np.asarray(expected.detach() if torch.is_tensor(expected) else expected)
    assert expected.any()
    both_active = (actual != 0) & (expected != 0)
    np.testing.assert_allclose(
        actual[both_active], expected[both_active], rtol=1e-3, atol=2e-5 * np.abs(expected).max()
    )
    assert ((actual != 0) != (expected != 0)).sum() <= max_mismatch_fraction * both_active.sum()
