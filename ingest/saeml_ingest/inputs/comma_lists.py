"""Decides whether a column's cells, such as `8,20`, are numbers or lists of integers."""

import re
from collections.abc import Iterable

from saeml_ingest.inputs.read_options import DecimalSeparator

_INTEGER_LIST = re.compile(r"(0|[1-9][0-9]*)(?:,(0|[1-9][0-9]*))+")
_LIST_NAME = re.compile(r"(\b|_)(labels|tags|classes|categories|emotions|ids|indices|spans?)$")
_MEASURE_NAME = re.compile(
    r"(?<![a-z])(score|rating|reward|loss|accuracy|confidence|prob|probability|mean|average|avg"
    r"|rate|ratio|percent|weight|price|cost|amount|total|count|length|duration)(?![a-z])"
)


def is_list_name(name: str) -> bool:
    return bool(_LIST_NAME.search(name.lower()))


class CommaEvidence:
    """What a column's name and its numbers so far show about their commas."""

    def __init__(self, name: str, is_known_numeric: bool) -> None:
        self.is_numeric = is_known_numeric or bool(_MEASURE_NAME.search(name.lower()))
        self.list_cell = ""  # the first cell that may be a list
        self._fraction_lengths: set[int] = set()  # 0 for a cell without a comma
        self._has_trailing_zero = False

    def update(self, cells: Iterable[str]) -> None:
        """Record `cells`, which are all numbers in one format."""
        for cell in map(str.strip, cells) if not self.is_numeric else ():
            if "," not in cell:
                self._fraction_lengths.add(0)
                continue
            match = _INTEGER_LIST.fullmatch(cell)
            # `8,05` and `1,234.5` are not lists, and `1,204` has the shape of digit groups.
            if not match or (len(match[2]) == 3 and len(match[1]) < 3):
                self.is_numeric = True
                return
            self.list_cell = self.list_cell or cell
            self._fraction_lengths.add(len(match[2]))
            self._has_trailing_zero |= match[2] != "0" and cell.endswith("0")

    def may_be_lists(self, file_decimal: DecimalSeparator | None) -> bool:
        """`file_decimal` is the separator that the other columns or the delimiter imply."""
        if self.is_numeric or not self.list_cell:
            return False
        # A program that writes `8,20` for 8.2 gives every number two decimals.
        is_irregular = self._has_trailing_zero and len(self._fraction_lengths) > 1
        return is_irregular or file_decimal != ","
