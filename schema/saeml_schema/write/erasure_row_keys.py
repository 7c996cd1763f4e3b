"""Redacts the keys whose digests would confirm a value that the store no longer holds.

A store does not record which of a sentence's values came from its input and which from annotations.
`_DigestSolver` finds out by reproducing the digest, so a redacted key still matches the input row.
A digest that it cannot reproduce may hash anything, and is replaced by one of the text alone.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from saeml_schema.format import row_identity
from saeml_schema.format.id_ranges import filter_ids_in_part, to_ids
from saeml_schema.format.manifest_schema import TextPart
from saeml_schema.format.row_identity import SPANS_COLUMN, get_digest, get_hashed_columns
from saeml_schema.format.table_schemas import KEY_COLUMN, SENTENCE_COLUMNS
from saeml_schema.read.parquet_reader import get_sentence_ids, read_spans, read_table, read_tokens
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.erasure_text_loss import TextLoss
from saeml_schema.write.parquet_writer import write_texts
from saeml_schema.write.sentence_edits import EditableSentence, read_editable_sentences

Cells = dict[str, Any]  # by lower-case column name; `SPANS_COLUMN` has the spans

_OPTIONAL_COLUMNS = ("script", "language", SPANS_COLUMN)  # from the input, or else added later
_MAX_ANNOTATION_COLUMNS = 16  # that a search leaves out, unless the source's record lists them
_MAX_CACHED_RECIPES = 8
# Failed searches in one source of one part may hash this many characters, and then stop.
_SEARCH_BUDGET, _CHARACTERS_PER_ATTEMPT, _MIN_ATTEMPTS = 4_000_000, 1_000, 32


def _normalize_fixed_point(value: object, decimal_count: int) -> str:
    """Normalize a float as if its input had been written with `decimal_count` decimals."""
    if isinstance(value, float) and float(text := f"{value:.{decimal_count}f}") == value:
        return row_identity.normalize_value(text)
    return row_identity.normalize_value(value)


_NORMALIZERS: list[Callable[[object], str]] = [
    row_identity.normalize_value,
    row_identity.normalize_legacy_value,
    *(partial(_normalize_fixed_point, decimal_count=count) for count in (2, 3, 4, 6)),
]


class _Recipe(NamedTuple):
    """One way in which an ingest may have computed a digest from the stored values."""

    content_type: str  # see `_DigestSolver._serialize`
    normalize: Callable[[object], str]
    annotations: frozenset[str]  # the columns that were not hashed


class _DigestSolver:
    """Finds the values that the keys of one part hash. Most rows share a few cached recipes."""

    def __init__(self, snapshot: Snapshot, part: TextPart, input_columns: dict[str, set[str]]):
        self._snapshot, self._part, self._input_columns = snapshot, part, input_columns
        self._recipes: list[_Recipe] = []  # the most recently used first
        self._spent_by_source = Counter[str]()

    def find_hashed_cells(self, sentence: EditableSentence) -> Cells | None:
        """Return the non-empty values that the key hashes, as hashed, or None if unknown."""
        key, source = sentence.values[KEY_COLUMN], sentence.values["source"]
        scope = _get_scope(sentence)
        cells = {name: value for name, value in sentence.values.items() if name in scope}
        cells = {name: value for name, value in cells.items() if value is not None}
        if sentence.spans and SPANS_COLUMN in scope:
            cells[SPANS_COLUMN] = sentence.spans
        budget = _SEARCH_BUDGET - self._spent_by_source[source]
        cost = len(sentence.values["text"]) + _CHARACTERS_PER_ATTEMPT * (1 + len(cells) // 16)
        max_attempts = max(budget // cost, _MIN_ATTEMPTS) if budget > 0 else 0
        new_recipes = zip(range(max_attempts), self._iter_recipes(sentence, cells), strict=False)
        attempt_count = 0
        for attempt_count, recipe in chain(((0, old) for old in self._recipes), new_recipes):  # noqa: B007
            hashed_cells = {name: cells[name] for name in cells if name not in recipe.annotations}
            if key.startswith(self._compute_digest(sentence, hashed_cells, recipe)):
                others = (other for other in self._recipes if other != recipe)
                self._recipes = [recipe, *others][:_MAX_CACHED_RECIPES]
                return {
                    name: value if name == SPANS_COLUMN else recipe.normalize(value)
                    for name, value in hashed_cells.items()
                }
        self._spent_by_source[source] += cost * (attempt_count + 1)
        return None

    def _iter_recipes(self, sentence: EditableSentence, cells: Cells) -> Iterator[_Recipe]:
        """Yield the likeliest recipes first. `annotate` appends its columns to the input's."""
        names = [name for name in cells if name not in _OPTIONAL_COLUMNS]
        suffix_lengths = range(min(len(names), _MAX_ANNOTATION_COLUMNS) + 1)
        candidates = [frozenset(names[len(names) - length :]) for length in suffix_lengths]
        if recorded_columns := self._input_columns.get(sentence.values["source"]):
            candidates.insert(0, frozenset(names) - recorded_columns)
        # An annotation may also have filled an empty cell of an input column.
        candidates += [
            annotations | {name}
            for annotations in candidates[:3]
            for name in names[:_MAX_ANNOTATION_COLUMNS]
        ]
        optional_sets = [frozenset(["script"]), frozenset[str]()]
        for name in filter(cells.__contains__, _OPTIONAL_COLUMNS[1:]):
            optional_sets += [other | {name} for other in optional_sets]
        normalizers: dict[
            tuple[str, ...], Callable[[object], str]
        ] = {}  # by their distinct results
        for normalize in _NORMALIZERS:
            normalizers.setdefault(tuple(normalize(cells[name]) for name in names), normalize)
        content_types = ["text", "conversation"] if sentence.spans else ["text"]
        for group in (content_types, ["token_ids", "token_ids_after_bos", "delphi"]):
            combinations = product(
                dict.fromkeys(candidates), optional_sets, normalizers.values(), group
            )
            for annotations, optional, normalize, content_type in combinations:
                yield _Recipe(content_type, normalize, annotations | optional)

    def _compute_digest(self, sentence: EditableSentence, cells: Cells, recipe: _Recipe) -> str:
        source, spans = sentence.values["source"], cells.get(SPANS_COLUMN, [])
        columns = {name: value for name, value in cells.items() if name != SPANS_COLUMN}
        if recipe.content_type == "delphi":
            columns |= {"row": sentence.values["line"], "ids": self._get_token_ids(sentence)}
        content = self._serialize(sentence, recipe.content_type)
        return row_identity.compute_row_digest(source, content, columns, spans, recipe.normalize)

    def _serialize(self, sentence: EditableSentence, content_type: str) -> str:
        """Rebuild the content as an ingest hashed it. docs/format.md specifies each form."""
        text: str = sentence.values["text"]
        if content_type == "conversation":
            turns = [{"role": role, "content": text[i:j]} for role, i, j in sentence.spans]
            return "\0" + json.dumps([turns, None], ensure_ascii=False)
        if content_type.startswith("token_ids"):
            start = int(content_type == "token_ids_after_bos")
            return "\0" + json.dumps(self._get_token_ids(sentence)[start:])
        return text

    def _get_token_ids(self, sentence: EditableSentence) -> list[int]:
        return self._token_ids.get(sentence.values["sentence"], [])

    @cached_property
    def _token_ids(self) -> dict[int, list[int]]:
        """Each sentence's token IDs under the first model that has it."""
        token_ids: dict[int, np.ndarray] = {}
        ids, manifest = to_ids([self._part]), self._snapshot.manifest
        for model in reversed(manifest.models):
            if len(tokenized_ids := ids[manifest.get_token_parts(model).contains(ids)]):
                tokens = read_tokens(self._snapshot, model, tokenized_ids, ["sentence", "token_id"])
                starts = np.searchsorted(get_sentence_ids(tokens), tokenized_ids)
                arrays = np.split(tokens["token_id"].fill_null(-1).to_numpy(), starts[1:])
                token_ids |= dict(zip(tokenized_ids.tolist(), arrays, strict=True))
        return {sentence_id: array.tolist() for sentence_id, array in token_ids.items()}


def redact_edited_keys(
    directory: Path,
    base: Snapshot,
    pending: Snapshot,
    loss: TextLoss,
    input_columns: dict[str, set[str]],
) -> None:
    """Redact the keys that hash a value in `loss`. `input_columns` is a hint, by source name."""
    edited_ids = loss.list_edited_ids()
    for part in pending.manifest.texts.find_parts(edited_ids):
        ids, digests = filter_ids_in_part(part, edited_ids), dict[int, tuple[str, str]]()
        for old_part in base.manifest.texts.find_parts(ids):
            solver = _DigestSolver(base, old_part, input_columns)
            sentences = read_editable_sentences(base, old_part, ids)
            changed, dropped = (
                _group_by_sentence(old_part, ids_by_column)
                for ids_by_column in (loss.changed_ids, loss.dropped_ids)
            )
            digests |= _redact_sentences(solver, sentences, changed, dropped)
        _replace_digests(directory, pending, part, digests)


def redact_unverified_keys(
    directory: Path, pending: Snapshot, input_columns: dict[str, set[str]]
) -> int:
    """Redact every key that the stored values do not reproduce. Return the number of such keys."""
    redacted_count = 0
    for part in list(pending.manifest.texts):
        solver, digests = _DigestSolver(pending, part, input_columns), {}
        for sentence in read_editable_sentences(pending, part, to_ids([part])):
            if solver.find_hashed_cells(sentence) is None:
                digests[sentence.values["sentence"]] = _redact_digest(sentence, None, ())
        _replace_digests(directory, pending, part, digests)
        redacted_count += len(digests)
    return redacted_count


def rewrite_keys(
    directory: Path, pending: Snapshot, part: TextPart, build_key: Callable[[int, str, str], str]
) -> None:
    """Replace each key of `part` by `build_key(sentence_id, source, key)`."""
    rows = read_table(pending, part.file)
    ids, sources, keys = rows.select(["sentence", "source", KEY_COLUMN]).to_pydict().values()
    if (new_keys := list(map(build_key, ids, sources, keys))) != keys:
        index = rows.column_names.index(KEY_COLUMN)
        rows = rows.set_column(index, KEY_COLUMN, pa.array(new_keys, pa.string()))
        new_part = write_texts(directory, rows, read_spans(pending, [part]))
        pending.manifest.update_parts([new_part], [part])


def _redact_sentences(
    solver: _DigestSolver,
    sentences: list[EditableSentence],
    changed: defaultdict[int, set[str]],
    dropped: defaultdict[int, set[str]],
) -> dict[int, tuple[str, str]]:
    """Return the old and the new digest, by ID, of the `sentences` that need redaction."""
    rows = [(row.values["sentence"], row, solver.find_hashed_cells(row)) for row in sentences]
    leaking_ids = {
        row_id
        for row_id, row, cells in rows
        if changed[row_id].intersection(_get_scope(row) if cells is None else cells)
        or dropped[row_id].intersection(get_hashed_columns(row.values[KEY_COLUMN]) or ())
    }
    # In a dropped input column, an unredacted key would reveal that its cell was empty.
    sources = {row.values["source"] for row_id, row, _ in rows if row_id in leaking_ids}
    return {
        row_id: _redact_digest(row, cells, changed[row_id] | dropped[row_id])
        for row_id, row, cells in rows
        if row_id in leaking_ids or (dropped[row_id] and row.values["source"] in sources)
    }


def _redact_digest(
    sentence: EditableSentence, hashed_cells: Cells | None, lost_columns: Collection[str]
) -> tuple[str, str]:
    """Return the sentence's digest, and its replacement without `lost_columns`."""
    # An input's `script` cannot be told from a detected one, so a redacted digest omits it.
    columns = () if hashed_cells is None else _get_scope(sentence) - {"script", *lost_columns}
    source, text, cells = sentence.values["source"], sentence.values["text"], hashed_cells or {}
    digest = row_identity.compute_redacted_digest(
        source, text, cells, cells.get(SPANS_COLUMN, []), frozenset(columns)
    )
    return get_digest(sentence.values[KEY_COLUMN]), digest


def _get_scope(sentence: EditableSentence) -> frozenset[str]:
    """Return the columns that the sentence's key may hash."""
    if (columns := get_hashed_columns(sentence.values[KEY_COLUMN])) is not None:
        return columns
    user_columns = sentence.values.keys() - SENTENCE_COLUMNS.keys() - {KEY_COLUMN}
    return frozenset(user_columns).union(_OPTIONAL_COLUMNS)


def _group_by_sentence(
    part: TextPart, ids_by_column: dict[str, np.ndarray]
) -> defaultdict[int, set[str]]:
    columns = defaultdict(set)
    for name, ids in ids_by_column.items():
        for sentence_id in filter_ids_in_part(part, ids).tolist():
            columns[sentence_id].add(name)
    return columns


def _replace_digests(
    directory: Path, pending: Snapshot, part: TextPart, digests: dict[int, tuple[str, str]]
) -> None:
    """Apply `digests`, except to a key that `--replace` has already computed from a new row."""

    def build_key(sentence_id: int, _: str, key: str) -> str:
        old_digest, new_digest = digests.get(sentence_id, ("", ""))
        return new_digest + key[len(old_digest) :] if get_digest(key) == old_digest else key

    if digests:
        rewrite_keys(directory, pending, part, build_key)
