"""Loads the layers of a transcoder set as encoders. A decoder is read only on request."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from sae_lens.saes.sae import SAEConfig, SAEMetadata
from safetensors import safe_open
from torch import Tensor, nn

from saeml_ingest.sae import registry
from saeml_ingest.sae.memory import check_device_memory
from saeml_ingest.sae.transcoder_sets import FileLocation, TranscoderSet

_DECODER_CHUNK_FEATURES = 1024  # a cross-layer decoder has a matrix per output layer


@dataclass
class TranscoderEncoderConfig(SAEConfig):
    k: int = 0  # 0 unless the activation function is TopK
    architecture_name: str = "transcoder"

    def architecture(self) -> str:
        return self.architecture_name


class TranscoderEncoder(nn.Module):
    """One layer's encoder, with the attributes of a sae-lens SAE that encoding needs.

    As in circuit-tracer, JumpReLU and TopK apply no ReLU. ReLU is JumpReLU with threshold 0.
    """

    def __init__(self, transcoder_set: TranscoderSet, layer: int, device: torch.device) -> None:
        super().__init__()
        config, self._layer = transcoder_set.config, layer
        self._file = transcoder_set.encoder_files[layer]
        tensors = _read_encoder(self._file.fetch_file(), layer)
        if tensors["W_enc"].ndim != 2 or tensors["b_enc"].shape != tensors["W_enc"].shape[:1]:
            shapes = {name: tuple(tensors[name].shape) for name in ("W_enc", "b_enc")}
            raise ValueError(f"the encoder of layer {layer} has inconsistent shapes: {shapes}.")
        (d_sae, d_in), k = tensors["W_enc"].shape, 0
        is_top_k = config.activation == "topk" or (not config.activation and "k" in tensors)
        if is_top_k and not 1 <= (k := int(config.k or tensors.get("k", 0))) <= d_sae:
            raise ValueError(f"activation is topk, so config.yaml needs a k from 1 to {d_sae:,}.")
        activation = "topk" if k else "jumprelu" if "threshold" in tensors else "relu"
        if config.activation and config.activation.replace("_", "").lower() != activation:
            raise ValueError(f"activation={config.activation!r}, but the weights are {activation}.")

        threshold = tensors.get("threshold", torch.zeros(1)).flatten().expand(d_sae)
        # The prefilter needs a contiguous [d_sae, d_in] matrix, and shares this one.
        self.register_buffer("W_enc", tensors["W_enc"].to(device, torch.float32).contiguous().T)
        self.register_buffer("b_enc", tensors["b_enc"].to(device, torch.float32))
        self.register_buffer("threshold", threshold.to(device, torch.float32).contiguous())
        # circuit-tracer's `mlp.hook_out` is the module's output, which precedes Gemma's norm.
        output_hook = config.feature_output_hook.replace("mlp.hook_out", "mlp.output")
        metadata = SAEMetadata(
            model_name=config.model_name,
            hook_name=f"blocks.{layer}.{config.feature_input_hook}",
            hook_name_out=f"blocks.{layer}.{output_hook}",
            context_size=config.context_size,
            prepend_bos=True,
            neuronpedia_id=_find_neuronpedia_id(self._file, layer),
        )
        kind = "cross_layer_transcoder" if config.is_cross_layer else "transcoder"
        self.cfg = TranscoderEncoderConfig(
            d_in,
            d_sae,
            apply_b_dec_to_input=False,
            metadata=metadata,
            k=k,
            architecture_name=f"{activation}_{kind}",
        )

    def encode(self, x: Tensor) -> Tensor:
        values = x @ self.W_enc + self.b_enc
        if not self.cfg.k:
            return values * (values > self.threshold)
        top_values, indices = values.topk(self.cfg.k)
        return torch.zeros_like(values).scatter_(-1, indices, top_values)

    def load_decoder_directions(self) -> Tensor:
        """Return [d_sae, d_model]. A cross-layer feature's rows are summed over output layers."""
        file = self._file
        if file.path.name.startswith("W_enc_"):
            file = file.parent.join(file.path.name.replace("W_enc_", "W_dec_"))
        if (path := file.fetch_file()).suffix == ".npz":
            with np.load(path) as arrays:
                return torch.from_numpy(arrays["W_dec"]).float()
        with safe_open(path, "pt") as tensors:
            names = {"w_dec", "W_dec", f"W_dec_{self._layer}"}.intersection(tensors.keys())
            if not names:
                raise ValueError(f"{path.name} has no decoder weights.")
            decoder = tensors.get_slice(name := names.pop())
            if len(decoder.get_shape()) == 2:
                return decoder[:].float()
            # Gemma Scope 2 also stores rows for the earlier layers, which a feature cannot reach.
            first_layer, size = self._layer if name == "w_dec" else 0, _DECODER_CHUNK_FEATURES
            chunks = (decoder[start : start + size] for start in range(0, self.cfg.d_sae, size))
            return torch.cat([chunk[:, first_layer:].float().sum(1) for chunk in chunks])


def load_encoders(
    transcoder_set: TranscoderSet, device: torch.device
) -> dict[int, TranscoderEncoder]:
    """Load each layer's encoder. Raise after the first if all of them cannot fit on `device`."""
    first_layer, *other_layers = transcoder_set.encoder_files
    encoders = {first_layer: TranscoderEncoder(transcoder_set, first_layer, device)}
    example = f"{transcoder_set.location}#{first_layer}-{first_layer + 3}"
    check_device_memory(
        encoders[first_layer].W_enc.nbytes * len(transcoder_set.encoder_files),
        device,
        operation=f"Loading the encoders of {transcoder_set.name}",
        remedy=f"Ingest a few layers at a time, such as {example}.",
    )
    return encoders | {n: TranscoderEncoder(transcoder_set, n, device) for n in other_layers}


def _read_encoder(path: Path, layer: int) -> dict[str, Tensor]:
    """Return W_enc as [d_sae, d_in], b_enc, and threshold and k if the file has them."""
    if path.suffix == ".npz":  # Gemma Scope 1, which a circuit-tracer config may refer to
        with np.load(path) as arrays:
            tensors = {n: torch.from_numpy(arrays[n]) for n in ("W_enc", "b_enc", "threshold")}
        return tensors | {"W_enc": tensors["W_enc"].T}
    with safe_open(path, "pt") as file:
        keys = file.keys()
        names = {key: key.removesuffix(f"_{layer}").rpartition(".")[2] for key in keys}
        tensors = {
            name: file.get_tensor(key)
            for key, name in names.items()
            if name in ("W_enc", "w_enc", "b_enc", "threshold", "k")
        }
    if "w_enc" in tensors:  # Gemma Scope 2
        tensors["W_enc"] = tensors.pop("w_enc").transpose(0, -1)
    return tensors


def _find_neuronpedia_id(file: FileLocation, layer: int) -> str | None:
    """The registry identifies a layer by its file, its directory or its index."""
    if not file.repo_id or file.revision:
        return None
    paths = (file.path, file.path.parent, file.path.with_name(str(layer)))
    entries = (registry.find_entry(f"{file.repo_id}:{path}") for path in paths)
    return next((entry.neuronpedia_id for entry in entries if entry), None)
