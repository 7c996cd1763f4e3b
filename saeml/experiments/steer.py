"""`steer`: tune activation steering (ATF) and its control on validation prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from saeml.api.docstrings import document_common_parameters
from saeml.api.queries import PathLike, StoreReader
from saeml.experiments.evaluation import ScoringMethod
from saeml_ingest.inputs.read_options import FileFormat, InputSpec, ReadOptions
from saeml_ingest.process import preserve_environment
from saeml_query.arguments import Precision, check_choice, resolve_sae
from saeml_schema.errors import SaedbError, format_list

if TYPE_CHECKING:
    from saeml_ingest.model.loader import ModelSpec
    from saeml_query.render.result import Result


@preserve_environment()
@document_common_parameters
def steer(
    store: PathLike | StoreReader,
    prompts: InputSpec,
    out: PathLike,
    *,
    sae: str | None = None,
    layer: int | None = None,
    where: str = "language = 'en'",
    top: int = 500,
    p: float = 0.8,
    feature: int | Sequence[int] = (),
    suppress: int | Sequence[int] = (),
    alpha: float | Sequence[float] = (),
    subsets: int = 6,
    max_features: int = 4,
    test: "InputSpec | None" = None,
    score: ScoringMethod = "generate",
    seed: int = 0,
    model: "ModelSpec | None" = None,
    sae_from: Any = None,
    chat: bool | None = None,
    new_tokens: int | None = None,
    thinking: bool = False,
    device: str | None = None,
    dtype: Precision | None = None,
    encoding: str = "utf-8",
    header: bool | None = None,
    rows: str | None = None,
    read_as: FileFormat | None = None,
    progress: bool | None = None,
) -> "Result":
    """Search for the steering features and strength with the best validation accuracy.

    This is Cho and Hockenmaier's amplification of instruction (TF) features, or ATF. The same
    search runs on random features of equal norm, as a control. The best trial of each is saved for
    `eval`, and all trials are returned.

    Args:
        store: The store that provides the features.
        prompts: Validation prompts in a single language: a file or a list of rows.
        out: Path of the steering file to write, for `saedb eval --steer`.
        where: SQL condition that selects the prompts to search for TF features. As in the study's
            report, only the condition ZS is used if it exists.
        top: Search this many of the most frequently active features for TF features; 0 for all.
        p: A TF feature has more than this fraction of its active tokens in the instruction.
        feature: Add this feature instead of searching the TF features.
        suppress: Subtract this feature.
        alpha: Steering strength to try. Default: 0, and 0.5 to 4 times the mean activation.
        subsets: Number of random subsets of the TF features to try.
        max_features: Maximum subset size.
        test: Test prompts. Fail early if they share a question with the validation prompts.
        score: Scoring method, as in `saedb eval`.
        seed: Random seed for sampling subsets and controls.
        model: The model's location, if it has moved since the ingest.
        chat: Apply the model's chat template to each prompt. Default: as at ingest.
        new_tokens: Maximum number of generated tokens. Default: as many as 160 characters need.
        thinking: Enable the chat template's thinking mode, if it has one.
        dtype: Precision in which the model runs. Default: as at ingest.
        header: Whether a table's first row is a header. A header is required.

    Example:
        >>> validation = saeml.prompts("german-dev.csv", language="de")
        >>> trials = store.steer(validation, "de.json", feature=5, alpha=[0, 2])
        >>> len(trials)  # two strengths, for the feature and for its control
        4
    """
    import msgspec

    from saeml.experiments import inference, steering_search
    from saeml.experiments.prompt_reader import read_prompts
    from saeml_query.render.result import Result
    from saeml_schema.write.atomic_write import write_text_atomically

    store = store if isinstance(store, StoreReader) else StoreReader(store)
    manifest = store.snapshot.manifest
    stored_sae = resolve_sae(manifest, sae, layer)
    check_choice("score", score, get_args(ScoringMethod))
    read_options = ReadOptions(encoding, header, rows=rows, read_as=read_as)
    validation = read_prompts([prompts], read_options)
    test_prompts = read_prompts([test], read_options) if test else []
    if len(languages := {prompt.language for prompt in validation}) > 1:
        raise SaedbError(f"Expected prompts in one language, got {format_list(languages)}.")
    validation_hashes = sorted({prompt.question_hash for prompt in validation})
    steering_search.check_no_overlap(validation_hashes, test_prompts)
    if Path(out).expanduser().exists():
        steering_search.read_steering(Path(out))  # raises instead of overwriting another file type
    search_options = steering_search.SearchOptions(
        where, top, p, feature, suppress, alpha, subsets, max_features, seed
    )
    space = steering_search.build_search_space(store, stored_sae, search_options)

    loaded_sae = inference.load_stored_sae(manifest, stored_sae, sae_from)  # checks for torch
    from saeml_ingest.model.generation import TextGenerator
    from saeml_ingest.run.recompute import build_stored_config

    decoder_rows = loaded_sae.get_decoder_directions().cpu().numpy()
    del loaded_sae  # frees the encoder before the model loads
    config, revision = build_stored_config(manifest, stored_sae, None, sae_from, device), None
    precision: str | None = dtype
    if not model:
        model, revision, precision = config.model, config.revision, dtype or config.dtype
    chat = bool(manifest.models[stored_sae.model].chat_template) if chat is None else chat
    bos = inference.get_stored_bos(manifest, stored_sae.model)
    generator = TextGenerator(model, None, chat, device, precision, revision, thinking, bos)
    hook, weights_hash = stored_sae.hook, stored_sae.model_weights
    inference.check_same_model(generator, stored_sae.model, hook, weights_hash)

    options = inference.InferenceOptions(score, (), hook, None, new_tokens, progress)
    result = steering_search.run_search(generator, decoder_rows, space, validation, options)
    steering = steering_search.SteeringConfig(
        model=generator.name,
        model_weights=weights_hash,
        sae=stored_sae.name,
        hook=hook,
        chat=chat,
        language=validation[0].language,
        baseline_accuracy=result.baseline_accuracy,
        atf=result.best,
        control=result.best_control,
        validation=validation_hashes,
        name=space.condition,
        bos=bos,
    )
    write_text_atomically(Path(out), msgspec.json.encode(steering).decode() + "\n")
    return Result.of(result.table)
