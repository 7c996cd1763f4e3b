"""Commands that add activations to a store."""

from pathlib import Path
from typing import Any

import click

import saeml
from saeml.cli.options import define_command
from saeml.cli.output import format_column_types, print_status
from saeml.store import Store
from saeml_ingest.process import tune_process
from saeml_schema.errors import format_count, format_list


def _parse_columns(_: object, __: object, assignments: tuple[str, ...]) -> dict[str, Any]:
    from saeml_ingest.inputs.cell_formats import parse_scalar

    if invalid_assignments := [text for text in assignments if "=" not in text[1:]]:
        raise click.BadParameter(f"{invalid_assignments[0]!r} is not KEY=VALUE.")
    partitions = (text.partition("=") for text in assignments)
    return {key: parse_scalar(value) for key, _, value in partitions}


@define_command(
    saeml.ingest,
    skip=("tokenizer", "progress"),
    inputs={"metavar": "INPUT..."},
    sae={
        "multiple": True,
        "metavar": "SAE",
        "help": "A release:id from saedb saes, a directory or a transcoder set. Name it with "
        "NAME=SAE. May be repeated. Default: the recommended SAE of --model.",
    },
    model={
        "help": "A Hugging Face model ID or a directory. Name it with NAME=MODEL. "
        "Default: the SAE's model."
    },
    text_column={"metavar": "NAME|NUMBER"},
    set={
        "multiple": True,
        "metavar": "KEY=VALUE",
        "callback": _parse_columns,
        "help": "A constant column to add to every row. May be repeated.",
    },
    scheduler={"metavar": "ADDRESS"},
)
def ingest(store: str, inputs: tuple[str, ...], **arguments: Any) -> None:
    """Run texts through a model and SAEs, and store the activations.

    An INPUT is a file of texts, conversations or token IDs, a directory or glob pattern of such
    files, or hf:DATASET[:CONFIG]:SPLIT. Rerunning the command resumes it, and adds only new rows.
    After correcting a file, pass --replace.

    \b
        saedb ingest study.saedb sentences.csv --model gpt2
        saedb ingest study.saedb sentences.csv --sae gpt2-small-res-jb:blocks.8.hook_resid_pre
    """
    tune_process()
    print_status(_format_summary(saeml.ingest(store, *inputs, **arguments)))


def _format_summary(store: Store) -> str:
    summary = store.summary
    assert summary
    lines = [] if summary.corrected or summary.removed else ["Nothing new to ingest."]
    if summary.sentences:
        lines = [
            f"Ingested {format_count(summary.sentences, 'sentence')}, "
            f"{format_count(summary.tokens, 'token')} and "
            f"{format_count(summary.activations, 'activation')} in {summary.seconds:.1f} s "
            f"({summary.tokens / summary.seconds:,.0f} tokens a second)."
        ]
    counts_by_template = {
        "{were} in the store already": summary.already_stored,
        "got a new line, columns or segments": summary.corrected,
        "{were} no longer in the input, and {were} removed": summary.removed,
        "{were} longer than the context, and ran in windows": summary.windowed,
        "had no text, and {were} skipped": summary.empty_rows,
    }
    lines += [
        f"{format_count(count, 'row')} {template.format(were='was' if count == 1 else 'were')}."
        for template, count in counts_by_template.items()
        if count
    ]
    lines += [
        f"{name} is missing from {format_count(count, 'new text')}. Ingest again with that SAE."
        for name, count in summary.lacking.items()
    ]
    if summary.reached_max_tokens:
        lines.append("Stopped at --max-tokens. Rerun with a larger value to resume.")
    if len(summary.sources) > 1 or "/" in summary.sources[0]:
        lines.append(f"Sources: {format_list(summary.sources, 10)}.")
    if summary.column_types:
        lines.append(format_column_types(summary.column_types))
    for sae in summary.saes:
        metrics = {"L0 {:.1f}": sae.l0, "explained variance {:.2f}": sae.explained_variance}
        if phrases := [spec.format(value) for spec, value in metrics.items() if value is not None]:
            lines.append(f"{sae.name}: {' and '.join(phrases)} on a sample.")
    return "\n".join([*lines, f"The store holds {store.headline}."])


@define_command(Store.import_delphi, "path")
def delphi(store: str, path: str, model: str | None) -> None:
    """Import a Delphi activation cache.

    \b
        saedb import delphi study.saedb results/latents
    """
    from saeml_ingest.importers.delphi import import_delphi

    # `create(store).import_delphi` would leave an empty store if the import failed.
    import_delphi(Path(store).expanduser(), Path(path).expanduser(), model)
    print_status(f"The store holds {saeml.open(store).headline}.")
