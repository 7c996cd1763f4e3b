"""XML readers: generic rows, and the translation formats TMX and XLIFF."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any
from xml.etree.ElementTree import Element, ParseError, iterparse

from saeml_ingest.inputs.read_options import ReadOptions
from saeml_ingest.inputs.rows import Row
from saeml_schema.errors import SaedbError, format_list, option

_Attributes = dict[str, dict[str, str]]  # of the latest element with each tag

_SAMPLE_ELEMENTS = 50
_XML_LANG = "{http://www.w3.org/XML/1998/namespace}lang"
# In TMX and XLIFF, these elements contain the original document's formatting codes, and not text.
_LINE_BREAK = re.compile(r"<br\b", re.IGNORECASE)
_CODE_TAGS = {"bpt", "ept", "it", "ph", "ut"}
_XLIFF_2_LANGUAGES = {"source": "srcLang", "target": "trgLang"}


def read_xml(file: IO[bytes], filename: str, options: ReadOptions) -> Iterator[Row]:
    """Yield a row for each element named `options.rows`, by default each child of the root."""
    tags: _Attributes = {}

    def build_error(problem: str) -> SaedbError:
        hint = f"Choose the row element with {option('rows')} from: {format_list(tags)}."
        return SaedbError(f"{filename} has {problem}. {hint}")

    with _translate_errors(filename):
        elements = _iter_elements(file, [options.rows.lower()] if options.rows else [], tags)
        if not (sample := list(islice(elements, _SAMPLE_ELEMENTS))):
            raise build_error(f"no <{options.rows}>" if options.rows else "no rows")
        row_tag = _get_tag(sample[0])
        is_uniform = all(_get_tag(element) == row_tag for element in sample)
        for number, element in enumerate(chain(sample, elements), 1):
            if not is_uniform or _get_tag(element) != row_tag:
                raise build_error("elements with different tags")
            yield Row(number, f"{filename}, <{row_tag}> {number}", _parse_element(element))


@contextmanager
def _translate_errors(filename: str) -> Iterator[None]:
    try:
        yield
    except ParseError as error:
        raise SaedbError(f"{filename} is not valid XML: {error}.") from None
    except RecursionError:
        raise SaedbError(f"{filename} is nested too deeply.") from None


def _iter_elements(file: IO[bytes], names: list[str], tags: _Attributes) -> Iterator[Element]:
    """Stream the elements with a tag in `names`, or the root's children. Add all tags to `tags`."""
    parents: list[Element] = []
    row = None
    for event, element in iterparse(file, ("start", "end")):
        if event == "start":
            tags[tag := _get_tag(element)] = element.attrib
            if row is None and (tag.lower() in names if names else len(parents) == 1):
                row = element
            parents.append(element)
            continue
        parents.pop()
        if row is not None and element is row:
            yield row
            row = None
        if row is None and parents:
            parents[-1].remove(element)  # frees the parsed element


def _get_tag(element: Element) -> str:
    return element.tag.rpartition("}")[2]  # without the namespace


def _parse_element(element: Element) -> dict[str, Any]:
    """Convert attributes and children to columns. Mixed content is flattened to its text."""
    values: dict[str, Any] = {key.rpartition("}")[2]: value for key, value in element.items()}
    if not len(element) and "text" not in values:  # a fast path for a leaf
        values["text"] = (element.text or "").strip() or None
        return values
    text_nodes = [element.text, *(child.tail for child in element)]
    children: dict[str, list[Any]] = {}
    if any(text and text.strip() for text in text_nodes) or not len(element):
        if (text := "".join(element.itertext()).strip()) or "text" not in values:
            children["text"] = [text or None]
    else:
        for child in element:
            columns = _parse_element(child)
            value = columns["text"] if list(columns) == ["text"] else columns
            children.setdefault(_get_tag(child), []).append(value)
    for tag, child_values in children.items():
        if tag in values:
            values[f"{tag}_attribute"] = values[tag]
        values[tag] = child_values[0] if len(child_values) == 1 else child_values
    return values


def read_translations(file: IO[bytes], filename: str, text_column: str) -> Iterator[Row]:
    """Yield a row for each language of each unit of a TMX or XLIFF file.

    The column `item` numbers the units, and so pairs the translations.
    """
    tags: _Attributes = {}
    row_number = 0
    with _translate_errors(filename):
        for item, unit in enumerate(_iter_elements(file, ["tu", "trans-unit", "segment"], tags), 1):
            unit_values = {"item": item, **_read_metadata(unit)}
            for child in unit:
                if (tag := _get_tag(child)) == "tuv":
                    segment, language = child.find("{*}seg"), child.get("lang")
                    values = unit_values | _read_metadata(child)
                elif tag in ("source", "target"):
                    segment, values = child, dict(unit_values)
                    language = tags.get("file", {}).get(f"{tag}-language")  # XLIFF 1.2
                    language = language or tags.get("xliff", {}).get(_XLIFF_2_LANGUAGES[tag])
                else:
                    continue
                values["language"] = child.get(_XML_LANG) or language
                values[text_column] = None if segment is None else _extract_text(segment).strip()
                row_number += 1
                yield Row(row_number, f"{filename}, <{_get_tag(unit)}> {item}", values)


def _read_metadata(element: Element) -> dict[str, Any]:
    """Return the attributes, notes and TMX properties of `element`."""
    values = {key: value for key, value in element.items() if key != "lang" and "}" not in key}
    for child in element:
        if (tag := _get_tag(child)) in ("prop", "note") and child.text:
            name = child.get("type", tag)
            name = f"{tag}_{name}" if name.lower() in ("item", "language", "text") else name
            values[name] = f"{values[name]}\n{child.text}" if name in values else child.text
    return values


def _extract_text(element: Element) -> str:
    parts = [element.text or ""]
    for child in element:
        if _get_tag(child) not in _CODE_TAGS:
            text = _extract_text(child)
        else:  # without a line break, the words beside it would be joined
            text = " " if _LINE_BREAK.search(child.text or "") else ""
        parts += [text, child.tail or ""]
    return "".join(parts)
