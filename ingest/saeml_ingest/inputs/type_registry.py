"""The column types of one command: requested, stored, and found in its inputs so far."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NamedTuple, TypeVar

from saeml_schema.database import Connection, connect
from saeml_schema.errors import SaedbError, cli_or_python, make_unknown_error, option, warn
from saeml_schema.format.manifest_schema import ColumnType

T = TypeVar("T")

_TYPE_NAMES: dict[ColumnType, str] = {  # with their aliases in SQL and in Python
    "text": "varchar string str",
    "integer": "bigint int",
    "float": "double number numeric",
    "boolean": "bool",
    "date": "",
    "timestamp": "datetime",
}


class Outcome(NamedTuple):
    """The type that some of a column's rows were converted to."""

    dtype: ColumnType  # "null" if they had only markers, which were kept as text
    is_lossless: bool
    location: str


class TypeRegistry:
    """Shared by the readers of one command's inputs. Every mapping is by lowercase column name."""

    def __init__(self, column_types: Mapping[str, str]) -> None:
        pairs = column_types.items()
        self.requested = {name.lower(): _parse_type_name(dtype) for name, dtype in pairs}
        self.stored: dict[str, ColumnType] = {}
        self.unified: dict[str, ColumnType] = {}  # of the columns whose inputs disagreed
        self.infers_types = True  # False converts only the `requested` columns
        self.tolerant_columns: set[str] = set()  # a cell that does not fit them stays as it is
        self.missing_value: object = None  # replaces a marker such as `NA`
        self.retype_hint = ""  # how to change a stored text column's type, for a warning
        self.input_columns: dict[str, str] = {}  # the names as the inputs spell them
        self.warning_sources: list[tuple[str, Callable[[], str | None]]] = []  # with their column
        # For each input that has the column: whether all its strings can be read as numbers.
        self.numeric_checks: defaultdict[str, list[Callable[[], bool]]] = defaultdict(list)
        self._outcomes: defaultdict[str, dict[ColumnType, Outcome]] = defaultdict(dict)
        self.can_restart = False  # the rows so far can still be read again, with other types
        self._warned_names: set[str] = set()

    @cached_property
    def connection(self) -> Connection:
        connection = connect()
        connection.execute("SET TimeZone = 'UTC'")
        return connection

    def read_consistently(self, read: Callable[[], T], is_repeatable: bool) -> T:
        """Call `read`, and again with common types if its inputs disagreed. Then emit warnings."""
        self.can_restart = is_repeatable
        result = read()
        self.can_restart = False
        conflicts = {name: types for name, types in self._outcomes.items() if len(types) > 1}
        if conflicts and is_repeatable:
            for name, outcomes in conflicts.items():
                self.unified[name] = self._unify_types(name)
                if self.unified[name] == "text" and set(outcomes) != {"null", "text"}:
                    self._warn_once(name, self._describe_conflict(name))
            self._outcomes.clear()
            self.warning_sources.clear()
            self.numeric_checks.clear()
            result = read()
        if unknown := self.requested.keys() - self.input_columns.keys() - self.stored.keys():
            noun = f"column in {option('column_type')}:"
            raise make_unknown_error(noun, min(unknown), self.input_columns.values())
        self.emit_warnings()
        return result

    def _unify_types(self, key: str) -> ColumnType:
        dtypes = set(self._outcomes[key]) - {"null"}
        if dtypes == {"float", "text"} and all(check() for check in self.numeric_checks[key]):
            dtypes = {"float"}  # the text was JSON strings, read before the column's first number
        if dtypes == {"float"}:
            return "integer"  # which a fraction promotes to float
        if dtypes == {"date", "timestamp"}:
            return "timestamp"
        return dtypes.pop() if len(dtypes) == 1 else "text"

    def get_inferred_type(self, name: str) -> ColumnType | None:
        """Return the type that other rows have given the column `name`, if they agree."""
        outcomes = list(self._outcomes.get(name.lower(), ()))
        return outcomes[0] if len(outcomes) == 1 else None

    def record(self, name: str, outcome: Outcome) -> None:
        """Raise if `outcome` turns a column into text, whose earlier values were not lossless."""
        outcomes = self._outcomes[key := name.lower()]
        dtype = "float" if outcome.dtype == "integer" else outcome.dtype  # these two are compatible
        if dtype not in outcomes or (outcomes[dtype].is_lossless and not outcome.is_lossless):
            outcomes[dtype] = outcome
        if len(outcomes) > 1 and not self.can_restart and set(outcomes) != {"null", "text"}:
            if not all(entry.is_lossless for entry in outcomes.values()):
                raise SaedbError(
                    f"{self._describe_conflict(key)} Correct the values, or set its type, such as "
                    f"{format_type_option(name, 'text')}, with {option('replace', True)} if some "
                    "rows are already stored."
                )
            self._warn_once(key, self._describe_conflict(key))

    def _describe_conflict(self, key: str) -> str:
        phrases = (
            f"{'text' if dtype == 'null' else dtype} at {location}"
            for dtype, _, location in self._outcomes[key].values()
        )
        name = self.input_columns[key]
        return f"The column {name} would be {' but '.join(phrases)}, so it can only be text."

    def emit_warnings(self) -> None:
        """Warn once of each column that resembles another type but is text."""
        for key, get_message in self.warning_sources:
            if message := get_message():
                self._warn_once(key, message)

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned_names:
            self._warned_names.add(key)
            warn(message)


def _parse_type_name(name: str) -> ColumnType:
    for dtype, aliases in _TYPE_NAMES.items():
        if name.lower() in (dtype, *aliases.split()):
            return dtype
    raise make_unknown_error("column type", name, _TYPE_NAMES)


def format_type_option(name: str, dtype: str) -> str:
    return cli_or_python(f"--column-type {name}={dtype}", f"column_type={{{name!r}: {dtype!r}}}")
