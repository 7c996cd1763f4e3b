"""Fills `feature_logits` (logit lens) and `feature_neighbours` (decoder cosine similarity).

Each table is the top k per row of a matrix too large to materialize: 65,000 features by 262,000
tokens would take 68 GB. So the matmul is tiled, and each tile is merged into a running top k.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn.functional import normalize

from saeml_ingest.model import loader
from saeml_ingest.model.hooks import writes_to_residual
from saeml_ingest.model.tokenizer import Tokenizer
from saeml_ingest.model.torch_flags import use_full_precision
from saeml_ingest.sae.loader import LoadedSae, SaeSpec, load_sae
from saeml_ingest.sae.location_cache import read_cached_locations
from saeml_schema.errors import SaedbError, option, warn
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.progress import create_progress_bar
from saeml_schema.write.writer import open_writer

_TOP_K = 10
_TILE_ROWS, _TILE_COLUMNS = 1024, 8192  # 32 MB of float32


class _LmHead(NamedTuple):
    """The final norm and the unembedding as one linear map, without the norm's division."""

    weight: Tensor  # [vocabulary, d_model], in the checkpoint's dtype
    gain: Tensor  # [d_model]
    subtracts_mean: bool  # true for LayerNorm, false for RMSNorm
    embeddings_hash: str
    model_type: str
    tokenizer: Tokenizer


class TopK(NamedTuple):
    values: Tensor  # [feature, up to _TOP_K], most extreme first
    indices: Tensor


def write_lens_tables(
    root: Path,
    manifest: Manifest,
    saes: list[Sae],
    model: str | None,
    sae_from: "SaeSpec | None",
    device_name: str | None,
    progress: bool | None,
) -> None:
    """Compute and commit the tables one SAE at a time, so that an interrupted run can resume."""
    device = loader.resolve_device(device_name)
    load_head = lru_cache(1)(partial(_load_lm_head, device=device))  # `saes` is grouped by model
    locations = [_locate_weights(sae, model, sae_from) for sae in saes]
    with open_writer(root) as writer:
        for sae, (model_location, sae_location) in zip(saes, locations, strict=True):
            loaded = _load_stored_sae(sae, sae_location, device)
            directions = loaded.get_decoder_directions().to(device)
            head = load_head(manifest.models[sae.model], model_location)
            if head and sae.model_embeddings not in (None, head.embeddings_hash):
                raise SaedbError(
                    f"The weights of {model_location} differ from those that {sae.name} was "
                    f"ingested with. Pass the original model with {option('model')}."
                )
            output_hook = loaded.metadata.hook_name_out or loaded.hook  # differs for a transcoder
            with create_progress_bar(progress, " features", 2 * sae.width) as bar:
                if head and writes_to_residual(head.model_type, output_hook):
                    table = _compute_logit_table(sae, directions, head, bar.update)
                    writer.upsert_rows("feature_logits", table)
                else:
                    reason = f"{output_hook} does not write directly to the residual stream"
                    reason = reason if head else "its model is an encoder"
                    warn(f"{sae.name} gets neighbours but no logit effects: {reason}.")
                    bar.update(sae.width)
                # Every SAE has neighbours, so that table is written last to mark completion.
                with use_full_precision(device):
                    nearest = find_nearest_neighbors(directions, bar.update)
                cosines, neighbors = (tensor.numpy().ravel() for tensor in nearest)
                table = _build_table(sae, neighbour=neighbors, cosine=cosines)
                writer.upsert_rows("feature_neighbours", table)


def _locate_weights(sae: Sae, model: str | None, sae_from: "SaeSpec | None") -> tuple[str, SaeSpec]:
    cached_model, cached_sae = read_cached_locations(sae)
    if (sae_location := cached_sae if sae_from is None else sae_from) is None:
        raise SaedbError(
            f"The weights of {sae.name} have no known location on this machine. Pass "
            f"{option('sae', sae.name)} with {option('sae_from')}, its directory or release:id."
        )
    if not (model or sae.model_weights) and cached_model == "unknown":
        raise SaedbError(f"The store records no model for {sae.name}. Pass {option('model')}.")
    return loader.resolve_model_alias(model or cached_model), sae_location


def _load_stored_sae(sae: Sae, location: SaeSpec, device: torch.device) -> LoadedSae:
    # An SAE of imported activations has no `model_weights` hash, and its hook may be unknown.
    loaded = load_sae((sae.name, location), device, None if sae.hook == "unknown" else sae.hook)
    if sae.model_weights and loaded.hash_weights() != sae.weights:
        raise SaedbError(f"The SAE's weights differ from those of the stored {sae.name}.")
    if (d_sae := loaded.sae.cfg.d_sae) != sae.width:
        raise SaedbError(f"The SAE has {d_sae=}, but the stored {sae.name} has {sae.width}.")
    return loaded


@torch.no_grad()
def _load_lm_head(stored: Model, location: str, device: torch.device) -> _LmHead | None:
    """Load the model without its layers. Return None for an encoder, whose head is nonlinear."""
    revision = None if Path(location).exists() else stored.revision
    config = loader.load_config(location, revision)
    if not loader.is_causal(text_config := config.get_text_config()):
        return None
    backend = loader.load_tokenizer(location, revision)
    tokenizer = Tokenizer(backend, causal=True, bos=False, chat=False)
    if stored.tokenizer not in (None, tokenizer.hash_vocabulary()):
        raise SaedbError(f"The vocabulary of {location} differs from the stored {stored.name}'s.")
    if vision_config := getattr(config, "vision_config", None):
        vision_config.num_hidden_layers = 0
    dtype, cpu = str(config.dtype or "float32").removeprefix("torch."), torch.device("cpu")
    model = loader.load_model(location, config, cpu, dtype, revision, 0, with_lm_head=True)
    # The unembedding is often padded beyond the tokenizer's vocabulary.
    weight = model.get_output_embeddings().weight[: len(backend)].detach().to(device)
    norms = [
        module
        for name, module in loader.get_decoder(model).named_modules()
        # Gemma 3n's and Gemma 4's last norm is for their per-layer embeddings.
        if type(module).__name__.endswith("Norm") and "per_layer" not in name
    ]
    if not norms or weight.shape[1] != text_config.hidden_size:
        raise SaedbError(f"The logit lens needs {location} to end in a norm and an unembedding.")

    # Measure the gain, since models store it differently: Gemma's is 1 + weight. Alternating signs
    # have mean 0 and mean square 1, so any norm maps them to `signs * gain + bias`.
    signs = (-1.0) ** torch.arange(weight.shape[1])
    probes = 1024 * torch.stack([0 * signs, signs, signs + 1])  # large, so epsilon is negligible
    bias, output, shifted_output = norms[-1].float()(probes)
    gain = ((output - bias) * signs).to(device)
    subtracts_mean = torch.allclose(output, shifted_output, atol=1e-3)
    embeddings_hash = loader.hash_embeddings(model, stored.dtype)
    return _LmHead(weight, gain, subtracts_mean, embeddings_hash, text_config.model_type, tokenizer)


@torch.inference_mode()
def _compute_logit_table(
    sae: Sae, directions: Tensor, head: _LmHead, on_progress: Callable[[int], object]
) -> pa.Table:
    """Return each feature's top and bottom logit effects, relative to the vocabulary mean."""
    if (d_out := directions.shape[1]) != (d_model := len(head.gain)):
        raise SaedbError(
            f"The SAE {sae.name} has {d_out=}, but the model has {d_model=}. "
            f"Check {option('model')}."
        )
    tiles, top_results, bottom_results = head.weight.split(_TILE_COLUMNS), [], []
    with use_full_precision(directions.device):
        mean_weight = sum(tile.float().sum(0) for tile in tiles) / len(head.weight)
        for rows in directions.split(_TILE_ROWS):
            rows = (rows - rows.mean(-1, keepdim=True) if head.subtracts_mean else rows) * head.gain
            top = bottom = None
            for index, tile in enumerate(tiles):
                effects = rows @ (tile.float() - mean_weight).T
                top = _merge_top_k(top, effects, index * _TILE_COLUMNS)
                bottom = _merge_top_k(bottom, effects, index * _TILE_COLUMNS, largest=False)
            top_results.append(top)
            bottom_results.append(bottom)
            on_progress(len(rows))
    top, bottom = _concatenate_top_k(top_results), _concatenate_top_k(bottom_results)
    effects, token_ids = (torch.cat(pair, 1).numpy() for pair in zip(top, bottom, strict=True))
    ranks = np.arange(1, top.values.shape[1] + 1)
    ranks = np.tile([*ranks, *-ranks], sae.width)
    tokens = head.tokenizer.decode_tokens(token_ids.ravel())
    return _build_table(sae, rank=ranks, token=tokens, effect=effects.ravel())


@torch.inference_mode()
def find_nearest_neighbors(
    directions: Tensor, on_progress: Callable[[int], object] = lambda _: None
) -> TopK:
    """Return each row's most cosine-similar other rows. An all-zero row has similarity 0."""
    tile_size = _TILE_ROWS * 2
    tiles = directions.split(tile_size)
    nearest: list[TopK | None] = [None] * len(tiles)
    for row, tile in enumerate(map(normalize, tiles)):
        for column in range(row, len(tiles)):  # the matrix is symmetric: compute its upper triangle
            cosines = tile @ normalize(tiles[column]).T
            if column == row:
                cosines.fill_diagonal_(-torch.inf)
            else:
                nearest[column] = _merge_top_k(nearest[column], cosines.T, row * tile_size)
            nearest[row] = _merge_top_k(nearest[row], cosines, column * tile_size)
        on_progress(len(tile))
    values, indices = (tensor[:, : len(directions) - 1] for tensor in _concatenate_top_k(nearest))
    return TopK(values.clamp(-1, 1), indices)


def _merge_top_k(current: TopK | None, tile: Tensor, offset: int, largest: bool = True) -> TopK:
    """Merge `current` with the top k of `tile`, whose first column has the index `offset`."""
    values, indices = tile.topk(min(_TOP_K, tile.shape[1]), largest=largest)
    if current is None:
        return TopK(values, indices + offset)
    values = torch.cat([current.values, values], dim=1)
    indices = torch.cat([current.indices, indices + offset], dim=1)
    values, order = values.topk(min(_TOP_K, values.shape[1]), largest=largest)
    return TopK(values, indices.gather(1, order))


def _concatenate_top_k(results: Sequence[TopK | None]) -> TopK:
    return TopK(*(torch.cat(tensors).cpu() for tensors in zip(*results, strict=True)))


def _build_table(sae: Sae, **columns: np.ndarray | pa.Array) -> pa.Table:
    """Add `sae` and `feature` to `columns`, which have the same number of rows per feature."""
    row_count = len(next(iter(columns.values())))
    features = np.repeat(np.arange(sae.width), row_count // sae.width)
    return pa.table({"sae": pa.repeat(sae.name, row_count), "feature": features, **columns})
