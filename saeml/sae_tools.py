"""`saes` and `train`: list the published SAEs, or train one. Implementations load lazily."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from saeml.api.docstrings import document_common_parameters
from saeml.api.queries import PathLike
from saeml_ingest.inputs.read_options import (
    Assignments,
    FileFormat,
    InputSpec,
    ReadOptions,
    TextUnit,
    parse_assignments,
)
from saeml_ingest.process import preserve_environment
from saeml_ingest.training.config import TrainingConfig, TrainingSummary
from saeml_query.arguments import Precision
from saeml_query.render.result import Result
from saeml_schema.errors import require_extra

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CATALOG_COLUMNS = {
    "id": "VARCHAR",
    "model": "VARCHAR",
    "layer": "INTEGER",
    "width": "INTEGER",
    "l0": "DOUBLE",
    "neuronpedia_id": "VARCHAR",
    "recommended": "BOOLEAN",
    "site": "VARCHAR",
}


def saes(model: str | None = None, *, limit: int | None = None) -> Result:
    """List the published SAEs in sae-lens's registry, the recommended ones first. Works offline.

    `id` is the value for the `sae` of `ingest`. A model's recommended SAE is the one that `ingest`
    uses by default. `width` and `l0` are null where the registry does not record them.

    Args:
        model: List only the SAEs of this model: a Hugging Face model ID, with or without its owner.
        limit: Maximum number of rows; 0 for all.

    Example:
        >>> saeml.saes("gpt2").rows()[0]["id"]
        'gpt2-small-res-jb:blocks.7.hook_resid_pre'
    """
    from saeml_ingest.sae import catalog
    from saeml_query.render.in_memory_result import InMemoryResult
    from saeml_schema.database import connect

    models = catalog.list_models()
    if model is not None:
        if not (hub_name := catalog.find_published_model(model)):
            raise catalog.build_no_sae_error(model, catalog.format_train_command(model, [], None))
        models = [hub_name]
    rows = [
        (str(entry), name, entry.layer, width, entry.l0, entry.neuronpedia_id, rank == 0, site)
        for name in models
        for rank, (entry, site, width) in enumerate(catalog.list_published_saes(name))
    ]
    rows.sort(key=lambda row: row[6], reverse=True)  # stable, so each model keeps its ranking
    return InMemoryResult(connect(), _CATALOG_COLUMNS, rows, "").limit(limit)


@document_common_parameters
def train(
    directory: PathLike,
    *inputs: InputSpec,
    model: PathLike,
    layer: int | None = None,
    width: int | None = None,
    k: int = 32,
    tokens: int | None = None,
    tokenizer: "PreTrainedTokenizerBase | None" = None,
    revision: str | None = None,
    text_column: str | int | None = None,
    turn: Assignments = None,
    text_unit: TextUnit | None = None,
    header: bool | None = None,
    rows: str | None = None,
    read_as: FileFormat | None = None,
    encoding: str = "utf-8",
    chat: bool = False,
    thinking: bool = False,
    bos: bool = True,
    context: int | None = None,
    device: str | None = None,
    dtype: Precision | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> TrainingSummary:
    """Train a TopK SAE on a model's residual stream, for a model or domain without a published one.

    The inputs need at least 10 tokens per feature, and are repeated if they have fewer than
    `tokens`. Returns a summary with the explained variance on held-out tokens and the number of
    dead features. Pass it, or `directory`, to `ingest` as `sae`.

    Args:
        directory: The directory to create, in sae-lens's format. It appears only on success.
        *inputs: Files, directories, glob patterns, `hf:DATASET`, lists of texts or rows, data
            frames or datasets.
        model: A Hugging Face model ID or a directory.
        layer: Train on the output of this layer, counting from 0. Default: 60% of the depth.
        width: Number of features. Default: 4 times the model's hidden size.
        k: Number of active features per token.
        tokens: Number of tokens to train on, including repetitions. Default: 128 per feature.
        tokenizer: The model's tokenizer, if you have already loaded it.
        text_column: The column of texts, conversations or token IDs: a name, a one-based index, or
            a nested path such as translation.en. Default: text, sentence, or the only column.
        turn: Build a conversation from columns: one ROLE=COLUMN for each turn, in order, such as
            user=question.
        text_unit: What one text of a plain text file is. Default: file for Markdown and source
            code, otherwise line.
        chat: Apply the model's chat template to each text, as a user turn.
        thinking: Enable the chat template's thinking mode, if it has one.
        bos: Whether to prepend a BOS token to each text.
        context: Split texts of more tokens than this into windows. Default: 512, or the model's
            limit if that is lower.

    Example:
        >>> trained = saeml.train("new-sae", "sentences.csv", model="llama", width=32, k=4)
        >>> saeml.ingest("new.saedb", "sentences.csv", sae=trained).summary.saes[0].width
        32
    """
    config = TrainingConfig(
        model=os.fspath(model),
        tokenizer=tokenizer,
        revision=revision,
        layer=layer,
        width=width,
        k=k,
        tokens=tokens,
        chat=chat,
        thinking=thinking,
        bos=bos,
        context=context,
        device=device,
        dtype=dtype,
        seed=seed,
    )
    turns = parse_assignments("turn", turn)
    options = ReadOptions(
        encoding, header, text_column, rows, read_as, text_unit=text_unit, turns=turns
    )
    require_extra("ingest", "torch", "transformers", "sae_lens")
    with preserve_environment():
        from saeml_ingest.training.trainer import run_training

        return run_training(Path(directory).expanduser(), inputs, options, config, progress)
