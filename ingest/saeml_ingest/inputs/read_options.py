"""Input types and read options. Start-up imports this module, so it has no heavy imports."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING, Literal, Protocol, get_args

from saeml_ingest.inputs.rows import find_column
from saeml_schema.errors import SaedbError, option

if TYPE_CHECKING:
    from saeml_ingest.inputs.type_registry import TypeRegistry

FileFormat = Literal[
    "text",
    "csv",
    "tsv",
    "json",
    "jsonl",
    "parquet",
    "arrow",
    "excel",
    "conllu",
    "conll",
    "xml",
    "tmx",
    "eval",
]
TextUnit = Literal["line", "paragraph", "file"]
DecimalSeparator = Literal[".", ","]
Assignments = Mapping[str, str] | Sequence[str] | None  # a mapping, or `KEY=VALUE` strings

# Without `text_column`, a row's content is in the first of these columns that it has.
TEXT_COLUMNS = ("text", "sentence")
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")
TOKEN_COLUMNS = ("input_ids", "token_ids", "tokens")
CONTENT_COLUMNS = TEXT_COLUMNS + CONVERSATION_COLUMNS + TOKEN_COLUMNS
# Without a text, these columns may hold a conversation. The first group identifies a header.
_PROMPT_COLUMNS = ("instruction", "prompt", "chosen", "rejected")
_TURN_COLUMNS = "input output system system_prompt response history context instructions completion"


class ArrowStream(Protocol):
    """A table that implements the Arrow PyCapsule interface."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


# In-memory input: a table, a data frame, a dataset, a mapping of columns or an iterable of rows.
RowData = Iterable[object] | ArrowStream
# Any input: a path, a glob pattern, an `hf:` dataset, a list of paths, or in-memory rows.
InputSpec = str | PathLike[str] | RowData


@dataclass(frozen=True)
class ReadOptions:
    """How to read an input. Users set the fields up to `turns`."""

    encoding: str = "utf-8"
    header: bool | None = None  # None assumes a header row, and raises if it resembles data
    text_column: str | int | None = None  # a name, a 1-based number or a path: `translation.en`
    rows: str | None = None  # the JSON key, XML element, Excel sheet or dataset split to read
    read_as: FileFormat | None = None  # overrides the file extension
    column_types: Mapping[str, str] = field(default_factory=dict)  # type names by column name
    decimal: DecimalSeparator | None = None  # None infers it
    date_format: str | None = None  # a `strptime` format
    text_unit: TextUnit | None = None  # None chooses it by the file extension
    turns: Sequence[tuple[str, str]] = ()  # (role, column) of each turn of a conversation
    expected_columns: Collection[str] = ()  # names that identify a header or a JSON row
    infer_types: bool = True  # False keeps every spreadsheet cell as text
    display_values: bool = False  # a workbook's numbers as Excel displays them, such as 50%
    registry: "TypeRegistry | None" = None  # without one, only a sheet's columns are converted

    def __post_init__(self) -> None:
        choices = {"read_as": FileFormat, "text_unit": TextUnit, "decimal": DecimalSeparator}
        for name, literal in choices.items():
            if (value := getattr(self, name)) not in (None, *get_args(literal)):
                expected = ", ".join(map(repr, get_args(literal)))
                raise SaedbError(f"{option(name)} must be one of {expected}, not {value!r}.")
        if self.date_format is not None and "%" not in self.date_format:
            example = option("date_format", "%d/%m/%Y")
            raise SaedbError(f"Expected a format such as {example}, not {self.date_format!r}.")

    @property
    def known_columns(self) -> set[str]:
        """Lowercase names that identify a header. Never a column number, which could be data."""
        if self.turns:
            names = (column.lower().partition(".")[0] for _, column in self.turns)
            return {name for name in names if not name.isdecimal()}
        text_column = str(self.text_column or "").strip().lower()
        if text_column and not text_column.isdecimal():
            return {text_column, text_column.partition(".")[0]}
        return {name.lower() for name in self.expected_columns or CONTENT_COLUMNS + _PROMPT_COLUMNS}

    def find_content_columns(self, names: Sequence[str]) -> set[str]:
        """Return the `names` whose values may reach the model, and so are never converted."""
        selectors = [column for _, column in self.turns] or [str(self.text_column or "")]
        if any(selectors):
            columns = [select_column(names, selector) for selector in selectors]
            if self.turns or self.known_columns.isdisjoint(("chosen", "rejected")):
                return set(filter(None, columns))
        elif self.expected_columns:
            return set(filter(None, [find_column(names, "text")]))
        elif column := names[0] if len(names) == 1 else find_column(names, *TEXT_COLUMNS):
            return {column}
        return {
            name for name in names if name.lower() in (*_PROMPT_COLUMNS, *_TURN_COLUMNS.split())
        }


def select_column(names: Sequence[str], selector: str) -> str | None:
    """Return the column whose name, or else whose 1-based number, is `selector`."""
    is_number = selector.isdecimal() and 1 <= int(selector) <= len(names)
    return find_column(names, selector) or (names[int(selector) - 1] if is_number else None)


def parse_assignments(name: str, assignments: Assignments) -> list[tuple[str, str]]:
    """Return the (key, value) pairs of the option `name`, in order. A key may be repeated."""
    if isinstance(assignments, Mapping):
        return [(str(key).strip(), str(value).strip()) for key, value in assignments.items()]
    pairs = []
    for assignment in [assignments] if isinstance(assignments, str) else assignments or ():
        key, _, value = (part.strip() for part in str(assignment).partition("="))
        if not (key and value):
            raise SaedbError(f"{option(name)} expects KEY=VALUE, got {assignment!r}.")
        pairs.append((key, value))
    return pairs
