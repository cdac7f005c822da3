"""Runs a method on a split that is already in memory."""

from iwml_jax.data.splits import Split
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.grid import Grid, create_run_specs, execute_grid
from iwml_jax.runs.problem import ProblemFactory, create_split_problem
from iwml_jax.runs.result import RunResult


def run_on_split(split: Split, method: str, config: RunConfig) -> RunResult:
    """Returns the result of a 1-shot run with seed 0."""
    factory = ProblemFactory(
        "image", lambda config, _, shots, seed: create_split_problem(split, config, shots, seed)
    )
    specs = create_run_specs([method], config, [1], [0], factory)
    (result,) = execute_grid(Grid(identity={}, config=config, specs=specs), None)
    return result
