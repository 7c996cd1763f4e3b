"""Grid-search steering features and strengths for `steer`, and define the steering file."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from saeml.api.queries import StoreReader
from saeml.data.settings import read_settings
from saeml.experiments.inference import InferenceOptions, run_inference
from saeml.experiments.prompt_reader import Prompt
from saeml.experiments.sentence_filters import build_zero_shot_filter
from saeml.experiments.variants import Variant, build_steering_variants
from saeml_query.arguments import Numbers, check_features, parse_integers, to_list
from saeml_schema.errors import SaedbError, format_list, option, warn
from saeml_schema.format.manifest_schema import Sae

if TYPE_CHECKING:
    from saeml_ingest.model.generation import TextGenerator

_ALPHA_MULTIPLES = (0.5, 1, 2, 4)  # of the steered features' mean activation


class SteeringTrial(msgspec.Struct):
    """Adds `alpha * direction`, where `direction` is the signed sum of the decoder rows."""

    features: list[int]
    signs: list[int]
    alpha: float
    direction: list[float]
    accuracy: float | None = None  # on the validation prompts

    def compute_vector(self) -> np.ndarray | None:
        return np.float32(self.alpha) * np.array(self.direction, np.float32) if self.alpha else None

    def format_features(self) -> str:
        pairs = zip(self.signs, self.features, strict=True)
        return " ".join(f"{'+' if sign > 0 else '-'}{feature}" for sign, feature in pairs)


class SteeringConfig(msgspec.Struct):
    """The schema of the file that `steer` writes and `eval` applies."""

    model: str
    model_weights: str | None  # a hash of the weights up to `hook`
    sae: str
    hook: str
    chat: bool
    language: str | None
    baseline_accuracy: float
    atf: SteeringTrial  # the chosen trial; ATF is amplification of instruction (TF) features
    control: SteeringTrial  # random features, scaled to the same norm and tuned in the same way
    validation: list[str]  # hashes of the validation questions
    name: str = "ATF"  # the condition name, which is ATF only for a search over TF features
    bos: bool | None = None  # whether non-chat prompts start with BOS, if the ingest recorded it

    def build_variants(self, include_control: bool) -> list[Variant]:
        trials = [self.atf, self.control] if include_control else [self.atf]
        settings = [(trial.alpha, trial.format_features()) for trial in trials]
        vectors = [trial.compute_vector() for trial in trials]
        return build_steering_variants(self.name, self.sae, settings, vectors)


class SearchOptions(NamedTuple):
    """The parameters of `steer` that define the search space."""

    where: str
    top: int
    p: float
    feature: Numbers
    suppress: Numbers
    alpha: float | Sequence[float]
    subsets: int
    max_features: int
    seed: int


class SearchSpace(NamedTuple):
    condition: str
    subsets: list[list[int]]
    control_subsets: list[list[int]]  # a random subset of equal size for each of `subsets`
    suppressed: list[int]
    alphas: list[float]


class SearchResult(NamedTuple):
    baseline_accuracy: float
    best: SteeringTrial
    best_control: SteeringTrial
    table: pa.Table  # a row per trial, with the chosen trials first


def read_steering(path: Path) -> SteeringConfig:
    return read_settings(path, SteeringConfig, "steering file", is_json=True)


def check_no_overlap(validation_hashes: Sequence[str], test_prompts: Sequence[Prompt]) -> None:
    hashes = set(validation_hashes)
    if duplicates := [prompt for prompt in test_prompts if prompt.question_hash in hashes]:
        raise SaedbError(
            f"{len(duplicates):,} test questions are validation questions too, starting at "
            f"{duplicates[0].location}. Tune on other questions, or remove the duplicates."
        )


def build_search_space(store: StoreReader, sae: Sae, options: SearchOptions) -> SearchSpace:
    """Use the explicitly listed features, or by default random subsets of the TF features."""
    for flag, value in (("subsets", options.subsets), ("max_features", options.max_features)):
        if value < 1:
            raise SaedbError(f"{option(flag)} must be at least 1, got {value}.")
    added = parse_integers("feature", options.feature)
    suppressed = parse_integers("feature", options.suppress)
    if conflicts := set(added) & set(suppressed):
        raise SaedbError(f"Feature {min(conflicts)} cannot be both added and suppressed.")
    rng = np.random.default_rng(options.seed)
    if candidates := sorted({*added, *suppressed}):
        groups = {"amplify": added, "suppress": suppressed}
        name = " ".join(f"{verb} {' '.join(map(str, ids))}" for verb, ids in groups.items() if ids)
        subsets = [candidates]
    else:
        where = build_zero_shot_filter(store, options.where)
        tf_rows = store.tf(sae=sae.name, where=where, top=options.top, p=options.p)
        if not (candidates := [row["feature"] for row in tf_rows]):
            raise SaedbError(
                f"{sae.name} has no TF features where {options.where}. "
                f"Lower {option('p')}, or pass {option('feature')}."
            )
        name, subsets = "ATF", _sample_subsets(candidates, options, rng)
    alphas = to_list(options.alpha) or _compute_default_alphas(store, sae.name, candidates)
    check_features(sae, candidates)
    pool = sorted({row["feature"] for row in store.features(sae=sae.name)} - set(candidates))
    if len(pool) < (count := max(map(len, subsets))):
        raise SaedbError(f"A control needs {count} other live features. The store has {len(pool)}.")
    controls = [sorted(rng.choice(pool, len(ids), replace=False).tolist()) for ids in subsets]
    return SearchSpace(name, subsets, controls, suppressed, list(map(float, alphas)))


def _sample_subsets(
    candidates: Sequence[int], options: SearchOptions, rng: np.random.Generator
) -> list[list[int]]:
    """Return up to `options.subsets` distinct subsets of `candidates`."""
    subsets: dict[tuple[int, ...], None] = {}
    for _ in range(50 * options.subsets):  # oversamples, because draws may repeat
        size = rng.integers(1, min(options.max_features, len(candidates)) + 1)
        subsets[tuple(sorted(rng.choice(candidates, size, replace=False).tolist()))] = None
    return [list(subset) for subset in subsets][: options.subsets]


def _compute_default_alphas(store: StoreReader, sae: str, features: list[int]) -> list[float]:
    """Scale the grid by the features' mean activation, which varies 1000-fold between models."""
    means = [abs(row["mean"]) for row in store.features(sae=sae, feature=features) if row["mean"]]
    if not means:
        ids = format_list(features)
        raise SaedbError(f"Features {ids} never fire in the store, so pass {option('alpha')}.")
    return [0, *(float(f"{multiple * fmean(means):.3g}") for multiple in _ALPHA_MULTIPLES)]


def run_search(
    generator: "TextGenerator",
    decoder_rows: np.ndarray,
    space: SearchSpace,
    prompts: list[Prompt],
    options: InferenceOptions,
) -> SearchResult:
    """Measure the accuracy of each subset and its norm-matched control at each alpha."""
    trials, controls = [], []
    for features, control_features in zip(space.subsets, space.control_subsets, strict=True):
        signs = [-1 if feature in space.suppressed else 1 for feature in features]
        direction = np.array(signs, np.float32) @ decoder_rows[features]
        control = np.array(signs, np.float32) @ decoder_rows[control_features]
        control *= np.linalg.norm(direction) / np.linalg.norm(control)
        for alpha in space.alphas:
            trials.append(SteeringTrial(features, signs, alpha, direction.tolist()))
            controls.append(SteeringTrial(control_features, signs, alpha, control.tolist()))

    vectors = [None, *(trial.compute_vector() for trial in trials + controls if trial.alpha)]
    runs = run_inference(generator, prompts, options._replace(interventions=vectors))
    baseline, *accuracies = (
        fmean(reply.prediction == prompt.answer for reply, prompt in zip(run, prompts, strict=True))
        for run in runs
    )
    for trial in trials + controls:
        trial.accuracy = accuracies.pop(0) if trial.alpha else baseline

    best, best_control = (  # ties go to the smaller strength
        max(group, key=lambda trial: (trial.accuracy or 0, -abs(trial.alpha)))
        for group in (trials, controls)
    )
    if all(trial.accuracy == baseline for trial in trials):
        reason = f"every trial has the baseline accuracy, {baseline:.3f}."
        if not any(reply.prediction for run in runs for reply in run):
            reason = f"no output names an option. Try {option('score', 'likelihood')}."
        alpha, saved = (trials[0].alpha, "the only trial") if len(trials) == 1 else (0.0, "alpha=0")
        warn(f"No trial was chosen: {reason} The steering file contains {saved}.")
        # `replace` returns copies, so no row is marked as chosen.
        best = msgspec.structs.replace(best, alpha=alpha)
        best_control = msgspec.structs.replace(best_control, alpha=alpha)
    rows = [
        {
            "kind": condition,
            "features": trial.format_features(),
            "alpha": trial.alpha,
            "accuracy": trial.accuracy,
            "baseline": baseline,
            "chosen": trial is best or trial is best_control,
        }
        for condition, group in ((space.condition, trials), ("control", controls))
        for trial in group
    ]
    table = pa.Table.from_pylist(sorted(rows, key=lambda row: not row["chosen"]))
    return SearchResult(baseline, best, best_control, table)
