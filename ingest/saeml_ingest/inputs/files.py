"""Detects a file's format and dispatches to its reader. Also writes rows as JSON Lines."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from saeml_ingest.inputs.column_conversion import convert_batches, convert_rows
from saeml_ingest.inputs.conll import detect_entity_layout, read_conllu, read_entities
from saeml_ingest.inputs.delimited import read_delimited
from saeml_ingest.inputs.documents import (
    CODE_SUFFIXES,
    MARKDOWN_SUFFIXES,
    PROSE_SUFFIXES,
    read_plain_text,
)
from saeml_ingest.inputs.excel import read_excel
from saeml_ingest.inputs.inspect_logs import read_eval_log
from saeml_ingest.inputs.json_files import read_json, read_json_lines
from saeml_ingest.inputs.markup import read_translations, read_xml
from saeml_ingest.inputs.read_options import FileFormat, ReadOptions
from saeml_ingest.inputs.rows import (
    Row,
    build_rows,
    format_locations,
    iter_line_batches,
    take_lines,
)
from saeml_schema.errors import SaedbError, format_error, option
from saeml_schema.format.column_values import to_text
from saeml_schema.write.atomic_write import check_not_input, write_text_atomically

BATCH_ROWS = 1024
_ARROW_SLICE_ROWS = 256
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _SAMPLE_BYTES = 100, 200_000, 2**18
_XML_PROLOG = re.compile(r"<(\?xml|!doctype|html)\b", re.IGNORECASE)
_TAGGED_LINE = re.compile(r"<[A-Za-z].*(</[\w:.-]+>|/>)|</?[A-Za-z][^<>]*>")
_CLOSING_TAG = re.compile(r"</[\w:.-]+>|/>")
_CONLLU_WORD = re.compile(r"[0-9]+([-.][0-9]+)?(\t[^\t]+){9}")
# Suffixes of source code that are also language codes, as in the corpus file `news.cs`.
_LANGUAGE_SUFFIXES = {".cs", ".ts", ".pl", ".ml", ".sv", ".el"}
_CODE_LINE = re.compile(rb"[{};]\s*$|^\s*(//|/\*|\(\*|;;|\(def|(import|export|let) )")
_TRANSLATION_ROOT = re.compile(rb"<(tmx|xliff)[\s>]")
_JSON_START = re.compile(r'\[\s*(\{\s*)?"|\{\s*"')
_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path.open("rb"), compression="zstd"),
}
_DECOMPRESSORS[".zstd"] = _DECOMPRESSORS[".zst"]
_SUFFIXES: dict[FileFormat, str] = {
    "text": ".txt .text",
    "csv": ".csv",
    "tsv": ".tsv .tab",
    "json": ".json",
    "jsonl": ".jsonl .ndjson",
    "parquet": ".parquet .pq",
    "arrow": ".arrow .feather",
    "excel": ".xlsx .xlsm .xlsb .xls .ods",
    "conllu": ".conllu .conllx",
    "conll": ".conll .iob .iob2 .bio .bmes",
    "xml": ".xml",
    "tmx": ".tmx .xliff .xlf",
    "eval": ".eval",
}
_FORMATS = {suffix: name for name, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# If read as plain text, files with these suffixes would be stored as markup or binary data.
UNSUPPORTED_SUFFIXES = frozenset(
    """.doc .docx .odt .rtf .pdf .epub .html .htm .xhtml .sgm .sgml .zip .tar .tgz .7z .rar .pkl
    .pickle .npy .npz .pt .safetensors .png .jpg .jpeg .gif .mp3 .wav""".split()  # noqa: SIM905
)


def get_format_suffix(path: Path) -> str:
    """Return the lowercase suffix before any compression suffix: `.csv` for `A.CSV.gz`."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in _DECOMPRESSORS else name).suffix


def infer_file_format(path: Path) -> FileFormat | None:
    return _FORMATS.get(get_format_suffix(path))


def is_document(path: Path) -> bool:
    """Return whether `path` is Markdown, similar prose or source code, and so one text."""
    if (suffix := get_format_suffix(path)) in _LANGUAGE_SUFFIXES and path.is_file():
        with suppress(OSError, EOFError, lzma.LZMAError, zlib.error), _open_binary(path) as file:
            lines = [line for line in file.peek().splitlines()[:_SAMPLE_LINES] if line.strip()]
            return 5 * sum(bool(_CODE_LINE.search(line)) for line in lines) > len(lines)
    if not path.suffix and path.is_file():
        with suppress(OSError), path.open("rb") as script:
            return script.read(3) == b"#!/"
    return suffix in PROSE_SUFFIXES or suffix in CODE_SUFFIXES


def describe_earlier_reading(path: Path, options: ReadOptions) -> str:
    """Name the option that reads `path` as release 0.2.0 did, if the default has changed since."""
    file_format, flag = options.read_as or infer_file_format(path) or "text", None
    if file_format == "text" and options.text_unit is None:
        rows = islice(read_rows(path, options), 1)
        if is_document(path) or any("segments" in row.values for row in rows):
            flag = option("text_unit", "line")
    elif file_format in ("conll", "tmx") and options.read_as is None:
        flag = option("read_as", "xml" if file_format == "tmx" else "conllu")
    return f" If saedb 0.2.0 ingested it, pass {flag} to resume it as it was read." if flag else ""


def read_rows(path: Path, options: ReadOptions | None = None) -> Iterator[Row]:
    """Stream the rows of the file `path`."""
    options = options or ReadOptions()
    if options.read_as is None and (suffix := get_format_suffix(path)) in UNSUPPORTED_SUFFIXES:
        raise SaedbError(
            f"saedb does not read {suffix} files. Extract {path}, or save it as CSV, JSON Lines or "
            f"plain text. If its extension is wrong, specify its format with {option('read_as')}."
        )
    file_format = options.read_as or infer_file_format(path) or "text"
    try:
        if file_format in ("parquet", "arrow"):
            batches = _iter_arrow_row_batches(_read_arrow_batches(path, file_format), str(path))
            yield from convert_batches(batches, options)
            return
        with _open_binary(path) as file, ExitStack() as stack:
            if file_format == "excel":
                yield from read_excel(file, str(path), options)
            elif file_format == "eval":
                yield from convert_rows(read_eval_log(file, str(path)), options)
            elif file_format in ("xml", "tmx"):  # XML declares its own encoding
                rows = _read_markup_rows(file, str(path), file_format, options)
                yield from convert_rows(rows, options, infers_strings=True)
            else:
                yield from _read_text_rows(file, path, file_format, options, stack)
    except UnicodeError:
        raise SaedbError(
            f"{path} is not {options.encoding} text. Specify its encoding, such as "
            f"{option('encoding', 'cp1250')} or utf-16, or its format with {option('read_as')}."
        ) from None
    except OSError as error:
        reason = error.strerror or format_error(error)
        raise SaedbError(f"Could not read {path}: {reason}.") from None
    except (pa.ArrowException, EOFError, LookupError, lzma.LZMAError, zlib.error) as error:
        raise SaedbError(f"Could not read {path}: {format_error(error)}") from None


def _open_binary(path: Path) -> io.BufferedReader:
    decompress = _DECOMPRESSORS.get(path.suffix.lower())
    return io.BufferedReader(decompress(path) if decompress else path.open("rb", 0), _SAMPLE_BYTES)


def _read_lines(
    binary: io.BufferedReader, filename: str, encoding: str, stack: ExitStack
) -> Iterator[str]:
    """Decode `binary`. Lines keep their endings.

    A lone carriage return ends a line only in a file without line feeds. Elsewhere it is part of a
    text, as it is for `wc -l`, so that the files of a parallel corpus stay aligned.
    """
    sample = binary.peek().decode(encoding, "ignore")
    newline = "" if "\r" in sample and "\n" not in sample else "\n"
    file = stack.enter_context(io.TextIOWrapper(binary, encoding, newline=newline))
    return chain.from_iterable(iter_line_batches(file, filename, newline))


def _read_markup_rows(
    file: io.BufferedReader, filename: str, file_format: FileFormat, options: ReadOptions
) -> Iterator[Row]:
    """Read translations, unless `rows` or `text_column` selects other elements."""
    if options.read_as is None and _TRANSLATION_ROOT.search(file.peek().replace(b"\0", b"")[:1000]):
        file_format = "tmx"
    text_column = str(options.text_column or "text").lower()
    selects_segments = (options.rows or "seg").lower() in ("tuv", "seg")
    if file_format == "tmx" and selects_segments and text_column in ("text", "seg"):
        return read_translations(file, filename, text_column)
    return read_xml(file, filename, options)


def _read_text_rows(
    file: io.BufferedReader,
    path: Path,
    file_format: FileFormat,
    options: ReadOptions,
    stack: ExitStack,
) -> Iterator[Row]:
    """`stack` closes the decoders, and any file that is opened for a second pass."""
    filename = str(path)
    encoding = "utf-8-sig" if codecs.lookup(options.encoding).name == "utf-8" else options.encoding
    if file_format in ("json", "jsonl"):
        text_file = stack.enter_context(io.TextIOWrapper(file, encoding))
        if file_format == "json":
            return convert_rows(read_json(text_file, filename, options), options)
        return convert_batches(read_json_lines(text_file, filename, options), options)
    lines = _read_lines(file, filename, encoding, stack)
    head = take_lines(islice(lines, _SAMPLE_LINES), _SAMPLE_CHARACTERS)
    lines = chain(head, lines)
    unit = options.text_unit or ("file" if is_document(path) else "line")
    is_prose = file_format == "text" and (unit != "line" or is_document(path))
    if options.read_as is None and not is_prose:
        file_format = _confirm_format(file_format, head, path, options)
    if file_format == "text":
        return read_plain_text(lines, filename, unit, get_format_suffix(path) in MARKDOWN_SUFFIXES)
    if file_format == "conll":
        layout = detect_entity_layout(head, is_expected=True)
        return convert_rows(read_entities(lines, filename, layout), options)
    if file_format == "conllu":
        return convert_rows(read_conllu(lines, filename), options)

    def reopen_lines() -> Iterator[str]:
        return _read_lines(stack.enter_context(_open_binary(path)), filename, encoding, stack)

    size_bytes, reopen = path.stat().st_size, reopen_lines if path.is_file() else None
    return read_delimited(lines, filename, file_format == "tsv", size_bytes, options, reopen)


def _confirm_format(
    expected: FileFormat, head: list[str], path: Path, options: ReadOptions
) -> FileFormat:
    """Return the format to read. Raise if the first lines contradict the file extension."""
    if expected == "conll":  # the suffix of treebanks too
        return "conll" if detect_entity_layout(head, is_expected=True) else "conllu"
    selects_lines = options.text_unit or options.text_column or options.header is not None
    if expected == "text" and not selects_lines and detect_entity_layout(head, is_expected=False):
        return "conll"
    if expected == "conllu":
        return expected
    detected, description = _detect_format(head, options.known_columns) or (expected, "")
    if detected == expected or (expected != "text" and detected not in ("json", "jsonl")):
        return expected
    has_text_column = str(options.text_column or "text").lower() != "text"
    if detected in ("csv", "tsv") and (has_text_column or options.header is not None):
        return detected  # `text_column` and `header` do not apply to plain text
    hint = f" (with {option('header', False)} if it has no header)" if detected == "tsv" else ""
    alternative = "each line as one text" if expected == "text" else "it as a spreadsheet"
    raise SaedbError(
        f"{path} looks like {description}. Pass {option('read_as', detected)} to read it as "
        f"such{hint}, or {option('read_as', expected)} to read {alternative}."
    )


def _detect_format(head: list[str], known_columns: set[str]) -> tuple[FileFormat, str] | None:
    """Return the format that `head` resembles and its description, or None for plain text."""
    lines = [stripped for line in head if (stripped := line.strip())]
    if not lines:
        return None

    def is_majority(matches: Iterable[object]) -> bool:
        return 2 * sum(map(bool, matches)) > len(lines)

    text = "\n".join(lines)
    is_tagged = is_majority(map(_TAGGED_LINE.fullmatch, lines)) and _CLOSING_TAG.search(text)
    if _XML_PROLOG.match(text) or is_tagged:
        return "xml", "markup"
    if is_majority(line.startswith("{") and _is_json(line) for line in lines):
        return "jsonl", "JSON Lines"
    if _JSON_START.match(text) and _is_json(text, allow_truncated=True):
        return "json", "JSON"
    word_lines = [line for line in lines if not line.startswith("#")]
    if word_lines and all(map(_CONLLU_WORD.fullmatch, word_lines)) and "\t_" in word_lines[0]:
        return "conllu", "a CoNLL-U treebank"
    if is_majority("\t" in line for line in lines):
        return "tsv", "tab-separated values"
    header = re.split(r'"?[,;|]"?', lines[0].strip('"').lower())
    is_header = len(header) > 1 and not any(" " in cell for cell in header)
    return ("csv", "CSV") if is_header and known_columns.intersection(header) else None


def _is_json(text: str, allow_truncated: bool = False) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        return allow_truncated and getattr(error, "pos", None) == len(text)
    return True


def _read_arrow_batches(path: Path, file_format: FileFormat) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        if file_format == "parquet":
            # By default, PyArrow reads a complete row group before it yields the first batch.
            parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            yield from parquet.iter_batches(BATCH_ROWS)
        elif file.read_at(6, 0) == b"ARROW1":  # the IPC file format; otherwise the stream format
            file.seek(0)
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            yield from pa.ipc.open_stream(file)


def iter_arrow_rows(batches: Iterable[pa.RecordBatch], table_name: str) -> Iterator[Row]:
    return chain.from_iterable(_iter_arrow_row_batches(batches, table_name))


def _iter_arrow_row_batches(
    batches: Iterable[pa.RecordBatch], table_name: str
) -> Iterator[list[Row]]:
    stop = 1
    for batch in batches:
        for start in range(0, len(batch), _ARROW_SLICE_ROWS):
            records = _to_records(batch.slice(start, _ARROW_SLICE_ROWS))
            numbers = range(stop, stop := stop + len(records))
            locations = format_locations(f"{table_name}, row ", numbers)
            yield list(build_rows(numbers, locations, records, is_null_padded=True))


def _to_records(batch: pa.RecordBatch) -> list[dict[str, Any]]:
    """Like `to_pylist`, whose loop over the rows is in Python."""
    columns = [column.to_pylist() for column in batch.columns]
    return list(map(dict, map(zip, repeat(batch.schema.names), zip(*columns, strict=True))))


def format_json_line(row: dict[str, Any]) -> str:
    return json.dumps(row, ensure_ascii=False, default=to_text) + "\n"


def write_json_lines(path: Path, rows: list[dict[str, Any]], inputs: Iterable[object]) -> None:
    """Write `rows` as JSON Lines, which preserves every text exactly. Never overwrite `inputs`."""
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        raise SaedbError(f"The output is JSON Lines, so name it {path.stem}.jsonl.")
    check_not_input(path, inputs)
    write_text_atomically(path, "".join(map(format_json_line, rows)))
