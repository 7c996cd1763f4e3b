"""Saves the confirmed features that a page of findings shows, as a feature set."""

from pathlib import Path

import msgspec

from saeml.api.queries import StoreReader
from saeml.explorer.edits import EditReply
from saeml.explorer.panels.request_context import OPTION_LABELS
from saeml_query.arguments import parse_integers
from saeml_query.engine.feature_sets import save_set
from saeml_schema.errors import SaedbError, format_count


class FindingsSet(msgspec.Struct, forbid_unknown_fields=True):
    """The JSON body of POST /save_set. It lists the features, so no analysis runs again."""

    name: str
    sae: str
    features: str  # comma-separated
    origin: str  # the call of `analyze`
    overwrite: str = ""  # a checkbox's value


def save_findings_set(body: bytes, root: Path) -> EditReply:
    try:
        form = msgspec.json.decode(body, type=FindingsSet)
        name, features = form.name.strip(), parse_integers("feature", form.features.split(","))
        base_commit = (store := StoreReader(root)).snapshot.manifest.commit
        count = save_set(root, name, {form.sae: features}, form.origin, bool(form.overwrite))
        commit = store.refresh().snapshot.manifest.commit
    except SaedbError as error:
        return {"error": error.format_message(OPTION_LABELS | {"overwrite": "a tick to “Replace”"})}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        return {"error": str(error)}
    reply: EditReply = {"message": f"Saved {format_count(count, 'feature')} as the set “{name}”."}
    if commit == base_commit + 1:
        reply["commit"] = commit
    return reply
