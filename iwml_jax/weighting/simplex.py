"""Weighted meta-learning (WML; Cai et al., 2020)."""

import dataclasses

import jax.numpy as jnp
import numpy as np

from iwml_jax.data.unlabelled import UnlabelledSet
from iwml_jax.errors import UserError
from iwml_jax.importance.simplex import solve_simplex_weights
from iwml_jax.importance.tasks import create_task_set
from iwml_jax.options import option
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.episode_batches import FixedTaskSet
from iwml_jax.training.task_source import TaskSource
from iwml_jax.weighting.base import WeightingInputs, WeightingResult
from iwml_jax.weighting.paper import SeparateEncoderWeighting
from iwml_jax.weighting.task_ratios import estimate_sigma


@dataclasses.dataclass(frozen=True, kw_only=True)
class SimplexWeighting(SeparateEncoderWeighting):
    """Trains one model for each target task, on the mixture of source tasks nearest to it."""

    wml_tasks: int = option(3, "Target tasks that each get a model.", minimum=2)
    wml_candidates: int = option(1000, "Source tasks that the mixtures range over.", minimum=1)

    @property
    def model_count(self) -> int:
        """See `Weighting`."""
        return self.wml_tasks

    def validate(self, train: TaskSource, target: UnlabelledSet) -> None:
        """See `Weighting`."""
        if not isinstance(train, ClassTaskSource):
            raise UserError("wml supports only classification.")
        if target.tasks is None:
            raise UserError("wml fits a model to each target task, so it cannot use `flat_target`.")
        if self.wml_tasks > len(target.tasks):
            raise UserError(f"`wml_tasks` must be at most `target_tasks`, {len(target.tasks)}.")

    def estimate(self, inputs: WeightingInputs) -> WeightingResult:
        """See `Weighting`."""
        assert inputs.target.tasks is not None
        dataset = inputs.train.dataset
        rows = inputs.train.sample_task_rows(inputs.key, self.wml_candidates, inputs.task_shape)
        distinct_rows, inverse = np.unique(rows, return_inverse=True)
        features = jnp.asarray(inputs.encoder.embed_rows(dataset.inputs, distinct_rows))
        target_rows = inputs.target.tasks[: self.wml_tasks]
        target_features = inputs.encoder.embed_rows(inputs.target.inputs, target_rows)
        mixtures = solve_simplex_weights(
            features,
            inverse.reshape(len(rows), -1),
            create_task_set("target", target_features, None, 3),
            estimate_sigma(features),
        )
        class_indices = np.searchsorted(dataset.starts, rows[..., 0], "right") - 1
        task_masses = np.repeat(mixtures.mean(0), inputs.task_shape.ways)
        class_masses = np.bincount(class_indices.ravel(), task_masses, len(dataset))
        return WeightingResult(
            train_sources=tuple(
                ClassTaskSource(dataset, fixed_tasks=FixedTaskSet(jnp.asarray(rows), jnp.log(row)))
                for row in mixtures
            ),
            validation=inputs.validation,
            class_weights=class_masses / class_masses.sum() / dataset.probabilities,
            ess=float((1 / jnp.square(mixtures).sum(1)).mean()) / len(rows),
        )
