"""Commands that find or train an SAE."""

import sys
from typing import Any

import click

import saeml
from saeml.cli.options import define_command
from saeml.cli.output import add_result_output, print_status
from saeml_ingest.process import tune_process
from saeml_query.render.result import Result
from saeml_query.render.tables import format_shell_command

# The options of `train` that `ingest` does not read from the SAE's config.
_INGEST_OPTIONS = "text_column turn text_unit header rows read_as encoding chat thinking"


@define_command(saeml.saes, model={"metavar": "NAME"})
@add_result_output
def saes(**arguments: Any) -> Result:
    """List the published SAEs, with each model's recommended one first.

    It works offline. Pass an id to ingest as --sae, or omit --sae for the recommended one.

    \b
        saedb saes --model gpt2
    """
    return saeml.saes(**arguments)


@define_command(
    saeml.train,
    "directory",
    skip=("tokenizer", "progress"),
    inputs={"metavar": "INPUT..."},
    model={"metavar": "NAME"},
    text_column={"metavar": "NAME|NUMBER"},
)
def train(directory: str, inputs: tuple[str, ...], **arguments: Any) -> None:
    """Train an SAE, for a model or domain without a published one.

    The INPUTs are as for ingest, and need at least 10 tokens per feature. DIRECTORY is created only
    when training has finished.

    \b
        saedb train my-sae sentences.csv --model gpt2
    """
    tune_process()
    try:
        summary = saeml.train(directory, *inputs, **arguments)
    except KeyboardInterrupt:
        print_status("\nStopped. No SAE was written.")
        sys.exit(130)  # 128 + SIGINT, as in a shell
    command = ["saedb", "ingest", "study.saedb", *inputs, "--sae", directory]
    print_status(
        f"Trained {summary.width:,} features (k = {summary.k}) at {summary.hook} in "
        f"{summary.seconds:,.0f} s, on {summary.tokens:,} tokens from an input of "
        f"{summary.input_tokens:,}.\n"
        f"Explained variance: {summary.explained_variance:.2f} on {summary.held_out_tokens:,} "
        f"held-out tokens, and {summary.training_explained_variance:.2f} on training tokens.\n"
        f"Dead features: {summary.dead_features:,} ({summary.dead_features / summary.width:.1%}).\n"
        f"Next, run: {format_shell_command(command + _format_ingest_options())}"
    )


def _format_ingest_options() -> list[str]:
    """Return the command-line words of each of `_INGEST_OPTIONS` that the user passed."""
    context, words = click.get_current_context(), []
    for name in _INGEST_OPTIONS.split():
        if context.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            flag, value = name.replace("_", "-"), context.params[name]
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                for item in value if isinstance(value, tuple) else [value]:
                    words += [f"--{flag}", str(item)]
    return words
