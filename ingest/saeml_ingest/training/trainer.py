"""The steps of `train`: validate, tokenize, load the model, fit, evaluate and save."""

import os
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from math import ceil
from pathlib import Path

import torch
from sae_lens.saes.sae import SAEMetadata
from transformers import PreTrainedConfig

from saeml_ingest.inputs.read_options import InputSpec, ReadOptions
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_ingest.model import loader
from saeml_ingest.model.devices import load_on_device
from saeml_ingest.model.hooks import check_layer
from saeml_ingest.model.tokenizer import Tokenizer
from saeml_ingest.model.torch_flags import use_full_precision
from saeml_ingest.sae.catalog import RELATIVE_DEPTH
from saeml_ingest.sae.memory import check_device_memory
from saeml_ingest.training import optimization
from saeml_ingest.training.config import TrainingConfig, TrainingSummary
from saeml_ingest.training.corpus import WindowCorpus, iter_sentence_batches, iter_windows
from saeml_ingest.training.hidden_states import HiddenStateExtractor, ShuffledBuffer
from saeml_schema.errors import SaedbError, format_count, option
from saeml_schema.progress import create_progress_bar
from saeml_schema.write.atomic_write import check_outside_stores, fsync_path, write_atomically

_EXPANSION_FACTOR = 4  # the default width, in multiples of the hidden size
_DEFAULT_TOKENS_PER_FEATURE = 128
_MIN_INPUT_TOKENS_PER_FEATURE = 10
_DEFAULT_CONTEXT_LENGTH = 512
_TARGET_STEPS, _MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 1000, 128, 4096
_SAMPLE_TOKENS = 16_384  # of the training data, for normalization, initialization and evaluation
# A long input is read beyond the budget, so that training does not see only its first rows.
_MAX_READ_FACTOR, _MAX_EXTRA_READ_TOKENS = 10, 20_000_000
_BYTES_PER_WEIGHT = 16  # float32: the weight, its gradient and Adam's two moments


@dataclass(frozen=True, kw_only=True)
class _Hyperparameters:
    """The values of a `TrainingConfig`, with the defaults for its model filled in."""

    layer: int
    width: int
    tokens: int
    context: int

    @property
    def hook(self) -> str:
        return f"blocks.{self.layer}.hook_resid_post"


def run_training(
    directory: Path,
    inputs: Iterable[InputSpec],
    options: ReadOptions,
    config: TrainingConfig,
    progress: bool | None,
) -> TrainingSummary:
    start_time = time.perf_counter()
    _check_output_directory(directory)
    if not (sources := list(open_sources(inputs, options))):
        raise SaedbError("Nothing to train on: expected at least one input.")
    device = loader.resolve_device(config.device)
    location = loader.resolve_model_alias(config.model)
    model_config = loader.load_config(location, config.revision)
    text_config = model_config.get_text_config()
    parameters = _resolve_hyperparameters(config, text_config, device)
    tokenizer = Tokenizer(
        config.tokenizer or loader.load_tokenizer(location, config.revision),
        loader.is_causal(text_config),
        config.bos,
        config.chat,
        config.thinking,
    )
    windows = iter_windows(iter_sentence_batches(sources, options), tokenizer, parameters.context)
    budget, min_tokens = parameters.tokens, _MIN_INPUT_TOKENS_PER_FEATURE * parameters.width
    max_tokens = max(min(_MAX_READ_FACTOR * budget, budget + _MAX_EXTRA_READ_TOKENS), min_tokens)
    with tempfile.TemporaryFile() as file:
        corpus = WindowCorpus(file, windows, max_tokens)
        _check_token_count(corpus.token_count, parameters.width, config.k)
        training_indices, held_out_indices = corpus.split_held_out()
        batch_size = min(
            max(budget // _TARGET_STEPS, _MIN_BATCH_SIZE),
            _MAX_BATCH_SIZE,
            int(corpus.token_counts[training_indices].sum()),
        )
        step_count = ceil(budget / batch_size)
        buffer = ShuffledBuffer(
            corpus,
            training_indices,
            hidden_size=text_config.hidden_size,
            batch_size=batch_size,
            step_count=step_count,
            seed=config.seed,
        )
        layer_count = parameters.layer + 1
        model = load_on_device(
            location, model_config, config.device, config.dtype, config.revision, layer_count
        )
        metadata = SAEMetadata(
            model_name=str(Path(location).resolve()) if Path(location).is_dir() else location,
            model_revision=config.revision,
            hook_name=parameters.hook,
            prepend_bos=bool(tokenizer.affixes.prefix_ids),
            context_size=parameters.context,
        )
        held_out_tokens = int(corpus.token_counts[held_out_indices].sum())
        total = held_out_tokens + buffer.model_tokens + step_count * batch_size
        with (
            create_progress_bar(progress, " tokens", total) as bar,
            use_full_precision(device),
            torch.inference_mode(False),  # also enables gradients, if the caller disabled them
        ):
            extractor = HiddenStateExtractor(loader.get_decoder(model), parameters.hook, bar.update)
            batches = buffer.iter_batches(extractor)
            sample = torch.cat(list(islice(batches, ceil(_SAMPLE_TOKENS / batch_size))))
            normalizer = optimization.Normalizer(sample)
            sae = optimization.create_sae(
                normalizer(sample), metadata, width=parameters.width, k=config.k, seed=config.seed
            )
            optimization.fit_sae(
                sae,
                chain(sample.split(batch_size), batches),
                normalizer,
                batch_size=batch_size,
                step_count=step_count,
                on_progress=bar.update,
            )
            held_out_states = extractor.extract(corpus.read_windows(held_out_indices))
            held_out = optimization.evaluate_sae(sae, held_out_states, normalizer)
            training = optimization.evaluate_sae(sae, sample, normalizer)
    # The rename fails if another process has filled `directory` since the check.
    with write_atomically(directory) as temporary_path:
        sae.save_inference_model(temporary_path)
        for path in temporary_path.iterdir():
            fsync_path(path)
    return TrainingSummary(
        directory=directory,
        hook=parameters.hook,
        width=parameters.width,
        k=config.k,
        tokens=step_count * batch_size,
        input_tokens=corpus.token_count,
        held_out_tokens=held_out_tokens,
        explained_variance=held_out.explained_variance,
        training_explained_variance=training.explained_variance,
        dead_features=int((~(held_out.is_active | training.is_active)).sum()),
        seconds=time.perf_counter() - start_time,
    )


def _check_output_directory(directory: Path) -> None:
    """Raise now if saving would fail or replace something. An empty directory may be replaced."""
    check_outside_stores(directory)
    target = directory.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir()) or target == Path.cwd()):
        raise SaedbError(f"{directory} already exists. Choose a new directory for the SAE.")
    ancestor = next(parent for parent in target.parents if parent.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise SaedbError(f"Cannot create {directory}: {ancestor} is not a writable directory.")


def _resolve_hyperparameters(
    config: TrainingConfig, model_config: PreTrainedConfig, device: torch.device
) -> _Hyperparameters:
    layer_count, hidden_size = model_config.num_hidden_layers, model_config.hidden_size
    max_context = getattr(model_config, "max_position_embeddings", None) or 2048
    max_context -= 0 if loader.is_causal(model_config) else 2  # RoBERTa reserves two positions
    width = config.width or _EXPANSION_FACTOR * hidden_size
    parameters = _Hyperparameters(
        layer=round(RELATIVE_DEPTH * layer_count) - 1 if config.layer is None else config.layer,
        width=width,
        tokens=config.tokens or _DEFAULT_TOKENS_PER_FEATURE * width,
        context=config.context or min(_DEFAULT_CONTEXT_LENGTH, max_context),
    )
    check_layer(parameters.hook, layer_count)
    if config.k > width:
        raise SaedbError(f"{option('k')} must be at most the width, {width:,}, not {config.k:,}.")
    if parameters.context > max_context:
        raise SaedbError(
            f"{option('context')} must be at most {max_context:,} for this model, "
            f"not {parameters.context:,}."
        )
    check_device_memory(
        2 * width * hidden_size * _BYTES_PER_WEIGHT,
        device,
        operation=f"Training {width:,} features",
        remedy=f"Pass a smaller {option('width')}.",
    )
    return parameters


def _check_token_count(token_count: int, width: int, k: int) -> None:
    if token_count >= (min_tokens := _MIN_INPUT_TOKENS_PER_FEATURE * width):
        return
    max_width = token_count // _MIN_INPUT_TOKENS_PER_FEATURE
    alternative = f", or pass {option('width', max_width)}" if max_width > k else ""
    raise SaedbError(
        f"The input has {format_count(token_count, 'token')}, but training {width:,} features "
        f"needs at least {min_tokens:,} ({_MIN_INPUT_TOKENS_PER_FEATURE} per feature). "
        f"Add texts{alternative}."
    )
