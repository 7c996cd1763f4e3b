"""Commands that verify, transfer and compact a store."""

from pathlib import Path
from typing import Any

import click

import saeml
from saeml.cli.options import define_command
from saeml.cli.output import print_status
from saeml.store import Store
from saeml_query.render.tables import format_shell_command
from saeml_schema.errors import format_count


@define_command(Store.verify, sae={"metavar": "NAME=SAE"})
def verify(store: str, **arguments: Any) -> None:
    """Check every file against its checksum, and every index against its shard.

    \b
        saedb verify study.saedb --recompute 20
    """
    result = saeml.open(store).verify(**arguments)
    for message in result.repaired:
        print_status(f"Rebuilt: {message}")
    for check in result.recomputed:
        match_count = check.activations - check.differing
        print_status(
            f"{check.sae}: {match_count:,} of {format_count(check.activations, 'activation')} in "
            f"{format_count(check.sentences, 'sentence')} match the model."
        )
    click.echo(f"All {result.files:,} files are intact.")


@define_command(Store.pack, "file")
def pack(store: str, file: str, **arguments: Any) -> None:
    """Write a store, or a subset of it, as one zip file.

    \b
        saedb pack study.saedb study.zip --layer 8
    """
    path = saeml.open(store).pack(file, **arguments)
    byte_count = path.stat().st_size
    print_status(f"Wrote {path} ({byte_count:,} bytes). Open it with: saedb pull FILE STORE")


@define_command(Store.push, "url", skip=["progress", "say"], drop_column={"metavar": "NAME"})
def push(store: str, url: str, **arguments: Any) -> None:
    """Mirror a store to the Hugging Face Hub, S3 or a directory, sending only new files.

    \b
        saedb push study.saedb mirror.saedb --drop-column item
    """
    result = saeml.open(store).push(url, say=print_status, **arguments)
    print_status(
        f"Sent {format_count(result.files_sent, 'file')} ({result.bytes_sent:,} bytes), and "
        f"deleted {result.files_deleted:,}.{' Squashed the history.' if result.squashed else ''} "
        f"Open it with: {format_shell_command(['saedb', 'explore', url])}"
    )


@define_command(saeml.pull, "source", "store", skip=["progress"])
def pull(source: str, store: str, **arguments: Any) -> None:
    """Copy a pack or a store directory from a path or a URL (https, s3, hf).

    \b
        saedb pull study.zip copy.saedb
    """
    print_status(f"The store holds {saeml.pull(source, store, **arguments).headline}.")


@define_command(Store.export, "file")
def export(store: str, file: str, **arguments: Any) -> None:
    """Export the SQL tables. FILE is NAME.duckdb, NAME.parquet, or a directory for Parquet files.

    \b
        saedb export study.saedb study.duckdb
    """
    print_status(f"Wrote {saeml.open(store).export(file, **arguments)}")


@define_command(Store.merge, others={"metavar": "OTHER..."})
def merge(store: str, others: tuple[str, ...]) -> None:
    """Merge other stores into STORE, deduplicating shared sentences.

    \b
        saedb merge all.saedb part1.saedb part2.saedb
    """
    from saeml_schema.maintain.merge import merge_stores

    # `create(store).merge` would leave an empty store if the merge were rejected.
    merge_stores(Path(store).expanduser(), list(others))
    print_status(f"The store holds {saeml.open(store).headline}.")


@define_command(Store.compact)
def compact(store: str) -> None:
    """Merge small files, and delete unreferenced ones.

    \b
        saedb compact study.saedb
    """
    result = saeml.open(store).compact()
    file_counts = f"{format_count(result.files_before, 'file')} became {result.files_after:,}"
    print_status(f"{file_counts}, which freed {result.bytes_freed:,} bytes.")
