"""Streams a Hugging Face dataset, given as `hf:NAME[@REVISION][:CONFIG][:SPLIT[START:STOP]]`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from saeml_ingest.inputs.rows import Row
from saeml_schema.errors import SaedbError, format_error, require_extra

if TYPE_CHECKING:
    from datasets import IterableDataset

_DEFAULT_SPLIT = "train"
_SPEC = re.compile(
    r"hf:(?P<name>[^:]+?)(@(?P<revision>[^:]+))?(?P<qualifiers>(:[^:\[\]]+){0,2})"
    r"(?P<slice>\[(?P<start>-?[0-9_]+%?)?:(?P<stop>-?[0-9_]+%?)?\])?"
)


@dataclass(frozen=True)
class HubDataset:
    spec: str
    # The source name, then the other spellings of the same split. A revision is not part of a name,
    # nor is a slice from the first row, so that a longer slice resumes a shorter one.
    names: tuple[str, ...]
    dataset: "IterableDataset"
    start: int
    stop: int | None

    def iter_rows(self) -> Iterator[Row]:
        with _translate_errors(self.spec):
            values = islice(self.dataset, self.start, self.stop)
            for number, value in enumerate(values, self.start + 1):
                yield Row(number, f"{self.spec}, row {number}", value, is_null_padded=True)


def open_hub_dataset(spec: str) -> HubDataset:
    require_extra("ingest", "datasets")
    from datasets import load_dataset_builder

    if not (match := _SPEC.fullmatch(spec)):
        example = "hf:NAME, hf:NAME:SPLIT or hf:NAME@REVISION:CONFIG:SPLIT[:100]"
        raise SaedbError(f"Invalid dataset {spec}. Expected a form such as {example}.")
    name, revision = match["name"], match["revision"]
    if revision and Path(f"{name}@{revision}").exists():  # a local directory
        name, revision = f"{name}@{revision}", None
    qualifiers = match["qualifiers"].split(":")[1:]
    config, split = [None, *(qualifiers or [_DEFAULT_SPLIT])][-2:]
    with _translate_errors(spec):
        builder = load_dataset_builder(name, config, revision=revision)
        dataset = builder.as_streaming_dataset(split)
    split_info = (builder.info.splits or {}).get(split)
    row_count = split_info.num_examples if split_info else None
    start, stop = (_resolve_bound(match[key], row_count, spec) for key in ("start", "stop"))

    spellings = [qualifiers, [builder.config.name, split]]
    is_default = builder.config.name == builder.DEFAULT_CONFIG_NAME
    if config is None or is_default or len(builder.BUILDER_CONFIGS) <= 1:
        spellings += [[split], []] if split == _DEFAULT_SPLIT else [[split]]
    name = Path(name).resolve().name if Path(name).exists() else name
    suffix = f"[{start}:]" if start else ""
    names = (":".join([name, *spelling]) + suffix for spelling in spellings)
    return HubDataset(spec, tuple(dict.fromkeys(names)), dataset, start or 0, stop)


def _resolve_bound(bound: str | None, row_count: int | None, spec: str) -> int | None:
    """Convert a slice bound such as `100`, `-100` or `10%` to a row index, as `datasets` does."""
    if bound is None:
        return None
    index = int(bound.removesuffix("%").replace("_", "") or 0)
    if index >= 0 and not bound.endswith("%"):
        return index
    if not row_count:
        raise SaedbError(
            f"{spec} does not declare its number of rows, which the bound {bound} needs. "
            "Use row indices, such as [:1000]."
        )
    index = round(index * row_count / 100) if bound.endswith("%") else index
    return max(0, row_count + index) if index < 0 else index


@contextmanager
def _translate_errors(spec: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` raises many exception types
        cause: BaseException | None = error
        while cause and getattr(cause, "response", None) is None:
            cause = cause.__cause__ or cause.__context__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status in (401, 403):
            raise SaedbError(
                f"The Hub refused access to {spec} (HTTP {status}). Check the name. If the dataset "
                "is gated or private, request access on its page, and run `hf auth login` with a "
                "token that may read gated repositories."
            ) from error
        raise SaedbError(f"Could not load dataset {spec}: {format_error(error)}") from error
