"""Imports the activation caches of EleutherAI's Delphi."""

import hashlib
import json
import re
import shutil
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np
from scipy.sparse import csr_array

from saeml_ingest.inputs.sentences import Sentence, build_sentence_tables
from saeml_ingest.process import preserve_environment
from saeml_schema.errors import SaedbError, format_error, option, require_extra
from saeml_schema.format.manifest import Manifest, read_manifest
from saeml_schema.format.manifest_schema import Model, Sae
from saeml_schema.format.row_identity import compute_row_digest
from saeml_schema.write.batch import Batch
from saeml_schema.write.commit import STAGING_DIRECTORY
from saeml_schema.write.writer import open_writer

if TYPE_CHECKING:
    from saeml_ingest.model.tokenizer import Tokenizer

_SOURCE_NAME = "delphi"
_BATCH_ACTIVATIONS, _BATCH_TOKENS = 8_000_000, 250_000
_FINGERPRINT_ACTIVATIONS = 64  # per split file
_SPLIT_FILE = re.compile(r"(\d+)_(\d+)\.safetensors")


class _SaeCache:
    """One SAE's cache directory. Each split file has a range of features, sorted by text."""

    def __init__(self, directory: Path, model_name: str | None) -> None:
        from safetensors import SafetensorError, safe_open

        config: dict[str, Any] = {}
        with suppress(OSError, ValueError, TypeError):
            config = dict(json.loads((directory / "config.json").read_bytes()))
        matches = ((_SPLIT_FILE.fullmatch(path.name), path) for path in directory.iterdir())
        splits = sorted((int(match[1]), int(match[2]), path) for match, path in matches if match)
        self.directory, self.width, self._splits = directory, 0, []
        try:
            for first_feature, last_feature, path in splits:
                if first_feature != self.width:
                    expected_name = f"{self.width}_*.safetensors"
                    raise SaedbError(f"Missing split file: expected {expected_name} before {path}.")
                file, self.width = safe_open(path, "np"), last_feature + 1
                tensors = file.get_slice("locations"), file.get_slice("activations")
                self._splits.append((first_feature, *tensors))
            self.tokens = safe_open(splits[0][2], "np").get_slice("tokens")
        except SafetensorError as error:
            raise SaedbError(f"Could not read {directory}: {format_error(error)}") from None
        if (expected := config.get("n_splits", 0)) > len(splits):
            raise SaedbError(f"{directory} has {len(splits)} split files, but n_splits={expected}.")
        self.activation_count = sum(values.get_shape()[0] for _, _, values in self._splits)
        self.model_name = str(model_name or config.get("model_name") or "")
        if not self.model_name:
            hint = f"Pass {option('model')}, for the tokenizer."
            raise SaedbError(f"{directory} has no config.json with a model_name. {hint}")

    def compute_fingerprint(self) -> str:
        """Hash each split's first activations, as a substitute for a hash of the SAE's weights."""
        digest = hashlib.sha256()
        for _, _, values in self._splits:
            if count := values.get_shape()[0]:
                digest.update(values[: min(count, _FINGERPRINT_ACTIVATIONS)].tobytes())
        return digest.hexdigest()[:32]

    def read_matrix(self, start: int, stop: int, text_length: int) -> csr_array:
        """Read the [tokens, width] activations of texts `start:stop`, `text_length` rows each."""
        chunks = [(np.empty(0, np.float32), np.empty(0, np.int64), np.empty(0, np.int64))]
        for first_feature, locations, values in self._splits:
            indices = range(values.get_shape()[0])
            begin, end = (
                bisect_left(indices, bound, key=lambda index: locations[index : index + 1][0, 0])
                for bound in (start, stop)
            )
            if begin < end:
                texts, positions, features = locations[begin:end].astype(np.int64).T
                if texts.min() < start or texts.max() >= stop or positions.max() >= text_length:
                    raise SaedbError(f"{self.directory} has unsorted or out-of-range locations.")
                rows = (texts - start) * text_length + positions
                chunks.append((values[begin:end], rows, features + first_feature))
        data, rows, features = map(np.concatenate, zip(*chunks, strict=True))
        return csr_array((data, (rows, features)), shape=((stop - start) * text_length, self.width))


def import_delphi(root: Path, path: Path, model: str | None) -> None:
    """Import every cache under `path` in one commit. On failure, a new store is removed."""
    require_extra("ingest", "torch", "transformers")
    files = (file for file in path.rglob("*_*.safetensors") if _SPLIT_FILE.fullmatch(file.name))
    caches = [_SaeCache(directory, model) for directory in sorted({file.parent for file in files})]
    if not caches:
        raise SaedbError(f"{path} has no Delphi cache files, such as layers.5/0_4095.safetensors.")
    with preserve_environment():
        model_names = dict.fromkeys(cache.model_name for cache in caches)
        models = {name: _load_tokenizer(name) for name in model_names}
        with (
            _remove_new_store_on_failure(root),
            open_writer(root, create=True) as writer,
            writer.transaction() as transaction,
        ):
            for cache in caches:
                for batch in _iter_batches(cache, *models[cache.model_name], transaction.manifest):
                    transaction.append_batch(batch)


def _load_tokenizer(model_name: str) -> tuple[Model, "Tokenizer"]:
    from saeml_ingest.model import loader
    from saeml_ingest.model.tokenizer import Tokenizer

    location = loader.resolve_model_alias(model_name)
    tokenizer = Tokenizer(loader.load_tokenizer(location), causal=True, bos=False, chat=False)
    model = Model(loader.to_portable_name(location), tokenizer=tokenizer.hash_vocabulary())
    return model, tokenizer


def _iter_batches(
    cache: _SaeCache, model: Model, tokenizer: "Tokenizer", manifest: Manifest
) -> Iterator[Batch]:
    from saeml_ingest.model.hooks import parse_layer_index

    # A cache does not record how its model ran, so it cannot share an ingested model's record.
    if (stored_model := manifest.models.get(model.name)) and stored_model.dtype is not None:
        model = msgspec.structs.replace(model, name=f"{model.name}-{_SOURCE_NAME}")
    hook, fingerprint = cache.directory.name, cache.compute_fingerprint()
    sae = Sae(hook, model.name, parse_layer_index(hook), hook, cache.width, weights=fingerprint)
    if manifest.saes.get(hook, sae) != sae:  # another cache of the same hook point
        sae = msgspec.structs.replace(sae, name=f"{hook}-{fingerprint[:6]}")
    text_count, text_length = cache.tokens.get_shape()
    max_texts = _BATCH_ACTIVATIONS * text_count // max(cache.activation_count, 1)
    batch_size = max(min(max_texts, _BATCH_TOKENS // text_length), 1)
    for start in range(0, text_count, batch_size):
        stop = min(start + batch_size, text_count)
        sentences = [  # Zyyy (no script) is a placeholder until the token IDs are decoded
            Sentence("", None, "Zyyy", _SOURCE_NAME, line, {}, [], "", token_ids=token_ids)
            for line, token_ids in enumerate(cache.tokens[start:stop], start + 1)
        ]
        sentences, (lengths, tokens) = tokenizer.tokenize_sentences(sentences)
        texts, spans = build_sentence_tables(sentences, list(map(_build_key, sentences)))
        activations = {sae.name: cache.read_matrix(start, stop, text_length)}
        yield Batch(texts, spans, model, lengths, tokens, [sae], activations)


def _build_key(sentence: Sentence) -> str:
    """Identify a text by its row number and token IDs, since a cache has no text identifiers."""
    columns = {"row": sentence.line, "ids": np.asarray(sentence.token_ids).tolist()}
    return f"{compute_row_digest(_SOURCE_NAME, sentence.text, columns, [])}-1"


@contextmanager
def _remove_new_store_on_failure(root: Path) -> Iterator[None]:
    had_directory, was_empty = root.exists(), not (root.exists() and any(root.glob("*")))
    try:
        yield
    except BaseException:
        with suppress(SaedbError, OSError):
            is_in_use = any((root / STAGING_DIRECTORY).glob("writer-*"))
            if was_empty and not is_in_use and not read_manifest(root).next_sentence:
                shutil.rmtree(root)
                if had_directory:
                    root.mkdir()
        raise
