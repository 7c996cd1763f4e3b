"""Build a study report: one self-contained HTML page, with its tables and figures as files.

The page starts with the findings and caveats of all sections, followed by the main figure.
"""

import base64
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from saeml.studies.reporting.tables import format_table, render_latex
from saeml_query.render.charts import to_float_array
from saeml_query.render.file_export import write_escaped_csv
from saeml_query.render.findings import list_sae_caveats
from saeml_query.render.result import Result
from saeml_query.render.token_heatmap import get_template_environment
from saeml_schema import errors
from saeml_schema.database import connect
from saeml_schema.write.atomic_write import write_atomically, write_text_atomically

UNKNOWN_LANGUAGE = {"language": "unknown"}  # for `DataFrame.fillna`
# This palette is colorblind-safe.
_OKABE_ITO = ["#0072b2", "#56b4e9", "#e69f00", "#d55e00", "#cc79a7", "#009e73", "#999999"]
_COLORS = [*_OKABE_ITO, "#332288", "#882255", "#999933", "#44aa99", "#661100"]
_RC_PARAMS = {
    "text.parse_math": False,  # labels contain user text
    "font.size": 9,
    "legend.frameon": False,
    "svg.hashsalt": "saedb",  # makes SVG element IDs deterministic
    "pdf.fonttype": 42,  # embeds TrueType outlines
}


class Report:
    """A context manager that collects a report's blocks, and writes `html_path` on success."""

    def __init__(self, output_directory: Path, title: str, description: str) -> None:
        self.html_path = output_directory / "report.html"
        self._directory, self._title, self._description = output_directory, title, description
        self._blocks: list[dict[str, Any]] = []  # see `render_block` in study.html
        self._main_figure: dict[str, Any] | None = None
        self._findings: list[str] = []
        self._caveats: list[str] = []
        self._warnings: list[str] = []  # listed as caveats, and reissued on exit
        self._colors: dict[str, str] = {}
        self._connection = connect()
        self._file_names: list[str] = []

    def __enter__(self) -> "Report":
        self._rc_context = matplotlib.rc_context(_RC_PARAMS)
        self._rc_context.__enter__()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._rc_context.__exit__(None, None, None)
        for message in dict.fromkeys(self._warnings):
            errors.warn(message)
        if error_type is None:
            self._remove_stale_files()
            template = get_template_environment(Path(__file__).parent).get_template("study.html")
            html = template.render(
                title=self._title,
                description=self._description,
                findings=self._findings,
                caveats=list(dict.fromkeys(self._caveats + self._warnings)),
                main_figure=self._main_figure,
                blocks=self._blocks,
            )
            write_text_atomically(self.html_path, html)

    def _register_file(self, name: str) -> Path:
        self._file_names.append(name)
        return self._directory / name

    def _remove_stale_files(self) -> None:
        """Delete the previous report's files that this report has not overwritten."""
        index_path = self._directory / ".report-files"
        for name in index_path.read_text("utf-8").split() if index_path.exists() else ():
            if name not in self._file_names and re.fullmatch(r"\w+\.(csv|tex|svg|pdf)", name):
                (self._directory / name).unlink(missing_ok=True)
        write_text_atomically(index_path, "\n".join(self._file_names))

    def assign_color(self, label: str) -> str:
        """Return a color for `label` that is the same in every figure."""
        return self._colors.setdefault(label, _COLORS[len(self._colors) % len(_COLORS)])

    def capture_warnings(self) -> AbstractContextManager[None]:
        return errors.collect_warnings(self._warnings)

    @contextmanager
    def open_section(self, title: str) -> Iterator[None]:
        """Start a section. A `SaedbError` ends only the section, which then shows the message."""
        self._blocks.append({"type": "heading", "id": len(self._blocks), "title": title})
        with self.capture_warnings():
            try:
                yield
            except errors.DamagedStoreError:
                raise
            except errors.SaedbError as error:
                self.add_text(f"Not made: {error}")
                errors.warn(f"{title}: {error}")

    def add_finding(self, text: str) -> None:
        self._findings.append(text)

    def add_caveat(self, text: str) -> None:
        self._caveats.append(errors.resolve_options(text))

    def add_text(self, text: str) -> None:
        self._blocks.append({"type": "text", "text": text})

    def save_csv(self, name: str, rows: pd.DataFrame) -> None:
        with write_atomically(self._register_file(f"{name}.csv")) as temporary_path:
            write_escaped_csv(self._connection.from_df(rows), temporary_path)

    def add_table(
        self, name: str, rows: pd.DataFrame, display: pd.DataFrame | None = None, *, caption: str
    ) -> None:
        """Write `rows` as CSV, and `display` (default: `rows`) to the page and as LaTeX."""
        self.save_csv(name, rows)
        display = rows if display is None else display
        if "model" in display and all(isinstance(cell, str) for cell in display["model"].dropna()):
            short_names = display["model"].map(strip_model_namespace, na_action="ignore")
            if short_names.nunique() == display["model"].nunique():
                display = display.assign(model=short_names)
        write_text_atomically(self._register_file(f"{name}.tex"), render_latex(display))
        table = format_table(display)
        self._blocks.append({"type": "table", "table": table, "caption": caption, "name": name})

    def add_figure(self, name: str, figure: Figure, caption: str, is_main: bool = False) -> None:
        for file_format, date_key in (("pdf", "CreationDate"), ("svg", "Date")):
            figure.savefig(buffer := io.BytesIO(), format=file_format, metadata={date_key: None})
            figure.set_layout_engine("none")  # reuse the first layout
            with write_atomically(self._register_file(f"{name}.{file_format}")) as temporary_path:
                temporary_path.write_bytes(buffer.getvalue())
        svg_base64 = base64.b64encode(buffer.getvalue()).decode()
        block = {"type": "figure", "svg_base64": svg_base64, "caption": caption, "name": name}
        if is_main:
            self._main_figure = block
        else:
            self._blocks.append(block)

    def add_heatmap(self, result: Result, caption: str) -> None:
        if result.heatmap:
            self._blocks.append({"type": "heatmap", "heatmap": result.heatmap, "caption": caption})

    def describe_saes(self, saes: pd.DataFrame) -> None:
        """Add the rows of `Store.info` as a table, with caveats for toy and poorly fitting SAEs."""
        self.add_table("saes", saes, caption="Explained variance is estimated on an ingest sample.")
        fractions = to_float_array(saes["explained_variance"])
        self._caveats[:0] = list_sae_caveats(dict(zip(saes["sae"], fractions, strict=True)))


def strip_model_namespace(model: str) -> str:
    return model.rpartition("/")[2]


def select_middle_saes(saes: pd.DataFrame) -> list[str]:
    """Return the median-layer SAE of each model. `saes` is sorted by layer."""
    return [group["sae"].iloc[len(group) // 2] for _, group in saes.groupby("model", sort=False)]


def average_over_models(results: pd.DataFrame, keys: list[str], values: list[str]) -> pd.DataFrame:
    """Macro-average over layers and then models, so that every model has the same weight."""
    by_model = results.groupby([*dict.fromkeys([*keys, "model"])], sort=False, dropna=False)
    return by_model[values].mean().groupby(keys, sort=False, dropna=False).mean().reset_index()
