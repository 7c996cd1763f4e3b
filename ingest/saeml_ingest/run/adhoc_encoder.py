"""Encodes the `text` of a query without adding it to the store.

The text becomes sentence 0 of a temporary store, with a copy of the labels and feature sets.
"""

import shutil
import tempfile
import weakref
from dataclasses import replace
from pathlib import Path

from saeml_ingest.inputs.sentences import build_sentence_tables, parse_sentence
from saeml_ingest.inputs.source_resolver import iter_memory_rows
from saeml_ingest.run.recompute import build_stored_config, load_stored_encoder
from saeml_ingest.sae.location_cache import read_cached_locations
from saeml_schema.errors import SaedbError, format_list, option
from saeml_schema.format.manifest_schema import Sae
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.batch import Batch
from saeml_schema.write.side_tables import is_in
from saeml_schema.write.writer import open_writer


class AdhocEncoder:
    """Keeps stored SAEs and their model loaded between queries."""

    def __init__(self, snapshot: Snapshot, saes: list[Sae]) -> None:
        manifest = snapshot.manifest
        if len({(sae.model, sae.context, sae.lossless) for sae in saes}) > 1:
            names = format_list(sae.name for sae in saes)
            raise SaedbError(
                "The SAEs differ in model, context or precision. "
                f"Choose with {option('sae')}: {names}."
            )
        for sae in saes:
            if not (sae.model_weights and read_cached_locations(sae)[1]):
                raise SaedbError(
                    f"A new text needs the weights of {sae.name}, whose path is unknown on this "
                    "machine. Ingest any text with that SAE once, into any store."
                )
        configs = [build_stored_config(manifest, sae, None, None, None) for sae in saes]
        config = configs[0]
        if len(saes) > 1:
            config = replace(config, saes=[other.saes[0] for other in configs], hook=None)
        self.saes, self._model = saes, manifest.models[saes[0].model]
        sample = ["A few words to try the SAEs on."]
        self._encoder = load_stored_encoder(manifest, saes[0], config, sample)
        self._encoder.info.tokenizer.restore_thinking(self._model.chat_template)
        self._cached_result: tuple[Snapshot, str, Snapshot] | None = None

    def encode_text(self, snapshot: Snapshot, text: str) -> Snapshot:
        """Return a snapshot of the temporary store, which is deleted on garbage collection."""
        if self._cached_result and self._cached_result[:2] == (snapshot, text):
            return self._cached_result[2]
        (row,) = iter_memory_rows([text])
        if (sentence := parse_sentence(row, "text", None, {})) is None or not sentence.text:
            raise SaedbError(f"{option('text')} is empty.")
        texts, spans = build_sentence_tables([sentence], [sentence.digest])
        lengths, tokens = self._encoder.info.tokenizer([sentence])
        batch = self._encoder.encode(Batch(texts, spans, self._model, lengths, tokens, self.saes))
        root = Path(tempfile.mkdtemp(prefix="saedb-text-"))
        with open_writer(root, create=True) as writer:
            writer.append_batch(batch)
            sae_names = [sae.name for sae in self.saes]
            for table_name in ("labels", "feature_sets"):
                rows = read_side_table(snapshot, table_name, sae_names)
                writer.upsert_rows(table_name, rows.filter(is_in(rows["sae"], sae_names)))
        weakref.finalize(text_snapshot := Snapshot(root), shutil.rmtree, root, ignore_errors=True)
        self._cached_result = snapshot, text, text_snapshot
        return text_snapshot
