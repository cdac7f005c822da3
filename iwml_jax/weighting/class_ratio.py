"""The default weighting: a density ratio for each class, and self-supervision for the rest."""

import dataclasses
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jax.tree_util import Partial

from iwml_jax.data.image_content import are_drawings
from iwml_jax.importance.diagnosis import Diagnosis, diagnose
from iwml_jax.importance.weights import log_importance_weights
from iwml_jax.options import option
from iwml_jax.weighting.base import EncoderPlan, Weighting, WeightingInputs, WeightingResult
from iwml_jax.weighting.task_ratios import create_table_log_ratio

_MAX_LOG_WEIGHT = 50
# A shift's strength rises from 0 to 1 over these ranges of MMD² divided by its chance level. Under
# a weaker shift, labelled source classes teach more than augmented target images.
_DRAWING_SHIFT_RANGE = (3.0, 5.0)
_PHOTO_SHIFT_RANGE = (5.0, 7.0)  # Self-supervision is less effective on photos.
# The residual rises from 0 to 1 over this range of the fraction of MMD² that the weights leave.
_RESIDUAL_RANGE = (0.1, 0.5)
# Self-supervision rises from none to its full fraction over this range of target sizes.
_TARGET_SIZE_RANGE = (16, 100)


def compute_residual_shift_fraction(
    unweighted: Diagnosis, weighted: Diagnosis, has_drawings: bool
) -> float:
    """Returns, from 0 to 1, how much of a strong shift remains after weighting."""
    shift_range = _DRAWING_SHIFT_RANGE if has_drawings else _PHOTO_SHIFT_RANGE
    strength = np.interp(unweighted.distance / unweighted.chance, shift_range, (0, 1))
    if not strength:
        return 0.0
    residual = np.interp(weighted.distance / unweighted.distance, _RESIDUAL_RANGE, (0, 1))
    return float(strength * residual)


def _compute_task_log_ratio(row_log_weights: jax.Array, rows: jax.Array) -> jax.Array:
    return logsumexp(row_log_weights[rows], axis=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ClassRatioWeighting(Weighting):
    """Weights each source class by its density ratio. docs/weights.md describes the steps."""

    estimator: Literal["logistic", "kliep", "kde"] = option(
        "logistic", "How the density ratio is estimated."
    )
    spend: Literal["sample", "loss"] = option(
        "sample", "Sample tasks in proportion to the weights, or multiply the loss by them."
    )
    temper: bool = option(True, "Choose from the data how closely the weights follow the ratio.")
    target_classes: int = option(
        15, "Classes in the target, for tempering. If given, the diagnosis uses it too.", minimum=1
    )
    self_supervised: float = option(
        0.9, "Largest fraction of the steps that trains on unlabelled images.", minimum=0, maximum=1
    )
    target_statistics: bool = option(
        True, "Take batch-norm statistics from the target if the weights leave a shift."
    )
    weighted_validation: bool = option(True, "Sample validation tasks by weight too.")
    encoder_share: float = option(
        0.05, "Fraction of the steps that precedes the weights.", minimum=0, below=1
    )
    references: int = option(50, "Source tasks that estimate the source density in KDE.", minimum=2)

    @property
    def encoder_plan(self) -> EncoderPlan:
        """See `Weighting`."""
        return EncoderPlan(self.encoder_share)

    def estimate(self, inputs: WeightingInputs) -> WeightingResult:
        """See `Weighting`."""
        if self.estimator == "kde" and self.spend == "loss":
            result = inputs.reweight_losses(create_table_log_ratio(inputs, self.references))
            return dataclasses.replace(result, use_target_statistics=self.target_statistics)
        train = inputs.train.dataset
        classes = inputs.embed_classes()
        target = inputs.embed_target()
        if self.estimator == "kde" and inputs.target.tasks is not None:
            target = target[inputs.target.tasks]
        # Validation classes have probability zero: they get weights, but do not shape the estimate.
        probabilities = np.pad(train.probabilities, (0, len(inputs.validation.dataset)))
        common_arguments: dict[str, Any] = {
            "source_mask": classes.mask,
            "target_size": self.target_classes,
            "standardize": inputs.encoder.standardize,
            "key": inputs.key,
        }
        log_weights = log_importance_weights(
            classes.features,
            target,
            estimator=self.estimator,
            temper=self.temper,
            shares=probabilities,
            references=self.references,
            **common_arguments,
        )
        weights = np.exp(np.float64(log_weights).clip(-_MAX_LOG_WEIGHT, _MAX_LOG_WEIGHT))
        result = inputs.reweight_classes(weights)
        if not self.weighted_validation:
            result = dataclasses.replace(result, validation=inputs.validation)
        if self.spend == "loss":
            return self._move_weights_to_loss(inputs, result)
        if not inputs.has_images:
            return result
        run_diagnosis = partial(diagnose, classes.features, target, **common_arguments)
        residual = compute_residual_shift_fraction(
            run_diagnosis(shares=probabilities),
            run_diagnosis(shares=probabilities * weights),
            are_drawings(inputs.target.inputs),
        )
        if not residual:
            return result
        size_factor = float(np.interp(len(inputs.target.inputs), _TARGET_SIZE_RANGE, (0, 1)))
        return dataclasses.replace(
            result,
            self_supervised_fraction=self.self_supervised * residual * size_factor,
            use_target_statistics=self.target_statistics,
        )

    def _move_weights_to_loss(
        self, inputs: WeightingInputs, result: WeightingResult
    ) -> WeightingResult:
        assert result.class_weights is not None
        row_log_weights = jnp.log(np.repeat(result.class_weights, inputs.train.dataset.counts))
        on_loss = inputs.reweight_losses(Partial(_compute_task_log_ratio, row_log_weights))
        return dataclasses.replace(
            result,
            train_sources=on_loss.train_sources,
            ess=on_loss.ess,
            ess_over=on_loss.ess_over,
            use_target_statistics=self.target_statistics,
        )
