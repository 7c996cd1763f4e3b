"""`label` and `edit_set`: edit one feature's label, or a feature set's members, in one commit."""

from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from saeml_query import arguments
from saeml_query.engine.feature_sets import check_set_name
from saeml_schema.errors import SaedbError, format_list, option, warn
from saeml_schema.read.parquet_reader import read_side_table
from saeml_schema.write.writer import open_writer

_EDITED_SUFFIX = " (edited)"


def set_label(
    root: Path,
    feature: int,
    text: str | None,
    sae: str | None = None,
    layer: int | None = None,
    source: str = "user",
) -> str | None:
    """Return the label of `source` that was replaced or cleared, or None if there was none."""
    feature = arguments.parse_integer("feature", feature)
    for name, value in (("label", "" if text is None else text), ("source", source)):
        if not isinstance(value, str) or value.encode(errors="replace").decode() != value:
            raise SaedbError(f"The {name} must be UTF-8 text, got {value!r:.60}.")

    label = (text or "").strip()
    with open_writer(root) as writer, writer.transaction() as transaction:
        selected_sae = arguments.resolve_sae(transaction.manifest, sae, layer)
        arguments.check_features(selected_sae, [feature])
        sae_name, has_source = selected_sae.name, pc.field("source").isin([source])
        is_feature = (pc.field("sae") == sae_name) & (pc.field("feature") == feature)
        old_rows = read_side_table(transaction.base, "labels", [sae_name]).filter(is_feature)
        if label:
            row = {"sae": sae_name, "feature": feature, "label": label, "source": source}
            transaction.upsert_rows("labels", pa.Table.from_pylist([row]))
        else:
            is_kept = ~(is_feature & has_source)
            transaction.update_rows("labels", lambda rows: rows.filter(is_kept), [sae_name])
    old_labels: list[str] = old_rows.filter(has_source)["label"].to_pylist()
    if len(old_labels) > 1:  # a merge keeps labels that were written independently
        quoted_labels = format_list(map(repr, old_labels[1:]))
        warn(f"Also deleted the merged labels of feature {feature} from {source}: {quoted_labels}.")
    if not label and (other_sources := old_rows.filter(~has_source)["source"].to_pylist()):
        warn(
            f"Feature {feature} still has a label from {format_list(other_sources)}. "
            f"To clear that label, set {option('source')} to its source."
        )
    return old_labels[0] if old_labels else None


def edit_feature_set(
    root: Path,
    name: str,
    add: arguments.Numbers = None,
    drop: arguments.Numbers = None,
    sae: str | None = None,
    layer: int | None = None,
) -> None:
    check_set_name(name)
    add_ids, drop_ids = (arguments.parse_integers("feature", value) for value in (add, drop))

    def edit_members(table: pa.Table) -> pa.Table:
        in_set = (pc.field("name") == name) & (pc.field("sae") == selected_sae.name)
        members = table.filter(in_set)
        old_features = set(members["feature"].to_pylist())
        if (new_features := (old_features | set(add_ids)) - set(drop_ids)) == old_features:
            return table
        # Mark the origin as edited, because its command no longer reproduces the set.
        origin = min(filter(None, members["origin"].to_pylist()), default="edit_set")
        if origin != "edit_set":
            origin = origin.removesuffix(_EDITED_SUFFIX) + _EDITED_SUFFIX
        set_columns = {"name": name, "sae": selected_sae.name, "origin": origin}
        group_keys = table.filter(pc.field("name") == name)["group_key"].drop_null().to_pylist()
        set_columns["group_key"] = min(group_keys, default=None)
        rows = [{**set_columns, "feature": feature} for feature in sorted(new_features)]
        return pa.concat_tables([table.filter(~in_set), pa.Table.from_pylist(rows, table.schema)])

    with open_writer(root) as writer, writer.transaction() as transaction:
        selected_sae = arguments.resolve_sae(transaction.manifest, sae, layer)
        arguments.check_features(selected_sae, add_ids + drop_ids)
        transaction.update_rows("feature_sets", edit_members, [selected_sae.name])
