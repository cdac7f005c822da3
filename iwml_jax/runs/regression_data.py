"""Creates a run's problem from regression tasks."""

import logging
from typing import Any

import numpy as np

from iwml_jax.data.regression import RegressionTasks
from iwml_jax.data.unlabelled import UnlabelledSet
from iwml_jax.errors import UserError
from iwml_jax.runs.inputs import InputSpec
from iwml_jax.runs.overlap import find_overlap
from iwml_jax.runs.problem import (
    Problem,
    compute_fingerprint,
    summarize_counts,
)
from iwml_jax.training.regression_source import RegressionTaskSource

logger = logging.getLogger(__name__)

_VALIDATION_TASK_FRACTION = 0.1


def create_regression_target(inputs: Any, input_shape: tuple[int, ...]) -> UnlabelledSet:
    """Converts `[points, ...]` or `[tasks, points, ...]` inputs to an unlabelled target."""
    inputs = np.asarray(
        inputs.inputs if isinstance(inputs, RegressionTasks) else inputs, np.float32
    )
    if input_shape == (1,) and inputs.shape[-1:] != (1,):
        inputs = inputs[..., None]
    leading_shape = inputs.shape[: inputs.ndim - len(input_shape)]
    if inputs.shape[len(leading_shape) :] != input_shape or len(leading_shape) not in (1, 2):
        raise UserError(
            f"`target` must be [points, ...] or [tasks, points, ...] with points of shape "
            f"{input_shape}, not {inputs.shape}."
        )
    if not np.isfinite(inputs).all():
        raise UserError("`target` must be finite, but contains NaN or infinity.")
    points = inputs.reshape(-1, *input_shape)
    tasks = np.arange(len(points)).reshape(leading_shape) if len(leading_shape) == 2 else None
    return UnlabelledSet(points, tasks)


def _remove_source_tasks(test: RegressionTasks, source: RegressionTasks) -> RegressionTasks:
    """Removes the test tasks whose labelled points all occur in the source."""

    def flatten_points(tasks: RegressionTasks) -> np.ndarray:
        inputs = tasks.inputs.reshape(*tasks.inputs.shape[:2], -1)
        return np.concatenate(np.concatenate([inputs, tasks.values], axis=2))

    is_overlapping = find_overlap(flatten_points(test), flatten_points(source))
    is_overlapping = is_overlapping.reshape(len(test), -1).all(1)
    overlap = f"{is_overlapping.sum()} of the {len(test)} tasks of `test`"
    if (~is_overlapping).sum() < 2:
        raise UserError(f"{overlap} are also in `source`, and testing needs two others.")
    if is_overlapping.any():
        logger.warning(f"Excluded {overlap}, because they are also in `source`.")
    return test.select(~is_overlapping)


def create_regression_problem(
    sources: list[Any], target_inputs: Any, tests: list[Any], seed: int
) -> Problem:
    """Creates a problem from one source, any target, and at most one test set."""
    all_tasks = [*sources, *tests]
    is_valid = len(sources) == 1 and len(tests) <= 1
    if not is_valid or not all(isinstance(tasks, RegressionTasks) for tasks in all_tasks):
        raise UserError("In regression, `source` and any `test` must each be one RegressionTasks.")
    if len({(tasks.inputs.shape[2:], tasks.values.shape[2:]) for tasks in all_tasks}) > 1:
        raise UserError("The points and values of `test` and `source` must have the same shapes.")
    rng = np.random.default_rng(seed)
    source = sources[0].shuffle_points(rng)
    validation_count = max(2, round(_VALIDATION_TASK_FRACTION * len(source)))
    if len(source) < 2 * validation_count:
        raise UserError(f"`source` needs at least 4 tasks, but has {len(source)}.")
    validation_ids, train_ids = np.split(rng.permutation(len(source)), [validation_count])
    input_shape = source.inputs.shape[2:]
    arrays = [array for tasks in all_tasks for array in (tasks.inputs, tasks.values)]
    target = test = None
    if target_inputs is not None:
        target = create_regression_target(target_inputs, input_shape)
        arrays.append(target.inputs)
    if tests:
        test = _remove_source_tasks(tests[0], source).shuffle_points(rng)
    return Problem(
        input_spec=InputSpec("regression", input_shape, value_size=source.values.shape[2]),
        train=RegressionTaskSource.from_tasks(source.select(train_ids), train_ids),
        validation=RegressionTaskSource.from_tasks(source.select(validation_ids), validation_ids),
        target=target,
        test=None if test is None else RegressionTaskSource.from_tasks(test),
        identity={"data_fingerprint": compute_fingerprint(*arrays)},
        summary=summarize_counts(
            "Tasks", train=len(train_ids), validation=validation_count, test=len(test or ())
        ),
    )
