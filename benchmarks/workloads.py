"""Generates the benchmarks' models, SAEs and texts. Slow results are cached in `WORK_DIRECTORY`."""

import re
from functools import cache
from pathlib import Path

import sae_lens
import torch
import transformers
from sae_lens.saes.sae import SAEMetadata

import saeml
from harness import WORK_DIRECTORY
from saeml_ingest.model import loader
from saeml_ingest.model.tokenizer import Tokenizer
from saeml_ingest.training.corpus import iter_windows
from saeml_ingest.training.hidden_states import HiddenStateExtractor

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
L0 = 60
_SAE_CLASSES = {
    "jumprelu": (sae_lens.JumpReLUSAE, sae_lens.JumpReLUSAEConfig),
    "topk": (sae_lens.TopKSAE, sae_lens.TopKSAEConfig),
    "relu": (sae_lens.StandardSAE, sae_lens.StandardSAEConfig),
}

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def read_paragraphs(path):
    return [line.strip() for line in Path(path).read_text("utf-8").splitlines() if len(line) > 200]


@cache
def load_tokenizer(model_name):
    return transformers.AutoTokenizer.from_pretrained(model_name)


def generate_texts(text_type, model_name, token_count, options):
    """Return texts of about `token_count` tokens in total.

    `text_type` is "rows", "sentences", "documents" or "prompts". Every row has 127 tokens, since
    Delphi requires a fixed length.
    """
    tokenizer, paragraphs = load_tokenizer(model_name), read_paragraphs(options.texts)
    if text_type == "rows":
        ids = tokenizer(" ".join(paragraphs), verbose=False).input_ids
        rows = (tokenizer.decode(ids[start : start + 127]) for start in range(0, len(ids), 127))
        candidates = (row for row in rows if len(tokenizer(row).input_ids) == 127)
    elif text_type == "sentences":
        sentences = (part for text in paragraphs for part in re.split(r"(?<=[.!?]) ", text))
        candidates = (sentence for sentence in sentences if len(sentence) > 20)
    elif text_type == "documents":
        starts = range(0, len(paragraphs), 8)
        candidates = (" ".join(paragraphs[start : start + 8])[:3600] for start in starts)
    else:
        candidates = (row["text"] for row in saeml.prompts(options.questions, language="en"))
    texts = []
    for text in candidates:
        texts.append(text)
        if (token_count := token_count - len(tokenizer(text).input_ids)) <= 0:
            break
    return texts


def create_random_gemma():
    """Save a model with Gemma 3 270M's layers, random weights and SmolLM2's tokenizer."""
    if not (directory := WORK_DIRECTORY / "gemma-3-270m-shape").exists():
        config = transformers.Gemma3TextConfig(
            vocab_size=49_152,
            hidden_size=640,
            intermediate_size=2048,
            num_hidden_layers=18,
            num_attention_heads=4,
            num_key_value_heads=1,
            head_dim=256,
            sliding_window=512,
        )
        torch.manual_seed(0)
        transformers.AutoModel.from_config(config).save_pretrained(directory)
        load_tokenizer(SMOL).save_pretrained(directory)
    return str(directory)


def read_calibration_texts(texts_path):
    return [text[:500] for text in read_paragraphs(texts_path)[::-1][:110]]


@cache
def _sample_hidden_states(model_name, layer, texts_path):
    config, cpu = loader.load_config(model_name), torch.device("cpu")
    decoder = loader.get_decoder(loader.load_model(model_name, config, cpu, layer_count=layer + 1))
    tokenizer = Tokenizer(loader.load_tokenizer(model_name), causal=True, bos=True, chat=False)
    windows = list(iter_windows([read_calibration_texts(texts_path)], tokenizer, 512))
    states = HiddenStateExtractor(decoder, f"blocks.{layer}.hook_resid_post").extract(windows)
    return states[states.any(1)]  # BOS tokens are not encoded, so their rows are zero


@torch.no_grad()
def create_calibrated_sae(
    model_name, layer, architecture, width, options, sample_hidden_states=_sample_hidden_states
):
    """Save an untrained SAE with realistic sparsity: L0 near 60, and log-normal feature densities.

    Its directions are mixtures of real hidden states, and its thresholds are quantiles of its
    pre-activations on held-out hidden states.
    """
    directory = WORK_DIRECTORY / f"{Path(model_name).name}-{layer}-{architecture}-{width}"
    if directory.exists():
        return str(directory)
    hidden_states = sample_hidden_states(model_name, layer, options.texts)
    torch.manual_seed(0)
    mean, std = hidden_states.mean(0), hidden_states.std(0)
    basis, held_out = (hidden_states - mean).tensor_split([3000])
    primary, secondary = (basis[torch.randint(len(basis), (width,))] for _ in range(2))
    mixtures = primary + 0.5 * secondary
    directions = torch.nn.functional.normalize(mixtures / std**2, dim=1)
    density = torch.randn(width).mul(1.2).exp().to(hidden_states.device)
    # The sample is paragraph prefixes, where features fire 20% more often than elsewhere.
    ranks = (density / density.sum() * 1.2 * L0 * len(held_out) - 0.5).round().long().clamp(0, 999)
    threshold = torch.cat(
        [
            (tile @ held_out.T).topk(1000).values.gather(1, tile_ranks[:, None])[:, 0]
            for tile, tile_ranks in zip(directions.split(4096), ranks.split(4096), strict=True)
        ]
    )
    threshold *= 1.001  # otherwise a common first word would exactly equal many thresholds
    metadata = SAEMetadata(
        model_name=model_name,
        hook_name=f"blocks.{layer}.hook_resid_post",
        prepend_bos=True,
        context_size=1024,
    )
    sae_class, config_class = _SAE_CLASSES[architecture]
    top_k = {"k": L0} if architecture == "topk" else {}
    sae = sae_class(config_class(d_in=len(mean), d_sae=width, metadata=metadata, **top_k))
    sae.W_enc.copy_(directions.T)
    sae.W_dec.copy_(directions * 0.01)
    sae.b_dec.copy_(mean)
    if architecture == "jumprelu":
        sae.threshold.copy_(threshold)
    else:
        sae.b_enc.copy_(-threshold + (threshold.mean() if architecture == "topk" else 0))
    sae.save_model(directory)
    return str(directory)
