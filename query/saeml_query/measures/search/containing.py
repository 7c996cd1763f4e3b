"""The `containing` measure: the sentences that match a pattern, by the same rules as `find`."""

import numpy as np

from saeml_query.engine.result_builder import wrap_result_table
from saeml_query.engine.selection import Selection
from saeml_query.engine.text_search import find_occurrences
from saeml_query.render.result import Result


def find_containing_sentences(
    selection: Selection, pattern: str, regex: bool, case: bool
) -> Result:
    context, occurrences = selection.context, find_occurrences(selection, pattern, regex, case)
    arrays = np.unique(occurrences.sentence_ids, return_index=True, return_counts=True)
    ids, first_indices, counts = (array[: selection.limit or None] for array in arrays)
    starts, stops = occurrences.starts[first_indices], occurrences.stops[first_indices]
    columns = {"sentence": ids, "occurrences": counts, "start": starts, "stop": stops}
    matches = context.register_arrays("matches", columns, "match counts and first match offsets")
    texts = f"(SELECT sentence, language, script, text FROM {context.select_texts(ids)})"
    context.execute(
        "CREATE TEMP TABLE result AS SELECT sentence, language, script, occurrences, start, stop, "
        f"text FROM {matches} JOIN {texts} USING (sentence) ORDER BY sentence"
    )
    return wrap_result_table(context)
