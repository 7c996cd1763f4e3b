"""Measures each input reader's first-row latency, throughput and memory on a large generated file.

Run as a script, it reads one file, so that each reader's peak memory is measured in isolation.
"""

import csv
import gzip
import io
import json
import sys
import tempfile
import time
from pathlib import Path
from xml.sax.saxutils import escape

import pyarrow as pa
import pyarrow.parquet as pq

from harness import measure_process, print_header, print_row
from table_serializers import serialize_arrow_table, serialize_workbook

ROW_COUNT = 1_000_000


def _format_conllu_sentence(row):
    words = enumerate(row["text"].split(), 1)
    word_lines = "".join(f"{number}\t{word}" + "\t_" * 8 + "\n" for number, word in words)
    return f"# sent_id = {row['id']}\n# text = {row['text']}\n{word_lines}"


def _format_conversation(row):
    messages = [{"role": role, "content": row["text"]} for role in ("user", "assistant")]
    return json.dumps({"id": row["id"], "messages": messages})


def _format_tool_conversation(row):
    function = {"name": "search", "arguments": json.dumps({"query": row["text"][:30]})}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": row["text"]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": row["text"]},
        {"role": "assistant", "content": row["text"]},
    ]
    schema = {"type": "object", "properties": {"query": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "search", "parameters": schema}}]
    return json.dumps({"id": row["id"], "messages": messages, "tools": tools})


def _localize_cells(cells):
    """Add a date, and a score with a decimal comma or a marker. Such a file is read twice."""
    row_id, text, score = cells
    if row_id == "id":
        return [*cells, "day"]
    score = f"{score:.3f}".replace(".", ",") if row_id % 50 else "NA"
    return [row_id, text, score, f"{row_id % 28 + 1:02}.{row_id % 12 + 1:02}.2026"]


def _generate_files(rows):
    """Yield `(filename, content)` for each file format."""
    table = pa.Table.from_pylist(rows)
    cells = [list(rows[0]), *(list(row.values()) for row in rows)]
    yield "rows.txt", "".join(f"{row['text']}\n" for row in rows).encode()
    for filename, delimiter in (("rows.csv", ","), ("rows.tsv", "\t")):
        csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(cells)
        yield filename, buffer.getvalue().encode()
    csv.writer(buffer := io.StringIO(), delimiter=";").writerows(map(_localize_cells, cells))
    yield "localized.csv", buffer.getvalue().encode()
    json_lines = "\n".join(map(json.dumps, rows)).encode()
    yield "rows.jsonl", json_lines
    yield "rows.jsonl.gz", gzip.compress(json_lines, 1)
    yield "rows.jsonl.zst", pa.compress(json_lines, "zstd", asbytes=True)
    yield "chats.jsonl", "\n".join(map(_format_conversation, rows)).encode()
    yield "tools.jsonl", "\n".join(map(_format_tool_conversation, rows)).encode()
    yield "wrapped.json", json.dumps({"version": 1, "data": rows}).encode()
    pq.write_table(table, buffer := io.BytesIO())
    yield "rows.parquet", buffer.getvalue()
    yield "rows.arrow", serialize_arrow_table(table)
    yield "rows.xlsx", serialize_workbook({"Rows": cells})
    elements = "".join(f'<p id="{row["id"]}">{escape(row["text"])}</p>' for row in rows)
    yield "rows.xml", f"<doc>{elements}</doc>".encode()
    yield "rows.conllu", "\n".join(map(_format_conllu_sentence, rows)).encode()


def _generate_rows(texts_path, row_count):
    words, rows = Path(texts_path).read_text("utf-8").split(), []
    for index in range(row_count):
        start = index * 7 % (len(words) - 16)
        text = " ".join(words[start : start + 16])
        rows.append({"id": index, "text": text, "score": index % 1000 / 8})
    return rows


def benchmark_readers(options, row_count=ROW_COUNT):
    rows = _generate_rows(options.texts, row_count)
    title = f"{row_count:,} rows"
    print_header(title, "MB", "First row, s", "Rows a second", "As sentences", "Peak MB")
    with tempfile.TemporaryDirectory() as directory:
        results_path = Path(directory, "results.json")
        for filename, content in _generate_files(rows):
            (path := Path(directory, filename)).write_bytes(content)
            _, peak_mb = measure_process(sys.executable, __file__, path, results_path)
            actual_count, latency, *durations = json.loads(results_path.read_text())
            assert actual_count == row_count, (filename, actual_count)
            rates = (f"{row_count / seconds:,.0f}" for seconds in durations)
            size_mb = f"{len(content) / 1e6:.0f}"
            print_row(f"`{filename}`", size_mb, f"{latency:.2f}", *rates, f"{peak_mb:.0f}")
            path.unlink()


def _measure_reader(path):
    """Return the row count, and the seconds to read one row, all rows, and all as sentences."""
    from saeml_ingest.inputs.files import read_rows
    from saeml_ingest.inputs.read_options import ReadOptions
    from saeml_ingest.inputs.sentences import parse_sentences
    from saeml_ingest.inputs.type_registry import TypeRegistry

    start_time = time.perf_counter()
    next(rows := read_rows(path, ReadOptions(registry=TypeRegistry({}))))
    latency = time.perf_counter() - start_time
    row_count = 1 + sum(1 for _ in rows)
    parse_start_time = time.perf_counter()
    sentences = parse_sentences(
        read_rows(path, ReadOptions(registry=TypeRegistry({}))), path.name, None, {}
    )
    assert sum(map(bool, sentences)) == row_count
    return row_count, latency, parse_start_time - start_time, time.perf_counter() - parse_start_time


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(_measure_reader(Path(sys.argv[1]))))
