"""An in-memory reference model of a store's logical contents after each command."""

from collections import Counter
from dataclasses import dataclass, field, replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

MODEL_SOURCE = "model:tiny"


class RejectedError(Exception):
    """The real command must raise, and leave the store unchanged."""


class Row(NamedTuple):
    """An input row. `segment` names a span that covers the whole text."""

    text: str
    item: str | None
    segment: str | None = None
    patient: str | None = None  # a `--set` value


@dataclass(frozen=True)
class Sentence:
    source: str
    line: int
    row: Row  # as ingested
    item: str | None
    segment: str | None
    patient: str | None
    topic: str | None = None  # only ever an annotation
    saes: frozenset = frozenset()
    nonce: object = None  # identifies the `append` call
    erased: frozenset = frozenset()  # the fields of `row` that the key no longer hashes

    @classmethod
    def from_row(cls, source, line, row, **fields):
        return cls(source, line, row, *row[1:], **fields)

    @property
    def text(self):
        return self.row.text

    def matches_row(self, row):
        names = set(Row._fields) - self.erased
        return all(getattr(self.row, name) == getattr(row, name) for name in names)

    def edit(self, **values):
        lost = {name for name, new in values.items() if getattr(self, name) not in (None, new)}
        is_hashed = any(getattr(self.row, name, None) for name in lost - self.erased)
        return replace(self, erased=self.erased | lost if is_hashed else self.erased, **values)


def match_sentences(matches, stored, incoming, is_match):
    """Match each unmatched `incoming` value to the first unmatched `stored` one that `is_match`.

    `matches` maps the keys of `incoming` to those of `stored`, and is updated in place.
    """
    for incoming_id, value in incoming.items():
        for stored_id, candidate in stored.items():
            is_unmatched = incoming_id not in matches and stored_id not in matches.values()
            if is_unmatched and is_match(candidate, value):
                matches[incoming_id] = stored_id


def compare_by(*names):
    return lambda first, second: attrgetter(*names)(first) == attrgetter(*names)(second)


def find_coincidences(stored, incoming, matches):
    """Return the IDs of the appended `incoming` sentences that equal stored ones only by chance."""
    candidates = {key: row for key, row in incoming.items() if row.nonce and key not in matches}
    targets = [row for key, row in stored.items() if row.nonce and key not in matches.values()]
    lines = {(row.line, row.row) for row in stored.values() if row.nonce}
    if all(
        (row.line, row.row) in lines or row.line not in dict(lines) for row in candidates.values()
    ):
        return set()
    target_counts, counts = (
        Counter(sentence.row for sentence in side) for side in (targets, candidates.values())
    )
    coincidences = set()
    for is_shared, run in groupby(candidates, lambda key: candidates[key].row in target_counts):
        rows = {key: candidates[key] for key in run}
        evidence = sum(target_counts[row.row] == counts[row.row] == 1 for row in rows.values())
        if is_shared and evidence < 2:
            coincidences.update(rows)
    return coincidences


def match_merged_sentences(stored, incoming):
    """Return the stored ID of each incoming sentence that both stores have."""
    sentences = [*stored.values(), *incoming.values()]
    redacted = {(sentence.source, sentence.text) for sentence in sentences if sentence.erased}
    stored, incoming = (
        {
            key: replace(row, row=Row(row.text, None))
            if (row.source, row.text) in redacted
            else row
            for key, row in side.items()
        }
        for side in (stored, incoming)
    )
    matches = {}
    match_sentences(matches, stored, incoming, compare_by("source", "row", "line", "nonce"))
    for key in find_coincidences(stored, incoming, matches):
        del incoming[key]
    match_sentences(matches, stored, incoming, compare_by("source", "row", "line"))
    get_values = attrgetter("source", "line", "text", "item", "topic", "patient")
    match_sentences(matches, stored, incoming, lambda *pair: len(set(map(get_values, pair))) == 1)
    get_location, diverged_sources = attrgetter("source", "line"), set()
    sides = (stored, matches.values(), incoming), (incoming, matches, stored)
    for side, matched_ids, other_side in sides:
        unmatched = {get_location(side[key]) for key in side if key not in matched_ids}
        conflicts = unmatched.intersection(map(get_location, other_side.values()))
        diverged_sources |= {source for source, _ in conflicts}
    movable = {key: row for key, row in incoming.items() if row.source in diverged_sources}
    match_sentences(matches, stored, movable, compare_by("source", "row"))
    return matches


@dataclass
class StoreModel:
    sentences: dict = field(default_factory=dict)  # by ID, ascending
    next_id: int = 0
    saes: set = field(default_factory=set)
    # (SAE, feature, source) -> label. A model's label is the text that it was written from.
    labels: dict = field(default_factory=dict)
    sets: dict = field(default_factory=dict)  # (name, SAE) -> features
    last_lines: dict = field(default_factory=dict)  # by source, at its last ingest

    def add_sentence(self, sentence):
        self.sentences[self.next_id] = sentence
        self.next_id += 1

    def add_sae_to_sentence(self, sentence_id, sae, **values):
        sentence = self.sentences[sentence_id]
        self.sentences[sentence_id] = replace(sentence, saes=sentence.saes | {sae}, **values)

    def get_source_sentences(self, source):
        entries = [entry for entry in self.sentences.items() if entry[1].source == source]
        return dict(sorted(entries, key=lambda entry: entry[1].line))

    def append(self, rows, sae, nonce):
        self.saes.add(sae)
        stored = self.get_source_sentences("python")
        reusable = {key: stored[key] for key in sorted(stored) if sae not in stored[key].saes}
        matches = {}
        for is_redacted in (False, True):
            group = {key: row for key, row in reusable.items() if bool(row.erased) == is_redacted}
            match_sentences(matches, dict(enumerate(rows)), group, lambda a, b: b.matches_row(a))
        for sentence_id in matches:
            self.add_sae_to_sentence(sentence_id, sae)
        new_rows = [row for index, row in enumerate(rows) if index not in matches.values()]
        last_line = max((sentence.line for sentence in stored.values()), default=0)
        for line, row in enumerate(new_rows, last_line + 1):
            self.add_sentence(Sentence.from_row("python", line, row, saes={sae}, nonce=nonce))

    def ingest(self, source, rows, sae, is_replace):
        stored, matches = self.get_source_sentences(source), {}
        incoming = {line: Sentence.from_row(source, line, row) for line, row in enumerate(rows, 1)}

        def is_unchanged(old, new):
            return old.line == new.line and old.matches_row(new.row)

        def is_moved(old, new):
            is_known = not old.erased or is_unchanged(old, incoming.get(old.line, new))
            return is_known and new.row == (rows[old.line - 1] if old.erased else old.row)

        match_sentences(matches, stored, incoming, is_unchanged)
        if is_replace:
            for is_match in (is_moved, compare_by("text", "line"), compare_by("text")):
                match_sentences(matches, stored, incoming, is_match)
        elif stored:
            last_line = max(self.last_lines[source], *map(attrgetter("line"), stored.values()))
            new_lines = incoming.keys() - matches
            if len(matches) < len(stored) or any(line <= last_line for line in new_lines):
                raise RejectedError
        for line, new in incoming.items():
            if line not in matches:
                self.add_sentence(replace(new, saes={sae}))
            elif is_replace:
                values = {"line": line, "row": new.row, "item": new.item, "erased": frozenset()}
                self.add_sae_to_sentence(matches[line], sae, **values)
            else:
                self.add_sae_to_sentence(matches[line], sae)
        previous_last_line = self.last_lines[source] if stored and not is_replace else 0
        self.last_lines[source] = max(previous_last_line, len(rows))
        self.saes.add(sae)
        self.filter_sentences(lambda key, _: key not in stored or key in matches.values())

    def edit_sentences(self, predicate, **values):
        if not (ids := [key for key, sentence in self.sentences.items() if predicate(sentence)]):
            raise RejectedError
        self.sentences |= {key: self.sentences[key].edit(**values) for key in ids}

    def set_label(self, sae, feature, source, label):
        if sae not in self.saes:
            raise RejectedError
        self.labels[sae, feature, source] = label
        self.filter_labels(lambda _, text: text is not None)

    def filter_labels(self, predicate):
        self.labels = dict(entry for entry in self.labels.items() if predicate(*entry))

    def filter_sentences(self, predicate):
        self.sentences = dict(entry for entry in self.sentences.items() if predicate(*entry))
        self.last_lines = {
            name: line for name, line in self.last_lines.items() if self.get_source_sentences(name)
        }
        texts = {sentence.text for sentence in self.sentences.values()}
        self.filter_labels(lambda key, label: key[2] != MODEL_SOURCE or label in texts)

    def remove_sae(self, sae):
        self.saes.remove(sae)
        self.filter_labels(lambda key, _: key[0] != sae)
        self.sets = {key: features for key, features in self.sets.items() if key[1] != sae}
        for sentence_id, sentence in self.sentences.items():
            self.sentences[sentence_id] = replace(sentence, saes=sentence.saes - {sae})

    def remove_set(self, name):
        self.sets = {key: features for key, features in self.sets.items() if key[0] != name}

    def restrict_to_pack(self, modulus):
        """Keep the contents of a pack of every `modulus`th sentence; 1 keeps the whole store."""
        if modulus > 1:
            sentence_count = len(self.sentences)
            self.filter_sentences(lambda key, sentence: key % modulus == 0 and sentence.saes)
            for sae in self.saes.difference(*map(attrgetter("saes"), self.sentences.values())):
                self.remove_sae(sae)
            if len(self.sentences) < sentence_count:
                self.filter_labels(lambda key, _: key[2] != MODEL_SOURCE)
        if not self.saes:
            raise RejectedError

    def merge(self, other):
        matches = match_merged_sentences(self.sentences, other.sentences)
        for incoming_id, sentence in other.sentences.items():
            if incoming_id not in matches:
                self.add_sentence(sentence)
                continue
            target = self.sentences[matches[incoming_id]]
            names = ("item", "segment", "patient", "topic")
            values = {name: getattr(target, name) or getattr(sentence, name) for name in names}
            saes = target.saes | sentence.saes
            self.sentences[matches[incoming_id]] = replace(target, saes=saes, **values)
        self.saes |= other.saes
        self.labels |= other.labels
        self.sets = other.sets | self.sets
        self.last_lines = other.last_lines | self.last_lines

    def pull(self, other):
        if self.next_id:
            self.merge(other)
        else:
            vars(self).update(vars(other))
