"""`Analysis`, the result of `analyze`."""

from dataclasses import dataclass
from pathlib import Path

from saeml_query.render.findings import FindingGroup, FindingsPage
from saeml_query.render.result import Result
from saeml_query.render.tables import escape_controls


@dataclass(frozen=True, repr=False)
class Analysis:
    """The result of `Store.analyze`. Printing it gives the findings in sentences.

    `findings` has the rows of findings.csv, and `probe` those of `Store.probe`, or None if there
    was too little data. `groups` has the report's cards: a group has a `title` and `findings`, each
    with a `statement`, an `effect`, and a `description` of its top tokens and examples.
    `report_path` and `set_name` are None if the report or the set was not saved.
    """

    target_type: str
    findings: Result
    probe: Result | None
    page: FindingsPage
    report_path: Path | None
    set_name: str | None

    @property
    def groups(self) -> list[FindingGroup]:
        return self.page.groups

    @property
    def caveats(self) -> list[str]:
        return self.page.caveats

    def html(self) -> str:
        """Return the report as a self-contained page."""
        return self.page.render()

    def __repr__(self) -> str:
        overviews = [f"  {group.title}: {group.overview}" for group in self.groups]
        lines = self.page.conclusion, *overviews, *self.page.summary, self.page.note
        return "\n".join(map(escape_controls, lines))
