"""The configuration and the results of an ingest. All are picklable, for Dask workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from typing import TYPE_CHECKING

from saeml_ingest.inputs.sentences import Sentence
from saeml_schema.format.manifest_schema import Model, Sae

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from saeml_ingest.model.loader import ModelSpec
    from saeml_ingest.model.tokenizer import Tokenizer
    from saeml_ingest.sae.loader import SaeSpec

CalibrationSample = Sequence[str | Sentence]  # input excerpts, for calibrating the SAEs


@dataclass(frozen=True)
class EncoderConfig:
    """The parameters of `saeml.ingest` that select and configure the model and the SAEs."""

    saes: "list[SaeSpec]"
    model: "ModelSpec | None" = None
    tokenizer: "PreTrainedTokenizerBase | None" = None
    revision: str | None = None
    hook: str | None = None
    chat: bool = False
    bos: bool | None = None
    context: int | None = None
    device: str | None = None
    dtype: str | None = None
    lossless: bool = False
    force: bool = False
    thinking: bool = False

    @property
    def is_loadable_by_name(self) -> bool:
        """Whether another process could load the model and the SAEs."""
        specs = [s[1] if isinstance(s, tuple) else s for s in [*self.saes, self.model]]
        return all(isinstance(spec, str | PathLike | None) for spec in specs)


@dataclass(frozen=True)
class EncoderInfo:
    model: Model
    saes: list[Sae]
    tokenizer: "Tokenizer"
    has_explicit_name: list[bool]  # per SAE
    locations: list[tuple[str, str | None]]  # per SAE: (model_location, sae_location)
    device_type: str
    flops_per_token: int
    warnings: Sequence[str] = ()  # emitted by the driver process


@dataclass
class IngestSummary:
    """The result of an ingest. The first three fields count what the model processed."""

    sentences: int = 0
    tokens: int = 0
    activations: int = 0
    already_stored: int = 0  # rows skipped because every SAE was already stored for them
    empty_rows: int = 0
    windowed: int = 0  # texts longer than the context
    seconds: float = 0  # from the first batch to the last commit
    saes: list[Sae] = field(default_factory=list)  # with L0 and explained variance on this input
    sources: list[str] = field(default_factory=list)  # the inputs' names in the store
    reached_max_tokens: bool = False
    column_types: dict[str, str] = field(default_factory=dict)  # of the store's user columns
    # The remaining fields are set only by `replace=True`.
    corrected: int = 0  # stored sentences with a new line number, new columns or new segments
    removed: int = 0
    # For each of the source's SAEs that was not run: the number of new texts without activations.
    lacking: dict[str, int] = field(default_factory=dict)
