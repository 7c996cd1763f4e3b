"""Writes a pack: one zip file with the primary (non-derived) files of a store or of a subset."""

import zipfile
from collections.abc import Callable, Collection
from pathlib import Path
from shutil import copyfileobj
from tempfile import TemporaryDirectory

import msgspec
import numpy as np
import pyarrow.compute as pc

from saeml_schema.format import id_ranges
from saeml_schema.format.lineage import MODEL_LABEL_PREFIX, Lineage
from saeml_schema.format.manifest import MANIFEST_FILENAME, Manifest
from saeml_schema.format.manifest_schema import ManifestRoot
from saeml_schema.maintain.publish import open_staged_snapshot, stage_published_store
from saeml_schema.maintain.side_tables import filter_side_tables
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.atomic_write import write_atomically
from saeml_schema.write.copy_on_write import rewrite_parts
from saeml_schema.write.erasure_cascade import SideTableEditor, find_text_digests
from saeml_schema.write.history import find_ancestor
from saeml_schema.write.side_tables import write_side_table

COPY_CHUNK_BYTES = 4 * 2**20


def build_primary_manifest(manifest: Manifest, sae_names: Collection[str]) -> Manifest:
    """Return an unwritten manifest of `sae_names` and the primary files that they need."""
    saes = {name: sae for name, sae in manifest.saes.items() if name in sae_names}
    models = {sae.model: manifest.models[sae.model] for sae in saes.values()}
    root = ManifestRoot(format=manifest.format, commit=manifest.commit, models=models, saes=saes)
    root.next_sentence, root.is_purged = manifest.next_sentence, manifest.is_purged
    root.last_deletion = manifest.last_deletion
    for name in manifest.tables:
        if files := manifest.get_table_files(name, sae_names):
            root.tables[name] = files
    subset = Manifest(root)
    token_parts = (part for model in models for part in manifest.get_token_parts(model))
    subset.add_parts(*manifest.texts, *token_parts)
    shards = (shard for name in saes for shard in manifest.get_shards(name))
    subset.add_parts(*(msgspec.structs.replace(shard, index=None, stats=None) for shard in shards))
    return subset


def is_pack_of_store(path: Path, snapshot: Snapshot) -> bool:
    """Return whether the pack `path` was written from `snapshot` or an earlier state of it."""
    with zipfile.ZipFile(path) as archive:
        checksum, paths = archive.comment.decode("latin-1"), set(archive.namelist())
    root, manifest = Path(snapshot.root), snapshot.manifest
    if find_ancestor(root, manifest, checksum) is not None:
        return True
    # Release 0.2.0 records no checksum, and a remote store has no commit log.
    return any(file.path in paths for file in manifest.list_primary_files())


def is_pack(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return MANIFEST_FILENAME in archive.namelist()


def write_pack(
    snapshot: Snapshot,
    path: Path,
    sae_names: Collection[str],
    sorted_ids: np.ndarray,
    render_readme: Callable[[Manifest], str],
    *,
    dropped_columns: Collection[str] = (),
    keeps_model_labels: bool = False,
) -> int:
    """Pack the sentences `sorted_ids` of `sae_names`. `render_readme` gets the pack's manifest.

    Return the number of models' labels that were omitted because the pack lacks some sentences.
    """
    with (
        write_atomically(path) as output,
        # The system's temporary directory may be too small, so use it only for a pipe or a device.
        TemporaryDirectory(prefix=".saedb-", dir=None if output == path else output.parent) as temp,
        zipfile.ZipFile(output, "w") as archive,
    ):
        directory, manifest = Path(temp), build_primary_manifest(snapshot.manifest, sae_names)
        archive.comment, omitted_count = snapshot.manifest.checksum.encode(), 0
        if len(sorted_ids) < manifest.texts.n_sentences:
            _filter_sentences(directory, snapshot, manifest, sorted_ids)
            omitted_count = _filter_side_rows(directory, snapshot, manifest, keeps_model_labels)
        manifest, manifest_bytes = stage_published_store(
            snapshot, directory, dropped_columns, manifest, keeps_model_labels=keeps_model_labels
        )
        archive.writestr(_create_entry("README.md"), render_readme(manifest), zipfile.ZIP_DEFLATED)
        archive.writestr(_create_entry(MANIFEST_FILENAME), manifest_bytes, zipfile.ZIP_DEFLATED)
        for file in manifest.list_primary_files():
            with archive.open(_create_entry(file.path, file.size), "w") as member:
                if (directory / file.path).exists():
                    with (directory / file.path).open("rb") as rewritten_file:
                        copyfileobj(rewritten_file, member, COPY_CHUNK_BYTES)
                else:
                    for start in range(0, file.size, COPY_CHUNK_BYTES):
                        stop = min(start + COPY_CHUNK_BYTES, file.size)
                        member.write(snapshot.storage.read(file, start, stop))
    return omitted_count


def _create_entry(filename: str, size: int = 0) -> zipfile.ZipInfo:
    """Return an uncompressed zip entry with a fixed timestamp and file mode."""
    entry = zipfile.ZipInfo(filename)
    entry.file_size, entry.external_attr = size, 0o644 << 16
    return entry


def _filter_sentences(
    directory: Path, snapshot: Snapshot, manifest: Manifest, sorted_ids: np.ndarray
) -> None:
    """Rewrite the files of `manifest` that would leak sentences outside `sorted_ids`."""
    for tree in manifest.list_trees():
        old_parts, new_parts = [], []
        for part in tree:
            ids = id_ranges.filter_ids_in_part(part, sorted_ids)
            if len(ids) < id_ranges.count_sentences([part]):
                old_parts.append(part)
                if len(ids):
                    new_part = rewrite_parts(directory, snapshot, [part], ids, build_index=False)
                    new_parts.append(new_part)
        manifest.update_parts(new_parts, old_parts)


def _filter_side_rows(
    directory: Path, snapshot: Snapshot, manifest: Manifest, keeps_model_labels: bool
) -> int:
    """Omit what may quote a text outside `manifest`. Return the number of omitted labels.

    This is stricter than a deletion, which must destroy no more than it has to.
    """
    staged = open_staged_snapshot(snapshot, manifest, directory)
    filter_side_tables(directory, staged, manifest)
    editor = SideTableEditor(directory, staged)
    digests = editor.collect_values(Lineage.TEXT_DIGEST)
    editor.keep_rows(Lineage.TEXT_DIGEST, find_text_digests(staged, None, digests))
    for lineage in (Lineage.QUERY, Lineage.EVIDENCE):
        editor.clear_values(lineage, editor.collect_values(lineage))
    labels = read_side_table(staged, "labels")
    is_from_model = pc.or_(
        pc.starts_with(labels["source"], MODEL_LABEL_PREFIX).fill_null(False),
        labels["score"].is_valid(),
    )
    if keeps_model_labels or not (omitted_count := int(pc.sum(is_from_model).as_py() or 0)):
        return 0
    kept_labels = labels.filter(pc.invert(is_from_model))
    write_side_table(directory, manifest, "labels", kept_labels, manifest.tables["labels"])
    return omitted_count
