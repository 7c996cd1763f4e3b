"""Commands that edit a store's existing contents."""

import sys
from typing import TYPE_CHECKING, Any

import click

import saeml
from saeml.api.docstrings import parse_parameter_docs
from saeml.cli.options import define_command
from saeml.cli.output import format_column_types, print_status
from saeml.store import Store
from saeml_schema.errors import format_count, format_list

if TYPE_CHECKING:
    from saeml.operations.removal import RemovalResult


@define_command(Store.annotate, "file")
def annotate(store: str, file: str, **arguments: Any) -> None:
    """Add or update sentences' columns and segments, without a model.

    \b
        saedb annotate study.saedb topics.csv --on item
    """
    from saeml_schema.format.column_types import get_user_column_types

    match_count, change_count, _ = (opened := saeml.open(store)).annotate(file, **arguments)
    print_status(f"Matched {format_count(match_count, 'sentence')}, and changed {change_count:,}.")
    if column_types := get_user_column_types(opened.snapshot.manifest):
        print_status(format_column_types(column_types))


@define_command(Store.import_labels, "path")
def labels(store: str, path: str, **arguments: Any) -> None:
    """Import labels from a table of feature and label, or from a Neuronpedia export.

    \b
        saedb import labels study.saedb explanations/
    """
    label_count = saeml.open(store).import_labels(path, **arguments)
    print_status(f"Imported {format_count(label_count, 'label')}.")


def _build_single_use_option(option_name: str, metavar: str = "NAME") -> dict[str, Any]:
    """Return click settings that reject a repeated option, instead of using only its last value."""

    def unwrap_value(_: object, __: object, values: tuple[str, ...]) -> str | None:
        if len(values) > 1:
            raise click.ClickException(f"Pass --{option_name} only once. Nothing was removed.")
        return values[0] if values else None

    help_text = parse_parameter_docs(Store.remove)[option_name]
    return {"metavar": metavar, "multiple": True, "callback": unwrap_value, "help": help_text}


@define_command(
    Store.remove,
    skip=["yes"],
    where=_build_single_use_option("where", "SQL"),
    labels=_build_single_use_option("labels", "SOURCE"),
    **{name: _build_single_use_option(name) for name in ("sae", "column", "segment", "set")},
)
@click.option("--yes", is_flag=True, help="Skip the confirmation prompt.")
def remove(store: str, yes: bool, **arguments: Any) -> None:
    """Remove sentences, an SAE, a column, a segment, labels or a feature set.

    Prints what would be removed, and asks for confirmation. Other sentences keep their IDs.

    \b
        saedb remove study.saedb --where "source = 'wrong.csv'"
    """
    removal = saeml.open(store).remove(**arguments, yes=yes or _confirm_removal)
    if not removal.done:
        raise click.ClickException("Nothing was removed. To skip the confirmation, pass --yes.")
    print_status(f"Removed {removal}.")


def _confirm_removal(removal: "RemovalResult") -> bool:
    print_status(f"This would remove {removal}.")
    click.echo("It cannot be undone. Proceed? [y/N] ", nl=False, err=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@define_command(Store.label, "feature", "text")
def label(store: str, feature: int, text: str, **arguments: Any) -> None:
    """Set one feature's label, or clear it with an empty TEXT.

    \b
        saedb label study.saedb 5 "the end of a clause"
    """
    previous_label = saeml.open(store).label(feature, text, **arguments)
    if previous_label is None and not text.strip():
        print_status(f"Feature {feature} has no label from this source to clear.")
    elif previous_label in (None, text.strip()):
        print_status(f"Set the label of feature {feature}.")
    else:
        verb = "Replaced" if text.strip() else "Cleared"
        print_status(f"{verb} the label of feature {feature}, which was {previous_label!r}.")


@define_command(Store.edit_set, "name")
def edit_set(store: str, name: str, **arguments: Any) -> None:
    """Add features to a set, or drop features from it.

    \b
        saedb edit-set study.saedb mine --add 5
    """
    saeml.open(store).edit_set(name, **arguments)


@define_command(Store.lens)
def lens(store: str, **arguments: Any) -> None:
    """Store each feature's logit lens and its nearest neighbours by decoder cosine.

    The promoted and suppressed tokens go to the table feature_logits, and the neighbours to
    feature_neighbours.

    \b
        saedb lens study.saedb
    """
    if sae_names := saeml.open(store).lens(**arguments):
        print_status(f"Stored the logit lens and decoder neighbours of: {format_list(sae_names)}.")
    else:
        print_status("These SAEs already have lens tables. Pass --force to recompute them.")
