"""Build SQL predicates on the `sentences` table, for the experiments and the studies."""

from saeml.api.queries import StoreReader
from saeml_schema.database import quote_literal
from saeml_schema.errors import SaedbError


def wrap_condition(condition: str | None) -> str:
    """Parenthesize a user's SQL condition. The newline ends any trailing `--` comment."""
    return f"({condition or 'true'}\n)"


def has_sentences(store: StoreReader, condition: str) -> bool:
    return bool(store.sql(f"FROM sentences WHERE {condition} LIMIT 1").fetchall())


def build_segment_filter(segment: str) -> str:
    return f"sentence IN (SELECT sentence FROM segments WHERE segment = {quote_literal(segment)})"


def build_zero_shot_filter(store: StoreReader, where: str | None) -> str:
    """Return a predicate for the stored prompts to search for instruction and heading features.

    It selects the condition ZS, and falls back to monolingual prompts, preferably without a
    reminder. The filler wording is not an instruction, so it is the last fallback.
    """
    fallbacks = [f"NOT {build_segment_filter('reminder')}", "true"]
    if "condition" in (columns := store.sql("FROM sentences").columns):
        monolingual = "NOT regexp_matches(condition::VARCHAR, 'EHP|ETI|=')"
        fallbacks[:0] = [f"{monolingual} AND {fallback}" for fallback in fallbacks]
        fallbacks.insert(0, "condition::VARCHAR = 'ZS'")
    if "wording" in columns:
        not_filler = "wording::VARCHAR IS DISTINCT FROM 'filler'"
        fallbacks[:0] = [f"{not_filler} AND {fallback}" for fallback in fallbacks]
    required = f"{wrap_condition(where)} AND {build_segment_filter('instruction')}"
    for fallback in fallbacks:
        if has_sentences(store, predicate := f"{required} AND {fallback}"):
            return predicate
    scope = f" where {where}" if where else ""
    raise SaedbError(
        f"No sentence{scope} has an instruction segment. Make prompts with: saedb prompts"
    )
