"""K-shot regression of sine waves. With --split shift, the target is a rare family of them."""

import jax

from iwml_jax.cli.experiment import Experiment, ExperimentFlags, main
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.sinusoids import sample_sinusoids
from iwml_jax.errors import UserError
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.inputs import InputSpec
from iwml_jax.runs.problem import Problem
from iwml_jax.runs.regression_data import create_regression_target
from iwml_jax.training.regression_source import RegressionTaskSource

_RARE_FRACTION = 0.05  # of the source's tasks, under the shift
_TRAINING_TASK_COUNT = 20_000


def _load_problem(
    flags: ExperimentFlags, config: RunConfig, preprocessing: Preprocessing, shots: int, seed: int
) -> Problem:
    if flags.data is not None:
        raise UserError("The sinusoids are generated, so this experiment takes no `data`.")
    is_shifted = config.data.split == "shift"
    source_fraction = _RARE_FRACTION * is_shifted
    target_fraction = float(is_shifted)
    validation_key, train_key, target_key, *_, test_key = jax.random.split(jax.random.key(seed), 6)
    points = shots + config.task.queries
    test_points = shots + (config.evaluation.test_queries or config.task.queries)
    train = sample_sinusoids(train_key, _TRAINING_TASK_COUNT, points, source_fraction)
    validation_count = config.validation.validation_tasks
    validation = sample_sinusoids(validation_key, validation_count, points, source_fraction)
    target = sample_sinusoids(target_key, config.data.target_tasks, points, target_fraction)
    test = sample_sinusoids(test_key, config.evaluation.test_tasks, test_points, target_fraction)
    return Problem(
        input_spec=InputSpec("regression", (1,), value_size=1),
        train=RegressionTaskSource.from_tasks(train),
        validation=RegressionTaskSource.from_tasks(validation),
        target=create_regression_target(target, (1,)),
        test=RegressionTaskSource.from_tasks(test),
        identity={"shifted": is_shifted},
        summary=f"The target's family is {source_fraction or 1:.0%} of the source's tasks.",
    )


# The uncertainty paper's settings, and MAML's where it gives none.
_PAPER_SETTINGS = {
    "split": "standard",
    "queries": 10,
    "test_queries": 100,
    "backbone": "mlp",
    "widths": (40, 40),
    "inner_learning_rate": 0.01,
    "steps": 70_000,
    "learning_rate": 1e-3,
    "schedule": "constant",
    "batching": "separate",
    "tasks_per_step": 25,
    "validation_tasks": 1000,
    "validate_every": 5000,
    "patience": 0,
}
_QUICK_CHANGES = {
    "steps": 15_000,
    "learning_rate": 5e-3,
    "schedule": "cosine",
    "validate_every": 2500,
}
EXPERIMENT = Experiment(
    name="sinusoid",
    description=__doc__,
    load_problem=_load_problem,
    quick=_PAPER_SETTINGS | _QUICK_CHANGES,
    paper=_PAPER_SETTINGS,
    methods=("maml", "maml-generator", "maml-uncertainty"),
    shots=(10,),
    input_kind="regression",
)

if __name__ == "__main__":
    main(EXPERIMENT)
