"""Compares ingest on the CPU with the baseline loop and with Delphi."""

import copy
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from sae_lens import SAE

import baselines
import saeml
from harness import SAEDB, measure_process, print_header, print_row, time_call
from saeml_ingest.model.onednn import build_linear
from saeml_ingest.process import preserve_environment, tune_process
from workloads import (
    GPT2,
    SMOL,
    create_calibrated_sae,
    create_random_gemma,
    generate_texts,
    load_tokenizer,
)


class Case(NamedTuple):
    name: str
    model: str
    layers: tuple
    architecture: str
    width: int
    text_type: str
    dtype: torch.dtype = torch.float32


CASES = [
    Case("GPT-2", GPT2, (5,), "jumprelu", 24_576, "rows"),
    Case("GPT-2, bfloat16", GPT2, (5,), "jumprelu", 24_576, "rows", torch.bfloat16),
    Case("GPT-2", GPT2, (5,), "topk", 16_384, "sentences"),
    Case("GPT-2", GPT2, (5,), "relu", 16_384, "documents"),
    Case("GPT-2", GPT2, (5,), "jumprelu", 65_536, "sentences"),
    Case("GPT-2", GPT2, (2, 5, 8, 10), "jumprelu", 16_384, "rows"),
    Case("SmolLM2", SMOL, (14,), "jumprelu", 16_384, "sentences"),
    Case("SmolLM2", SMOL, (14,), "jumprelu", 16_384, "prompts"),
    Case("SmolLM2", SMOL, (14,), "jumprelu", 65_536, "prompts"),
    Case("Gemma 3 270M's shape", "gemma", (9,), "jumprelu", 65_536, "rows"),
]

_LIBRARY_SCRIPT = "import sys, saeml; saeml.ingest(*sys.argv[1:3], sae=sys.argv[3], force=True)"
_BASELINE_SCRIPT = """
import sys
from sae_lens import SAE
from transformers import AutoModel, AutoTokenizer
_, benchmarks_directory, model_name, sae_path, texts_path = sys.argv
sys.path.insert(0, benchmarks_directory)
from baselines import run_baseline_loop
model, tokenizer = AutoModel.from_pretrained(model_name), AutoTokenizer.from_pretrained(model_name)
texts = open(texts_path).read().splitlines()
run_baseline_loop(model, tokenizer, {5: SAE.load_from_disk(sae_path)}, texts)
"""


def measure_matmul_flops(dtype):
    inputs = torch.randn(1024, 768, dtype=dtype)
    linear = build_linear(torch.randn(3072, 768, dtype=dtype))
    return 2 * 1024 * 768 * 3072 / time_call(lambda: linear(inputs), 30)[0]


def run_baselines(case, model_name, sae_paths, texts, delphi_directory):
    """Return each baseline's seconds and activations by layer. SAEs use the model's dtype."""
    model = transformers.AutoModel.from_pretrained(model_name, dtype=case.dtype)
    tokenizer, chat = load_tokenizer(model_name), case.text_type == "prompts"
    saes = {
        layer: SAE.load_from_disk(path, dtype=str(case.dtype)) for layer, path in sae_paths.items()
    }
    baselines.run_baseline_loop(model, tokenizer, saes, texts[:4], chat)  # warm-up
    runs = [time_call(lambda: baselines.run_baseline_loop(model, tokenizer, saes, texts, chat))]
    if case.text_type == "rows":
        run_delphi = partial(baselines.run_delphi, model, tokenizer, saes, texts, delphi_directory)
        runs.append(time_call(run_delphi))
    return [
        (seconds, {layer: baselines.to_matrix(*outputs[layer], case.width) for layer in outputs})
        for seconds, outputs in runs
    ]


def assert_activations_match(store, expected_by_layer, is_float32, where=None):
    min_overlap, max_error = (0.999, 1e-3) if is_float32 else (0.85, 0.05)
    for layer, expected in expected_by_layer.items():
        actual = store.matrix(layer=layer, special=True, where=where).values[: expected.shape[0]]
        shared_mask = (actual != 0).multiply(expected != 0)
        overlap = shared_mask.nnz / max(actual.nnz, expected.nnz)
        error = abs(actual - expected).multiply(shared_mask).sum() / abs(expected).sum()
        assert overlap > min_overlap and error < max_error, f"{layer=}, {overlap=}, {error=}"


def measure_case(case, options, flops_by_dtype):
    model_name = create_random_gemma() if case.model == "gemma" else case.model
    sae_paths = {
        layer: create_calibrated_sae(model_name, layer, case.architecture, case.width, options)
        for layer in case.layers
    }
    saes = [SAE.load_from_disk(path) for path in sae_paths.values()]
    model = transformers.AutoModel.from_pretrained(model_name, dtype=case.dtype)
    tokenizer, chat = load_tokenizer(model_name), case.text_type == "prompts"
    texts = generate_texts(case.text_type, model_name, options.tokens, options)
    # A baseline's throughput does not depend on the input size, so it runs an eighth of the texts.
    baseline_texts = texts[: max(len(texts) // 64, 1) * 8]
    arguments = {"sae": saes, "model": model, "tokenizer": tokenizer, "chat": chat}
    ingest = partial(saeml.ingest, force=True, progress=False, **arguments)
    with tempfile.TemporaryDirectory() as directory:
        ingest(Path(directory, "warm-up"), texts[:4])
        seconds, store = time_call(lambda: ingest(Path(directory, "store"), texts))
        throughput, speedups = store.summary.tokens / seconds, []
        # Run the baselines in a separate process, since this process has a tuned allocator.
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            inputs = case, model_name, sae_paths, baseline_texts
            runs = executor.submit(run_baselines, *inputs, Path(directory, "delphi")).result()
        for seconds, expected in runs:
            assert_activations_match(store, expected, case.dtype == torch.float32)
            speedups.append(f"{throughput * seconds / expected[case.layers[0]].shape[0]:.1f}×")
    blocks = baselines.get_blocks(model)[1][: max(case.layers) + 1]
    model_flops = 2 * sum(parameter.numel() for parameter in blocks.parameters())
    sae_flops = 2 * sum(sae.W_enc.numel() for sae in saes)
    min_seconds_per_token = model_flops / flops_by_dtype[case.dtype]
    min_seconds_per_token += sae_flops / max(flops_by_dtype.values())
    sae_count = f"{len(saes)} × " if len(saes) > 1 else ""
    print_row(
        case.name,
        f"{sae_count}{case.architecture} {case.width:,}",
        case.text_type,
        f"{throughput:,.0f}",
        *[*speedups, ""][:2],  # Delphi runs only on fixed-length rows
        "" if chat else f"{throughput * min_seconds_per_token:.0%}",
    )


@preserve_environment()
def benchmark_ingest(options):
    tune_process()  # as the CLI does; `benchmark_library` measures the effect
    flops = {dtype: measure_matmul_flops(dtype) for dtype in (torch.float32, torch.bfloat16)}
    print("\nMatrix products, GFLOP/s:", {str(dtype): round(flops[dtype] / 1e9) for dtype in flops})
    print_header(
        "Model",
        "SAE",
        "Texts",
        "Tokens a second",
        "Against the loop",
        "Against Delphi",
        "Of the matmul rate",
    )
    for index, case in enumerate(CASES):
        if not options.case or index in options.case:
            measure_case(case, options, flops)


def benchmark_avx2(options):
    """Run float32 cases without AVX-512, in a new process: libraries read the limit on import."""
    options = copy.copy(options)
    options.case = options.case or [0, 2, 4, 6]
    with preserve_environment(), ProcessPoolExecutor(1, get_context("spawn")) as executor:
        os.environ.update(
            ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2", MKL_ENABLE_INSTRUCTIONS="AVX2"
        )
        executor.submit(benchmark_ingest, options).result()


def benchmark_library(options):
    """Compare the CLI with `saeml.ingest`, which does not tune the allocator or oneDNN's caches."""
    print_header("Start to exit", "Tokens", "Seconds", "Peak MB")
    for model_name, layer, width in ((GPT2, 5, 24_576), (SMOL, 14, 16_384)):
        sae = create_calibrated_sae(model_name, layer, "jumprelu", width, options)
        with tempfile.TemporaryDirectory() as directory:
            texts = generate_texts("sentences", model_name, 3 * options.tokens, options)
            (path := Path(directory, "texts.txt")).write_text("\n".join(texts), "utf-8")
            cli_store, library_store = Path(directory, "cli"), Path(directory, "library")
            commands = {
                "`saedb ingest`": (SAEDB, "ingest", cli_store, path, "--sae", sae, "--force"),
                "`saeml.ingest`": (sys.executable, "-c", _LIBRARY_SCRIPT, library_store, path, sae),
            }
            for name, command in commands.items():
                seconds, peak_mb = measure_process(*command)
                token_count = len(saeml.open(cli_store).sql("FROM tokens"))
                label = f"{name}, {Path(model_name).name}"
                print_row(label, f"{token_count:,}", f"{seconds:.1f}", f"{peak_mb:,.0f}")


def benchmark_command(options):
    """Time `saedb ingest` from start to exit: on 270 texts, 10% of a corpus, and all of it."""
    sae = create_calibrated_sae(GPT2, 5, "jumprelu", 24_576, options)
    sentences = generate_texts("sentences", GPT2, 30 * options.tokens, options)
    print_header("`saedb ingest`, GPT-2", "Seconds", "Peak MB", "The loop as a script, seconds")
    for text_count in (270, len(sentences) // 10, len(sentences)):
        with tempfile.TemporaryDirectory() as directory:
            store, path = Path(directory, "store"), Path(directory, "texts.txt")
            path.write_text("\n".join(sentences[:text_count]), "utf-8")
            seconds, peak_mb = measure_process(
                SAEDB, "ingest", store, path, "--sae", sae, "--force"
            )
            script = sys.executable, "-c", _BASELINE_SCRIPT, Path(__file__).parent, GPT2, sae, path
            baseline = f"{measure_process(*script)[0]:.1f}" if text_count == 270 else ""
            print_row(saeml.open(store).headline, f"{seconds:.1f}", f"{peak_mb:,.0f}", baseline)
