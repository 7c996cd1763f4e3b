"""The `saedb` command, with one module per topic. Each command wraps one Python API call.

It may import the rest of `saeml`, and only `__main__` imports it. `saedb --help` loads all of its
modules, so they import DuckDB, NumPy and torch only inside functions.
"""

import io
import sys
import warnings
from typing import Any

import click

from saeml.cli import edit, experiments, ingest, maintenance, query, saes
from saeml.cli.sections import SectionedGroup
from saeml_query.render.tables import escape_controls_multiline
from saeml_schema.errors import SaedbError, SaedbWarning, use_cli_option_style


class _RootGroup(SectionedGroup):
    def invoke(self, context: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):  # its encoding may not cover all of Unicode
            sys.stdout.reconfigure(errors="backslashreplace")
        with warnings.catch_warnings(), use_cli_option_style():
            warnings.showwarning = _print_warning
            try:
                return super().invoke(context)
            except SaedbError as error:
                message = escape_controls_multiline(error.format_message())
                raise click.ClickException(message) from None
            except KeyboardInterrupt:
                click.echo("\nStopped. Commits are kept; rerun the command to resume.", err=True)
                sys.exit(130)  # 128 + SIGINT, as in a shell


def _print_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    prefix = "Warning" if issubclass(category, SaedbWarning) else category.__name__
    click.echo(f"{prefix}: {escape_controls_multiline(message)}", err=True)


@click.group("import", commands=[edit.labels, ingest.delphi])
def import_group() -> None:
    """Import feature labels, or another tool's activations."""


@click.group(
    "saedb",
    cls=_RootGroup,
    sections={
        "Build a store": "demo saes train ingest import",
        "Analyze": "analyze query explore info sql",
        "Name and group features": "label explain lens sets edit-set",
        "Run experiments": "study triplets prompts eval steer",
        "Edit and maintain": "annotate remove merge compact verify",
        "Share": "pack push pull export",
    },
    commands=[
        experiments.demo,
        saes.saes,
        saes.train,
        ingest.ingest,
        query.analyze,
        query.info,
        query.sql,
        query.sets,
        query.query_group,
        edit.label,
        query.explore,
        edit.edit_set,
        edit.lens,
        edit.annotate,
        edit.remove,
        import_group,
        experiments.explain,
        experiments.study,
        experiments.triplets,
        experiments.prompts,
        experiments.eval,
        experiments.steer,
        maintenance.verify,
        maintenance.pack,
        maintenance.push,
        maintenance.pull,
        maintenance.export,
        maintenance.merge,
        maintenance.compact,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="saeml")
def main() -> None:
    """The database for sparse-autoencoder activations. Start with: saedb demo"""
