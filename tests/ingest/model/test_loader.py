"""Model aliases, LoRA adapters, omitted layers and loading errors."""

import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import peft
import pytest
import torch
import transformers

import saeml
from saeml_ingest.model import loader
from saeml_ingest.model.hooks import find_blocks
from tiny_configs import LAYER_COUNT, create_causal_model
from tiny_models import (
    SENTENCES,
    assert_same_features,
    create_random_sae,
    read_dense_activations,
    read_token_ids,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("alias", "expected"),
    [
        ("gpt2-small", "openai-community/gpt2"),
        ("gpt2", "openai-community/gpt2"),
        ("Gemma-2-2B", "google/gemma-2-2b"),
        ("Llama-3.1-8B-Instruct", "meta-llama/Llama-3.1-8B-Instruct"),
        ("xlm-roberta-base", "xlm-roberta-base"),
        ("someone/gpt2", "someone/gpt2"),
    ],
)
def test_resolve_model_alias_returns_hub_name(alias, expected):
    assert loader.resolve_model_alias(alias) == expected


def test_ingest_mistyped_model_suggests_closest_name(tiny_factory, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(saeml.SaedbError, match=r"model gpt2-smal: .*closest.*gpt2-small"):
        saeml.ingest(tmp_path / "store", SENTENCES[:1], sae=tiny_factory.sae(), model="gpt2-smal")


def create_lora_model(base, directory, model_class=transformers.AutoModelForCausalLM, **settings):
    torch.manual_seed(0)
    settings = {"r": 2, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | settings
    model = peft.get_peft_model(model_class.from_pretrained(base), peft.LoraConfig(**settings))
    model.save_pretrained(directory)
    return model.eval()


@pytest.mark.parametrize(
    ("family", "settings", "changes_weights"),
    [
        ("llama", {"target_modules": "all-linear"}, True),
        ("llama", {"task_type": None, "use_dora": True}, True),
        ("llama", {"layers_to_transform": [2]}, False),
        ("gpt2", {"fan_in_fan_out": True}, True),
        (
            "xlm-roberta",
            {"model_class": transformers.AutoModel, "task_type": "FEATURE_EXTRACTION"},
            True,
        ),
    ],
)
def test_ingest_lora_adapter_matches_peft(
    tiny_factory, tmp_path, family, settings, changes_weights
):
    model = create_lora_model(tiny_factory.model(family), tmp_path / "tuned", **settings)
    sae = create_random_sae(metadata={"hook_name": "blocks.1.hook_resid_post"})
    options = {"sae": {"tuned": sae}, "model": tmp_path / "tuned", "force": True}
    store = saeml.ingest(tmp_path / "store", SENTENCES[:1], **options)
    with torch.no_grad():
        ids = torch.tensor([read_token_ids(store, 0)])
        states = model(input_ids=ids, output_hidden_states=True).hidden_states[2][0]
    assert_same_features(read_dense_activations(store, 0)[1:-1], sae.encode(states)[1:-1])
    store.ingest(SENTENCES[:1], sae={"base": sae}, model=tiny_factory.model(family), force=True)
    saes = store.sql("SELECT model, model_weights FROM saes ORDER BY sae").fetchall()
    assert [name for name, _ in saes] == [family, "tuned"]
    assert (saes[0][1] != saes[1][1]) == changes_weights


def test_load_adapter_with_lm_head_matches_peft_logits(tiny_factory, tmp_path):
    expected, ids = create_lora_model(tiny_factory.model(), tmp_path), torch.tensor([[0, 17, 250]])
    model = loader.load_model(
        str(tmp_path), loader.load_config(str(tmp_path)), CPU, with_lm_head=True
    )
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=1e-3, atol=1e-4)


def test_ingest_unmerged_or_mismatched_adapter_raises(tiny_factory, tmp_path):
    model = create_lora_model(tiny_factory.model(), tmp_path / "tuned")
    options = {"sae": tiny_factory.sae(), "force": True}
    with pytest.raises(saeml.SaedbError, match="merge_and_unload"):
        saeml.ingest(tmp_path / "store", SENTENCES[:1], model=model, **options)
    config_path = tmp_path / "tuned" / "adapter_config.json"
    config_path.write_text(
        json.dumps(json.loads(config_path.read_text()) | {"task_type": "FEATURE_EXTRACTION"})
    )
    with pytest.raises(saeml.SaedbError, match=r"does not match.*Missing weights"):
        saeml.ingest(tmp_path / "store", SENTENCES[:1], model=tmp_path / "tuned", **options)


def test_load_adapter_offline_uses_hub_cache(tiny_factory, tmp_path, monkeypatch):
    def create_snapshot(repository, commit):
        (refs := tmp_path / f"models--someone--{repository}" / "refs").mkdir(parents=True)
        (refs / "main").write_text(commit)
        return refs.parent / "snapshots" / commit

    shutil.copytree(tiny_factory.model(), create_snapshot("base", "a" * 40))
    expected = create_lora_model(
        tiny_factory.model(), directory := create_snapshot("tuned", "b" * 40)
    )
    config = json.loads((config_path := directory / "adapter_config.json").read_text())
    config_path.write_text(json.dumps(config | {"base_model_name_or_path": "someone/base"}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    name, ids = "someone/tuned", torch.tensor([[0, 17, 250]])
    model = loader.load_model(name, loader.load_config(name), CPU, with_lm_head=True)
    torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=1e-3, atol=1e-4)
    assert len(loader.load_tokenizer(name)) == 400
    assert loader.find_commit_hash(name, None) == "b" * 40


@pytest.mark.parametrize(
    ("model_type", "expected"), [("olmo2", 2), ("gpt_neox_japanese", LAYER_COUNT)]
)
def test_load_model_omits_later_layers_only_for_listed_types(tmp_path, model_type, expected):
    create_causal_model(model_type).save_pretrained(tmp_path)
    model = loader.load_model(str(tmp_path), loader.load_config(str(tmp_path)), CPU, layer_count=2)
    assert len(find_blocks(model)) == expected


@pytest.mark.parametrize(("value", "expected"), [(None, True), ("vision", True), ("all", False)])
def test_is_causal_gemma4_depends_on_bidirectional_scope(value, expected):
    config = transformers.Gemma4TextConfig(use_bidirectional_attention=value)
    assert loader.is_causal(config) == expected


def test_load_adapter_with_gated_in_name_reports_actual_error(tiny_factory, tmp_path):
    create_lora_model(tiny_factory.model(), directory := tmp_path / "aggregated-lora")
    assert loader.load_config(str(directory)).model_type == "llama"
    (directory / "adapter_config.json").unlink()
    with pytest.raises(saeml.SaedbError, match=r"Could not load the model .*aggregated-lora"):
        loader.load_config(str(directory))


_TOKEN_MESSAGE = (
    "Please enable access to public gated repositories in your fine-grained token settings to "
    "view this repository."
)
_HUB_RESPONSES = {
    "gated": (403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Access is restricted."}),
    "forbidden": (403, {"X-Error-Message": _TOKEN_MESSAGE}),
    "aggregated": (404, {"X-Error-Code": "RepoNotFound"}),
}


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    """A Hub on 127.0.0.1 that answers for `someone/NAME` with `_HUB_RESPONSES[NAME]`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers = _HUB_RESPONSES[self.path.partition("/someone/")[2].split("/")[0]]
            self.send_response(status)
            for name, value in (headers | {"Content-Length": "0"}).items():
                self.send_header(name, value)
            self.end_headers()

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_ETAG_TIMEOUT": 10,
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        # These shared clients have already read the endpoint.
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("repository", "message"),
    [
        ("gated", "is gated. Accept its terms"),
        ("forbidden", f"denied access .*403.*{_TOKEN_MESSAGE}"),
        ("aggregated", "Could not load .* not a valid model identifier"),
    ],
)
@pytest.mark.parametrize("load", [loader.load_config, loader.load_tokenizer])
def test_load_hub_error_names_cause(mock_hub, load, repository, message):
    with pytest.raises(saeml.SaedbError, match=message):
        load(f"someone/{repository}")


@pytest.mark.parametrize(
    ("quantization", "package"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "awq", "bits": 4}, "gptqmodel"),
    ],
)
def test_ingest_quantized_model_names_missing_package(
    tiny_factory, tmp_path, quantization, package
):
    if find_spec(package):
        pytest.skip(f"{package} is installed")
    config_path = shutil.copytree(tiny_factory.model(), tmp_path / "model") / "config.json"
    config = json.loads(config_path.read_text()) | {"quantization_config": quantization}
    config_path.write_text(json.dumps(config))
    with pytest.raises(saeml.SaedbError, match=f"package that is not installed.*{package}"):
        saeml.ingest(tmp_path / "store", ["Hi"], sae=tiny_factory.sae(), model=config_path.parent)
