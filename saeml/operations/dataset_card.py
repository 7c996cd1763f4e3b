"""The README of a pack and of a Hub repository, which says what a store holds."""

import re

from saeml.data.settings import DATA_DIRECTORY
from saeml_query.engine.selection import list_sentence_columns
from saeml_query.measures.info import format_totals
from saeml_query.render.tables import escape_controls
from saeml_schema.format.manifest import Manifest

# The Hub's viewer would copy the Parquet files to a branch that a push cannot purge.
_HUB_METADATA = "---\nviewer: false\ntags:\n- saedb\n- sparse-autoencoder\n---\n\n"


def render_pack_card(manifest: Manifest) -> str:
    return _render_card(manifest, ["pull THIS_FILE.zip my.saedb", "info my.saedb"], "unzip it")


def render_hub_card(manifest: Manifest, url: str) -> str:
    commands = [f"explore {url}", f"info {url}", f"pull {url} my.saedb"]
    return _HUB_METADATA + _render_card(manifest, commands, "download the files")


def _render_card(manifest: Manifest, commands: list[str], manual_step: str) -> str:
    def format_code(value: object) -> str:
        return "" if value is None else f"`{re.sub('[`|]', ' ', escape_controls(str(value)))}`"

    rows = []
    for sae in manifest.saes.values():
        model = manifest.models[sae.model]
        values: list[object] = [sae.name, sae.model, model.revision, model.dtype, model.bos]
        values += [bool(model.chat_template), sae.hook, sae.width, sae.architecture]
        values += [sae.release, sae.weights]
        rows.append(f"| {' | '.join(map(format_code, values))} |")
    versions = {
        ", ".join(f"{name} {version}" for name, version in environment.items())
        for sae in manifest.saes.values()
        for environment in sae.environments
    }
    template = (DATA_DIRECTORY / "card.md").read_text(encoding="utf-8")
    return template.format(
        headline=format_totals(manifest),
        columns=", ".join(map(format_code, list_sentence_columns(manifest))),
        saes="\n".join(rows),
        versions="; ".join(map(format_code, sorted(versions))) or "not recorded",
        format=manifest.format,
        commands="\n".join(f"saedb {command}" for command in commands),
        manual_step=manual_step,
    )
