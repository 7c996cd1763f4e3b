"""Read and validate a sheet of sentence triplets, and transliterate Serbian Cyrillic to Latin."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from saeml_ingest.inputs.read_options import InputSpec, ReadOptions
from saeml_ingest.inputs.rows import Row
from saeml_ingest.inputs.script_detection import count_letters_by_script, detect_script
from saeml_ingest.inputs.source_resolver import open_sources
from saeml_schema.errors import SaedbError, format_list, warn
from saeml_schema.format.column_values import to_text

_LATIN_LETTERS = "a b v g d đ e ž z i j k l lj m n nj o p r s t ć u f h c č dž š"
CYRILLIC_TO_LATIN = dict(zip("абвгдђежзијклљмнњопрстћуфхцчџш", _LATIN_LETTERS.split(), strict=True))
_LATIN_TO_CYRILLIC = {latin: cyrillic for cyrillic, latin in CYRILLIC_TO_LATIN.items()}
_VARIANTS = ("original", "paraphrase", "random")
_COLUMN_NAMES = {"en": ("en", "english"), "sr": ("sr", "serbian", "cyrillic", "sr_cyrl")}
_SCRIPTS = {"en": "Latn", "sr": "Cyrl"}
_MAX_REPORTED_ERRORS = 20


class _Cell(NamedTuple):
    item: Any
    language: str
    variant: str
    text: str
    location: str


def to_latin(text: str) -> str:
    """Transliterate `text`. A digraph follows its word's case: ЉУБАВ is LJUBAV, Љубав is Ljubav."""
    text, letters = unicodedata.normalize("NFD", text), []  # splits accents from vowels such as ѝ
    for index, character in enumerate(text):
        latin = CYRILLIC_TO_LATIN.get(character.lower(), character)
        if character.isupper() and latin != character:
            before, after = text[max(index - 1, 0) : index], text[index + 1 : index + 2]
            is_all_caps = after.isupper() or (before.isupper() and not after.islower())
            latin = latin.upper() if is_all_caps else latin.capitalize()
        letters.append(latin)
    return unicodedata.normalize("NFC", "".join(letters))


def find_ambiguous_words(text: str) -> list[str]:
    """Return the Cyrillic words that do not round-trip through Latin, such as инјекција."""

    def to_cyrillic(word: str) -> str:
        return re.sub("lj|nj|dž|.", lambda match: _LATIN_TO_CYRILLIC.get(match[0], match[0]), word)

    words = re.findall(f"[{''.join(CYRILLIC_TO_LATIN)}]+", text.lower())
    return [word for word in words if to_cyrillic(to_latin(word)) != word]


def read_triplets(
    sheet: InputSpec, word_range: tuple[int, int], options: ReadOptions
) -> list[dict[str, Any]]:
    headers = [f"{name}_original" for names in _COLUMN_NAMES.values() for name in names]
    options = replace(options, expected_columns=["item", "variant", *headers])
    sources = open_sources([sheet], options)
    cells = [cell for source in sources for row in source.iter_rows() for cell in _iter_cells(row)]
    if not cells:
        raise SaedbError("The sheet has no rows.")
    if errors := [*_iter_structure_errors(cells), *_iter_script_errors(cells)]:
        if (omitted_count := len(errors) - _MAX_REPORTED_ERRORS) > 0:
            errors[_MAX_REPORTED_ERRORS:] = [f"And {omitted_count} more."]
        raise SaedbError("\n".join(errors))

    (min_words, max_words), rows = word_range, []
    for item, language, variant, text, location in cells:
        if language == "en" and not min_words <= (count := len(text.split())) <= max_words:
            warn(f"{location}: expected {min_words} to {max_words} words, got {count} words.")
        if len(count_letters_by_script(text)) > 1:
            warn(f"{location}: the sentence has words in another script.")
        if words := find_ambiguous_words(text):
            warn(f"{location}: {format_list(words)} would not round-trip through Latin script.")
        row = {"item": item, "variant": variant, "language": language}
        if language == "sr":
            rows.append(row | {"script": "Latn", "text": to_latin(text)})
        rows.append(row | {"script": _SCRIPTS[language], "text": text})
    return rows


def _iter_cells(row: Row) -> Iterator[_Cell]:
    if row.is_empty:
        return
    values = {re.sub(r"[\s-]+", "_", key.strip().lower()): row.values[key] for key in row.values}
    row, is_long_format = row._replace(values=values), "variant" in values
    item = row.get("item", "id") if is_long_format or {"item", "id"} & set(values) else row.line
    variants = [str(row.get("variant")).strip().lower()] if is_long_format else _VARIANTS
    if item is None:
        raise row.build_error("the item column is empty.")
    if variants[0] not in _VARIANTS:
        raise row.build_error(f"variant {variants[0]!r} is not one of: {format_list(_VARIANTS)}.")
    for language, names in _COLUMN_NAMES.items():
        for variant in variants:
            columns = names if is_long_format else [f"{name}_{variant}" for name in names]
            if not set(columns) & set(values):
                raise row.build_error(f"no column {columns[0]}. Available: {format_list(values)}.")
            text = (to_text(row.get(*columns)) or "").strip()
            yield _Cell(item, language, variant, text, f"{row.location}, {language} {variant}")


def _iter_structure_errors(cells: list[_Cell]) -> Iterator[str]:
    """Yield a message for each empty, duplicate or missing sentence."""
    by_key: dict[tuple[Any, str, str], _Cell] = {}
    by_text: dict[str, _Cell] = {}
    for cell in cells:
        if not cell.text:
            yield f"{cell.location}: the sentence is empty."
        elif (first := by_text.setdefault(" ".join(cell.text.lower().split()), cell)) is not cell:
            yield f"{cell.location}: this is the same sentence as {first.location}."
        if (first := by_key.setdefault(cell[:3], cell)) is not cell:
            yield f"{cell.location}: item {cell.item} is already defined in {first.location}."
    for item, first in {cell.item: cell for cell in reversed(cells)}.items():
        if missing_variants := [name for name in _VARIANTS if (item, "en", name) not in by_key]:
            yield f"{first.location}: item {item} has no row for {format_list(missing_variants)}."


def _iter_script_errors(cells: list[_Cell]) -> Iterator[str]:
    for _, language, _, text, location in cells:
        words, script = re.findall(r"\w+", text), _SCRIPTS[language]
        if text and detect_script(text) != script:
            yield f"{location}: the sentence is in {detect_script(text)}, not {script}."
        elif mixed_words := [word for word in words if len(count_letters_by_script(word)) > 1]:
            yield f"{location}: {format_list(mixed_words)} mixes scripts."
        elif letters := sorted({char for char in to_latin(text) if detect_script(char) == "Cyrl"}):
            yield f"{location}: {format_list(letters)} is not a Serbian letter."
