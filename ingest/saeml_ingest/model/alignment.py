"""Maps offsets in a rendered chat template to offsets in the stored text."""

import json
import re
from itertools import chain
from typing import NamedTuple

import numpy as np

_JSON_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{4}|.)")
_WORD = re.compile(r"\w+")
_MAX_MARKUP_CHARACTERS = 100  # that a template inserts between two words of a part


class TextAlignment(NamedTuple):
    """A character span of the rendered template, and the matching span of the stored text."""

    start: int
    stop: int
    text_start: int
    text_stop: int


class Rendering(NamedTuple):
    text: str
    alignments: list[TextAlignment]  # sorted by `start`
    # By alignment index, for spans that the template rewrote: the result of `build_offset_map`.
    offset_maps: dict[int, np.ndarray]

    def align_offsets(self, offsets: list[tuple[int, int]]) -> tuple[np.ndarray, np.ndarray]:
        """Map token offsets to the stored text, and return the mask of the template's tokens.

        Each token is compared with the first span that ends after the token starts. A token that
        does not overlap that span is the template's, and gets zero width at the span's boundary.
        """
        bounds = np.fromiter(chain.from_iterable(offsets), np.int64).reshape(-1, 2).T
        spans = np.array(self.alignments)
        nearest = np.minimum(np.searchsorted(spans[:, 1], bounds[0], side="right"), len(spans) - 1)
        span_start, span_stop, text_start, text_stop = spans[nearest].T
        relative = np.minimum(np.maximum(bounds, span_start), span_stop) - span_start
        for index, offset_map in self.offset_maps.items():
            first, stop = np.searchsorted(nearest, [index, index + 1])
            relative[:, first:stop] = offset_map[relative[:, first:stop]]
        aligned = np.minimum(relative + text_start, text_stop)
        return aligned.T, (bounds[1] <= span_start) | (bounds[0] >= span_stop)


def build_offset_map(rendered: str, source: str) -> np.ndarray:
    """Return the offset in `source` of each offset in `rendered`, a rewritten form of it.

    The map is exact for JSON escapes. Otherwise it interpolates between the words that both have.
    Only the end of `rendered` maps to the end of `source`, so that each token stays in the span.
    """
    if rendered == json.dumps(source, ensure_ascii=False)[1:-1]:
        widths = np.ones(len(rendered) + 1, np.int64)
        for match in _JSON_ESCAPE.finditer(rendered):
            widths[match.start() + 1 : match.end()] = 0
        return np.cumsum(widths) - 1
    rendered_offsets, source_offsets = [0], [0]
    for word in _WORD.finditer(source):
        cursor, length = rendered_offsets[-1], len(word[0])
        if (start := rendered.find(word[0], cursor, cursor + length + _MAX_MARKUP_CHARACTERS)) >= 0:
            rendered_offsets += start, start + length
            source_offsets += word.span()
    positions = np.arange(len(rendered))
    offsets = np.interp(
        positions, [*rendered_offsets, len(rendered)], [*source_offsets, len(source)]
    )
    return np.append(np.minimum(offsets.astype(np.int64), len(source) - 1), len(source))
