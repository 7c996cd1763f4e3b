"""The row digest is part of the format, so it must equal the standard library's encoding."""

import hashlib
import json

from hypothesis import given
from hypothesis import strategies as st

from saeml_schema.format.column_values import JsonString, strip_zero_fraction, to_text
from saeml_schema.format.row_identity import compute_row_digest, normalize_boolean

TEXTS = st.text() | st.text('"\\/\b\f\n\r\t\x00\x1f\x7f\u2028,: é')
VALUES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.dates(), TEXTS, TEXTS.map(JsonString)
)
SPANS = st.lists(st.tuples(TEXTS, st.integers(0, 10**9), st.integers(0, 10**9)), max_size=2)


@given(TEXTS, st.dictionaries(TEXTS, VALUES, max_size=4), SPANS)
def test_compute_row_digest_equals_hash_of_json_dumps(text, columns, spans):
    cells = [
        (name.lower(), strip_zero_fraction(normalize_boolean(to_text(value) or "")))
        for name, value in columns.items()
    ]
    content = ["source", text, sorted(cell for cell in cells if cell[1]), spans]
    expected = hashlib.sha256(json.dumps(content, ensure_ascii=False).encode()).hexdigest()[:24]
    assert compute_row_digest("source", text, columns, spans) == expected
