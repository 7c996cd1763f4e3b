"""The steps of an ingest: validate the inputs, load the model, lock, encode and commit."""

import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from saeml_ingest.inputs.files import describe_earlier_reading
from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_ingest.inputs.type_registry import TypeRegistry
from saeml_ingest.process import preserve_environment
from saeml_ingest.run.chunking import reconcile_whole_context
from saeml_ingest.run.config import CalibrationSample, EncoderConfig, EncoderInfo, IngestSummary
from saeml_ingest.run.default_sae import select_default_sae
from saeml_ingest.run.driver import encode_and_commit
from saeml_ingest.run.executor import Executor, LocalExecutor
from saeml_ingest.run.input_types import apply_stored_types, convert_constants, read_fixed_types
from saeml_ingest.run.read_ahead import InputReader, ReadAheadBuffer, TokenLimit
from saeml_ingest.run.write_modes import AppendMode, ReplaceMode
from saeml_ingest.sae.location_cache import write_cached_locations
from saeml_ingest.sources.source_diff import build_ambiguous_source_error, check_source_unchanged
from saeml_ingest.sources.source_lock import lock_sources
from saeml_ingest.sources.source_names import assign_source_names
from saeml_ingest.sources.source_state import StoredSources, normalize_settings, read_path_hashes
from saeml_schema.database import connect
from saeml_schema.errors import SaedbError, cli_or_python, option, require_extra, warn
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.manifest import MANIFEST_FILENAME, Manifest
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.provenance import check_provenance
from saeml_schema.read.snapshot import Snapshot, retry_on_stale_snapshot
from saeml_schema.write.writer import check_can_create, open_writer


@dataclass(frozen=True)
class IngestRequest:
    """The parameters of `saeml.ingest` that describe the input."""

    inputs: Iterable[Any]
    read_options: ReadOptions
    constant_columns: Mapping[str, Any]
    source: str | None
    replace: bool
    skip_removed: bool
    max_tokens: int | None

    def validate(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise SaedbError(f"{option('max_tokens')} must be at least 1, not {self.max_tokens}.")
        if self.replace and self.skip_removed:
            raise SaedbError(
                f"{option('replace', True)} stores every row of the input, so it conflicts with "
                f"{option('skip_removed', True)}."
            )


def run_ingest(
    root: Path,
    request: IngestRequest,
    config: EncoderConfig,
    workers: int | None,
    scheduler: str | None,
    progress: bool | None,
) -> IngestSummary:
    require_extra("ingest", "torch", "transformers", "sae_lens")
    check_can_create(root)
    request.validate()
    with preserve_environment(), ExitStack() as cleanup:
        # 1. Read ahead and validate the inputs, before the slow model load.
        registry = TypeRegistry(request.read_options.column_types)
        options = replace(request.read_options, registry=registry)
        sources = list(open_sources(request.inputs, options))
        snapshot = Snapshot(root, None if (root / MANIFEST_FILENAME).exists() else Manifest())
        path_hashes = retry_on_stale_snapshot(snapshot, read_path_hashes)
        sources = [source.use_stored_alias(path_hashes) for source in sources]
        inputs = assign_source_names(sources, request.source, path_hashes)
        replaced_names = [name for name, _ in inputs if request.replace and name in path_hashes]
        stored_types = retry_on_stale_snapshot(
            snapshot, lambda current: read_fixed_types(current, replaced_names)
        )
        apply_stored_types(registry, stored_types)
        constants = convert_constants(request.constant_columns, options)
        buffer = registry.read_consistently(
            lambda: ReadAheadBuffer(inputs, options.text_column, constants, options.turns),
            all(source.is_repeatable for source in sources),
        )
        database = cleanup.enter_context(connect("512MB"))
        settings = normalize_settings(constants)
        first_rows = {reader.input.name: reader.iter_buffered for reader in buffer.readers}
        stored = retry_on_stale_snapshot(
            snapshot, lambda current: StoredSources(database, current, inputs, settings, first_rows)
        )
        for reader in buffer.readers:
            _check_source(reader, stored, request)

        # 2. Load the model and the SAEs.
        if _should_enable_chat(buffer, snapshot.manifest):
            config = replace(config, chat=True)
        if not config.saes:
            default_sae = select_default_sae(config, request.inputs, request.read_options)
            config = replace(config, saes=[default_sae])
        executor = create_executor(config, buffer.sample, cleanup, workers, scheduler)
        info = _reconcile_saes(executor.info, snapshot)

        # 3. Lock the sources against concurrent ingests.
        writer = cleanup.enter_context(open_writer(root, create=True))
        with writer.commit_lock:  # no commit may occur between locking and reloading
            lock_sources(writer, inputs, settings, request.replace)
            if (latest := writer.get_latest_snapshot()).manifest.commit != stored.commit:
                stored = stored.reload(latest)

        # 4. Encode and commit.
        source_names = list(dict.fromkeys(source.name for source in inputs))
        summary = IngestSummary(saes=info.saes, sources=source_names)
        is_replacing = request.replace and any(map(stored.contains, source_names))
        limit = TokenLimit(request.max_tokens, info.tokenizer)
        mode = (
            ReplaceMode(writer, buffer, stored, info, limit)
            if is_replacing
            else AppendMode(writer, buffer, stored, info, limit, request.skip_removed)
        )
        for message in info.warnings:
            warn(message)
        start_time, rows = time.perf_counter(), mode.iter_row_batches()
        characters = buffer.estimate_character_count(request.max_tokens)
        deferred_appends = encode_and_commit(
            writer, rows, executor, info, summary, progress, buffer.sample, characters, is_replacing
        )
        mode.finish(deferred_appends, summary)
        summary.seconds = time.perf_counter() - start_time
        summary.column_types = dict(get_user_column_types(writer.get_latest_snapshot().manifest))
    registry.emit_warnings()  # for the rows beyond the read-ahead buffer
    summary.empty_rows = sum(reader.empty_row_count for reader in buffer.readers)
    summary.reached_max_tokens = limit.is_reached
    return summary


def _check_source(reader: InputReader, stored: StoredSources, request: IngestRequest) -> None:
    """Raise if the input conflicts with the stored source of the same name."""
    name = reader.input.name
    if request.replace and not reader.input.is_named:
        raise SaedbError(
            f"A list or data frame has no name, so {option('replace', True)} cannot identify the "
            f"stored rows to replace. Give it a name with {option('source')}."
        )
    if request.replace and request.source is None:
        _check_same_path(name, stored)
    if request.replace and (conflicts := stored.find_conflicting_records(name)):
        raise build_ambiguous_source_error(name, conflicts)
    if not request.replace and reader.input.is_named and stored.contains(name):
        # Encoding compares every row again, and this pass only reports a change sooner. So it does
        # not reread a large file whose size and modification time are unchanged.
        signatures = {record.file_signature or "" for record in stored.get_stored_records(name)}
        sentences, is_complete = reader.peek_sentences(reader.file_signature not in signatures)
        try:
            check_source_unchanged(name, sentences, stored, request.skip_removed, is_complete)
        except SaedbError as error:
            path = reader.input.source.path
            if not (path and path.is_file()):
                raise
            hint = describe_earlier_reading(path, request.read_options)
            raise error.add_hint(hint) from None


def _check_same_path(name: str, stored: StoredSources) -> None:
    """Raise if the stored source `name` was read from another directory than this input."""
    stored_hashes = {record.path_hash for record in stored.get_stored_records(name)} - {""}
    if stored_hashes and stored.build_record(name).path_hash not in stored_hashes:
        raise SaedbError(
            f"The stored source {name} came from another directory, and replacing it removes the "
            "rows that this file lacks, with their annotations. If this file is its new version, "
            f"ingest it alone with {option('source', name)} {option('replace', True)}. "
            f"To keep both, give it another name with {option('source', 'NAME')}."
        )


def _should_enable_chat(buffer: ReadAheadBuffer, manifest: Manifest) -> bool:
    """Return whether every input starts with a conversation, and the store allows a template.

    Recording the template lets a later ingest with `chat=True` add to the same store.
    """
    first_rows = filter(None, (next(reader.iter_buffered(), None) for reader in buffer.readers))
    allows_chat = not manifest.models or any(m.chat_template for m in manifest.models.values())
    return allows_chat and all(row.conversation is not None for row in first_rows)


def _reconcile_saes(info: EncoderInfo, snapshot: Snapshot) -> EncoderInfo:
    """Return `info` with each stored SAE's name and `whole_context`, after checking provenance."""

    def get_identity(sae: Sae) -> tuple[object, ...]:
        return sae.weights, sae.hook, sae.model, sae.model_weights

    stored_saes = snapshot.manifest.saes
    stored_names = {get_identity(sae): sae.name for sae in reversed(stored_saes.values())}
    saes: dict[str, Sae] = {}
    for sae, has_explicit_name, locations in zip(
        info.saes, info.has_explicit_name, info.locations, strict=True
    ):
        if not has_explicit_name and sae.name not in stored_saes:
            sae = msgspec.structs.replace(sae, name=stored_names.get(get_identity(sae), sae.name))
        if get_identity(saes.setdefault(sae.name, sae)) != get_identity(sae):
            syntax = cli_or_python("--sae NAME=SAE", "sae={name: sae}")
            raise SaedbError(f"Two different SAEs are named {sae.name}. Name them: {syntax}.")
        write_cached_locations(sae, *locations)
    check_provenance(snapshot.manifest, info.model, list(saes.values()))
    reconciled = retry_on_stale_snapshot(
        snapshot, lambda current: [reconcile_whole_context(current, sae) for sae in saes.values()]
    )
    return replace(info, saes=reconciled)


def create_executor(
    config: EncoderConfig,
    sample: CalibrationSample,
    cleanup: ExitStack,
    workers: int | None,
    scheduler: str | None,
) -> Executor:
    """Load the model and the SAEs, in this process or on Dask, and calibrate them on `sample`."""
    if workers is None and scheduler is None:
        return LocalExecutor(config, sample, cleanup)
    if workers is not None and scheduler:
        raise SaedbError(f"{option('workers')} cannot be combined with {option('scheduler')}.")
    if workers is not None and workers < 1:
        raise SaedbError(f"{option('workers')} must be at least 1, not {workers}.")
    require_extra("cluster", "distributed")
    from saeml_ingest.run.dask_executor import DaskExecutor

    return DaskExecutor(config, sample, cleanup, workers, scheduler)
