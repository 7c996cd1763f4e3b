"""Applies an edit of a feature's label or set membership, and reports what the store now holds."""

from pathlib import Path
from typing import TypedDict

import msgspec

from saeml.api.queries import StoreReader
from saeml.explorer.panels.request_context import OPTION_LABELS
from saeml.operations.feature_edits import edit_feature_set, set_label
from saeml_schema.errors import SaedbError


class Edit(msgspec.Struct, forbid_unknown_fields=True):
    """The JSON body of POST /edit. It names its feature, whichever page is open on its arrival."""

    sae: str
    feature: int
    label: str | None = None  # a blank label removes that of `source`
    source: str = "user"
    add_to_set: str | None = None
    remove_from_set: str | None = None


class EditReply(TypedDict, total=False):
    message: str
    commit: int  # the edit's commit; absent if there was none, or if another writer committed too
    error: str


def apply_edit(body: bytes, root: Path) -> EditReply:
    try:
        edit, store = msgspec.json.decode(body, type=Edit), StoreReader(root)
        base_commit = store.snapshot.manifest.commit
        message = _edit_set(root, edit) if edit.label is None else _edit_label(store, edit)
    except SaedbError as error:
        return {"error": error.format_message(OPTION_LABELS)}
    except (OSError, UnicodeError, msgspec.DecodeError) as error:
        return {"error": str(error)}
    if (commit := store.refresh().snapshot.manifest.commit) == base_commit + 1:
        return {"message": message, "commit": commit}
    return {"message": message}


def _edit_label(store: StoreReader, edit: Edit) -> str:
    def read_labels() -> list[tuple[str, str]]:
        sql = "SELECT source, label FROM labels WHERE sae = ? AND feature = ?"
        return store.refresh().sql(sql, [edit.sae, edit.feature]).fetchall()

    old_labels = read_labels()  # a merge may have left several of one source
    set_label(store.local_path, edit.feature, edit.label, edit.sae, source=edit.source)
    labels = read_labels()
    deleted = " and ".join(f"“{row[1]}”" for row in old_labels if row not in labels)
    if edit.source in dict(labels):
        replaced = f" It replaced {deleted}." if deleted else ""
        return f"Saved the label of feature {edit.feature}.{replaced}"
    removed = f"Removed {deleted}. " if deleted else ""
    remaining = " and ".join(f"“{text}” from {source}" for source, text in labels)
    return f"{removed}Feature {edit.feature} now has {remaining or 'no label'}."


def _edit_set(root: Path, edit: Edit) -> str:
    if edit.remove_from_set is not None:
        edit_feature_set(root, edit.remove_from_set, drop=edit.feature, sae=edit.sae)
        return f"Removed feature {edit.feature} from “{edit.remove_from_set}”."
    name = (edit.add_to_set or "").strip()
    edit_feature_set(root, name, add=edit.feature, sae=edit.sae)
    return f"Added feature {edit.feature} to “{name}”."
