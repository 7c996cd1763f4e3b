"""GPU-specific code paths, run on the CPU with the CUDA profile, and on CUDA if available."""

import shutil
import warnings
from functools import partial
from unittest.mock import MagicMock, Mock

import pytest
import torch
import transformers

import saeml
from devices import assert_same_rows, needs_gpu, simulate_gpu
from saeml_ingest.model import devices, loader, runner, split_bfloat16
from saeml_ingest.model.devices import load_on_device
from saeml_ingest.model.optimization import Optimization
from saeml_ingest.model.split_bfloat16 import SplitBfloat16Linear, is_exact_in_bfloat16
from saeml_ingest.sae import hooked_sae, sparse
from saeml_ingest.sae.prefilter import PrefilterEncoder
from saeml_schema.write.batch import Batch
from tiny_models import SENTENCES, compute_hidden_states

TEXTS = ["Hi.", *SENTENCES[:8], *(f"{SENTENCES[0]} {text}" for text in SENTENCES[:12])]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


def save_rounded_to_bfloat16(model, directory, dtype=torch.bfloat16, **options):
    shutil.copytree(model, directory, ignore=shutil.ignore_patterns("*.safetensors"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.bfloat16)
    loaded.to(dtype).save_pretrained(directory, **options)
    return str(directory)


@pytest.mark.parametrize("family", ["llama", "qwen2", "neox", "gemma2", "gemma3-multimodal"])
@torch.no_grad()
def test_split_bfloat16_matches_float32(tiny_factory, tmp_path, monkeypatch, family, device):
    name = save_rounded_to_bfloat16(tiny_factory.model(family), tmp_path / "model")
    simulate_gpu(monkeypatch)
    model = load_on_device(name, loader.load_config(name), device, with_lm_head=True)
    decoder, ids = loader.get_decoder(model), list(range(40))
    split_linears = [
        module for module in decoder.modules() if isinstance(module, SplitBfloat16Linear)
    ]
    assert split_linears and all(linear.weight.dtype == torch.bfloat16 for linear in split_linears)
    assert model.dtype == decoder.dtype == torch.float32
    actual = model(torch.tensor([ids], device=device), output_hidden_states=True).hidden_states[2]
    expected = compute_hidden_states(name, ids, 1)
    assert (actual[0].cpu() - expected).norm() < 5e-5 * expected.norm()  # bfloat16 gives 1e-2


def test_is_exact_in_bfloat16_checks_values_not_dtype(tiny_factory, tmp_path):
    options = {"dtype": torch.float32, "max_shard_size": "40KB"}
    assert is_exact_in_bfloat16(
        save_rounded_to_bfloat16(tiny_factory.model(), tmp_path / "a", **options), None, 2
    )
    assert not is_exact_in_bfloat16(tiny_factory.model(), None, 2)
    assert not is_exact_in_bfloat16(str(tmp_path), None, 2)


def test_ingest_resumed_on_other_device_matches_cpu(tiny_factory, tmp_path, monkeypatch, device):
    model = save_rounded_to_bfloat16(tiny_factory.model("gemma3"), tmp_path / "model")
    options = {
        "sae": [tiny_factory.sae("gemma3", 0), tiny_factory.sae("gemma3", context=16)],
        "model": model,
    }
    (input_path := tmp_path / "texts.txt").write_text("\n".join(TEXTS), "utf-8")
    expected = saeml.ingest(tmp_path / "cpu", input_path, device="cpu", **options)
    input_path.write_text("\n".join(TEXTS[:3]), "utf-8")
    store = saeml.ingest(tmp_path / "both", input_path, device="cpu", **options)

    simulate_gpu(monkeypatch, batch_tokens=256)
    csc_matrices, build_csc = [], Batch.build_storage_csc
    monkeypatch.setattr(
        Batch,
        "build_storage_csc",
        lambda *args: csc_matrices.append(build_csc(*args)) or csc_matrices[-1],
    )
    input_path.write_text("\n".join(TEXTS), "utf-8")
    assert store.ingest(input_path, device=device, **options).summary.already_stored == 3
    assert csc_matrices and all(csc is not None for csc in csc_matrices)
    assert_same_rows(store, expected)  # also checks the index against the shards


@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory (MPS allocated: 9)")],
    ids=["cuda", "mps"],
)
def test_ingest_out_of_memory_halves_batch(tiny_factory, tmp_path, monkeypatch, device, error):
    expected = saeml.ingest(tmp_path / "a", TEXTS, sae=tiny_factory.sae(), device="cpu")
    simulate_gpu(monkeypatch, batch_tokens=2048)
    original_forward, max_tokens = runner.ModelRunner._forward_with_early_exit, 400

    def run_with_memory_limit(self, hook_points, inputs):
        if inputs["input_ids"].numel() > max_tokens:
            raise error
        return original_forward(self, hook_points, inputs)

    monkeypatch.setattr(runner.ModelRunner, "_forward_with_early_exit", run_with_memory_limit)
    store = saeml.ingest(tmp_path / "b", TEXTS, sae=tiny_factory.sae(), device=device)
    assert_same_rows(store, expected)
    with pytest.raises(saeml.SaedbError, match="out of memory even on one text"):
        store.ingest([" ".join(SENTENCES[:20])], sae=tiny_factory.sae(), device=device)


def test_compile_blocks_matches_eager_without_cudnn_attention(
    tiny_factory, tmp_path, monkeypatch, device
):
    saes = [tiny_factory.sae(layer=0, hook="hook_mlp_out"), tiny_factory.sae(layer=2)]
    ingest = partial(saeml.ingest, sae=saes, dtype="bfloat16", device=device, force=True)
    simulate_gpu(monkeypatch)
    eager = ingest(tmp_path / "a", SENTENCES[:4]).matrix(layer=2).values
    simulate_gpu(monkeypatch, compile_min_seconds=0)
    cudnn_flags = []

    def trace_graph(graph, _):  # on a CPU, generating the kernels would take half a minute
        return lambda *args: (
            cudnn_flags.append(torch.backends.cuda.cudnn_sdp_enabled()) or graph(*args)
        )

    if device == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=trace_graph))
    with warnings.catch_warnings(action="error", category=saeml.SaedbWarning):
        compiled = ingest(tmp_path / "b", SENTENCES[:4]).matrix(layer=2).values
    assert abs(compiled - eager).sum() < 0.05 * eager.sum()
    # The first block has a hook inside it, so only two blocks are compiled.
    assert device == "cuda" or (cudnn_flags and len(cudnn_flags) % 2 == 0 and not any(cudnn_flags))
    assert torch.backends.cuda.cudnn_sdp_enabled()


def raise_kernel_error(*_, **__):
    raise RuntimeError("no kernel image")


def corrupt(function, transform):
    return lambda *args: transform(function(*args))


def drop_activations(coo):
    return coo.select(coo.features % 10 > 0)


def reverse_csc_values(matrix):
    matrix.by_feature.data[:] = matrix.by_feature.data[::-1].copy()
    return matrix


def compile_to_negation(forward, **_):
    return lambda *args, **kwargs: -forward(*args, **kwargs)


RAISED = r"\(RuntimeError: no kernel image\)"
FAULTS = {
    "split-raises": (split_bfloat16, "multiply_split", raise_kernel_error, f"split.*{RAISED}"),
    "split-without-low-term": (
        split_bfloat16,
        "multiply_split",
        lambda x, weight: x.bfloat16().float() @ weight.float(),
        "split.*relative error",
    ),
    "compile-raises": (torch, "compile", raise_kernel_error, f"Compiling.*{RAISED}"),
    "compiled-raises": (torch, "compile", lambda *_, **__: raise_kernel_error, RAISED),
    "compiled-differs": (torch, "compile", compile_to_negation, "Compiling.*relative error"),
    "prefilter-raises": (PrefilterEncoder, "_rescore", raise_kernel_error, f"prefilter.*{RAISED}"),
    "prefilter-differs": (
        PrefilterEncoder,
        "_rescore",
        corrupt(PrefilterEncoder._rescore, drop_activations),
        "prefilter.*activations differ",
    ),
    "prefilter-out-of-memory": (
        hooked_sae,
        "PrefilterEncoder",
        Mock(side_effect=torch.OutOfMemoryError),
        "prefilter.*out of memory",
    ),
    "sort-raises": (sparse, "compress_on_device", raise_kernel_error, f"Sorting.*{RAISED}"),
    "sort-differs": (
        sparse,
        "compress_on_device",
        corrupt(sparse.compress_on_device, reverse_csc_values),
        "Sorting.*data array differs",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_ingest_faulty_optimization_warns_once_and_stores_plain_result(
    tiny_factory, tmp_path, monkeypatch, device, fault
):
    owner, name, replacement, message = FAULTS[fault]
    ingest = partial(
        saeml.ingest,
        sae=tiny_factory.sae(),
        model=save_rounded_to_bfloat16(tiny_factory.model(), tmp_path / "model"),
        dtype="bfloat16" if owner is torch else None,
        device=device,
        force=True,
    )
    simulate_gpu(monkeypatch)
    with warnings.catch_warnings(action="error", category=saeml.SaedbWarning):
        expected = ingest(tmp_path / "a", SENTENCES[:4])
    simulate_gpu(monkeypatch, compile_min_seconds=0)
    monkeypatch.setattr(owner, name, replacement)
    with pytest.warns(saeml.SaedbWarning, match=message) as records:
        assert_same_rows(ingest(tmp_path / "b", SENTENCES[:4]), expected)
    assert sum("plain path" in str(record.message) for record in records) == 1


def test_optimization_error_in_both_paths_propagates_without_warning():
    optimization = Optimization("Sorting")
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeError, match="no kernel"):
        optimization.run(optimized=raise_kernel_error, plain=raise_kernel_error, find_mismatch=str)
    assert optimization.is_enabled


def test_count_visible_gpus_without_cuda_returns_zero(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert devices.count_visible_gpus(None) == 0


def test_find_replica_gpus_skips_full_gpus(monkeypatch):
    monkeypatch.setattr(devices, "count_visible_gpus", lambda device: 5)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 100)
    memory_info = [(1000, 0), RuntimeError("CUDA error: out of memory"), (110, 0), (1000, 0)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", Mock(side_effect=memory_info))
    assert devices.find_replica_gpus(None, torch.device("cuda:1")) == [1, 0, 4]


@pytest.mark.parametrize("family", ["llama", "gemma3-multimodal"])
@pytest.mark.parametrize(("layer_count", "with_lm_head"), [(1, False), (None, True)])
def test_load_on_device_queries_other_gpus_only_if_needed(
    tiny_factory, monkeypatch, family, layer_count, with_lm_head
):
    name = tiny_factory.model(family)

    def load():
        return load_on_device(
            name,
            loader.load_config(name),
            "cpu",
            layer_count=layer_count,
            with_lm_head=with_lm_head,
        )

    weight_bytes = sum(parameter.nbytes for parameter in load().parameters())
    monkeypatch.setattr(devices, "_WEIGHT_MEMORY_FRACTION", 1)
    monkeypatch.setattr(devices, "count_visible_gpus", lambda device: 3)
    monkeypatch.setattr(loader, "load_model", load_model := MagicMock())
    monkeypatch.setattr(
        torch.cuda, "mem_get_info", mem_get_info := Mock(return_value=(weight_bytes, 0))
    )
    load()
    assert mem_get_info.call_count == 1 and load_model.call_args.args[-1] is None
    mem_get_info.side_effect = [
        (weight_bytes - 1, 0),
        RuntimeError("CUDA error: out of memory"),
        (weight_bytes, 0),
    ]
    load()
    assert load_model.call_args.args[-1] == {0: weight_bytes - 1, 2: weight_bytes}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_load_on_device_oversized_model_is_sharded(tiny_factory, tmp_path, monkeypatch):
    model = save_rounded_to_bfloat16(tiny_factory.model(), tmp_path / "model")
    options = {"sae": tiny_factory.sae(layer=2), "model": model}
    expected = saeml.ingest(tmp_path / "a", TEXTS, device="cpu", **options)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: (10**9 if gpu else 75_000, 0))
    sharded_model = load_on_device(model, loader.load_config(model), None)
    assert len({parameter.device for parameter in sharded_model.parameters()}) == 2
    assert_same_rows(saeml.ingest(tmp_path / "b", TEXTS, **options), expected)
