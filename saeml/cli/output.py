"""Prints status messages and query results, or writes results to files."""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_args

import click

from saeml_query.render import tables
from saeml_query.render.result import OutputFormat, Result
from saeml_schema.errors import SaedbError, format_count, format_list
from saeml_schema.memory import check_memory

T = TypeVar("T")
_BYTES_PER_CELL = 160  # of a printed table
_PATH = click.Path(path_type=Path)
# `add_result_output` handles these options for the commands that declare them.
show_sql_option = click.option("--show-sql", is_flag=True, help="Print the SQL that was run.")
html_option = click.option("--html", type=_PATH, help="Also write the result as an HTML page.")
plot_option = click.option("--plot", type=_PATH, help="Also save a plot: FILE.pdf, .svg or .png.")
_OUTPUT_OPTION_NAMES = (
    "file_format",
    "output",
    "show_sql",
    "html",
    "plot",
    "save_set",
    "overwrite",
)


def save_set_option(command: Callable[..., T]) -> Callable[..., T]:
    add_name = click.option(
        "--save-set", metavar="NAME", help="Save the resulting features as a set of this name."
    )
    add_overwrite = click.option(
        "--overwrite", is_flag=True, help="Let --save-set replace an edited set or another query's."
    )
    return add_name(add_overwrite(command))


def print_status(message: str) -> None:
    """Print to standard error, because standard output is reserved for results."""
    click.echo(tables.escape_controls_multiline(message), err=True)


def add_result_output(command: Callable[..., Result]) -> Callable[..., None]:
    """Add `--format` and `--output` to `command`, and output the result that it returns."""

    @click.option(
        "--format",
        "file_format",
        type=click.Choice(["table", *get_args(OutputFormat)]),
        help="csv escapes text that a spreadsheet would run as a formula; raw-csv does not. "
        "[default: table, or the extension of --output]",
    )
    @click.option("-o", "--output", type=_PATH, help="Write the rows to this file.")
    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        file_format, output, show_sql, html_path, plot_path, set_name, overwrite = (
            options.pop(name, None) for name in _OUTPUT_OPTION_NAMES
        )
        _check_output_paths([path for path in (output, html_path, plot_path) if path], options)
        result, is_table = command(**options), file_format in (None, "table")
        if show_sql:
            click.echo(tables.escape_controls_multiline(result.sql), err=not is_table)
        if html_path:
            from saeml_schema.write.atomic_write import write_text_atomically

            write_text_atomically(html_path, result.html())
            print_status(f"Wrote {html_path}")
        if plot_path:
            result.plot(plot_path)
            print_status(f"Wrote {plot_path}")
        if set_name is not None:
            result.origin = result.origin and result.origin._replace(call=_format_command(options))
            feature_count = result.save_set(set_name, overwrite=overwrite)
            print_status(f"Saved {format_count(feature_count, 'feature')} as the set {set_name}")
        if output:
            result.save(output, file_format)
        elif is_table:
            _print_table(result, has_limit=options.get("limit") is not None)
        else:
            _print_serialized(result, file_format)

    return run_command


def _check_output_paths(outputs: list[Path], options: Mapping[str, Any]) -> None:
    """Raise if `outputs` has duplicates, an input of the command, or a source of its store."""
    if len({path.resolve() for path in outputs}) < len(outputs):
        paths = format_list(outputs)
        raise SaedbError(f"--output, --html and --plot must be different files, got {paths}.")
    if not (existing_paths := [path for path in outputs if path.expanduser().is_file()]):
        return
    from saeml_ingest.sources.source_names import check_not_source
    from saeml_schema.write.atomic_write import check_not_input, is_store

    inputs = _as_tuple(options.get("prompts"))  # may be directories or glob patterns
    texts = [value for values in options.values() for value in _as_tuple(values)]
    store_root = Path(options.get("store") or "").expanduser()
    for path in existing_paths:
        check_not_input(path, inputs, texts)
        if is_store(store_root):
            check_not_source(path, store_root)


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _format_command(options: Mapping[str, Any]) -> str:
    """Reconstruct the command line, with the store's path redacted because packs include it."""
    context = click.get_current_context()
    words = ["saedb", *context.command_path.removeprefix(context.find_root().command_path).split()]
    for parameter in context.command.params:
        name = str(parameter.name)
        is_explicit = context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE
        if name not in options or not is_explicit:
            continue
        for value in _as_tuple("STORE" if name == "store" else options[name]):
            if isinstance(parameter, click.Option):
                words += parameter.opts[-1:]
            if not isinstance(value, bool):
                words.append(str(value))
    return tables.format_shell_command(words)


def _print_table(result: Result, has_limit: bool) -> None:
    """Print a heatmap, or a table that is truncated unless the user passed `--limit`."""
    is_terminal = sys.stdout.isatty()
    if heatmap := result.heatmap:
        click.echo(heatmap.render_terminal(colour=is_terminal and not os.environ.get("NO_COLOR")))
        return
    if has_limit and result.origin and result.origin.measure:  # counting would rerun a user's SQL
        row_count = len(result)
        table_bytes = _BYTES_PER_CELL * row_count * len(result.columns)
        check_memory(table_bytes, f"A table of {row_count:,} rows", hint="Pass --format csv")
    table = result.head(None) if has_limit else result.head()
    width = shutil.get_terminal_size().columns if is_terminal else None
    click.echo(table.text(width, " For all, pass --limit 0 or another --format."))


def _print_serialized(result: Result, file_format: OutputFormat) -> None:
    import tempfile

    if file_format == "parquet" and sys.stdout.isatty():
        raise SaedbError("Cannot write --format parquet to a terminal. Pass --output FILE.")
    with tempfile.TemporaryDirectory() as directory:
        result.save(path := Path(directory, "rows"), file_format)
        with path.open("rb") as file:
            print_lines(file)


def print_lines(lines: Iterable[bytes]) -> None:
    """Write `lines` to standard output, escaping control characters if it is a terminal."""
    if sys.stdout.isatty():
        for line in lines:
            click.echo(tables.escape_controls(line.decode().removesuffix("\n")))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.writelines(lines)


def format_column_types(column_types: Mapping[str, str]) -> str:
    columns = (
        f"{name} ({'empty' if dtype == 'null' else dtype})" for name, dtype in column_types.items()
    )
    return f"Columns: {format_list(columns, 40)}."
