"""The schema of every table, declared once in DuckDB types. Arrow schemas are derived from these.

Side tables are small auxiliary tables, such as `labels`. Adding a table or column to `SIDE_TABLES`
needs no new format version: a column that is missing from an older file reads as NULL. Each
column also needs a declaration in `lineage.py`.
"""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa

KEY_COLUMN = "_key"
NONCE_SEPARATOR = "."  # precedes the random suffix of an appended row's key
SPECIAL_SEGMENT = "special"  # the segment of BOS, EOS and the tokens that a chat template adds
DEFAULT_SEGMENT = "text"  # the segment of a token that no span covers

_ARROW_TYPE_NAMES = {
    "VARCHAR": "string",
    "BOOLEAN": "bool",
    "INTEGER": "int32",
    "BIGINT": "int64",
    "FLOAT": "float32",
    "DOUBLE": "float64",
    "DATE": "date32",
    "TIMESTAMP": "timestamp[us]",
}

Columns = dict[str, str]  # column name -> DuckDB type


def parse_columns(declaration: str) -> Columns:
    return dict(column.split() for column in declaration.split(",") if column)


SENTENCE_COLUMNS = parse_columns(
    "sentence BIGINT, text VARCHAR, language VARCHAR, script VARCHAR, source VARCHAR, line BIGINT"
)
SEGMENT_COLUMNS = parse_columns("sentence BIGINT, segment VARCHAR, start INTEGER, stop INTEGER")
TOKEN_COLUMNS = parse_columns(
    "sentence BIGINT, position INTEGER, token_id INTEGER, token VARCHAR, start INTEGER,"
    "stop INTEGER, segment VARCHAR"
)
INDEX_COLUMNS = parse_columns(
    "feature INTEGER, sentence BIGINT, position INTEGER, segment VARCHAR, value FLOAT"
)
STATS_COLUMNS = parse_columns(
    "feature INTEGER, n_tokens INTEGER, n_sentences INTEGER, sum DOUBLE, max FLOAT"
)
EXAMPLE_COLUMNS = parse_columns(
    "feature INTEGER, sentence BIGINT, position INTEGER, value FLOAT, token VARCHAR,"
    "start INTEGER, stop INTEGER, context VARCHAR"
)
SAE_COLUMNS = parse_columns(
    "sae VARCHAR, model VARCHAR, layer INTEGER, hook VARCHAR, width INTEGER, architecture VARCHAR,"
    "l0 DOUBLE, explained_variance DOUBLE, release VARCHAR, neuronpedia_id VARCHAR,"
    "revision VARCHAR, dtype VARCHAR, bos BOOLEAN, chat_template VARCHAR, tokenizer VARCHAR,"
    "context BIGINT, centred BOOLEAN, lossless BOOLEAN, weights VARCHAR, model_weights VARCHAR,"
    "environments VARCHAR, whole_context BIGINT"
)


class SideTable(NamedTuple):
    columns: Columns
    key_columns: list[str]  # an upsert replaces the stored rows with the same key
    internal_columns: str = ""  # declarations of the columns that SQL does not show

    @property
    def stored_columns(self) -> Columns:
        return self.columns | parse_columns(self.internal_columns)


SIDE_TABLES = {
    "labels": SideTable(
        parse_columns("sae VARCHAR, feature INTEGER, label VARCHAR, source VARCHAR, score DOUBLE"),
        ["sae", "feature", "source"],
        "evidence VARCHAR",
    ),
    "outcomes": SideTable(
        parse_columns(
            "model VARCHAR, chat BOOLEAN, language VARCHAR, condition VARCHAR, source VARCHAR,"
            "line BIGINT, id VARCHAR, prediction VARCHAR, answer VARCHAR, correct BOOLEAN,"
            "output VARCHAR, question_hash VARCHAR, model_weights VARCHAR, text_md5 VARCHAR,"
            "script VARCHAR, wording VARCHAR, instruction_position VARCHAR, template VARCHAR,"
            "n_options INTEGER, intervention VARCHAR, scoring VARCHAR, log_probability DOUBLE,"
            "kl DOUBLE"
        ),
        ["model", "chat", "condition", "text_md5", "intervention", "scoring"],
    ),
    "feature_sets": SideTable(
        parse_columns("name VARCHAR, sae VARCHAR, feature INTEGER, origin VARCHAR"),
        ["name"],
        "group_key VARCHAR",
    ),
    "feature_logits": SideTable(
        parse_columns("sae VARCHAR, feature INTEGER, rank INTEGER, token VARCHAR, effect FLOAT"),
        ["sae"],
    ),
    "feature_neighbours": SideTable(
        parse_columns("sae VARCHAR, feature INTEGER, neighbour INTEGER, cosine FLOAT"), ["sae"]
    ),
    "sources": SideTable(
        parse_columns("source VARCHAR, settings VARCHAR, path VARCHAR, details VARCHAR"),
        ["source", "settings"],
    ),
    "label_sheets": SideTable(parse_columns("source VARCHAR, path VARCHAR"), ["source"]),
    "cleared_labels": SideTable(
        parse_columns("sae VARCHAR, feature INTEGER, revision VARCHAR"),
        ["sae", "feature", "revision"],
    ),
}
_INTERNAL_TABLE_NAMES = ("sources", "label_sheets", "cleared_labels")  # not visible to SQL
SQL_TABLE_NAMES = (
    *("sentences", "segments", "saes", "tokens", "activations", "feature_stats"),
    *(name for name in SIDE_TABLES if name not in _INTERNAL_TABLE_NAMES),
)


def to_arrow_type(sql_type: str) -> "pa.DataType":
    import pyarrow as pa

    return pa.json_() if sql_type == "JSON" else pa.type_for_alias(_ARROW_TYPE_NAMES[sql_type])


def to_arrow_schema(columns: Columns) -> "pa.Schema":
    import pyarrow as pa

    return pa.schema({name: to_arrow_type(sql_type) for name, sql_type in columns.items()})


def get_side_table_schema(name: str) -> "pa.Schema":
    return to_arrow_schema(SIDE_TABLES[name].stored_columns)
