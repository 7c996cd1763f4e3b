"""`import_labels`: imports feature labels from a table or a Neuronpedia export.

Importing a file replaces all the labels stored under its source name. Rows from a Neuronpedia
export or a Python list, and rows with a `source` column, are upserted by source and feature.
"""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from saeml_ingest.inputs.read_options import InputSpec, ReadOptions, select_column
from saeml_ingest.inputs.rows import Row, find_column
from saeml_ingest.inputs.sentences import to_python_value, validate_utf8
from saeml_ingest.inputs.source_resolver import IN_MEMORY_SOURCE_NAME, open_sources
from saeml_ingest.inputs.type_inference import is_missing_value
from saeml_ingest.inputs.type_registry import TypeRegistry
from saeml_ingest.sources.source_names import hash_source_path
from saeml_query.arguments import resolve_saes
from saeml_schema.errors import SaedbError, format_count, format_list, option, warn
from saeml_schema.format.column_values import to_text
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.format.table_schemas import get_side_table_schema
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.write.removal import is_in
from saeml_schema.write.writer import open_writer

_FEATURE_COLUMNS = ("feature", "feature_id", "latent", "index")  # "index" last: may be a row number
_LABEL_COLUMNS = ("label", "description", "explanation")
_LABEL_KEY_COLUMNS = ["source", "sae", "feature", "label"]

Labels = list[dict[str, Any]]
PathHashes = dict[str, str]  # by source name, for the sources that the input replaces entirely


def import_labels(
    root: Path,
    path: InputSpec,
    sae: str | None,
    layer: int | None,
    source: str | None,
    options: ReadOptions,
) -> int:
    has_sae_filter = sae is not None or layer is not None
    with open_writer(root) as writer:
        saes = resolve_saes(writer.initial_snapshot.manifest, sae, layer)
        labels, path_hashes = _read_labels(path, saes, has_sae_filter, source, options)
        sae_names, labeled_saes = [entry.name for entry in saes], {label["sae"] for label in labels}
        cleared_saes: set[str] = set()  # SAEs that lose their labels and get no new ones

        def drop_previous_labels(table: pa.Table) -> pa.Table:
            mask = pc.and_(is_in(table["source"], path_hashes), is_in(table["sae"], sae_names))
            if source is None:
                imported_files = read_side_table(transaction.base, "label_sheets")
                _check_same_files(table.filter(mask), labels, path_hashes, imported_files)
            cleared_saes.update(set(table["sae"].filter(mask).unique().to_pylist()) - labeled_saes)
            return table.filter(pc.invert(mask))

        with writer.transaction() as transaction:
            resolve_saes(transaction.manifest, sorted(labeled_saes))  # raises for a removed SAE
            if path_hashes:
                transaction.update_rows("labels", drop_previous_labels, sae_names)
                rows = pa.table({"source": [*path_hashes], "path": [*path_hashes.values()]})
                transaction.upsert_rows("label_sheets", rows)
            rows = pa.Table.from_pylist(labels, get_side_table_schema("labels"))
            transaction.upsert_rows("labels", rows)
    if cleared_saes:
        warn(
            f"{format_list(sorted(path_hashes))} no longer has labels for "
            f"{format_list(sorted(cleared_saes))}, so its previous labels for those SAEs were "
            f"removed. To keep both, import each file with a different {option('source')}."
        )
    return len(labels)


def _check_same_files(
    old_labels: pa.Table, labels: Labels, path_hashes: PathHashes, imported_files: pa.Table
) -> None:
    """Raise if a file would erase the labels of an unrelated file that has the same name.

    A file counts as a new version if its path is unchanged, or it keeps most of `old_labels`.
    """
    new_keys = {tuple(label[column] for column in _LABEL_KEY_COLUMNS) for label in labels}
    for name in old_labels["source"].unique().to_pylist():
        stored_hashes = imported_files.filter(pc.field("source") == name)["path"].to_pylist()
        rows = old_labels.filter(pc.field("source") == name).select(_LABEL_KEY_COLUMNS).to_pylist()
        keeps_majority = sum(tuple(row.values()) in new_keys for row in rows) > len(rows) / 2
        if stored_hashes and path_hashes[name] not in stored_hashes and not keeps_majority:
            raise SaedbError(
                f"The store has {format_count(len(rows), 'label')} of a file named {name} from "
                f"another directory. Pass {option('source', name)} to replace them, or another "
                "source name to keep both."
            )


def _read_labels(
    path: InputSpec, saes: list[Sae], has_sae_filter: bool, source: str | None, options: ReadOptions
) -> tuple[Labels, PathHashes]:
    labels: dict[tuple[Any, ...], dict[str, Any]] = {}
    path_hashes: PathHashes = {}
    skipped_locations, invalid_scores = [], []
    exports: defaultdict[str, set[str]] = defaultdict(set)  # Neuronpedia sources, by SAE name
    for file_name, path_hash, row in _iter_rows(path, options):
        if (label := _parse_label(row, options)) is None:
            continue
        if (sae := _find_sae(row, saes, has_sae_filter)) is None:
            skipped_locations.append(row.location)
            continue
        is_neuronpedia = bool(row.get("modelId"))
        if is_neuronpedia:
            exports[sae.name].add(_get_neuronpedia_id(row))
            if len(exports[sae.name]) > 1:  # the import is refused, once all sources are listed
                continue
        row_source = (
            "neuronpedia" if is_neuronpedia else to_text(to_python_value(row.get("source")))
        )
        source_name = source or row_source or file_name or IN_MEMORY_SOURCE_NAME
        if file_name and not is_neuronpedia and (source or not row_source):
            path_hashes[source_name] = path_hash
        values = {"sae": sae.name, "feature": _parse_feature(row, sae), "label": label}
        values["source"] = validate_utf8(row, source_name)
        labels[tuple(values.values())] = values | {"score": (score := _parse_score(row))}
        raw_score = to_text(to_python_value(row.get("score"))) or ""
        if score is None and not is_missing_value(raw_score):
            invalid_scores.append(f"{raw_score!r:.40} in {row.location}")
    for sae_name, export_ids in exports.items():
        if len(export_ids) > 1:
            raise SaedbError(
                f"The export has labels of several SAEs: {format_list(sorted(export_ids))}. "
                f"{sae_name} has no Neuronpedia ID to choose by, so pass only the directory or "
                "the files of its source."
            )
    if invalid_scores:
        subject = format_count(len(invalid_scores), "non-numeric score")
        warn(f"Ignored {subject}, such as {invalid_scores[0]}.")
    if skipped_locations:
        subject = format_count(len(skipped_locations), "label is", "labels are")
        message = f"{subject} for other SAEs than {format_list(sae.name for sae in saes)}"
        if not labels:
            raise SaedbError(f"{message}, starting at {skipped_locations[0]}.")
        warn(f"{message}, and will be skipped.")
    if not labels:
        input_name = path if isinstance(path, str | os.PathLike) else "The input"
        raise SaedbError(f"{input_name} contains no labels.")
    return list(labels.values()), path_hashes


def _iter_rows(path: InputSpec, options: ReadOptions) -> Iterator[tuple[str | None, str, Row]]:
    """Yield the file name (None for in-memory input), the path hash and each row."""
    inputs: Sequence[InputSpec] = [path]
    if isinstance(path, str | os.PathLike) and (directory := Path(path).expanduser()).is_dir():
        # A Neuronpedia export also contains activations, features and model metadata.
        inputs = sorted(filter(Path.is_dir, directory.rglob("explanations"))) or inputs
    registry = TypeRegistry({"score": "float"} | dict.fromkeys(_FEATURE_COLUMNS, "integer"))
    registry.infers_types, registry.tolerant_columns = False, set(registry.requested)
    expected_columns = _FEATURE_COLUMNS + _LABEL_COLUMNS
    options = replace(options, expected_columns=expected_columns, registry=registry)
    for source in open_sources(inputs, options):
        name = None if source.name == IN_MEMORY_SOURCE_NAME and not source.path else source.name
        path_hash = hash_source_path(source)
        yield from ((name, path_hash, row) for row in source.iter_rows())


def _parse_label(row: Row, options: ReadOptions) -> str | None:
    """Return the label, which is in the column `options.text_column` if that is set."""
    if row.is_empty:
        return None
    column = find_column(row.values, *_LABEL_COLUMNS)
    if options.text_column:
        column = select_column(list(row.values), str(options.text_column))
    if column is None or not find_column(row.values, *_FEATURE_COLUMNS):
        expected = f"columns feature and {options.text_column or 'label'}"
        hint = "" if column else f" Choose the labels with {option('label_column')}."
        raise row.build_error(f"expected {expected}, got {format_list(row.values)}.{hint}")
    label = to_text(validate_utf8(row, to_python_value(row.values[column])))
    return (label or "").strip() or None


def _parse_score(row: Row) -> float | None:
    score = to_python_value(row.get("score"))
    return float(score) if isinstance(score, float | Decimal) and math.isfinite(score) else None


def _get_neuronpedia_id(row: Row) -> str:
    return f"{row.get('modelId')}/{row.get('layer')}"


def _parse_feature(row: Row, sae: Sae) -> int:
    text = (to_text(row.get(*_FEATURE_COLUMNS)) or "").strip().removesuffix(".0")
    # The length check precedes `int`, which raises ValueError on thousands of digits.
    if not (text.isascii() and text.isdigit() and len(text) < 10 and int(text) < sae.width):
        raise row.build_error(f"{text!r} is not a feature of {sae.name} (0 to {sae.width - 1}).")
    return int(text)


def _find_sae(row: Row, saes: list[Sae], has_sae_filter: bool) -> Sae | None:
    """Return the SAE that `row` describes, or None if it is not one of `saes`."""
    if row.get("modelId"):
        matches = [sae for sae in saes if sae.neuronpedia_id == _get_neuronpedia_id(row)]
        # A local SAE has no Neuronpedia ID, so it matches only if the user selected it.
        saes = matches or [sae for sae in saes if has_sae_filter and not sae.neuronpedia_id]
    elif (name := row.get("sae")) is not None:
        saes = [sae for sae in saes if sae.name == to_text(name)]
    elif (layer := row.get("layer")) is not None:
        saes = [sae for sae in saes if str(sae.layer) == str(layer).removesuffix(".0")]
    if len(saes) > 1:
        names = format_list(sae.name for sae in saes)
        raise row.build_error(f"the SAE is ambiguous. Set {option('sae')} to one of: {names}.")
    return saes[0] if saes else None
