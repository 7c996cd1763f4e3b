"""Loads a model and its SAEs, and encodes batches of token IDs into sparse activations."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version

import msgspec
import numpy as np
import torch
from transformers import PreTrainedModel

from saeml_ingest.model import hooks, loader
from saeml_ingest.model.batch_planner import split_into_windows
from saeml_ingest.model.device_profiles import estimate_min_seconds, get_device_profile
from saeml_ingest.model.devices import find_replica_gpus, load_on_device
from saeml_ingest.model.runner import ModelRunner
from saeml_ingest.model.tokenizer import Tokenizer
from saeml_ingest.model.torch_flags import use_full_precision
from saeml_ingest.run.chunking import compute_context_lengths
from saeml_ingest.run.config import CalibrationSample, EncoderConfig, EncoderInfo
from saeml_ingest.sae.hooked_sae import HookedSae, NonFiniteError, compute_activations
from saeml_ingest.sae.loader import (
    LoadedSae,
    infer_prepend_bos,
    infer_revision,
    load_saes,
    resolve_model,
)
from saeml_ingest.sae.sparse import ActivationMatrix
from saeml_schema.errors import SaedbError, option
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.write.batch import Batch

_CALIBRATION_TOKENS = 256
_CALIBRATION_WINDOW_LENGTH = 64  # short, so that the tokens come from several texts
_MIN_TOKENS_FOR_VARIANCE = 64  # explained variance is meaningless on a smaller sample
_LIBRARIES = ("saeml", "torch", "transformers", "sae-lens")


class ActivationEncoder:
    """Loads the model and the SAEs, and calibrates the SAEs on `sample`. `info` describes them."""

    def __init__(self, config: EncoderConfig, sample: CalibrationSample) -> None:
        preloaded = config.model if isinstance(config.model, torch.nn.Module) else None
        self._device = preloaded.device if preloaded else loader.resolve_device(config.device)
        saes = load_saes(config.saes, self._device, config.hook)
        revision = config.revision or infer_revision(config.model, saes)
        self.config = config = replace(config, revision=revision)
        layer_count = hooks.count_required_layers([sae.hook for sae in saes])
        with ThreadPoolExecutor() as threads:  # a wide SAE takes seconds to hash
            sae_hashes = threads.map(LoadedSae.hash_weights, saes)
            name, location, self._decoder = self._load_decoder(saes, preloaded, layer_count)
        is_causal = loader.is_causal(self._decoder.config)
        self._tokenizer = Tokenizer(
            config.tokenizer or loader.load_tokenizer(location, config.revision),
            is_causal,
            infer_prepend_bos(saes) if config.bos is None and not config.chat else config.bos,
            config.chat,
            config.thinking,
        )
        model = Model(
            name=name,
            revision=None if preloaded else loader.find_commit_hash(location, config.revision),
            dtype=str(self._decoder.dtype).removeprefix("torch."),
            bos=bool(self._tokenizer.affixes.prefix_ids),
            tokenizer=self._tokenizer.hash_vocabulary(),
            chat_template=self._tokenizer.hash_chat_template(),
            causal=is_causal,
        )
        self._hooked_saes = [
            HookedSae(sae, self._decoder, self._resolve_context_length(sae)) for sae in saes
        ]
        records = [
            self._build_sae_record(hooked, name, sae_hash)
            for hooked, sae_hash in zip(self._hooked_saes, sae_hashes, strict=True)
        ]
        hook_points = [sae.hook_point for sae in self._hooked_saes]
        self._runner = ModelRunner(self._decoder, hook_points, layer_count)
        warnings = self._calibrate(records, sample)
        blocks = hooks.find_blocks(self._decoder)[:layer_count]
        parameters = [*blocks.parameters(), *(sae.encoder_weights for sae in saes)]
        self.info = EncoderInfo(
            model=model,
            saes=records,
            tokenizer=self._tokenizer,
            has_explicit_name=[sae.has_explicit_name for sae in saes],
            locations=[(location, sae.location) for sae in saes],
            device_type=self._device.type,
            flops_per_token=2 * sum(tensor.numel() for tensor in parameters),
            warnings=warnings,
        )

    def _load_decoder(
        self, saes: list[LoadedSae], preloaded: PreTrainedModel | None, layer_count: int | None
    ) -> tuple[str, str, PreTrainedModel]:
        """Return the model's name in the store, its location, and its decoder."""
        config = self.config
        name, location = resolve_model(config.model, saes)
        model_config = (
            preloaded.config if preloaded else loader.load_config(location, config.revision)
        )
        text_config = model_config.get_text_config()
        for sae in saes:
            hooks.check_layer(sae.hook, text_config.num_hidden_layers)
            if hooks.has_residual_width(sae.hook):
                sae.check_width(text_config.hidden_size)
        if preloaded:
            loader.validate_preloaded_model(preloaded, config.device, config.dtype)
            if not (location or config.tokenizer):
                raise SaedbError("This model was not loaded by name, so pass tokenizer= too.")
        model = preloaded or load_on_device(
            location, model_config, config.device, config.dtype, config.revision, layer_count
        )
        name = name or (location and loader.to_portable_name(location)) or text_config.model_type
        return name, location, loader.get_decoder(model)

    def _resolve_context_length(self, sae: LoadedSae) -> int:
        max_length, requested = loader.get_max_sequence_length(self._decoder), self.config.context
        min_length = sum(map(len, self._tokenizer.affixes)) + 1
        if requested is not None and not min_length <= requested <= max_length:
            raise SaedbError(
                f"{option('context')} must be from {min_length} to {max_length:,} for this model, "
                f"not {requested:,}."
            )
        return requested or min(sae.metadata.context_size or max_length, max_length)

    def _build_sae_record(self, hooked: HookedSae, model_name: str, sae_hash: str) -> Sae:
        loaded, layer = hooked.loaded, hooks.parse_layer_index(hooked.loaded.hook)
        max_length = loader.get_max_sequence_length(self._decoder)
        versions = {library: version(library) for library in _LIBRARIES}
        return Sae(
            name=loaded.name,
            model=model_name,
            layer=layer,
            hook=loaded.hook,
            width=loaded.sae.cfg.d_sae,
            architecture=loaded.sae.cfg.architecture(),
            weights=sae_hash,
            model_weights=loader.hash_weights(self._decoder, layer),
            model_embeddings=loader.hash_embeddings(self._decoder),
            context=hooked.context_length,
            centred=hooked.input_transform.subtracts_mean,
            lossless=self.config.lossless,
            whole_context=None if self.config.context else max_length,
            release=loaded.release,
            neuronpedia_id=loaded.training.neuronpedia_id,
            environments=[versions | {"device": self._device.type}],
        )

    def _calibrate(self, records: list[Sae], sample: CalibrationSample) -> list[str]:
        """Run the SAEs on `sample`, add L0 and explained variance to `records`, return warnings."""
        lengths, tokens = self._tokenizer(sample)
        ids, is_non_special = tokens["token_id"].to_numpy(), ~np.asarray(tokens["special"])
        context_length = min(sae.context_length for sae in self._hooked_saes)
        context_length = min(context_length, _CALIBRATION_WINDOW_LENGTH)
        windows = split_into_windows(ids, lengths, self._tokenizer.affixes, context_length)
        windows = [windows[index] for index in np.random.default_rng(0).permutation(len(windows))]
        cumulative_tokens = np.cumsum([len(window.ids) for window in windows])
        windows = windows[: np.searchsorted(cumulative_tokens, _CALIBRATION_TOKENS) + 1]
        hook_points = {sae.hook_point for sae in self._hooked_saes}
        with use_full_precision(self._device):
            states = list(self._runner.run(windows, hook_points, prefix_caching=False))
            for index, hooked in enumerate(self._hooked_saes):
                l0, explained_variance = hooked.calibrate(states, is_non_special, self.config.force)
                records[index] = msgspec.structs.replace(
                    records[index], l0=l0, explained_variance=explained_variance
                )
        if self.config.force or is_non_special.sum() < _MIN_TOKENS_FOR_VARIANCE:
            return []
        return [
            f"The SAE {sae.name} has an explained variance of {sae.explained_variance:.2f} at "
            f"{sae.hook}, which is worse than the inputs' mean. It may belong to another hook "
            f"or model: check {option('model')} and {option('hook')}."
            for sae in records
            if (sae.explained_variance or 0) < 0
        ]

    def select_worker_gpus(self, total_tokens: int) -> list[int]:
        """Return the indices of the GPUs that should each run a worker; empty for a short run."""
        seconds = estimate_min_seconds(total_tokens, self.info.flops_per_token)
        if seconds < get_device_profile(self._device.type).multi_gpu_min_seconds:
            return []
        is_sharded = len({tensor.device for tensor in self._decoder.parameters()}) > 1
        return [] if is_sharded else find_replica_gpus(self.config.device, self._device)

    def compile_if_worthwhile(self, total_tokens: int) -> None:
        seconds = estimate_min_seconds(total_tokens, self.info.flops_per_token)
        if seconds >= get_device_profile(self._device.type).compile_min_seconds:
            self._runner.compile_blocks()

    def encode(self, batch: Batch, on_progress: Callable[[int], object] = lambda _: None) -> Batch:
        """Return `batch` with its SAEs' activations. `on_progress` receives token counts."""
        identities = [(sae.weights, sae.hook) for sae in self.info.saes]
        hooked_saes = dict(zip(identities, self._hooked_saes, strict=True))
        # SAEs with equal context lengths for these texts share one forward pass.
        groups: dict[tuple[int, ...], dict[str, HookedSae]] = {}
        for sae in batch.saes:
            contexts = tuple(compute_context_lengths(batch, sae).tolist())
            groups.setdefault(contexts, {})[sae.name] = hooked_saes[sae.weights, sae.hook]
        ids, affixes = batch.tokens["token_id"].to_numpy(), self._tokenizer.affixes
        matrices: dict[str, ActivationMatrix] = {}

        def report_progress(token_count: int) -> None:  # each group processes every token
            on_progress(token_count // len(groups))

        for contexts, saes in groups.items():
            windows = split_into_windows(ids, batch.lengths, affixes, np.array(contexts))
            try:
                with use_full_precision(self._device):
                    matrices |= compute_activations(
                        self._runner, saes, windows, len(ids), report_progress
                    )
            except NonFiniteError as error:
                raise batch.build_non_finite_error(*error.args) from None
        return batch.replace_activations(
            {name: matrix.by_token for name, matrix in matrices.items()},
            {name: m.by_feature for name, m in matrices.items() if m.by_feature is not None},
        )
