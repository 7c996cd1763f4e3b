"""Finds the stored commands, such as a feature set's `origin`, that quote deleted data.

A command is not parsed, since it may be Python, a shell command, SQL or a regular expression. It
quotes deleted data if one of its fragments occurs in that data, and nowhere in the remaining data.
"""

import re
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from saeml_schema.format.row_identity import SPANS_COLUMN, normalize_value
from saeml_schema.format.table_schemas import KEY_COLUMN
from saeml_schema.read.parquet_reader import filter_by_sentence, read_rows, read_spans, read_table
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.erasure_text_loss import TextLoss, iter_sentence_tables
from saeml_schema.write.side_tables import is_in

# The text between quotes and wildcards, the phrases in that text, and the words.
_FRAGMENT_PATTERNS = (r"""\w(?:[^'"%\\]*\w)?""", r"\w[\w ]*", r"[^\W_]+")
# What a command has besides user data: outside of quotes, its name and its options with their
# numbers, and anywhere, SQL keywords.
_COMMAND_SYNTAX = re.compile(
    r"""(?P<literal>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
    r"|^saedb [a-z -]+ STORE|(?<= )--[a-z-]+( -?[\d.]+(?= |$))?"
    r"|^store\.\w+|(\(|, )[a-z_]+=((-?[\d.]+|True|False|None)(?=[,)]))?|\.limit\(\d+\)"
    r"|^(a list|edit_set)$| \(edited\)$"  # the origins and the suffix that saedb itself writes
)
_SQL_KEYWORD = re.compile(r"(?<= )(AND|OR|NOT|IN|IS|NULL|I?LIKE|BETWEEN)\b")
_SIDE_TABLE_REFERENCE = re.compile(r"label|only|without|feature_sets|outcomes", re.IGNORECASE)
_UNQUOTED_COLUMNS = ["sentence", KEY_COLUMN, "line"]

Values = Iterable[pa.Array | pa.ChunkedArray]


def find_quoting_queries(
    queries: Iterable[str], deleted: Values | None, remaining: Values
) -> set[str]:
    """Return the `queries` that quote `deleted`. Both streams are read only as far as needed.

    If `deleted` is None, it is unknown, and may have been anything but the syntax of a command.
    """
    fragments_by_query = {query: _split_fragments(_strip_syntax(query)) for query in queries}
    fragments = set[str]().union(*fragments_by_query.values())
    if deleted is not None:
        fragments -= _find_absent_fragments(fragments, deleted)
    quotations = _find_absent_fragments(fragments, remaining)
    return {query for query, texts in fragments_by_query.items() if quotations & texts}


def find_deleted_values(values: set[str], deleted: Values | None, remaining: Values) -> set[str]:
    """Return the `values` that equal a cell of `deleted`, if it is known, but none that remains."""
    if deleted is not None:
        values = values - _find_absent_values(values, deleted)
    return _find_absent_values(values, remaining)


def reads_side_tables(query: str) -> bool:
    """Return whether `query` may select by a label, a set or an outcome, and so quote one."""
    return bool(_SIDE_TABLE_REFERENCE.search(query))


def iter_lost_values(base: Snapshot, loss: TextLoss) -> Iterator[pa.Array | pa.ChunkedArray]:
    texts = base.manifest.texts
    yield pa.array(list(loss.dropped_ids), pa.string())
    for part in texts.find_parts(loss.deleted_ids):
        yield from read_rows(base, part.file, loss.deleted_ids).drop(_UNQUOTED_COLUMNS).columns
        yield filter_by_sentence(read_spans(base, [part]), loss.deleted_ids)["segment"]
    for name, ids in loss.changed_ids.items():
        if name == SPANS_COLUMN:
            for part in texts.find_parts(ids):
                yield filter_by_sentence(read_spans(base, [part]), ids)["segment"]
        else:
            yield from (rows[name] for rows in iter_sentence_tables(base, ids, name))


def iter_stored_values(snapshot: Snapshot) -> Iterator[pa.Array | pa.ChunkedArray]:
    yield pa.array(list(snapshot.manifest.saes), pa.string())
    for part in snapshot.manifest.texts:
        rows = read_table(snapshot, part.file)
        yield pa.array(rows.column_names)
        yield from rows.drop(_UNQUOTED_COLUMNS).columns
        yield read_spans(snapshot, [part])["segment"]


def _strip_syntax(query: str) -> str:
    """Replace the syntax by quotes, which end a fragment."""
    return _SQL_KEYWORD.sub("'", _COMMAND_SYNTAX.sub(lambda match: match["literal"] or "'", query))


def _split_fragments(query: str) -> set[str]:
    variants = query, query.replace("''", "'"), re.sub(r"\\[A-Za-z]", " ", query)  # SQL; `\b`
    matches = (re.findall(pattern, text) for pattern in _FRAGMENT_PATTERNS for text in variants)
    return {text.strip().lower() for texts in matches for text in texts}


def _find_absent_fragments(fragments: set[str], arrays: Values) -> set[str]:
    for array in arrays if fragments else ():
        values = pc.utf8_lower(_get_unique_values(array).cast(pa.string()))
        fragments = {
            text for text in fragments if not pc.any(pc.match_substring(values, text)).as_py()
        }
        if not fragments:
            break
    return fragments


def _find_absent_values(values: set[str], arrays: Values) -> set[str]:
    for array in map(_get_unique_values, arrays) if values else ():
        if array.type == pa.string():
            values = values.difference(array.filter(is_in(array, values)).to_pylist())
        else:
            cells = set(map(normalize_value, array.drop_null().to_pylist()))
            values = {value for value in values if normalize_value(value) not in cells}
        if not values:
            break
    return values


def _get_unique_values(array: pa.Array | pa.ChunkedArray) -> pa.Array:
    if isinstance(array.type, pa.BaseExtensionType):
        array = array.cast(array.type.storage_type)
    return array.unique()
