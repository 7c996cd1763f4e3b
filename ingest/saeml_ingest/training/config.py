"""The parameters and the result of `saeml.train`. This module has no heavy imports."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from saeml_schema.errors import SaedbError, option

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    model: str
    tokenizer: "PreTrainedTokenizerBase | None"
    revision: str | None
    layer: int | None
    width: int | None
    k: int
    tokens: int | None
    chat: bool
    thinking: bool
    bos: bool
    context: int | None
    device: str | None
    dtype: str | None
    seed: int

    def __post_init__(self) -> None:
        minimums = {"layer": 0, "width": 1, "k": 1, "tokens": 1, "context": 3, "seed": 0}
        for name, minimum in minimums.items():
            if (value := getattr(self, name)) is not None and value < minimum:
                raise SaedbError(f"{option(name)} must be at least {minimum}, not {value}.")


@dataclass(frozen=True, kw_only=True)
class TrainingSummary:
    """A trained SAE. It is path-like, so `ingest` accepts it as `sae`."""

    directory: Path
    hook: str
    width: int
    k: int
    tokens: int  # trained on, including repetitions
    input_tokens: int  # read from the inputs, including the held-out tokens
    held_out_tokens: int
    explained_variance: float  # on the held-out tokens
    training_explained_variance: float  # on a sample of the training tokens
    dead_features: int  # active in neither of those
    seconds: float

    def __fspath__(self) -> str:
        return str(self.directory)
