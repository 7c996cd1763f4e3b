"""Reloads a stored SAE and its model, and recomputes activations for `verify --recompute`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from saeml_ingest.run.config import CalibrationSample, EncoderConfig
from saeml_ingest.run.encoder import ActivationEncoder
from saeml_ingest.sae.location_cache import read_cached_locations
from saeml_schema.errors import SaedbError, option
from saeml_schema.format import id_ranges
from saeml_schema.format.manifest import Manifest
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.provenance import check_provenance
from saeml_schema.format.spans import SPAN_SCHEMA
from saeml_schema.read.parquet_reader import read_rows, read_tokens
from saeml_schema.read.shard_reader import read_sentences
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.batch import Batch


class RecomputeResult(NamedTuple):
    sae: str
    sentences: int
    activations: int  # nonzero in the stored or the recomputed matrix
    differing: int
    allowed: int  # the tolerated value of `differing`, for values close to a threshold


def build_stored_config(
    manifest: Manifest, sae: Sae, model: str | None, location: str | None, device: str | None
) -> EncoderConfig:
    """Return the config that reloads `sae`. `model` and `location` override the user cache."""
    cached_model, cached_location = read_cached_locations(sae)
    if not (location := location or cached_location):
        raise SaedbError(
            f"The path of the SAE {sae.name} is unknown on this machine. Give it with "
            f"{option('sae', 'NAME=PATH')} for verify, or otherwise {option('sae_from')}."
        )
    stored_model, model = manifest.models[sae.model], model or cached_model
    return EncoderConfig(
        saes=[(sae.name, location)],
        model=(sae.model, model),
        revision=None if Path(model).exists() else stored_model.revision,
        hook=sae.hook,
        chat=bool(stored_model.chat_template),
        bos=stored_model.bos,
        context=sae.context,
        device=device,
        dtype=stored_model.dtype,
        lossless=sae.lossless,
        force=True,
    )


def load_stored_encoder(
    manifest: Manifest, sae: Sae, config: EncoderConfig, sample: CalibrationSample
) -> ActivationEncoder:
    """Load `config`, and raise unless the weights and settings match the stored provenance."""
    encoder = ActivationEncoder(config, sample)
    chat_template = manifest.models[sae.model].chat_template
    model = msgspec.structs.replace(encoder.info.model, chat_template=chat_template)
    check_provenance(manifest, model, encoder.info.saes)
    return encoder


def recompute_activations(
    snapshot: Snapshot,
    count: int,
    model: str | None,
    locations: Mapping[str, str],
    device: str | None,
) -> list[RecomputeResult]:
    """Recompute `count` sentences for each SAE, except imported SAEs, which have no model."""
    results = []
    for name, sae in snapshot.manifest.saes.items():
        if sae.model_weights:
            config = build_stored_config(snapshot.manifest, sae, model, locations.get(name), device)
            results.append(_recompute(snapshot, sae, count, config))
    return results


def _recompute(snapshot: Snapshot, sae: Sae, count: int, config: EncoderConfig) -> RecomputeResult:
    manifest, columns = snapshot.manifest, ["sentence", "text", "source", "line"]
    all_ids = manifest.get_shards(sae.name).get_ids()
    ids = np.sort(np.random.default_rng(0).choice(all_ids, min(count, len(all_ids)), replace=False))
    block = read_sentences(snapshot, sae.name, ids)
    tables = [read_rows(snapshot, p.file, ids, columns) for p in manifest.texts.find_parts(ids)]
    texts = pa.concat_tables(tables).sort_by("sentence")
    sample = [text[:2000] or "." for text in texts["text"][:16].to_pylist()]
    encoder = load_stored_encoder(manifest, sae, config, sample)
    # The tokens of a conversation or of a token ID list cannot be derived from its text.
    tokens = read_tokens(snapshot, sae.model, ids, ["sentence", "token_id"])
    spans, model = SPAN_SCHEMA.empty_table(), manifest.models[sae.model]
    batch = Batch(texts, spans, model, block.lengths, tokens, encoder.info.saes)
    # In half precision, rounding depends on the batch's composition.
    is_float32 = encoder.info.model.dtype == "float32"
    rtol, max_mismatch_fraction = (2e-3, 0.002) if is_float32 else (0.1, 0.1)

    def count_mismatches(context: int | None) -> np.ndarray:
        """Return `[mismatched, total]` activation counts, with one column per sentence."""
        saes = [msgspec.structs.replace(batch.saes[0], context=context)]
        recomputed = encoder.encode(replace(batch, saes=saes)).build_storage_csr(sae)
        stored = block.to_matrix()
        magnitude = abs(stored).maximum(abs(recomputed))
        atol = rtol * magnitude.sum() / max(magnitude.nnz, 1) / 10  # `rtol` of a tenth of the mean
        mismatched = abs(stored - recomputed) - rtol * magnitude > atol
        offsets = id_ranges.compute_offsets(block.lengths)
        return np.diff([mismatched.indptr[offsets], magnitude.indptr[offsets]])

    counts = count_mismatches(sae.context)
    # `annotate` may have changed the segments that select the context, so accept either context.
    if sae.whole_context and block.lengths.max() > (sae.context or 0):
        unwindowed_counts = count_mismatches(sae.whole_context)
        counts = np.where(unwindowed_counts[0] < counts[0], unwindowed_counts, counts)
    differing, total = counts.sum(1).tolist()
    allowed = int(max_mismatch_fraction * total) + 1
    return RecomputeResult(sae.name, len(ids), total, differing, allowed)
