"""Matches the sentences of a merge's source store to the sentences of its target store.

A sentence's key begins with a digest of its input row and `source` column, so duplicates share a
digest. The join runs in passes, strictest first, each over the sentences that are still unmatched.
Within a pass, the n-th duplicate in one store matches the n-th in the other.

1. The same key, if it has a tag (a row of a file) or a nonce (a row of one `append` call).
2. The same digest and line. From here on, rows that are equal by coincidence are left out.
3. The same `source`, line, text and column values. Format 1 gave 1 and 1.0 different digests.
4. The same digest at any line, if the stores have different rows at some line of that `source`.
   Otherwise they hold two ranges of one file, and equal rows at two lines are distinct sentences.

A redacted digest hashes fewer columns than its unredacted copy. So before the first pass, the rows
that share a text with a redacted row get a digest of only their source, text and `--set` values.
"""

import json
from collections.abc import Callable

import numpy as np
import pyarrow as pa

from saeml_schema.database import Connection, connect, quote_identifier
from saeml_schema.errors import format_list
from saeml_schema.format.column_types import get_user_column_types
from saeml_schema.format.row_identity import (
    KEY_DIGEST_SQL,
    KEY_TAG_SQL,
    REDACTION_MARK,
    VARIANT_SETTING,
    compute_settings_tag,
)
from saeml_schema.format.table_schemas import KEY_COLUMN, NONCE_SEPARATOR
from saeml_schema.read.snapshot import Snapshot
from saeml_schema.write.erasure_source_records import read_settings

_SIDES = ("target", "source")  # each has a table SIDE_keys and a view SIDE_unmatched
_HAS_NONCE_SQL = f"contains(split_part(key, '-', 2), '{NONCE_SEPARATOR}')"


def match_sentence_ids(
    target: Snapshot, source: Snapshot, warn: Callable[[str], None]
) -> np.ndarray:
    """Return the target ID of each `source` sentence, in ID order, or -1 if it has no match."""
    snapshots = {"target": target, "source": source}
    with connect() as database:
        database.execute("CREATE TABLE matches (target_id BIGINT, source_id BIGINT)")
        for side, snapshot in snapshots.items():
            snapshot.storage.register_filesystem(database)
            database.execute(f"""
                CREATE TABLE {side}_keys AS SELECT sentence, source, line, {KEY_COLUMN} AS key,
                    {KEY_DIGEST_SQL} AS digest, {KEY_TAG_SQL} AS tag
                FROM ({snapshot.views.select_keys()});
                CREATE VIEW {side}_unmatched AS
                FROM {side}_keys WHERE sentence NOT IN (SELECT {side}_id FROM matches)""")
        _coarsen_redacted_digests(database, snapshots)
        is_identifying = f"WHERE tag <> '' OR {_HAS_NONCE_SQL}"
        _match_on(database, "key", dict.fromkeys(_SIDES, is_identifying))
        _exclude_coincidences(database)
        _match_on(database, "digest, line")
        # Pass 3 reads the texts, so it runs only if it has candidates.
        probe_sql = "FROM target_unmatched SEMI JOIN source_unmatched USING (source, line) LIMIT 1"
        has_user_columns = any(map(get_user_column_types, (target.manifest, source.manifest)))
        if has_user_columns and database.execute(probe_sql).fetchall():
            _match_on(database, "source, line, row_hash", _build_row_hash_joins(snapshots))
        _match_moved_rows(database, warn)
        matches = database.execute("FROM matches").fetchnumpy()
    source_ids = source.manifest.texts.get_ids()
    target_ids = np.full(len(source_ids), -1)
    target_ids[np.searchsorted(source_ids, matches["source_id"])] = matches["target_id"]
    return target_ids


def _match_on(database: Connection, columns: str, joins: dict[str, str] | None = None) -> None:
    """Run one pass on `columns`. `joins` has SQL, by side, that adds columns or filters rows."""
    target_sql, source_sql = (
        f"""SELECT sentence, {columns},
                row_number() OVER (PARTITION BY {columns} ORDER BY sentence) AS occurrence
            FROM {side}_unmatched {joins[side] if joins else ""}"""
        for side in _SIDES
    )
    database.execute(f"""
        INSERT INTO matches SELECT lhs.sentence, rhs.sentence
        FROM ({target_sql}) AS lhs JOIN ({source_sql}) AS rhs USING ({columns}, occurrence)""")


def _coarsen_redacted_digests(database: Connection, snapshots: dict[str, Snapshot]) -> None:
    is_redacted = f"contains(digest, '{REDACTION_MARK}')"
    probe_sql = " UNION ALL ".join(f"FROM {side}_keys WHERE {is_redacted}" for side in _SIDES)
    if not database.execute(f"{probe_sql} LIMIT 1").fetchall():
        return
    database.register("shared_settings", _build_shared_settings(list(snapshots.values())))
    rows_sql = " UNION ALL ".join(
        f"""SELECT '{side}' AS side, sentence, {is_redacted} AS is_redacted, settings,
                md5(to_json([source, text])) AS text_hash
            FROM {side}_keys LEFT JOIN shared_settings USING (source, tag)
            JOIN (SELECT sentence, text FROM ({snapshot.views.select_sentences()}))
            USING (sentence)"""
        for side, snapshot in snapshots.items()
    )
    database.execute(f"""
        CREATE TABLE coarse AS SELECT side, sentence, md5(concat(text_hash, settings)) AS new_digest
        FROM ({rows_sql}) QUALIFY bool_or(is_redacted) OVER (PARTITION BY text_hash)""")
    for side in _SIDES:
        database.execute(f"""
            UPDATE {side}_keys SET digest = new_digest, key = new_digest || key[length(digest) + 1:]
            FROM coarse WHERE side = '{side}' AND coarse.sentence = {side}_keys.sentence""")


def _build_shared_settings(snapshots: list[Snapshot]) -> pa.Table:
    """Return, by source and tag, the `--set` values that no record of that source has lost."""
    records = [record for snapshot in snapshots for record in read_settings(snapshot)]
    shared_names: dict[str, set[str]] = {}
    for source, settings in records:
        shared_names.setdefault(source, settings.keys() - {VARIANT_SETTING}).intersection_update(
            settings
        )
    values = {
        (source, compute_settings_tag(settings)): "".join(
            json.dumps(settings[name]) for name in sorted(shared_names[source])
        )
        for source, settings in records
    }
    rows = [
        {"source": source, "tag": tag, "settings": text} for (source, tag), text in values.items()
    ]
    return pa.Table.from_pylist(
        rows, pa.schema(dict.fromkeys(["source", "tag", "settings"], "string"))
    )


def _exclude_coincidences(database: Connection) -> None:
    """Exclude from matching the untagged source rows that only happen to equal a target row.

    Separate corpora have rows such as "Yes." in common. So where the stores have different rows at
    some line of a `source`, a run of consecutive rows that all occur in the target is shared only
    if it has evidence: two rows that are unique in both stores. One such row at the same line is
    enough only if it has no nonce, by which pass 1 would have found its copy.
    """
    database.execute(f"""
        DELETE FROM source_keys WHERE sentence IN (
            WITH target_digests AS (
                SELECT digest, count(*) AS target_count, min(line) AS target_line
                FROM target_unmatched GROUP BY digest
            ), diverged AS (
                SELECT DISTINCT source FROM source_unmatched
                SEMI JOIN target_keys USING (source, line)
                ANTI JOIN target_keys AS equal_rows USING (digest, line) WHERE tag = ''
            ), candidates AS (
                SELECT sentence, source, target_count,
                    line = target_line AND NOT {_HAS_NONCE_SQL} AS has_same_line,
                    target_count = 1 AND count(*) OVER (PARTITION BY digest) = 1 AS is_unique,
                    count_if(target_count IS NULL)
                        OVER (PARTITION BY source ORDER BY sentence) AS run
                FROM source_unmatched SEMI JOIN diverged USING (source)
                LEFT JOIN target_digests USING (digest) WHERE tag = ''
            )
            SELECT sentence FROM candidates WHERE target_count IS NOT NULL
            QUALIFY sum(is_unique::INTEGER * (1 + has_same_line::INTEGER))
                OVER (PARTITION BY source, run) < 2)""")


def _build_row_hash_joins(snapshots: dict[str, Snapshot]) -> dict[str, str]:
    """Return a join for each side that adds `row_hash`, the hash of the text and column values."""
    columns = {
        side: set(map(str.lower, get_user_column_types(snapshot.manifest)))
        for side, snapshot in snapshots.items()
    }
    joins = {}
    for side, snapshot in snapshots.items():
        values_sql = "".join(
            rf", regexp_replace({quote_identifier(name)}::VARCHAR, '^(-?\d+)\.0+$', '\1')"
            if name in columns[side]
            else ", NULL"
            for name in sorted(columns["target"] | columns["source"])
        )
        joins[side] = f"""JOIN (
            SELECT sentence, md5(to_json([text, language{values_sql}])) AS row_hash
            FROM ({snapshot.views.select_sentences()})) USING (sentence)"""
    return joins


def _match_moved_rows(database: Connection, warn: Callable[[str], None]) -> None:
    """Run pass 4, and warn of named sources whose rows differ between the stores."""
    database.execute("""
        CREATE TABLE diverged AS
        SELECT source, bool_or(unmatched.tag = stored.tag AND stored.tag <> '') AS is_named FROM (
            SELECT source, line, tag, 'source' AS side FROM target_unmatched UNION
            SELECT source, line, tag, 'target' FROM source_unmatched
        ) AS unmatched JOIN (
            SELECT DISTINCT source, line, tag, 'target' AS side FROM target_keys UNION ALL
            SELECT DISTINCT source, line, tag, 'source' FROM source_keys
        ) AS stored USING (source, line, side)
        WHERE unmatched.tag = stored.tag OR '' IN (unmatched.tag, stored.tag) GROUP BY source""")
    _match_on(database, "digest", dict.fromkeys(_SIDES, "SEMI JOIN diverged USING (source)"))
    rows = database.execute("SELECT source FROM diverged WHERE is_named ORDER BY 1").fetchall()
    if source_names := [name for (name,) in rows]:
        warn(
            f"The stores have different rows under the name {format_list(source_names)}. "
            "The rows of both are kept, so a line may have two sentences."
        )
