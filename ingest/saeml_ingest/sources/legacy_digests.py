"""The digests under which an input row may be stored: current, redacted, or of store format 1.

Format 1 hashed 1 and 1.0 differently, and its keys remain after a store has been upgraded.
"""

from collections.abc import Collection, Iterator

from saeml_ingest.inputs.sentences import Sentence
from saeml_ingest.sources.source_state import StoredRow, redact_digest
from saeml_schema.format.row_identity import (
    compute_row_digest,
    get_hashed_columns,
    normalize_legacy_value,
    normalize_value,
)


def has_stored_digest(sentence: Sentence, row: StoredRow, float_columns: Collection[str]) -> bool:
    """Return whether `row` has a digest of `sentence`. Only untagged rows can be from format 1."""
    if (digest := row.digest) == sentence.digest:
        return True
    if (hashed_columns := get_hashed_columns(digest)) is not None:
        # Token IDs have no text until a tokenizer is loaded, and are compared again after that.
        return not sentence.text or digest == redact_digest(sentence, hashed_columns)
    return not row.is_tagged and digest in _iter_legacy_digests(sentence, float_columns)


def list_candidate_digests(sentence: Sentence) -> list[str]:
    """Return `sentence.digest`, followed by its format 1 digests if it has a value such as 1.0."""
    values = sentence.columns.values()
    if all(normalize_legacy_value(value) == normalize_value(value) for value in values):
        return [sentence.digest]
    return list(dict.fromkeys([sentence.digest, *_iter_legacy_digests(sentence)]))


def _iter_legacy_digests(sentence: Sentence, float_columns: Collection[str] = ()) -> Iterator[str]:
    """Yield every digest that format 1 may have computed for `sentence`.

    `float_columns` has the lowercase names of the columns stored as floats. Saving a file again
    may have changed the dtype of one column and not of another.
    """
    stored_values = {name: normalize_value(value) for name, value in sentence.columns.items()}
    for name, value in stored_values.items():
        if name.lower() in float_columns and value.lstrip("-").isdecimal():
            stored_values[name] = f"{value}.0"
    source, text, spans = sentence.source, sentence.text, sentence.spans
    for columns in (sentence.columns, stored_values):
        # The script was hashed only if the input had it, which `Sentence` does not record.
        for script in (None, sentence.script):
            values = columns | {"language": sentence.language, "script": script}
            yield compute_row_digest(source, text, values, spans, normalize_legacy_value)
