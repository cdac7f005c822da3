"""The shift benchmark's synthetic case: Gaussian tasks whose true density ratio is known."""

import dataclasses
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from iwml_jax.importance.diagnosis import diagnose
from iwml_jax.importance.weights import Estimator, importance_weights

_SHIFTS = (0.0, 0.5, 1.0, 2.0)
_FIRST_TUNING_SEED = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class GaussianTasks:
    """Tasks of items from N(centre, I). Centres are N(0, I), plus a shift in the target."""

    source: np.ndarray  # [T, n, d]
    target: np.ndarray  # [U, n, d]
    projections: np.ndarray  # [T], of the source centres on the direction of the shift
    true_weights: np.ndarray  # [T], with mean one


def sample_gaussian_tasks(
    seed: int,
    shift: float,
    source_count: int = 1000,
    target_count: int = 100,
    item_count: int = 20,
    feature_count: int = 5,
) -> GaussianTasks:
    """Samples a source, and a target whose centres are `shift` away in a random direction."""
    rng = np.random.default_rng(seed)
    direction = rng.normal(size=feature_count)
    direction /= np.linalg.norm(direction)
    centres = rng.normal(size=(source_count + target_count, feature_count))
    centres[source_count:] += shift * direction
    tasks = centres[:, None] + rng.normal(size=(len(centres), item_count, feature_count))
    source, target = np.split(tasks.astype(np.float32), [source_count])
    projections = centres[:source_count] @ direction
    ratios = np.exp(shift * projections - shift**2 / 2)
    return GaussianTasks(source, target, projections, ratios / ratios.mean())


def _summarize_weights(
    name: str, weights: Sequence[Any], draws: Sequence[GaussianTasks], shift: float
) -> dict[str, Any]:
    """Returns the result row for one `[T]` weight vector per draw."""
    weight_matrix = np.asarray(weights)
    estimate = np.mean(weight_matrix * [draw.projections for draw in draws])
    relative_ess = 1 / np.mean(weight_matrix**2, axis=1)
    return {
        "shift": shift,
        "weights": name,
        "bias_removed": float(1 - abs(estimate - shift) / shift) if shift else None,
        "ess": float(relative_ess.mean()),
        "lowest_ess": float(relative_ess.min()),
    }


def measure_estimators(
    tuning: bool, draw_count: int = 50, null_draw_count: int = 400
) -> list[dict[str, Any]]:
    """Measures each estimator's ESS, and the bias it removes from the mean of `projections`.

    Args:
      tuning: whether to use seeds other than the reported ones.
      draw_count: the number of data sets for each shift.
      null_draw_count: the number of data sets for the level of the shift test.

    Returns:
      A row for each shift and estimator. The default estimator's row also counts the shift test's
      rejections.
    """
    first_seed = _FIRST_TUNING_SEED if tuning else 0
    rows = []
    for shift in _SHIFTS:
        test_count = draw_count if shift else null_draw_count
        test_draws = [
            sample_gaussian_tasks(first_seed + index, shift) for index in range(test_count)
        ]
        draws = test_draws[:draw_count]
        true_weights = [draw.true_weights for draw in draws]
        rows.append(_summarize_weights("true ratio", true_weights, draws, shift))
        for name in get_args(Estimator):
            weights = [
                importance_weights(draw.source, draw.target, estimator=name) for draw in draws
            ]
            row = _summarize_weights(name, weights, draws, shift)
            if name == "logistic":
                rejections = [
                    bool(diagnose(draw.source, draw.target).shifted) for draw in test_draws
                ]
                row |= {"rejections": sum(rejections), "tests": test_count}
            rows.append(row)
    return rows
