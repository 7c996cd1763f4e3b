"""Explains a SQL error that comes from using a text column as a number."""

import re

import duckdb

from saeml_schema.database import quote_identifier
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.read.snapshot import Snapshot

_NUMERIC = "(U?INT|DOUBLE|FLOAT|DECIMAL)"
_TYPE_ERROR = re.compile(
    rf"Could not convert string .* to {_NUMERIC}"
    rf"|Cannot (compare|mix) .*(VARCHAR.*{_NUMERIC}|{_NUMERIC}.*VARCHAR)"
    r"|No function matches .*'([-+*/%]|abs|avg|mean|sum|round|corr|stddev\w*|ln|log\w*)\(.*VARCHAR"
)
# The value that best explains the type ranks first: one that is not a number in any notation, then
# a marker or a decimal comma, then one with a leading zero, then one with a trailing zero.
_CAUSE_SQL = r"""
    SELECT avg((number IS NOT NULL)::INTEGER),
        arg_min((value, sentence, source, line), (CASE
            WHEN list_contains(?, lower(trim(value))) THEN 1
            WHEN number IS NULL THEN regexp_full_match(value, '[-+]?[0-9]+,[0-9]+')::INTEGER
            WHEN regexp_matches(value, '^-?0[0-9]') THEN 2
            WHEN regexp_matches(value, '\.[0-9]*0$') THEN 3
            ELSE 4 END, sentence))
    FROM (
        SELECT sentence, source, line, s.{column} AS value, TRY_CAST(s.{column} AS DOUBLE) AS number
        FROM ({sentences}) AS s)
    WHERE value IS NOT NULL"""


def explain_text_column(snapshot: Snapshot, error: duckdb.Error, sql: str, message: str) -> str:
    """If `error` is from a text column of `sql`, add to `message` the value that made it text."""
    if not _TYPE_ERROR.search(str(error)):
        return message
    from saeml_schema.format.column_values import MISSING_VALUES  # imports PyArrow

    causes = []
    for name, dtype in get_user_column_types(snapshot.manifest).items():
        if dtype == "text" and re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", f"{sql} {error}"):
            sentences_sql = snapshot.views.select_sentences()
            cause_sql = _CAUSE_SQL.format(column=quote_identifier(name), sentences=sentences_sql)
            with snapshot.open_cursor() as cursor:
                ((share, cause),) = cursor.execute(cause_sql, [list(MISSING_VALUES)]).fetchall()
            if cause:
                causes.append((share, name, *cause))
    if not causes:
        return message
    _, name, value, sentence_id, source, line = max(causes)  # the column that is most numeric
    return (
        f"{message.rstrip('.')}. The column {name} is text: sentence {sentence_id} ({source}, line "
        f"{line}) has {value!r:.60}. To use its numbers, write "
        f"TRY_CAST({quote_identifier(name)} AS DOUBLE)."
    )
