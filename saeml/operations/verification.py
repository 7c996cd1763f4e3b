"""`verify`: checks files against their checksums, and activations against the model."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from saeml_query.arguments import Names
from saeml_schema.errors import (
    DamagedStoreError,
    SaedbError,
    format_count,
    make_unknown_error,
    require_extra,
)
from saeml_schema.maintain import verify
from saeml_schema.read.snapshot import Snapshot

if TYPE_CHECKING:
    from saeml_ingest.run.recompute import RecomputeResult

_MAX_LISTED_PROBLEMS = 20


class VerificationResult(NamedTuple):
    files: int  # the number of files checked
    repaired: list[str]  # a message for each repaired problem
    recomputed: "list[RecomputeResult]"


def verify_store(
    root: Path, repair: bool, recompute: int, model: str | None, sae: Names, device: str | None
) -> VerificationResult:
    problems, repaired = verify.verify_store(root), []
    if repair and problems and all(problem.is_repairable for problem in problems):
        verify.repair_store(root, problems)
        problems, repaired = verify.verify_store(root), [problem.message for problem in problems]
    if problems:
        lines = [problem.message for problem in problems[:_MAX_LISTED_PROBLEMS]]
        if len(problems) > _MAX_LISTED_PROBLEMS:
            lines.append(f"And {len(problems) - _MAX_LISTED_PROBLEMS:,} more.")
        if all(problem.is_repairable for problem in problems):
            lines.append("These files can be rebuilt. Run: saedb verify --repair STORE")
        else:
            lines.append("Only derived files can be rebuilt. Restore the others from a backup.")
        raise DamagedStoreError("\n".join(lines))
    snapshot = Snapshot(root)
    results = _check_against_model(snapshot, recompute, model, sae, device) if recompute > 0 else []
    return VerificationResult(len(snapshot.manifest.list_files()), repaired, results)


def _check_against_model(
    snapshot: Snapshot, sentence_count: int, model: str | None, sae: Names, device: str | None
) -> "list[RecomputeResult]":
    require_extra("ingest", "torch", "transformers", "sae_lens")
    from saeml_ingest.model.loader import split_named_spec
    from saeml_ingest.run.recompute import recompute_activations

    saes, locations = snapshot.manifest.saes, {}
    for spec in [sae] if isinstance(sae, str) else sae or ():
        name, location = split_named_spec(spec)
        name = name or (next(iter(saes)) if len(saes) == 1 else Path(location).name)
        if name not in saes:
            raise make_unknown_error("SAE", name, saes)
        locations[name] = location
    if not (results := recompute_activations(snapshot, sentence_count, model, locations, device)):
        raise SaedbError("Cannot recompute: no SAE's activations were produced by ingest.")
    for result in results:
        if result.differing > result.allowed:
            sentences = format_count(result.sentences, "sentence")
            raise DamagedStoreError(
                f"{result.sae} does not match its model: {result.differing:,} of "
                f"{result.activations:,} activations in {sentences} differ "
                f"(tolerance: {result.allowed:,})."
            )
    return results
