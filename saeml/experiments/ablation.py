"""Ablate or clamp a saved feature set, and sample matched control sets.

Both interventions add `(target - activation) * decoder_row` to the residual stream for each
feature, with a target of 0 for ablation. The SAE's reconstruction error is preserved.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from saeml.api.queries import StoreReader
from saeml.experiments.inference import check_same_model, load_stored_sae, resolve_model_name
from saeml.experiments.prompt_reader import Prompt
from saeml.experiments.variants import Variant, build_edit_variants
from saeml_query.arguments import resolve_sae
from saeml_schema.errors import SaedbError, cli_or_python, format_list, option, warn
from saeml_schema.format.id_ranges import subtract_ids
from saeml_schema.format.manifest_schema import Sae

if TYPE_CHECKING:
    import torch

    from saeml_ingest.model.generation import TextGenerator
    from saeml_ingest.model.loader import ModelSpec
    from saeml_ingest.sae.loader import LoadedSae

_MIN_NEIGHBORS = 8  # a control feature is sampled from at least this many nearest neighbors
_COLLISIONS_PER_NEIGHBOR = 10  # duplicate control sets after which one more neighbor is eligible
_MAX_DENSE_ELEMENTS = 2**24  # per [tokens, features] activation chunk


@dataclass(frozen=True)
class FeatureIntervention:
    set_name: str
    sae: Sae
    loaded_sae: "LoadedSae"
    feature_sets: list[list[int]]  # the saved set, then the control sets
    clamp_value: float | None  # None for ablation
    segment: str | None

    def build_variants(self, generator: "TextGenerator", prompts: list[Prompt]) -> list[Variant]:
        """Return the variant for the intervention, then one for each control set."""
        sae, id_sets, value = self.sae, self.feature_sets, self.clamp_value
        # An ingest may split a prompt into windows, but answering it needs the full context.
        lengths = generator.tokenizer([prompt.text for prompt in prompts]).lengths
        context = sae.whole_context or sae.context
        if context and (long_count := int((lengths > context).sum())):
            warn(
                f"{long_count:,} of {len(prompts):,} prompts are longer than the {context:,} "
                f"tokens of {sae.name}'s context window at ingest. They run unsplit here, so "
                "activations past that position differ from the stored ones."
            )
        check_same_model(generator, sae.model, sae.hook, sae.model_weights)
        encoder = FeatureEncoder(self.loaded_sae, generator, sorted(set().union(*id_sets)))
        edits = [FeatureEdit(encoder, features, value or 0.0) for features in id_sets]
        return build_edit_variants(self.set_name, sae.name, value, self.segment, id_sets, edits)


def load_intervention(
    store: StoreReader,
    ablate: str | None,
    clamp: str | tuple[str, float] | None,
    sae_name: str | None,
    sae_location: Any,
    segment: str | None,
    control_count: int,
    seed: int,
    model: "ModelSpec",
    prompts: list[Prompt],
) -> FeatureIntervention:
    """Validate the arguments of `eval` first, then load the SAE and sample the control sets."""
    set_name, clamp_value = (str(ablate), None) if clamp is None else _parse_clamp(clamp)
    if control_count < 0:
        raise SaedbError(f"{option('controls')} must be at least 0, got {control_count}.")
    members = store.sets(set_name, sae=sae_name).rows()
    if len(sae_names := list(dict.fromkeys(row["sae"] for row in members))) > 1:
        raise SaedbError(
            f"Set {set_name!r} spans the SAEs {format_list(sae_names)}. "
            f"Select one: {option('sae')}."
        )
    sae = resolve_sae(store.snapshot.manifest, sae_names)
    features = sorted(row["feature"] for row in members)
    for prompt in prompts if segment else ():
        if segment not in (segments := dict.fromkeys(span[0] for span in prompt.spans)):
            raise SaedbError(
                f"{prompt.location} has no segment {segment!r}. Available: {format_list(segments)}."
            )
    if (model_name := resolve_model_name(model)) != sae.model:
        alias = cli_or_python(f"--model {sae.model}=MODEL", f"model=({sae.model!r}, MODEL)")
        raise SaedbError(
            f"Set {set_name!r} has features of {sae.model}, not of {model_name}. If both names "
            f"refer to the same model, pass {alias}."
        )

    loaded_sae = load_stored_sae(store.snapshot.manifest, sae, sae_location)
    config = loaded_sae.sae.cfg
    if config.normalize_activations != "none" or config.architecture() == "temporal":
        raise SaedbError(
            f"Cannot ablate or clamp {sae.name}: it normalizes each token or reads earlier tokens, "
            "so a feature's contribution is not its activation times its decoder row."
        )
    feature_sets = [features]
    if control_count:
        norms = np.linalg.norm(loaded_sae.get_decoder_directions().cpu().numpy(), axis=1)
        # Match densities within the segment: a control that fires only elsewhere is a no-op.
        stored_segment = segment if segment in store.snapshot.list_segment_names() else None
        statistics = store.features(sae=sae.name, segment=stored_segment, limit=0).numpy()
        density = np.zeros(sae.width)
        density[statistics["feature"]] = statistics["density"]
        feature_sets += sample_control_sets(features, density, norms, control_count, seed)
    return FeatureIntervention(set_name, sae, loaded_sae, feature_sets, clamp_value, segment)


def _parse_clamp(clamp: str | tuple[str, float]) -> tuple[str, float]:
    try:
        set_name, value = clamp.rsplit("=", 1) if isinstance(clamp, str) else clamp
        if math.isfinite(float(value)):
            return str(set_name), float(value)
    except (TypeError, ValueError):
        pass
    raise SaedbError(f"{option('clamp')} must be SET=NUMBER, such as tf=5, got {clamp!r}.")


def sample_control_sets(
    features: list[int], density: np.ndarray, norms: np.ndarray, count: int, seed: int
) -> list[list[int]]:
    """Return `count` distinct sets of other live features, matched one-to-one to `features`.

    Matches are sampled without replacement from a feature's nearest neighbors in
    (log density, log decoder norm).
    """
    candidates = subtract_ids(np.flatnonzero(density * norms > 0), features)
    if (max_count := math.comb(len(candidates), len(features))) < count:
        raise SaedbError(
            f"The store has {len(candidates):,} other live features, which form only {max_count:,} "
            f"control sets of {len(features):,}. Lower {option('controls')}, or ingest more text."
        )
    # Clipping keeps the logarithm finite, so a dead feature is matched to the rarest live ones.
    lower_bounds = np.array([density[candidates].min(), norms[candidates].min()]) / 2
    points = np.log(np.maximum(np.stack([density, norms], 1), lower_bounds))
    distances = (np.square(points[candidates] - points[feature]).sum(1) for feature in features)
    max_neighbors = count + _MIN_NEIGHBORS + 2 * len(features)
    neighbors = [candidates[np.argsort(row, kind="stable")][:max_neighbors] for row in distances]
    rng, collision_count = np.random.default_rng(seed), 0
    unique_sets: dict[tuple[int, ...], None] = {}  # an ordered set
    while len(unique_sets) < count:
        is_used = np.zeros(len(density), bool)
        neighbor_count = _MIN_NEIGHBORS + collision_count // _COLLISIONS_PER_NEIGHBOR
        for index in rng.permutation(len(features)):
            unused_ids = neighbors[index][~is_used[neighbors[index]]]
            is_used[rng.choice(unused_ids[:neighbor_count])] = True
        control_set = tuple(np.flatnonzero(is_used).tolist())
        collision_count += control_set in unique_sets
        unique_sets[control_set] = None
    control_sets = list(map(list, unique_sets))
    if (ratio := density[control_sets].mean() / max(density[features].mean(), 1e-300)) < 0.5:
        warn(
            f"The controls fire only {ratio:.0%} as often as the set, because too few other "
            "features are as dense. A small p-value may reflect only this difference."
        )
    return control_sets


class FeatureEncoder:
    """Encodes hidden states into the activations of `features`, once for all control sets."""

    def __init__(self, sae: "LoadedSae", generator: "TextGenerator", features: list[int]) -> None:
        self.features, self.decoder_rows = features, sae.get_decoder_directions().cpu().numpy()
        self.weights_hash = sae.hash_weights()
        self._sae, self._transform = sae.sae, sae.build_input_transform(generator.decoder)
        self._cache: tuple[torch.Tensor, torch.Tensor] | None = None

    def encode(self, hidden: "torch.Tensor") -> "torch.Tensor":
        import torch

        # The layers below the hook run once, so every control passes the same tensor object.
        if self._cache is None or hidden is not self._cache[0]:
            sae, inputs = self._sae, self._transform(hidden.float()).flatten(0, -2)
            if sae.W_dec.device != hidden.device:
                with torch.inference_mode(False):
                    sae.to(hidden.device)
            activations = [
                sae.encode(chunk.to(sae.W_dec.dtype))[:, self.features].float()
                for chunk in inputs.split(max(_MAX_DENSE_ELEMENTS // len(self.decoder_rows), 1))
            ]
            self._cache = hidden, torch.cat(activations).unflatten(0, hidden.shape[:-1])
        return self._cache[1]


class FeatureEdit:
    """An `Intervention` that returns the hidden-state delta that sets `features` to `target`."""

    def __init__(self, encoder: FeatureEncoder, features: list[int], target: float) -> None:
        self._encoder, self._features, self._target = encoder, features, target
        self._columns = np.searchsorted(encoder.features, features).tolist()

    def __call__(self, hidden: "torch.Tensor") -> "torch.Tensor":
        activations = self._encoder.encode(hidden)[..., self._columns]
        directions = activations.new_tensor(self._encoder.decoder_rows[self._features])
        return (self._target - activations) @ directions

    def __str__(self) -> str:  # part of the output cache's key
        return f"{self._encoder.weights_hash} {self._features} {self._target}"
