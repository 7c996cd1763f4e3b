"""The read-only commands, including a `saedb query` subcommand for each query method."""

import inspect
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import click

import saeml
from saeml.cli import output
from saeml.cli.options import Function, define_command
from saeml.cli.output import add_result_output, print_status
from saeml.cli.sections import SectionedGroup
from saeml.store import Store
from saeml_query.render.result import Result

_scheduler_option = click.option(
    "--scheduler",
    metavar="ADDRESS",
    help="Run scans on this Dask scheduler's workers, which read STORE at the same path or URL.",
)


@define_command(Store.info, skip=["limit"])
@add_result_output
def info(store: str, **arguments: Any) -> Result:
    """Show a store's size, columns and SAEs.

    \b
        saedb info study.saedb
    """
    reader, options = saeml.open(store), click.get_current_context().params
    result = reader.info(**arguments)
    if options["file_format"] in (None, "table") and not options["output"]:
        click.echo(reader.overview() + "\n")
    return result


@define_command(Store.sql, "query", skip=["parameters"])
@click.option("--limit", type=click.IntRange(0), help="Maximum number of rows; 0 for all.")
@output.save_set_option
@add_result_output
def sql(store: str, query: str, limit: int | None) -> Result:
    """Run SQL on a store. A QUERY of - is read from standard input.

    Tables: sentences, segments, saes, tokens, activations, feature_stats, labels, outcomes,
    feature_sets, feature_logits and feature_neighbours.

    \b
        saedb sql study.saedb "SELECT script, avg(value) FROM activations GROUP BY script"
    """
    return saeml.open(store).sql(sys.stdin.read() if query == "-" else query).limit(limit)


@define_command(Store.sets, "name")
@add_result_output
def sets(store: str, **arguments: Any) -> Result:
    """List the saved feature sets, or the features of the set NAME.

    Create a set with --save-set on a query, and use it with --only or --without.

    \b
        saedb sets study.saedb
    """
    return saeml.open(store).sets(**arguments)


@define_command(
    Store.explore,
    skip=["say"],
    port={"type": click.IntRange(0, 65535)},
    time_limit={"metavar": "SECONDS"},
    memory_limit={"metavar": "GB"},
)
def explore(store: str, **arguments: Any) -> None:
    """Serve a web interface to a store, until Ctrl+C.

    \b
        saedb explore study.saedb
    """
    # Handle SIGTERM and SIGHUP like Ctrl+C, unless they are ignored, as under nohup.
    for signum in signal.Signals:
        if signum.name in ("SIGTERM", "SIGHUP") and signal.getsignal(signum) is signal.SIG_DFL:
            signal.signal(signum, signal.default_int_handler)
    explorer = saeml.open(store).explore(**arguments, say=click.echo)
    print_status(
        f"From another machine, first run: ssh -L {explorer.port}:127.0.0.1:{explorer.port} HOST\n"
        "Keep the URL private. Press Ctrl+C to stop."
    )
    with suppress(KeyboardInterrupt), explorer:
        explorer.wait()


@define_command(
    Store.analyze,
    skip=["save"],
    out={"metavar": "DIRECTORY"},
    url={"metavar": "URL"},
    explainer={"metavar": "MODEL"},
    key_variable={"metavar": "NAME"},
)
@_scheduler_option
def analyze(store: str, scheduler: str | None, **arguments: Any) -> None:
    """Find the features that go with a label or score, and write a report.

    Features are discovered on one half of the texts and confirmed on the other, at equal length.
    This writes report.html and findings.csv, and saves the confirmed features as a set.

    \b
        saedb analyze study.saedb --target language
    """
    analysis = saeml.open(store, scheduler=scheduler).analyze(**arguments)
    click.echo(repr(analysis))
    print_status(f"Wrote {analysis.report_path}, and findings.csv beside it")
    if analysis.set_name:
        print_status(f"Saved the confirmed features as the set {analysis.set_name}")


@click.group(
    "query",
    cls=SectionedGroup,
    sections={
        "Find features": "features find token focus tf hf",
        "Inspect a feature": "top excerpts histogram split logits",
        "Relate features to each other": "cooccur neighbours match",
        "Relate features to a label or score": "diff correlate probe",
        "Compare paired sentences": "jaccard shared",
        "Find and view sentences": "rank similar containing show",
    },
)
def query_group() -> None:
    """Run a built-in query on a store, without a model."""


def _add_query(
    method: Callable[..., Result], argument_names: str, example: str, *decorators: Function
) -> None:
    """Add the subcommand for `method`. `argument_names` is a space-separated list."""

    def run_query(store: str, scheduler: str | None, **arguments: Any) -> Result:
        return method(saeml.open(store, scheduler=scheduler), **arguments)

    summary = (inspect.getdoc(method) or "").partition("\n")[0].replace("`", "")
    run_query.__name__ = method.__name__
    run_query.__doc__ = f"{summary}\n\n\b\n    saedb query {method.__name__} study.saedb {example}"
    callback = add_result_output(run_query)
    for decorator in reversed([*decorators, output.show_sql_option, _scheduler_option]):
        callback = decorator(callback)
    query_group.add_command(define_command(method, *argument_names.split())(callback))


_PAIR_EXAMPLE = (
    "--left \"script = 'Latn'\" --right \"script = 'Cyrl'\" --on item,variant "
    "--where \"language = 'sr'\""
)
_FEATURE_OPTIONS = output.save_set_option, output.plot_option
_HEATMAP_OPTIONS = output.html_option, *_FEATURE_OPTIONS

_add_query(Store.jaccard, "", _PAIR_EXAMPLE, output.plot_option)
_add_query(Store.focus, "", "--segment heading --by language", *_FEATURE_OPTIONS)
_add_query(Store.tf, "", "--by language --count", *_FEATURE_OPTIONS)
_add_query(Store.hf, "", "--by language", *_FEATURE_OPTIONS)
_add_query(Store.features, "", "--by script --sort max", *_FEATURE_OPTIONS)
_add_query(Store.top, "feature", "5 --html feature.html", *_HEATMAP_OPTIONS)
_add_query(Store.show, "sentence", "0 1 2 --feature 5", *_HEATMAP_OPTIONS)
_add_query(Store.diff, "", "--by language --direction left --limit 5", *_HEATMAP_OPTIONS)
_add_query(Store.correlate, "", "--target item --limit 5", *_FEATURE_OPTIONS)
_add_query(Store.probe, "", "--target language --k 5", output.plot_option)
_add_query(Store.shared, "", _PAIR_EXAMPLE, *_FEATURE_OPTIONS)
_add_query(Store.cooccur, "feature", "5 --by sentence", *_FEATURE_OPTIONS)
_add_query(Store.rank, "", "--feature 3 --feature 5 --limit 10", output.plot_option)
_add_query(Store.similar, "sentence", "0 --where \"language = 'sr'\"", output.plot_option)
_add_query(Store.histogram, "feature", "5 --bins 10")
_add_query(Store.split, "feature", "5 --by script")
_add_query(Store.logits, "feature", "5")
_add_query(Store.neighbours, "feature", "5", output.save_set_option)
_add_query(Store.excerpts, "feature", "3 5 8")
_add_query(Store.find, "pattern", "the --limit 5", *_FEATURE_OPTIONS)
_add_query(Store.containing, "pattern", "the --limit 5")
_add_query(Store.token, "sentence position", "0 --limit 3", *_FEATURE_OPTIONS)
_add_query(Store.match, "sae other", "my-sae my-other-sae --feature 5", *_FEATURE_OPTIONS)
