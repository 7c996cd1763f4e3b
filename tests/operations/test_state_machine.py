"""Stateful test: random command sequences, with simulated crashes, against a reference model.

Every value that a user enters has a marker. After each command, no file of the store, its pack, its
mirror or a reader's cache may have a marker that the model has lost, or a hash that confirms one.

Size limits are lowered, so that a few dozen sentences produce multi-level manifest trees, tiered
compaction and summaries. `pytest -m exhaustive` runs more histories.
"""

import copy
import itertools
import random
import shutil
import zlib
from collections import Counter
from contextlib import suppress

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import saeml
from file_server import serve_directory
from leak_detection import find_leaks, hash_filename, hash_row_subsets, hash_settings, hash_text
from saeml_schema.format import csr_block, manifest_tree
from saeml_schema.format.lineage import SIDE_TABLE_LINEAGE, build_evidence, compute_text_digest
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.read.summary_reader import read_top_examples
from saeml_schema.write import commit, index_builder, summary_builder, tiered_compaction
from saeml_schema.write.writer import Writer, open_writer
from store_model import MODEL_SOURCE, RejectedError, Row, StoreModel

pytestmark = pytest.mark.filterwarnings("ignore::saeml.SaedbWarning")

MARKER_PREFIX = "zq"
TEXTS = ["The zqriver rose.", "zqwolves come down", "добар zqdan свима", "A b zqc d", "Yes."]
TEXTS += ["No zqrain", "zqsnow fell", "Some zqhail", "Yes."]
COLUMNS = ["text", "source", "line", "item", "patient", "topic"]
EXAMPLE_COUNT = 3
LIMIT_OVERRIDES = [
    (manifest_tree, "FAN_OUT", 2),
    (tiered_compaction, "FAN_IN", 3),
    (tiered_compaction, "TARGET_TEXT_BYTES", 12_000),
    (tiered_compaction, "TARGET_TOKENS", 60),
    (csr_block, "TARGET_SHARD_ACTIVATIONS", 1_200),
    (csr_block, "CHUNK_ACTIVATIONS", 200),
    (index_builder, "RANGE_ACTIVATIONS", 100),
    (index_builder, "MAX_TRANSPOSE_ACTIVATIONS", 50),
    (summary_builder, "MIN_SUMMARY_ACTIVATIONS", 30),
    (summary_builder, "MAX_PENDING_SHARDS", 2),
    (summary_builder, "MIN_ACTIVATIONS_PER_CONTEXT", 3),
    (summary_builder, "EXAMPLES_PER_FEATURE", EXAMPLE_COUNT),
]
APPENDED_SAES, INGESTED_SAES = ["a", "b"], ["i", "j"]
COMMANDS = [
    *("append", "ingest", "replace", "ingest_visit", "resume_visit", "annotate", "annotate"),
    *("set_label", "import_sheet", "explain", "save_set", "remove_sentences", "remove_sae"),
    *("remove_column", "remove_segment", "remove_labels", "remove_set", "compact", "merge"),
    *("pack", "pull", "push"),
]
MERGE_COMMANDS = [*("append", "merge") * 4, "annotate", "remove_sentences", "remove_column"]
MERGE_COMMANDS += ["replace", "pack", "pull"]


def generate_activations(text, sae):
    random = np.random.default_rng(zlib.crc32(f"{text} {sae}".encode()))
    return random.choice([0, 0, -1, 0.5, 2, 7], (len(text.split()), 5)).astype(np.float32)


def list_secrets(model):
    """Return the markers in `model`, and every hash that a store may compute from its data."""
    secrets = {name for name, _ in model.sets}
    for (_, _, source), label in model.labels.items():
        if source != MODEL_SOURCE:
            secrets |= {label, source, hash_filename(source)}
    for sentence in model.sentences.values():
        source, text = sentence.source, sentence.text
        cells = {name: getattr(sentence, name) for name in ("item", "patient", "topic")}
        spans = [[sentence.segment, 0, len(text)]] if sentence.segment else []
        secrets |= {*text.split(), source, sentence.segment, *cells.values()}
        secrets |= {hash_text(text), hash_filename(source), hash_settings(patient=sentence.patient)}
        secrets |= hash_row_subsets(source, text, cells, spans)
    return {text for text in secrets if text and (text.startswith(MARKER_PREFIX) or len(text) > 7)}


class StoreStateMachine:
    """Two stores. Commands modify the first, and `merge` sometimes swaps them."""

    def __init__(self, directory, seed, sae_paths, expected_values, server):
        self.directory, self.random, self.server = directory, random.Random(seed), server
        self.sae_paths, self.expected_values = sae_paths, expected_values
        self.root, self.other_root = (saeml.create(directory / name).path for name in "xy")
        self.model, self.other_model, self.packed_model = StoreModel(), StoreModel(), None
        self.files, self.mirrors, self.secrets = {}, {}, set()
        self.event_counts, self.counter, self.crash_probability = Counter(), itertools.count(), 0

    def run(self, round_count, commands):
        for _ in range(3):
            self.append("a")
        self.ingest()
        self.ingest_visit()
        self.copy_to_other_store()
        self.pack(1)
        self.push()
        self.crash_probability = 0.4
        for _ in range(round_count):
            for name in self.random.sample(commands, len(commands)):
                print(name)
                getattr(self, name)()
                saeml.create(self.root)  # the next writer cleans up after a crash
                self.check_no_leaks(self.root, self.model)
                assert self.read_actual_state(self.root) == self.build_expected_state(self.model)
            self.push()
            self.check_derived_files()

    def create_marker(self, noun):
        return f"{MARKER_PREFIX}{noun}{next(self.counter)}x"

    def choose(self, values):
        """Return a random non-null element of `values`, or None if it has none."""
        return self.random.choice(sorted({value for value in values if value}) or [None])

    def choose_stored(self, name):
        return self.choose(getattr(row, name) for row in self.model.sentences.values())

    def generate_rows(self, has_spans=False):
        """Return new rows, and copies of ingested ones, so that stores have repeated rows."""
        rows, sentences = [], [*self.model.sentences.values(), *self.other_model.sentences.values()]
        for _ in range(self.random.randint(2, 4)):
            item, segment = self.create_marker("item"), self.create_marker("span")
            row = Row(self.random.choice(TEXTS), item, self.random.choice([segment, None]))
            if sentences and self.random.random() < 0.4:
                row = self.random.choice(sentences).row
            rows.append(Row(row.text, row.item, row.segment if has_spans else None))
        return rows

    def run_command(self, name, command, update_model):
        """Run a command on the store and on the model. A crashed command must be atomic."""
        next_model = copy.deepcopy(self.model)
        try:
            update_model(next_model)
        except RejectedError:
            with pytest.raises(saeml.SaedbError) as error:
                command(saeml.open(self.root))
            assert not isinstance(error.value, saeml.DamagedStoreError)
            self.event_counts["rejected"] += 1
            return
        self.event_counts[name] += 1
        self.secrets |= list_secrets(next_model)
        is_crashing = self.random.random() < self.crash_probability
        if self.run_with_crash(command, self.random.randint(0, 30) if is_crashing else None):
            self.event_counts["crashed"] += 1
            saeml.open(self.root).verify()
            if (state := self.read_actual_state(self.root)) != self.build_expected_state(
                next_model
            ):
                assert state == self.build_expected_state(self.model)
                command(saeml.open(self.root))
            elif name != "append" and not name.startswith("remove"):  # the state may be unchanged
                command(saeml.open(self.root))
        self.model = next_model

    def run_with_crash(self, command, crash_at):
        """Run `command`, then restore the store as of its fsync or deletion number `crash_at`."""
        steps, crash_image = itertools.count(), self.directory / "crash_image"

        def wrap_with_crash(function):
            def call(*arguments):
                if next(steps) == crash_at:
                    with suppress(shutil.Error):  # another thread may be moving a staged file
                        shutil.copytree(self.root, crash_image)
                function(*arguments)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("fsync_path", "delete_files"):
                patch.setattr(commit, name, wrap_with_crash(getattr(commit, name)))
            command(saeml.open(self.root))
        if has_crashed := crash_image.exists():
            shutil.rmtree(self.root)
            crash_image.rename(self.root)
        return has_crashed

    def append(self, sae=None):
        rows, sae = self.generate_rows(has_spans=True), sae or self.choose(APPENDED_SAES)
        nonce = self.create_marker("call")

        def append_rows(store):
            store.append(
                [
                    {"text": text, "item": item, "segments": build_spans(text, segment)}
                    for text, item, segment, _ in rows
                ],
                [generate_activations(row.text, sae) for row in rows],
                tokens=[row.text.split() for row in rows],
                sae=sae,
            )

        self.run_command("append", append_rows, lambda model: model.append(rows, sae, nonce))

    def ingest(self):
        """Append rows to the file, or overwrite it, which ingest rejects if a row changed."""
        name, rows = self.choose(["zqone.csv", "zqtwo.csv"]), self.generate_rows()
        if self.random.random() < 0.7:
            rows = self.files[name] = self.files.get(name, []) + rows
        self.ingest_file("ingest", name, rows)

    def replace(self):
        """Overwrite the file, or replace its first row and reverse the other rows."""
        name, rows = self.choose(["zqone.csv", "zqtwo.csv"]), self.generate_rows()
        if self.random.random() < 0.7:
            rows = rows[:1] + self.files.get(name, [])[:0:-1]
        self.files[name] = rows
        self.ingest_file("replace", name, rows)

    def ingest_visit(self):
        name, patient = self.create_marker("visit") + ".csv", self.create_marker("patient")
        self.files[name] = [row._replace(patient=patient) for row in self.generate_rows()[:2]]
        self.ingest_file("ingest", name, self.files[name])

    def resume_visit(self):
        """An unchanged file adds nothing, whichever of its rows and values were deleted."""
        sentences = self.model.sentences.values()
        if name := self.choose(row.source for row in sentences if row.row.patient):
            stored = self.model.get_source_sentences(name).values()
            if sae := self.choose(set(INGESTED_SAES).intersection(*(row.saes for row in stored))):
                options = {"sae": {sae: self.sae_paths[sae]}, "skip_removed": True}
                options["set"] = {"patient": self.files[name][0].patient}
                file = self.directory / name
                self.run_command("resume", lambda store: store.ingest(file, **options), id)

    def ingest_file(self, command, name, rows):
        lines = "".join(f"{row.text},{row.item}\n" for row in rows)
        (file := self.directory / name).write_text(f"text,item\n{lines}", "utf-8")
        sae, is_replace = self.choose(INGESTED_SAES), command == "replace"
        options = {"sae": {sae: self.sae_paths[sae]}, "replace": is_replace}
        options["set"] = {"patient": rows[0].patient} if rows[0].patient else {}
        self.run_command(
            command,
            lambda store: store.ingest(file, **options),
            lambda model: model.ingest(name, rows, sae, is_replace),
        )

    def annotate(self):
        """Set, overwrite or clear some of the cells and spans of one text."""
        text = self.choose_stored("text") or TEXTS[0]
        names = self.random.sample(["item", "topic", "segment", "patient"], 2)
        values = {name: self.random.choice([self.create_marker(name), None]) for name in names}
        row = {"text": text, **values}
        if "segment" in row:
            row["segments"] = build_spans(text, row.pop("segment"))
        self.run_command(
            "annotate",
            lambda store: store.annotate([row], on="text", clear=True),
            lambda model: model.edit_sentences(lambda sentence: sentence.text == text, **values),
        )

    def set_label(self):
        """Add a label, then overwrite or clear one."""
        sae = self.choose(self.model.saes) or "a"
        self.write_label((sae, 0, "user"), self.create_marker("label"))
        if key := self.choose(key for key in self.model.labels if key[2] != MODEL_SOURCE):
            self.check_no_leaks(self.root, self.model)
            self.write_label(key, self.random.choice([self.create_marker("label"), None]))

    def write_label(self, key, label):
        sae, feature, source = key
        self.run_command(
            "label",
            lambda store: store.label(feature, label, sae=sae, source=source),
            lambda model: model.set_label(*key, label),
        )

    def import_sheet(self):
        name, label = self.create_marker("sheet") + ".csv", self.create_marker("label")
        (file := self.directory / name).write_text(f"feature,label\n1,{label}\n")
        sae = self.choose(self.model.saes) or "a"
        self.run_command(
            "import_labels",
            lambda store: store.import_labels(file, sae=sae),
            lambda model: model.set_label(sae, 1, name, label),
        )

    def explain(self):
        """Store a model's label and an outcome for each of some texts, which both quote it."""
        if not ((sae := self.choose(self.model.saes)) and self.model.sentences):
            return
        texts = [self.choose_stored("text") for _ in range(3)]
        labels = [
            {"sae": sae, "feature": feature, "label": text, "source": MODEL_SOURCE}
            | {"evidence": build_evidence([text])}
            for feature, text in enumerate(texts)
        ]
        outcomes = [{"text_md5": compute_text_digest(text), "output": text} for text in set(texts)]

        def write_rows(store):
            with open_writer(store.path) as writer, writer.transaction() as transaction:
                transaction.upsert_rows("labels", pa.Table.from_pylist(labels))
                transaction.upsert_rows("outcomes", pa.Table.from_pylist(outcomes))

        def update_model(model):
            for feature, text in enumerate(texts):
                model.set_label(sae, feature, MODEL_SOURCE, text)

        self.run_command("explain", write_rows, update_model)

    def save_set(self, text=None):
        """Save the features of a query whose condition quotes `text`, or any stored text."""
        sentences = [row for row in self.model.sentences.values() if text in (None, row.text)]
        if not (pair := self.choose((row.text, sae) for row in sentences for sae in row.saes)):
            return
        (text, sae), name = pair, self.create_marker("set")
        options = {"where": f"text LIKE '%{text}%'", "sae": sae, "limit": 2}
        features = sorted(row["feature"] for row in saeml.open(self.root).features(**options))
        if features:
            self.run_command(
                "save_set",
                lambda store: store.features(**options).save_set(name, overwrite=True),
                lambda model: model.sets.update({(name, sae): features}),
            )

    def remove(self, update_model, **target):
        [(name, value)] = target.items()
        if value:
            self.run_command(f"remove_{name}", lambda store: store.remove(**target), update_model)

    def remove_sentences(self):
        """Remove a text, a source, a patient's rows, or every n-th sentence."""
        name = self.random.choice(["text", "text", "source", "patient", "sentence"])
        if name == "sentence":
            modulus = self.random.choice([2, 3, 5, 1])
            where, ids = f"sentence % {modulus} = 0", range(0, self.model.next_id, modulus)
        else:
            where = f"{name} = '{(value := self.choose_stored(name))}'"
            if name == "text":
                self.save_set(value)  # whose origin must not outlive the text
            rows = self.model.sentences.items()
            ids = [key for key, row in rows if value and getattr(row, name) == value]

        def update_model(model):
            if model.sentences.keys().isdisjoint(ids):
                raise RejectedError
            model.filter_sentences(lambda key, _: key not in ids)

        self.remove(update_model, where=where)

    def remove_sae(self):
        sae = self.choose(self.model.saes) if len(self.model.saes) > 1 else None
        self.remove(lambda model: model.remove_sae(sae), sae=sae)

    def choose_column(self):
        return self.choose(name for name in ("item", "patient") if self.choose_stored(name))

    def remove_column(self):
        name = self.choose_column()
        self.remove(lambda model: drop_column(model, name), column=name)

    def remove_segment(self):
        name = self.choose_stored("segment")
        self.remove(
            lambda model: model.edit_sentences(lambda row: row.segment == name, segment=None),
            segment=name,
        )

    def remove_labels(self):
        if all(source == MODEL_SOURCE for _, _, source in self.model.labels):
            self.import_sheet()
        name = self.choose(source for _, _, source in self.model.labels if source != MODEL_SOURCE)
        self.remove(lambda model: model.filter_labels(lambda key, _: key[2] != name), labels=name)

    def remove_set(self):
        self.save_set()  # so that other origins remain, and outlive the texts that they quote
        name = self.choose(name for name, _ in self.model.sets)
        self.remove(lambda model: model.remove_set(name), set=name)

    def compact(self):
        self.run_command("compact", saeml.Store.compact, id)

    def merge(self):
        if self.random.random() < 0.5:
            self.root, self.other_root = self.other_root, self.root
            self.model, self.other_model = self.other_model, self.model
            self.append()  # so that the stores have different rows at the same lines
        self.clear_conflicting_labels(self.other_model)
        self.run_command(
            "merge",
            lambda store: store.merge(self.other_root),
            lambda model: model.merge(self.other_model),
        )

    def clear_conflicting_labels(self, other):
        for key, label in list(self.model.labels.items()):
            if other.labels.get(key, label) != label:
                self.write_label(key, None)

    def copy_to_other_store(self):
        shutil.rmtree(self.other_root)
        shutil.copytree(self.root, self.other_root)
        self.other_model = copy.deepcopy(self.model)

    def pack(self, modulus=None):
        column = None if modulus else self.random.choice([self.choose_column(), None])
        modulus = modulus or self.random.randint(1, 3)
        where, path = f"sentence % {modulus} = 0" if modulus > 1 else None, self.directory / "a.zip"

        def update_model(model):
            (packed_model := copy.deepcopy(model)).restrict_to_pack(modulus)
            self.packed_model = drop_column(packed_model, column)

        self.run_command(
            "pack",
            lambda store: store.pack(path, where=where, drop_column=column, force=True),
            update_model,
        )
        self.check_no_leaks(path, self.packed_model)

    def pull(self):
        if self.random.random() < 0.3:
            self.copy_to_other_store()
            shutil.rmtree(self.root)
            self.root, self.model = saeml.create(self.root).path, StoreModel()
            self.mirrors.clear()  # they have the history of another store
        self.clear_conflicting_labels(self.packed_model)
        self.run_command(
            "pull",
            lambda store: saeml.pull(self.directory / "a.zip", store.path),
            lambda model: model.pull(copy.deepcopy(self.packed_model)),
        )

    def push(self):
        """Push to a directory, and read it over HTTP, with one block cache for each mirror."""
        name, columns = self.mirrors.setdefault(self.root, (f"mirror{next(self.counter)}", set()))
        if self.random.random() < 0.3:
            columns.add(self.choose_column())  # a dropped column must stay dropped
        store, model = saeml.open(self.root), copy.deepcopy(self.model)
        dropped_columns = columns.intersection(store.sql("FROM sentences").arrow().column_names)
        store.push(self.directory / name, drop_column=sorted(dropped_columns), say=id)
        self.event_counts["push"] += 1
        for column in dropped_columns:
            drop_column(model, column)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(cache := self.directory / f"{name}-cache"))
            state = self.read_actual_state(f"{self.server.url}/{name}")
        assert state == self.build_expected_state(model)
        self.check_no_leaks(self.directory / name, model)
        self.check_no_leaks(cache, model)

    def check_no_leaks(self, path, model):
        deleted_secrets = self.secrets - list_secrets(model)
        self.event_counts["secrets"] += len(deleted_secrets)
        assert not (leaks := find_leaks(path, deleted_secrets)), f"Leaked in {path}: {leaks}"

    def build_expected_state(self, model):
        sentences, activations = [], []
        for sentence_id, sentence in model.sentences.items():
            sentences.append((sentence_id, *(getattr(sentence, name) for name in COLUMNS)))
            text_segment = sentence.segment or "text"
            activations += [
                (sae, sentence_id, position, feature, "special" if is_special else text_segment)
                for sae in sentence.saes
                for position, feature, is_special in self.expected_values[sae, sentence.text]
            ]
        labels = sorted((*key, label) for key, label in model.labels.items())
        sets = sorted((*key, feature) for key in model.sets for feature in model.sets[key])
        return sentences, sorted(activations), labels, sets, sorted(model.saes)

    def read_actual_state(self, location):
        store = saeml.open(location)
        sentences = store.sql("FROM sentences ORDER BY sentence").rows()
        activations, labels, sets, saes = (
            store.sql(f"SELECT {sql} ORDER BY ALL").fetchall()
            for sql in (
                "sae, sentence, position, feature, segment FROM activations",
                "sae, feature, source, label FROM labels",
                "name, sae, feature FROM feature_sets",
                "sae FROM saes",
            )
        )
        sentences = [tuple(map(row.get, ["sentence", *COLUMNS])) for row in sentences]
        return sentences, activations, labels, sets, [name for (name,) in saes]

    def check_derived_files(self):
        store, snapshot = saeml.open(self.root), Snapshot(self.root)
        store.verify()
        scan = store.sql("SELECT sae, feature, sentence, position, value, segment FROM activations")
        by_feature = {}
        for sae, feature, sentence_id, position, value, segment in scan.fetchall():
            key = position, feature, segment == "special"
            expected = self.expected_values[sae, self.get_text(sentence_id)][key]
            assert value == pytest.approx(expected, rel=2e-3)
            if segment != "special":
                by_feature.setdefault((sae, feature), []).append((-value, sentence_id, position))
        self.check_statistics(store, by_feature)
        self.check_examples(snapshot, by_feature)
        self.check_catalog(store)
        manifest = snapshot.manifest
        for name in manifest.tables:  # a writer may add a column that `SIDE_TABLES` lacks
            columns = read_side_table(snapshot, name).column_names
            assert SIDE_TABLE_LINEAGE[name].keys() >= set(columns)
        self.event_counts["trees"] += any(
            tree.n_parts > manifest_tree.FAN_OUT for tree in manifest.list_trees()
        )
        self.event_counts["pending"] += any(
            summary.pending for summary in manifest.summaries.values()
        )

    def get_text(self, sentence_id):
        return self.model.sentences[sentence_id].text

    def check_statistics(self, store, by_feature):
        sql = "SELECT sae, feature, n_tokens, n_sentences, max, mean FROM feature_stats"
        statistics = {row[:2]: row[2:] for row in store.sql(sql).fetchall()}
        assert statistics.keys() == by_feature.keys()
        for key, entries in by_feature.items():
            values = [-negated_value for negated_value, _, _ in entries]
            counts = len(entries), len({sentence_id for _, sentence_id, _ in entries})
            assert statistics[key] == pytest.approx((*counts, max(values), np.mean(values)))

    def check_examples(self, snapshot, by_feature):
        for name, sae in snapshot.manifest.saes.items():
            features = sorted(feature for sae_name, feature in by_feature if sae_name == name)
            for feature in features[:3]:
                best_by_sentence = {}
                for negated_value, sentence_id, position in sorted(by_feature[name, feature]):
                    best_by_sentence.setdefault(
                        sentence_id,
                        (sentence_id, position, -negated_value, self.get_text(sentence_id)),
                    )
                examples = read_top_examples(snapshot, sae, [feature], EXAMPLE_COUNT)
                actual = [(*example[1:4], example.context) for example in examples]
                assert actual == [*best_by_sentence.values()][:EXAMPLE_COUNT]

    def check_catalog(self, store):
        with duckdb.connect(self.root / "catalog.duckdb", read_only=True) as catalog:
            catalog.execute("SET file_search_path = ?", [str(self.root)])
            for table in (
                *(f"FROM {name}" for name in ("sentences", "tokens", "activations", "labels")),
                "SELECT * REPLACE (mean::FLOAT AS mean) FROM feature_stats",
            ):
                sql = f"{table} ORDER BY ALL"
                assert catalog.sql(sql).fetchall() == store.sql(sql).fetchall()


def build_spans(text, segment):
    return segment and [{"segment": segment, "start": 0, "stop": len(text)}]


def drop_column(model, name):
    if name and model.sentences:
        model.edit_sentences(lambda _: True, **{name: None})
    return model


@pytest.fixture(scope="module")
def reference(tiny_factory, tmp_path_factory):
    """The paths of the ingested SAEs, and the activations by SAE and text."""
    sae_paths = {name: tiny_factory.sae(layer=layer) for layer, name in enumerate(INGESTED_SAES)}
    expected_values = {(sae, text): {} for sae in APPENDED_SAES + INGESTED_SAES for text in TEXTS}
    store = saeml.ingest(tmp_path_factory.mktemp("reference") / "store", TEXTS, sae=sae_paths)
    result = store.sql(
        "SELECT sae, text, position, feature, segment = 'special', value "
        "FROM activations JOIN sentences USING (sentence)"
    )
    for sae, text, *key, value in result.fetchall():
        expected_values[sae, text][tuple(key)] = value
    for sae, text in [key for key in expected_values if key[0] in APPENDED_SAES]:
        values = np.ndenumerate(generate_activations(text, sae))
        expected_values[sae, text] = {(*index, False): value for index, value in values if value}
    return sae_paths, expected_values


def run_history(directory, reference, monkeypatch, seed, round_count, commands=COMMANDS):
    """Run every command once per round, in a random order. Return the count of each event."""
    compact_parts = Writer.compact_parts

    def count_compaction(*arguments):
        machine.event_counts.update(["tiers"])
        return compact_parts(*arguments)

    for module, name, value in LIMIT_OVERRIDES:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(Writer, "compact_parts", count_compaction)
    with serve_directory(directory) as server:
        (machine := StoreStateMachine(directory, seed, *reference, server)).run(
            round_count, commands
        )
    return machine.event_counts


def test_random_commands_match_model_and_leak_nothing(tmp_path, reference, monkeypatch):
    event_counts = run_history(tmp_path, reference, monkeypatch, seed=0, round_count=2)
    commands = "ingest resume replace append annotate label import_labels explain save_set merge"
    removals = (f"remove_{name}" for name in ("where", "sae", "column", "segment", "labels", "set"))
    events = {"compact", "pack", "pull", "push", "crashed", "trees", "tiers", "pending", "secrets"}
    assert set(+event_counts) >= {*commands.split(), *removals, *events}


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.parametrize("commands", [COMMANDS, MERGE_COMMANDS], ids=["all", "merges"])
def test_more_histories_match_model_and_leak_nothing(
    tmp_path, reference, monkeypatch, seed, commands
):
    assert run_history(tmp_path, reference, monkeypatch, seed, 1, commands)["merge"]


@pytest.mark.exhaustive
@pytest.mark.timeout(0)
@pytest.mark.parametrize(
    "step",
    [
        "write.transaction.Transaction._require_vacuum",
        "write.erasure_row_keys.redact_edited_keys",
        "write.erasure.erase_source_records",
        "write.erasure_cascade.Cascade.delete_rows_of_texts",
        "write.erasure_cascade.Cascade.delete_model_labels",
        "write.erasure_cascade.Cascade.delete_unused_label_sources",
        "write.erasure_cascade.Cascade.clear_queries",
        "read.block_cache.BlockCache.prune",
    ],
)
def test_history_without_erasure_step_finds_leak(tmp_path, reference, monkeypatch, step):
    monkeypatch.setattr(f"saeml_schema.{step}", lambda *_, **__: 0)
    with pytest.raises(AssertionError, match="Leaked in"):
        run_history(tmp_path, reference, monkeypatch, seed=0, round_count=6)
