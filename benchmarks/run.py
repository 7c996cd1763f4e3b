"""Benchmarks saedb against baselines, checks that their results match, and prints Markdown."""

import argparse
import pkgutil

# A module is imported only when its benchmark runs, so the query benchmarks do not load torch.
BENCHMARKS = {
    "ingest": "ingest_benchmarks:benchmark_ingest",
    "avx2": "ingest_benchmarks:benchmark_avx2",
    "processes": "ingest_benchmarks:benchmark_command",
    "library": "ingest_benchmarks:benchmark_library",
    "gpu": "gpu:benchmark_gpu",
    "reading": "reader_benchmarks:benchmark_readers",
    "streaming": "stream_benchmarks:benchmark_streaming",
    "tuning": "steering_benchmarks:benchmark_interventions",
    "report": "report_benchmarks:benchmark_report",
    "size": "query_benchmarks:benchmark_size",
    "queries": "query_benchmarks:benchmark_queries",
    "statistics": "statistics_benchmarks:benchmark_statistics",
    "calibration": "statistics_benchmarks:benchmark_calibration",
    "analysis": "analysis_benchmarks:benchmark_analysis",
    "finding": "search_benchmarks:benchmark_search",
    "exploring": "explorer_benchmarks:benchmark_explorer",
    "upkeep": "query_benchmarks:benchmark_maintenance",
    "shards": "scaling:benchmark_shards",
    "saes": "scaling:benchmark_saes",
    "shapes": "shape_benchmarks:benchmark_shapes",
    "memory": "memory_benchmarks:benchmark_memory",
    "billions": "scaling:benchmark_billions",
    "in-place": "scaling:benchmark_remote_reads",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", help="English paragraphs, one per line, such as WikiText-2")
    parser.add_argument("--questions", help="English questions, such as ARC-Challenge")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--case", nargs="+", type=int, help="0-based rows of the ingest table")
    parser.add_argument("--tokens", type=int, default=50_000, help="tokens per ingest")
    parser.add_argument(
        "--millions",
        nargs="+",
        type=int,
        default=[3, 30, 300],
        help="store sizes, in millions of activations",
    )
    parser.add_argument(
        "--billions", type=float, default=2, help="billions of activations in the largest store"
    )
    parser.add_argument("--shards", type=int, default=15_000, help="maximum shards per store")
    parser.add_argument(
        "--axis",
        nargs="+",
        choices=["sentences", "features", "groups", "text", "removals"],
        help="columns of the memory table",
    )
    parser.add_argument("--query", nargs="+", help="rows of the memory table, by command name")
    parser.add_argument("--memory-limit", type=int, default=1_000, help="of that table, in MB")
    options = parser.parse_args()
    needs_texts = set(options.only) - {"gpu", "memory", "analysis", "shapes"}
    if needs_texts and not (options.texts and options.questions):
        parser.error(f"--texts and --questions are required for {', '.join(sorted(needs_texts))}")
    for name in options.only:
        pkgutil.resolve_name(BENCHMARKS[name])(options)
