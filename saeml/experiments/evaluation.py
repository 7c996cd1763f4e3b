"""`eval`: measure a model's multiple-choice accuracy, with or without an intervention."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast, get_args

from saeml.api.docstrings import document_common_parameters
from saeml.api.queries import PathLike, StoreReader
from saeml_ingest.inputs.read_options import FileFormat, InputSpec, ReadOptions
from saeml_ingest.process import preserve_environment
from saeml_query.arguments import Precision, check_choice
from saeml_schema.errors import SaedbError, option, require_extra, warn

if TYPE_CHECKING:
    from saeml_ingest.model.loader import ModelSpec
    from saeml_query.render.result import Result

ScoringMethod = Literal["generate", "likelihood"]
Scores = Literal["generate", "likelihood", "both"]


@preserve_environment()
@document_common_parameters
def eval(
    *prompts: InputSpec,
    model: "ModelSpec",
    tokenizer: Any = None,
    revision: str | None = None,
    chat: bool | None = None,
    score: Scores | None = None,
    by: str | Sequence[str] | None = None,
    name: str | None = None,
    steer: PathLike | None = None,
    control: bool = False,
    ablate: str | None = None,
    clamp: str | tuple[str, float] | None = None,
    at: str | None = None,
    controls: int = 20,
    sae: str | None = None,
    sae_from: Any = None,
    seed: int = 0,
    per_question: bool = False,
    store: PathLike | StoreReader | None = None,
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
    """Run a model on multiple-choice prompts, and return its accuracy.

    The result has a row per language and condition. Outputs are cached, so an interrupted run
    resumes. With `ablate` or `clamp`, each group has three rows: the unmodified model, the
    intervention with its effects and p-values, and the mean of the controls.

    Args:
        *prompts: Files or lists of rows, as returned by `prompts`.
        model: A Hugging Face model name or a directory. In Python, also a loaded model.
        tokenizer: The tokenizer of a loaded model, if it cannot be loaded by the model's name.
        chat: Apply the model's chat template to each prompt. Default: as recorded in `steer`, or
            else as ingested in `store`, or else off.
        score: Scoring method. generate parses the option from the generated text. likelihood
            selects the most probable option letter as the next token, and reports
            log-probabilities. both returns a row for each, and counts their disagreements.
            Default: generate, or likelihood with `ablate` and `clamp`.
        by: Group by this prompt column instead of language and condition.
        name: Custom condition name for this run.
        steer: Apply this steering file, written by `saedb steer`.
        control: With `steer`, also run its random-feature control.
        ablate: Remove the features of this saved set of `store` from the residual stream.
        clamp: Clamp a saved set's features to a value, written SET=VALUE.
        at: Ablate or clamp only on the tokens of this segment, such as instruction.
        controls: Number of control sets, matched in density and decoder norm, that receive the
            same intervention. The minimum p-value is 1 / (1 + controls).
        sae: The set's SAE, if the set has features of several.
        seed: Random seed for sampling the controls.
        per_question: Return a row per answer, with the model's output.
        store: Save each answer in this store's `outcomes` table.
        new_tokens: Maximum number of generated tokens. Default: as many as 160 characters need.
        thinking: Enable the chat template's thinking mode, if it has one.
        dtype: Precision in which the model runs. Default: as ingested in `store`, or else float32.
        header: Whether a table's first row is a header. A header is required.

    Example:
        >>> prompts = saeml.prompts("english.csv", language="en")
        >>> saeml.eval(prompts, model="llama").df()[["language", "condition", "questions"]]
          language condition  questions
        0       en        ZS          3
    """
    import pandas as pd

    from saeml.experiments import inference, outcomes, steering_search
    from saeml.experiments.ablation import load_intervention
    from saeml.experiments.prompt_reader import read_prompts
    from saeml.experiments.variants import BASELINE_VARIANT
    from saeml_query.render.result import Result
    from saeml_schema.format.manifest import MANIFEST_FILENAME
    from saeml_schema.write.writer import check_can_create

    has_edits = ablate is not None or clamp is not None
    if sum(value is not None for value in (steer, ablate, clamp)) > 1:
        flags = ", ".join(map(option, ["steer", "ablate", "clamp"]))
        raise SaedbError(f"Pass only one of {flags}.")
    if control and not steer:
        raise SaedbError(f"{option('control', True)} requires {option('steer')}.")
    for flag, value in {"at": at, "sae": sae, "sae_from": sae_from}.items():
        if value is not None and not has_edits:
            raise SaedbError(f"{option(flag)} requires {option('ablate')} or {option('clamp')}.")
    score = score or ("likelihood" if has_edits else "generate")
    check_choice("score", score, get_args(Scores))
    scorings = get_args(ScoringMethod) if score == "both" else (score,)
    if thinking and "likelihood" in scorings:
        raise SaedbError(f"{option('thinking', True)} requires {option('score', 'generate')}.")

    questions = read_prompts(prompts, ReadOptions(encoding, header, rows=rows, read_as=read_as))
    group_by = outcomes.resolve_group_columns(questions, by)
    root = None
    if isinstance(store, StoreReader) or store:
        root = store.local_path if isinstance(store, StoreReader) else Path(store).expanduser()
        check_can_create(root)
    steering = steering_search.read_steering(Path(steer)) if steer else None
    if steering:
        steering_search.check_no_overlap(steering.validation, questions)
        if not steering.atf.alpha:
            warn(f"{steer} has alpha=0, so {steering.name} equals the unmodified model.")
        chat = steering.chat if chat is None else chat
    edit = None
    if has_edits:
        if not root:
            raise SaedbError(f"Pass the {option('store')} that contains the feature set.")
        edit = load_intervention(
            StoreReader(root), ablate, clamp, sae, sae_from, at, controls, seed, model, questions
        )

    require_extra("ingest", "torch", "transformers")
    from saeml_ingest.model.generation import TextGenerator

    # `bos`, `chat` and `dtype` default to the steering file's settings, and then to the ingest's.
    reader = StoreReader(root) if root and (root / MANIFEST_FILENAME).exists() else None
    bos = steering.bos if steering else None
    manifest = reader and reader.snapshot.manifest
    if manifest and (stored_model := manifest.models.get(inference.resolve_model_name(model))):
        bos = inference.get_stored_bos(manifest, stored_model.name) if bos is None else bos
        chat = bool(stored_model.chat_template) if chat is None else chat
        if isinstance(model, str | Path | tuple):  # a loaded model keeps its dtype
            dtype = dtype or cast(Precision | None, stored_model.dtype)
    generator = TextGenerator(model, tokenizer, bool(chat), device, dtype, revision, thinking, bos)
    if reader:
        inference.check_model_name_conflict(reader, generator)
    hook, variants = None, [BASELINE_VARIANT]
    if steering:
        inference.check_same_model(generator, steering.model, steering.hook, steering.model_weights)
        hook, variants = steering.hook, steering.build_variants(control)
    elif edit:
        hook, variants = edit.sae.hook, variants + edit.build_variants(generator, questions)

    interventions, tables = [variant.intervention for variant in variants], []
    for scoring in scorings:
        options = inference.InferenceOptions(scoring, interventions, hook, at, new_tokens, progress)
        responses = inference.run_inference(generator, questions, options)
        table = outcomes.build_outcomes(questions, variants, responses, group_by, name, thinking)
        tables.append(table.assign(scoring=scoring))
    table = pd.concat(tables, ignore_index=True).assign(chat=bool(chat))
    table = table.assign(model=generator.name, model_weights=generator.hash_weights())
    if root:
        outcomes.save_outcomes(root, table)
        if isinstance(store, StoreReader):
            store.refresh()
    outcomes.warn_if_unparsed(table)
    if per_question:
        return Result.of(outcomes.build_per_question_table(table, group_by))
    return Result.of(outcomes.summarize_outcomes(table, group_by, has_edits))
