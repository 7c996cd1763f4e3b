"""Measures how ingest's time to the first batch and its peak memory scale with the input size."""

import sys
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path

from harness import measure_process, print_header, print_row

ROW_COUNTS = (10_000, 100_000, 1_000_000)
MAX_TOKENS = 5_000


def benchmark_streaming(options):
    from workloads import GPT2, create_calibrated_sae, generate_texts

    sae = create_calibrated_sae(GPT2, 5, "topk", 16_384, options)
    sentences = generate_texts("sentences", GPT2, options.tokens, options)
    print_header(
        "Rows",
        "MB",
        "Seconds until the model loads",
        "Seconds to the first encoded batch",
        "Peak MB",
        "Rows read a second, with no model",
        "Peak MB of reading them all",
    )
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            path, timings_path = Path(directory, "rows.txt"), Path(directory, "timings")
            with path.open("w", encoding="utf-8") as file:
                texts = islice(cycle(sentences), row_count)
                file.writelines(f"{index}. {text}\n" for index, text in enumerate(texts))
            script = sys.executable, __file__
            _, ingest_peak_mb = measure_process(*script, "ingest", path, sae, timings_path)
            load_start_seconds, first_batch_seconds = map(float, timings_path.read_text().split())
            read_seconds, read_peak_mb = measure_process(*script, "read", path)
            print_row(
                f"{row_count:,}",
                f"{path.stat().st_size / 1e6:.0f}",
                f"{load_start_seconds:.1f}",
                f"{first_batch_seconds:.1f}",
                f"{ingest_peak_mb:,.0f}",
                f"{row_count / read_seconds:,.0f}",
                f"{read_peak_mb:,.0f}",
            )


def time_ingest(path, sae, timings_path):
    """Record when the model starts to load, and when the first batch has been encoded."""
    start_time, timings = time.perf_counter(), []
    import saeml
    from saeml_ingest.run import pipeline

    create_executor = pipeline.create_executor

    def record_time(*_):
        timings.append(time.perf_counter() - start_time)

    def create_timed_executor(*arguments):
        record_time()
        executor = create_executor(*arguments)
        submit = executor.submit

        def submit_timed(*arguments):
            (future := submit(*arguments)).add_done_callback(record_time)
            return future

        executor.submit = submit_timed
        return executor

    pipeline.create_executor = create_timed_executor
    saeml.ingest(Path(path).with_name("store"), path, sae=sae, max_tokens=MAX_TOKENS)
    Path(timings_path).write_text(f"{timings[0]} {timings[1]}")


def read_all_rows(path):
    """Read every row through the code path that an ingest or a resume uses."""
    from saeml_ingest.inputs.read_options import ReadOptions
    from saeml_ingest.inputs.source_resolver import open_sources
    from saeml_ingest.run.read_ahead import ReadAheadBuffer
    from saeml_ingest.sources.source_names import assign_source_names

    sources = assign_source_names(list(open_sources([path], ReadOptions())), None, {})
    for _ in ReadAheadBuffer(sources, None, {}).readers[0].iter_sentences():
        pass


if __name__ == "__main__":
    {"ingest": time_ingest, "read": read_all_rows}[sys.argv[1]](*sys.argv[2:])
