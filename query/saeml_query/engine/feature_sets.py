"""Saves named feature sets, and filters a query by them (`only` and `without`)."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from saeml_query.arguments import (
    Names,
    check_features,
    list_twin_names,
    parse_integers,
    resolve_sae,
    to_list,
)
from saeml_query.engine.query_context import QueryContext, build_in_condition
from saeml_schema.errors import (
    SaedbError,
    cli_or_python,
    format_count,
    format_list,
    make_unknown_error,
    option,
)
from saeml_schema.format.id_ranges import subtract_ids
from saeml_schema.format.lineage import build_group_key
from saeml_schema.format.manifest_schema import Sae

if TYPE_CHECKING:
    import pyarrow as pa

FeaturesBySae = dict[str, np.ndarray]
SetMembers = Mapping[str, Sequence[int]]  # feature indices by SAE name
# The directory part of a quoted absolute path, on POSIX or Windows.
_QUOTED_DIRECTORY = re.compile(r"""(?<=['"])(?:[/~]|[A-Za-z]:\\)[^'"]*[/\\](?=[^'"/\\])""")


@dataclass(frozen=True)
class FeatureFilter:
    only: FeaturesBySae | None = None  # None selects every feature
    without: FeaturesBySae = field(default_factory=dict)

    def build_mask(self, sae: Sae) -> np.ndarray | None:
        """Return a boolean mask of the selected features, or None if all are selected."""
        if self.only is None and sae.name not in self.without:
            return None
        mask = np.full(sae.width, self.only is None)
        if self.only is not None:
            mask[self.only[sae.name]] = True
        mask[self.without.get(sae.name, [])] = False
        return mask

    def filter_features(self, sae: Sae, features: Sequence[int]) -> list[int]:
        """Return the distinct `features` that are below the SAE's width and pass the filter."""
        mask = self.build_mask(sae)
        in_range = [feature for feature in dict.fromkeys(features) if feature < sae.width]
        return in_range if mask is None else [feature for feature in in_range if mask[feature]]

    def check_any_selected(self, saes: list[Sae], features: Sequence[int]) -> None:
        if features and not any(self.filter_features(sae, features) for sae in saes):
            command = cli_or_python("saedb sets STORE NAME", "store.sets(name)")
            raise SaedbError(
                f"The feature sets exclude all requested features: {format_list(features)}. "
                f"List a set's features with: {command}"
            )

    def build_condition(self, context: QueryContext, sae: Sae) -> str:
        """Return an SQL condition on the column `feature`."""
        if (mask := self.build_mask(sae)) is None:
            return "true"
        columns = {"feature": np.flatnonzero(mask)}
        table = context.register_arrays("selected_features", columns, "from feature sets")
        return f"feature IN (FROM {table})"


def build_feature_filter(
    context: QueryContext, saes: list[Sae], only: Names, without: Names
) -> FeatureFilter:
    included = None if only is None else read_sets(context, saes, only)
    excluded = {} if without is None else read_sets(context, saes, without)
    if included and not any(
        len(subtract_ids(features, excluded.get(sae, []))) for sae, features in included.items()
    ):
        raise SaedbError(f"{option('without')} excludes every feature of {option('only', only)}.")
    return FeatureFilter(included, excluded)


def read_sets(context: QueryContext, saes: list[Sae], names: Names) -> FeaturesBySae:
    """Return the union of the named sets, each of which must have features of one of `saes`.

    An SAE that has no features in a set takes those of the SAEs with the same weights.
    """
    table = context.require_table("feature_sets")
    twins = {sae.name: list_twin_names(context.manifest, sae) for sae in saes}
    sources = {name for names in twins.values() for name in names}
    sql = f"SELECT name, list(DISTINCT sae ORDER BY sae) FROM {table} GROUP BY name ORDER BY name"
    saes_by_set = dict(context.cursor.execute(sql).fetchall())
    if not all(isinstance(name, str) for name in (names if np.iterable(names) else [names])):
        raise SaedbError(
            f"Expected the name of a feature set, got {names!r:.60}. Create one with "
            "store.save_set(name, features) or result.save_set(name)."
        )
    if not (requested := to_list(names, saes_by_set)):
        raise SaedbError(f"Choose at least one feature set, from: {format_list(saes_by_set)}.")
    usable_sets = [name for name, set_saes in saes_by_set.items() if sources & set(set_saes)]
    for name in requested:
        if name not in saes_by_set:
            raise make_unknown_error("feature set", name, saes_by_set)
        if name not in usable_sets:
            raise SaedbError(
                f"The set {name!r} has features of {format_list(saes_by_set[name])}, not of "
                f"{format_list(twins)}, whose sets are: {format_list(usable_sets)}."
            )
    where = (
        f"{build_in_condition('name', requested)} AND {build_in_condition('sae', sorted(sources))}"
    )
    sql = f"SELECT name, sae, list(feature) FROM {table} WHERE {where} GROUP BY name, sae"
    members = {(name, sae): features for name, sae, features in context.execute(sql).fetchall()}
    features_by_sae = {}
    for sae in saes:
        keys = [
            (name, source)
            for name in requested
            for source in ([sae.name] if (name, sae.name) in members else twins[sae.name])
            if (name, source) in members
        ]
        if keys:
            features = {
                index for key in keys for index in members[key] if index in range(sae.width)
            }
            features_by_sae[sae.name] = np.array(sorted(features), np.int64)
    return features_by_sae


def check_set_name(name: str) -> None:
    # Persian, Indic scripts and emoji need the zero-width non-joiner and joiner.
    visible = re.sub("[\u200c\u200d]", "", name) if isinstance(name, str) else ""
    if not (visible and visible == visible.strip() and visible.isprintable()):
        raise SaedbError(f"Invalid set name {name!r}. Use printable text without outer spaces.")


def _redact_directory(match: re.Match[str]) -> str:
    return "…/" if os.path.isdir(os.path.expanduser(match[0])) else match[0]  # noqa: PTH111, PTH112


def save_set(
    root: Path,
    name: str,
    features: SetMembers,
    origin: str,
    overwrite: bool,
    groups: Mapping[tuple[object, ...], SetMembers] | None = None,
) -> int:
    """Save `features` as the set `name`, and each of `groups` as `name/value`, in one commit.

    The groups that the same query saved earlier are removed. Return the feature count of `name`.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    from saeml_schema.format.table_schemas import get_side_table_schema
    from saeml_schema.read.parquet_reader import read_side_table
    from saeml_schema.write.writer import open_writer

    check_set_name(name)
    origin = _QUOTED_DIRECTORY.sub(_redact_directory, origin)  # the store may be published
    features = {sae: parse_integers("feature", indices) for sae, indices in features.items()}
    sets: dict[str, tuple[SetMembers, str | None]] = {name: (features, None)}
    for key, members in (groups or {}).items():
        sets["/".join([name, *map(_format_group_value, key)])] = members, build_group_key(name, key)
    rows = [
        {"name": set_name, "sae": sae, "feature": feature, "origin": origin, "group_key": group_key}
        for set_name, (members, group_key) in sets.items()
        for sae, indices in members.items()
        for feature in dict.fromkeys(indices)
    ]
    if not rows:
        command = cli_or_python(f"saedb remove STORE --set {name}", f"store.remove(set={name!r})")
        raise SaedbError(
            f"There are no features to save as {name!r}. An existing set of that name is "
            f"unchanged; to delete it, use: {command}"
        )
    with open_writer(root) as writer, writer.transaction() as transaction:
        for sae, indices in features.items():
            check_features(resolve_sae(transaction.manifest, sae), indices)
        new_sets = pa.Table.from_pylist(rows, get_side_table_schema("feature_sets"))
        if not overwrite:
            stored_sets = read_side_table(transaction.base, "feature_sets")
            for set_name in sorted(sets.keys() & set(stored_sets["name"].to_pylist())):
                _check_replaceable(stored_sets, new_sets.filter(pc.field("name") == set_name))
        if groups:
            is_group = pc.starts_with(pc.field("name"), f"{name}/")
            is_stale = is_group & pc.field("origin").isin([origin])
            transaction.update_rows("feature_sets", lambda stored: stored.filter(~is_stale))
        transaction.upsert_rows("feature_sets", new_sets)
    return sum(row["name"] == name for row in rows)


def _format_group_value(value: object) -> str:
    """Return `value` as part of a set name. Text that is invalid or ambiguous there is quoted."""
    if not isinstance(value, str):
        return "NULL" if value is None else str(value)
    is_plain = value == value.strip() and value.isprintable() and not value.startswith(("'", '"'))
    return value if is_plain and value not in ("", "NULL") and "/" not in value else repr(value)


def _check_replaceable(stored_sets: "pa.Table", new_set: "pa.Table") -> None:
    """Raise unless the stored set of that name has the same origin or the same features."""
    import pyarrow.compute as pc

    name, origin = new_set["name"][0].as_py(), new_set["origin"][0].as_py()
    old_set = stored_sets.filter(pc.field("name") == name)
    other_origins = set(old_set["origin"].to_pylist()) - {origin}  # an edit changes the origin
    old_members, new_members = (
        set(zip(rows["sae"].to_pylist(), rows["feature"].to_pylist(), strict=True))
        for rows in (old_set, new_set)
    )
    has_other_saes = {sae for sae, _ in old_members} - {sae for sae, _ in new_members}
    is_listed = origin.startswith("store.save_set(")  # that origin does not name the SAE
    if (other_origins or (is_listed and has_other_saes)) and old_members != new_members:
        source = min(filter(None, other_origins), default=None)
        raise SaedbError(
            f"The set {name!r} already has {format_count(len(old_members), 'feature')}"
            f"{f', from: {source}' if source else ''}. Choose another name, or add "
            f"{option('overwrite', True)} to replace it."
        )
