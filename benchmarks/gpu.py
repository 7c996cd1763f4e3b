"""Compares ingest with the baseline loop on one GPU, with random weights and no downloads."""

import random
import tempfile
import textwrap
from argparse import Namespace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers
from sae_lens import SAE
from tokenizers import ByteLevelBPETokenizer, Tokenizer

import baselines
import saeml
from harness import WORK_DIRECTORY, print_header, print_row, time_call
from ingest_benchmarks import assert_activations_match
from saeml_ingest.model.torch_flags import disable_cudnn_attention
from workloads import create_calibrated_sae, load_tokenizer, read_calibration_texts, read_paragraphs

DEVICE = torch.device("cuda:0")
VOCABULARY = {"vocab_size": 32_000, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}


class Case(NamedTuple):
    name: str
    model_type: str
    config_overrides: dict
    layers: tuple
    width: int
    token_count: int  # just enough to trigger `torch.compile` in bfloat16; float32 uses a third
    checkpoint_dtype: torch.dtype = torch.bfloat16


_GEMMA_3 = {
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
}
_LLAMA = {"hidden_size": 4096, "intermediate_size": 14_336, "num_key_value_heads": 8}
CASES = [
    Case("GPT-2", "gpt2", {}, (5,), 24_576, 55_000_000, torch.float32),
    Case("Gemma 2 2B", "gemma2", {}, (12,), 16_384, 12_000_000),
    Case("Gemma 3 1B", "gemma3_text", _GEMMA_3, (7, 13, 17, 22), 65_536, 13_000_000),
    Case("Llama 8B", "llama", _LLAMA, (15,), 131_072, 3_500_000),
]


def add_default_texts(options):
    """Default `--texts` to the help pages that ship with Python."""
    if options.texts:
        return options
    WORK_DIRECTORY.mkdir(parents=True, exist_ok=True)
    lines = textwrap.wrap(" ".join(" ".join(topics.values()).split()), 600)
    (path := WORK_DIRECTORY / "python-help.txt").write_text("\n".join(lines), "utf-8")
    return Namespace(**vars(options) | {"texts": path})


def create_random_model(case, options):
    """Save a model that ends at the last hooked layer, with a tokenizer trained on the texts."""
    if not (directory := WORK_DIRECTORY / f"{case.name.lower().replace(' ', '-')}-random").exists():
        overrides = {"num_hidden_layers": max(case.layers) + 1, **case.config_overrides}
        config = transformers.AutoConfig.for_model(case.model_type, **overrides, **VOCABULARY)
        torch.manual_seed(0)
        with DEVICE:
            model = transformers.AutoModel.from_config(config, dtype=case.checkpoint_dtype)
        bpe = ByteLevelBPETokenizer()
        bpe.train_from_iterator(
            read_paragraphs(options.texts), config.vocab_size, 1, False, special_tokens=["<bos>"]
        )
        model.save_pretrained(directory)
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(bpe.to_str()), bos_token="<bos>"
        ).save_pretrained(directory)
    return str(directory)


def load_model(model_path, dtype):
    config = transformers.AutoConfig.from_pretrained(model_path)
    # SDPA does not implement Gemma 2's soft-capping of attention logits.
    attention = "eager" if config.model_type == "gemma2" else "sdpa"
    return transformers.AutoModel.from_pretrained(
        model_path, dtype=dtype, attn_implementation=attention, device_map={"": DEVICE}
    )


def sample_hidden_states(model_path, layer, texts_path):
    model, tokenizer = load_model(model_path, torch.bfloat16), load_tokenizer(model_path)
    block, outputs = baselines.get_blocks(model)[1][layer], []
    with block.register_forward_hook(lambda _, __, output: outputs.append(output[0, 1:].float())):
        for ids in baselines.tokenize_texts(tokenizer, read_calibration_texts(texts_path), False):
            model(torch.tensor([ids], device=DEVICE), use_cache=False)
    return torch.cat(outputs)


def generate_passages(model_path, token_count, options):
    """Return passages of 20 to 200 words. Each gets a random prefix, to avoid cache hits."""
    words, rng = " ".join(read_paragraphs(options.texts)).split(), random.Random(0)
    sample_size, mean_passage_size = 9999, 112  # in words
    sample_ids = load_tokenizer(model_path)(" ".join(words[:sample_size]), verbose=False).input_ids
    word_count = token_count / (len(sample_ids) / sample_size)
    starts = rng.choices(range(len(words) - 200), k=int(word_count / mean_passage_size))
    return [
        " ".join([*rng.choices(words, k=2), *words[start : start + rng.randint(20, 200)]])
        for start in starts
    ]


def wait_for_device(result):
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return result


def measure_matmul_flops():
    size = 8192 if DEVICE.type == "cuda" else 64
    matrix = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    seconds, _ = time_call(lambda: wait_for_device([matrix @ matrix for _ in range(20)]), 5)
    return 20 * 2 * size**3 / seconds


def measure_baseline(model_path, sae_paths, dtype, texts):
    """Return the loop's best throughput, its activations of 200 texts, and the FLOPs per token."""
    model, tokenizer = load_model(model_path, getattr(torch, dtype)), load_tokenizer(model_path)
    saes = {layer: SAE.load_from_disk(sae_paths[layer], str(DEVICE), dtype) for layer in sae_paths}

    def run_loop(texts, batch_tokens):
        with disable_cudnn_attention(DEVICE):
            output = baselines.run_baseline_loop(model, tokenizer, saes, texts, False, batch_tokens)
            return wait_for_device(output)

    def count_encoded_tokens(batch_tokens):
        return run_loop(texts, batch_tokens)[max(saes)][0]

    activations = {
        layer: baselines.to_matrix(*output, saes[layer].cfg.d_sae)
        for layer, output in run_loop(texts[:200], 4096).items()
    }
    runs = [time_call(partial(count_encoded_tokens, batch_size)) for batch_size in (8192, 32_768)]
    weights = [*baselines.get_blocks(model)[1].parameters(), *(sae.W_enc for sae in saes.values())]
    flops_per_token = 2 * sum(weight.numel() for weight in weights)
    return max(tokens / seconds for seconds, tokens in runs), activations, flops_per_token


def measure_case(case, dtype, options, matmul_flops):
    model_path = create_random_model(case, options)
    sae_paths = {
        layer: create_calibrated_sae(
            model_path, layer, "jumprelu", case.width, options, sample_hidden_states
        )
        for layer in case.layers
    }
    token_count = case.token_count // (3 if dtype == "float32" else 1)
    texts = generate_passages(model_path, token_count, options)
    baseline_throughput, expected, flops_per_token = measure_baseline(
        model_path, sae_paths, dtype, texts[: len(texts) // 10]
    )
    torch.cuda.empty_cache()
    torch.compiler.reset()
    with tempfile.TemporaryDirectory(dir=WORK_DIRECTORY) as directory:
        arguments = {"dtype": dtype, "device": str(DEVICE), "force": True, "progress": False}
        path, saes = Path(directory, "store"), list(sae_paths.values())
        seconds, store = time_call(lambda: saeml.ingest(path, texts, sae=saes, **arguments))
        assert_activations_match(store, expected, dtype == "float32", "sentence < 200")
    throughput = store.summary.tokens / store.summary.seconds
    print_row(
        f"{case.name}, {dtype}",
        f"{len(sae_paths)} × {case.width:,}",
        f"{throughput:,.0f}",
        f"{throughput / baseline_throughput:.1f}×",
        f"{throughput * flops_per_token / matmul_flops:.0%}",
        f"{seconds - store.summary.seconds:.1f}",
    )


def benchmark_gpu(options):
    """Time ingest from text to the last commit, with compilation. Needs up to 25 GB of disk."""
    if DEVICE.type == "cuda" and not torch.cuda.is_available():
        print("\nCUDA is not available, so the GPU benchmark is skipped.")
        return
    options, matmul_flops = add_default_texts(options), measure_matmul_flops()
    print(f"\nMatrix products in bfloat16: {matmul_flops / 1e12:.0f} TFLOP/s")
    print_header(
        "Shape",
        "SAEs",
        "Tokens a second",
        "Against the loop",
        "Of the bfloat16 rate",
        "Seconds to load and finish",
    )
    for index, case in enumerate(CASES):
        if not options.case or index in options.case:
            for dtype in ("bfloat16", "float32"):
                measure_case(case, dtype, options, matmul_flops)
