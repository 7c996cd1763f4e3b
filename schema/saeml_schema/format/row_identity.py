"""Row identity: the content digest of an input row, the layout of `_key`, and row matching.

A sentence's `_key` is `DIGEST-N`, or `DIGEST-LINE-TAG` for a named source, where TAG hashes the
`--set` values. DIGEST is the row's digest at ingest time, so an unchanged file still matches its
annotated sentences. When a hashed value is deleted or overwritten, DIGEST is *redacted*: it becomes
`HASH~COLUMNS`, which hashes only the text and the listed columns.
"""

import datetime
import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from urllib.parse import quote, unquote

import msgspec

from saeml_schema.format.column_values import strip_zero_fraction, to_text
from saeml_schema.format.spans import Span
from saeml_schema.format.table_schemas import KEY_COLUMN

DIGEST_LENGTH = 24  # hexadecimal digits
REDACTION_MARK = "~"
SPANS_COLUMN = "segments"  # stands for a row's spans in a list of columns
VARIANT_SETTING = ""  # replaces the erased `--set` values of a source; no column has this name
KEY_DIGEST_SQL = f"split_part({KEY_COLUMN}, '-', 1)"
KEY_TAG_SQL = f"split_part({KEY_COLUMN}, '-', 3)"  # '' for an untagged key

_encode_json = msgspec.json.Encoder(enc_hook=str.__str__).encode  # the hook takes str subclasses

KeyedRows = Iterable[tuple[Hashable, int]]  # (join key, row ID)
Settings = dict[str, str]  # normalized `--set` values, sorted by lower-case name


def normalize_boolean(text: str) -> str:
    """Lowercase `text` if it is a boolean literal, such as `TRUE`."""
    return text.lower() if text.lower() in ("true", "false") else text


def normalize_value(value: object) -> str:
    """Format `value` independently of its dtype: 1 equals 1.0, True equals "TRUE", None is ""."""
    if type(value) is int or type(value) is datetime.date:
        return str(value)
    if type(value) is float:
        return strip_zero_fraction(str(value))
    return strip_zero_fraction(normalize_boolean(to_text(value) or ""))


def normalize_legacy_value(value: object) -> str:
    """Format `value` as format 1 did: like `normalize_value`, but 1.0 keeps its fraction."""
    return normalize_boolean(to_text(value) or "")


def compute_row_digest(
    source: str,
    text: str,
    columns: Mapping[str, object],
    spans: list[Span],
    normalize: Callable[[object], str] = normalize_value,
) -> str:
    """Hash a row. Column order, the case of column names and empty values have no effect."""
    values = [(name.lower(), cell) for name, value in columns.items() if (cell := normalize(value))]
    values.sort()
    # For strings and integers, these are the bytes of `json.dumps` with `ensure_ascii=False`.
    content = msgspec.json.format(_encode_json([source, text, values, spans]), indent=0)
    return hashlib.sha256(content).hexdigest()[:DIGEST_LENGTH]


def compute_redacted_digest(
    source: str,
    text: str,
    columns: Mapping[str, object],
    spans: list[Span],
    hashed_columns: frozenset[str],
) -> str:
    """Hash only the `hashed_columns` of a row, and append their lower-case names."""
    values = {
        name: value
        for name, value in columns.items()
        if name.lower() in hashed_columns and name != SPANS_COLUMN
    }
    digest = compute_row_digest(
        source, text, values, spans if SPANS_COLUMN in hashed_columns else []
    )
    return digest + REDACTION_MARK + _encode_column_names(hashed_columns)


def get_digest(key: str) -> str:
    return key.partition("-")[0]


def get_hashed_columns(key: str) -> frozenset[str] | None:
    """Return the columns that a redacted key or digest hashes, or None if it is not redacted."""
    _, mark, names = get_digest(key).partition(REDACTION_MARK)
    return _decode_column_names(names) if mark else None


@lru_cache(256)
def _encode_column_names(names: frozenset[str]) -> str:
    return ",".join(quote(name, safe="").replace("-", "%2D") for name in sorted(names))


@lru_cache(256)
def _decode_column_names(text: str) -> frozenset[str]:
    return frozenset(map(unquote, filter(None, text.split(","))))


def compute_settings_tag(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:8]


def match_rows(build_rows: KeyedRows, probe_rows: KeyedRows) -> dict[int, int]:
    """One-to-one hash join. Return the matching probe row ID for each matched build row ID.

    Duplicates match in order: the n-th probe row with a key matches the n-th build row with it.
    A build row may be listed under several keys. `probe_rows` is streamed, and is not consumed
    further once every build row has matched.
    """
    candidates: defaultdict[Hashable, list[int]] = defaultdict(list)
    unmatched_ids = set()
    for key, build_id in reversed(list(build_rows)):  # so that `pop` returns the first duplicate
        candidates[key].append(build_id)
        unmatched_ids.add(build_id)
    matches = {}
    for key, probe_id in probe_rows:
        while candidates.get(key):
            if (build_id := candidates[key].pop()) in unmatched_ids:
                unmatched_ids.remove(build_id)
                matches[build_id] = probe_id
                break
        if not unmatched_ids:
            break
    return matches
