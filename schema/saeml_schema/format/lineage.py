"""Column lineage: what each side-table column derives from, and so what a deletion does to it.

`write/erasure.py` applies these declarations in every commit and pack. A test fails for a column of
`SIDE_TABLES` that `SIDE_TABLE_LINEAGE` lacks.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from enum import Enum, auto

import msgspec

MODEL_LABEL_PREFIX = "model:"  # of the source of a label that a model wrote from stored texts
IS_MODEL_LABEL_SQL = (
    f"(score IS NOT NULL OR coalesce(starts_with(source, '{MODEL_LABEL_PREFIX}'), false))"
)
EVIDENCE_DIGEST_LENGTH = 16  # hexadecimal digits


class Lineage(Enum):
    INDEPENDENT = auto()  # from weights or options; holds no user data
    USER = auto()  # user data that belongs to its row alone, and is deleted with the row
    SAE = auto()  # an SAE's name; the row is deleted with the SAE
    TEXT_DIGEST = auto()  # a text's MD5; the row is deleted with the last sentence of that text
    EVIDENCE = auto()  # see `build_evidence`; the row is deleted with any one of those texts
    CELL = auto()  # copied from that text's column of the same name, and changed with it
    ANSWER = auto()  # computed from that text's column `answer`; NULL once that changes
    SOURCE_NAME = auto()  # NULL once the last sentence of that source is deleted
    QUERY = auto()  # a command, which may quote any user data; NULL once that data is deleted
    GROUP_KEY = auto()  # see `build_group_key`; the set is renamed once such a value is deleted
    LABEL_SOURCE = auto()  # the row is deleted with the last label of that source
    SOURCE_RECORD = auto()  # describes an input's sentences; see `erasure_source_records.py`


def _map_columns(**columns_by_lineage: str) -> dict[str, Lineage]:
    return {
        column: Lineage[name.upper()]
        for name, columns in columns_by_lineage.items()
        for column in columns.split()
    }


SIDE_TABLE_LINEAGE = {
    "labels": _map_columns(
        sae="sae", independent="feature score _revision", user="label source", evidence="evidence"
    ),
    "outcomes": _map_columns(
        text_digest="text_md5",
        cell="language script condition id answer wording instruction_position template",
        answer="correct log_probability",
        source_name="source",
        user="prediction output question_hash intervention",
        independent="model chat line model_weights n_options scoring kl",
    ),
    "feature_sets": _map_columns(
        sae="sae", independent="feature", user="name", query="origin", group_key="group_key"
    ),
    "feature_logits": _map_columns(sae="sae", independent="feature rank token effect"),
    "feature_neighbours": _map_columns(sae="sae", independent="feature neighbour cosine"),
    "sources": _map_columns(source_record="source settings path", independent="details"),
    "label_sheets": _map_columns(label_source="source", user="path"),
    "cleared_labels": _map_columns(sae="sae", independent="feature revision"),
}
# For a table or column that a later release added.
_LINEAGE_BY_COLUMN_NAME = {"sae": Lineage.SAE, "text_md5": Lineage.TEXT_DIGEST}


def get_lineage(table_name: str, column: str) -> Lineage:
    default = _LINEAGE_BY_COLUMN_NAME.get(column, Lineage.USER)
    return SIDE_TABLE_LINEAGE.get(table_name, {}).get(column, default)


def compute_text_digest(text: str) -> str:
    return hashlib.md5(text.encode()).hexdigest()


def build_evidence(texts: Iterable[str]) -> str:
    """Return `labels.evidence` for a label written from `texts`, which are whole stored texts."""
    return " ".join(sorted({compute_text_digest(text)[:EVIDENCE_DIGEST_LENGTH] for text in texts}))


def build_group_key(parent_name: str, values: Iterable[object]) -> str:
    """Return `feature_sets.group_key` for the set that saedb named after a group's `values`."""
    texts = [str(value) for value in values if value is not None]
    return msgspec.json.encode((parent_name, texts)).decode()


def parse_group_key(key: str) -> tuple[str, list[str]]:
    """Invert `build_group_key`. A damaged key must not block a deletion, and has no values."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(key, type=tuple[str, list[str]])
    return "", []
