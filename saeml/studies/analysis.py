"""`analyze`: confirms features, labels them, and writes the report, the table and the set."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from saeml.api.queries import PathLike, StoreReader
from saeml.experiments.explain import explain
from saeml_query.engine.feature_sets import save_set
from saeml_query.engine.selection import Selection
from saeml_query.measures.analysis.analysis import Analysis
from saeml_query.measures.analysis.analysis_page import build_analysis_page
from saeml_query.measures.analysis.confirmation import Confirmation
from saeml_query.render.file_export import write_escaped_csv
from saeml_query.render.findings import FeatureKey, FindingsPage
from saeml_query.render.result import Result
from saeml_schema.errors import SaedbError, collect_warnings, option, warn
from saeml_schema.write.atomic_write import (
    check_outside_stores,
    write_atomically,
    write_text_atomically,
)
from saeml_schema.write.writer import open_writer

REPORT_NAME, TABLE_NAME = "report.html", "findings.csv"
_CHECKSUMS_NAME = ".analysis-checksums"
_UNEDITED_ORIGIN = re.compile(r"store\.analyze\(.*\)(?<! \(edited\))", re.S)


class Explainer(NamedTuple):
    url: str
    model: str
    key_variable: str | None


def run_analysis(
    store: StoreReader,
    select: Callable[[], Selection],
    confirm: Callable[[Selection], Confirmation],
    *,
    output: "OutputDirectory | None",
    explainer: Explainer | None,
    origin: str,
    overwrite: bool,
) -> Analysis:
    """`select` builds the selection on the store's current snapshot. No `output` saves nothing."""
    warnings: list[str] = []
    with collect_warnings(warnings):
        confirmation, probe = store.read_snapshot(
            lambda _: (result := confirm(select()), result.fit_probes())
        )
    for message in dict.fromkeys(warnings):
        warn(message)
    features, labels = confirmation.list_confirmed_features(), {}
    is_writable = bool(output and features) and _check_writable(store)
    if explainer:
        where = selection.where if (selection := select()).is_filtered else None
        labels = _label_features(store, features, explainer, where=where, save=is_writable)
    page = store.read_snapshot(
        lambda _: build_analysis_page(
            select(), confirmation, probe, new_labels=labels, warnings=warnings, call=origin
        )
    )
    table, report_path, set_name = confirmation.build_table(), None, None
    if output:
        report_path, name = output.write(page, table), f"{confirmation.target.column}-findings"
        if is_writable or not features:
            set_name = _save_set(store, name, features, origin=origin, overwrite=overwrite)
    target_type = confirmation.target.target_type
    return Analysis(target_type, table, probe, page, report_path, set_name)


class OutputDirectory:
    """Holds the report and the table. It replaces only the unedited files of an earlier run."""

    def __init__(self, path: PathLike | None, column: str, *, overwrite: bool) -> None:
        default = re.sub(r"\W+", "-", f"{str(column)[:50]} analysis").lstrip("-")
        self.path, self._overwrite = Path(default if path is None else path).expanduser(), overwrite
        if self.path.exists() and not self.path.is_dir():
            raise SaedbError(f"{option('out')} must be a directory, but {self.path} is a file.")
        check_outside_stores(self.path / REPORT_NAME)
        self._check_replaceable()  # before any time or requests are spent

    def write(self, page: FindingsPage, table: Result) -> Path:
        self._check_replaceable()
        with (
            write_atomically(self.path / REPORT_NAME) as report_path,
            write_atomically(self.path / TABLE_NAME) as table_path,
        ):
            report_path.write_text(page.render(), encoding="utf-8")
            table.using(lambda rows: write_escaped_csv(rows, table_path))
            # The old files stay listed, so that a rerun also works after a kill at this point.
            paths = [report_path, table_path, *self._list_existing_files()]
            write_text_atomically(self.path / _CHECKSUMS_NAME, "\n".join(map(_hash_file, paths)))
        return self.path / REPORT_NAME

    def _list_existing_files(self) -> list[Path]:
        return [path for name in (REPORT_NAME, TABLE_NAME) if (path := self.path / name).is_file()]

    def _check_replaceable(self) -> None:
        index_path = self.path / _CHECKSUMS_NAME
        checksums = index_path.read_text("ascii", "replace").split() if index_path.is_file() else []
        for path in self._list_existing_files():
            if not self._overwrite and _hash_file(path) not in checksums:
                raise SaedbError(
                    f"{path} was edited, or was not written by analyze. Choose another "
                    f"{option('out')}, or add {option('overwrite', True)} to replace it."
                )


def _hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SaedbError(f"Could not read {path}: {error.strerror}.") from error


def _check_writable(store: StoreReader) -> bool:
    try:
        with open_writer(store.local_path):
            return True
    except SaedbError as error:
        warn(f"The confirmed features and any labels are not saved in the store. {error}")
        return False


def _label_features(
    store: StoreReader,
    features: dict[str, list[int]],
    explainer: Explainer,
    *,
    where: str | None,
    save: bool,
) -> dict[FeatureKey, str]:
    return {
        FeatureKey(sae, row["feature"]): row["label"]
        for sae, indices in features.items()
        for row in explain(
            store,
            url=explainer.url,
            explainer=explainer.model,
            key_variable=explainer.key_variable,
            sae=sae,
            feature=indices,
            where=where,
            save=save,
        )
        if row["label"]
    }


def _save_set(
    store: StoreReader, name: str, features: dict[str, list[int]], *, origin: str, overwrite: bool
) -> str | None:
    """Save the set and return its name, or warn. An unedited set of an earlier run is replaced."""
    rows = store.refresh().sql("SELECT DISTINCT origin FROM feature_sets WHERE name = ?", [name])
    is_earlier_run = [bool(_UNEDITED_ORIGIN.fullmatch(row["origin"] or "")) for row in rows]
    if not features:
        if any(is_earlier_run):
            warn(f"The set {name!r} is from an earlier run: this run has no features to save.")
        return None
    try:
        save_set(store.local_path, name, features, origin, overwrite or all(is_earlier_run))
    except SaedbError as error:
        warn(f"The confirmed features were not saved as a set. {error}")
        return None
    store.refresh()
    return name
