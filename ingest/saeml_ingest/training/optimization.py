"""Fits a TopK SAE to batches of hidden states with sae-lens's trainer, and evaluates it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from sae_lens import SAETrainer, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.saes.sae import SAEMetadata
from torch import Tensor
from torch.nn.functional import normalize

from saeml_schema.errors import SaedbError

_LEARNING_RATE, _REFERENCE_WIDTH = 3e-3, 1024  # the rate falls with the square root of the width
_DEAD_FEATURE_STEPS = 100  # without firing, after which the auxiliary loss trains a feature
_OUTLIER_FACTOR = 4  # times the median distance from the center
_EVALUATION_ELEMENTS = 2**24  # in a dense [token, feature] matrix


class Normalizer:
    """Centers and scales hidden states, and clips the norms of outliers.

    A short run would otherwise spend its steps on the mean and on attention sinks. Those are
    GPT-2's first token and Pythia's first delimiter, for example, whose norm is over ten times the
    median. Clipping keeps their direction, so the SAE still learns a feature for them.
    """

    def __init__(self, sample: Tensor) -> None:
        distances = (sample - sample.median(0).values).norm(dim=1)
        if not distances.any():
            raise SaedbError("All training tokens have the same hidden state. Add different texts.")
        self._max_distance = _OUTLIER_FACTOR * float(distances[distances > 0].median())
        inliers = sample[distances <= self._max_distance]
        self.mean = inliers.mean(0)
        self.scale = 1 / float((inliers - self.mean).square().mean().sqrt())

    def __call__(self, x: Tensor) -> Tensor:
        return (x - self.mean).renorm(2, 0, self._max_distance) * self.scale

    def find_inliers(self, x: Tensor) -> Tensor:
        return (x - self.mean).norm(dim=1) <= self._max_distance


class Evaluation(NamedTuple):
    explained_variance: float  # without outliers, which would account for most of the variance
    is_active: Tensor  # by feature: whether it fired on any token


def create_sae(
    sample: Tensor, metadata: SAEMetadata, *, width: int, k: int, seed: int
) -> TopKTrainingSAE:
    """Initialize each feature near a row of the normalized `sample`, so that few start dead."""
    config = TopKTrainingSAEConfig(
        sample.shape[1], width, k=k, apply_b_dec_to_input=False, metadata=metadata
    )
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(seed)
        sae = TopKTrainingSAE(config)
        rows = normalize(sample.cpu()[torch.arange(width) % len(sample)])
        sae.W_dec.copy_(normalize(rows + normalize(torch.randn_like(rows))))
        sae.W_enc.copy_(0.3 * sae.W_dec.T)
    return sae.to(sample.device)


def fit_sae(
    sae: TopKTrainingSAE,
    batches: Iterable[Tensor],
    normalizer: Normalizer,
    *,
    batch_size: int,
    step_count: int,
    on_progress: Callable[[int], object],
) -> None:
    """Train on normalized `batches`, then fold `normalizer` into the weights."""
    learning_rate = _LEARNING_RATE * min(_REFERENCE_WIDTH / sae.cfg.d_sae, 1) ** 0.5
    config = SAETrainerConfig(
        total_training_samples=step_count * batch_size,
        train_batch_size_samples=batch_size,
        lr=learning_rate,
        lr_end=learning_rate / 10,
        lr_decay_steps=step_count // 3,
        dead_feature_window=_DEAD_FEATURE_STEPS,
        device=str(sae.device),
    )
    # `fit` would print its own progress bar, so this calls `step`.
    trainer = SAETrainer(cfg=config, sae=sae, data_provider=iter(()))
    for batch in batches:
        trainer.step(normalizer(batch))
        trainer.n_training_steps += 1
        on_progress(len(batch))
    with torch.no_grad():
        # Training did not subtract b_dec from the input, which saves one matmul per step.
        sae.b_enc += sae.b_dec @ sae.W_enc
        sae.cfg.apply_b_dec_to_input = True
        sae.fold_activation_norm_scaling_factor(normalizer.scale)
        sae.b_dec += normalizer.mean


@torch.no_grad()
def evaluate_sae(sae: TopKTrainingSAE, states: Tensor, normalizer: Normalizer) -> Evaluation:
    is_active = torch.zeros(sae.cfg.d_sae, dtype=torch.bool, device=states.device)
    error = variance = 0.0
    for x in states.split(max(_EVALUATION_ELEMENTS // sae.cfg.d_sae, 1)):
        is_inlier = normalizer.find_inliers(x)
        features = sae.encode(x)
        is_active |= features.any(0)
        error += float((sae.decode(features) - x)[is_inlier].square().sum())
        variance += float((x - normalizer.mean)[is_inlier].square().sum())
    return Evaluation(1 - error / variance if variance else float("nan"), is_active)
