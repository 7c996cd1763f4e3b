"""`push`: says what will leave the machine, and mirrors the store."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from saeml.operations.dataset_card import render_hub_card
from saeml_query.arguments import Names, to_list
from saeml_query.engine.selection import list_sentence_columns
from saeml_query.measures.info import format_totals
from saeml_query.render.tables import escape_controls
from saeml_schema.errors import format_count
from saeml_schema.format.manifest import Manifest, read_manifest
from saeml_schema.maintain.push.protocol import PushOptions, PushResult, push_store


def push_to_url(
    root: Path,
    url: str,
    *,
    public: bool,
    drop_column: Names,
    progress: bool | None,
    say: Callable[[str], object],
) -> PushResult:
    messages: set[str] = set()

    def report_contents(manifest: Manifest, deleted_count: int) -> None:
        lines = [
            f"Pushing to {url}{', for everyone to read' if public else ''}: "
            f"{format_totals(manifest)}.",
            f"Columns: {', '.join(list_sentence_columns(manifest))}",
            f"Other tables: {', '.join(sorted(manifest.tables)) or 'none'}",
        ]
        if deleted_count:
            lines.append(
                f"Deleting {format_count(deleted_count, 'sentence')} that the store no longer has."
            )
        if (message := "\n".join(map(escape_controls, lines))) not in messages:
            messages.add(message)  # a restarted push repeats it only if the store has changed
            say(message)

    options = PushOptions(
        public=public,
        dropped_columns=to_list(drop_column, list_sentence_columns(read_manifest(root))),
        progress=progress,
        render_card=partial(render_hub_card, url=url),
        report_contents=report_contents,
    )
    return push_store(root, url, options)
