"""The specification of one run, and its validation before anything is trained or written."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

from iwml_jax.errors import UserError
from iwml_jax.runs.components import Component
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.learners import LEARNERS, LearnerFactory
from iwml_jax.runs.methods import Method
from iwml_jax.runs.problem import ProblemFactory
from iwml_jax.runs.registries import WEIGHTINGS
from iwml_jax.weighting.base import Weighting

_MAX_SEED = 2**31 - 1


def check_seed(seed: int, name: str = "seed") -> None:
    """Raises `UserError` unless `seed`, a value of the parameter `name`, is a valid seed."""
    if not isinstance(seed, numbers.Integral) or not 0 <= seed <= _MAX_SEED:
        raise UserError(f"`{name}` must be an integer from 0 to {_MAX_SEED}, not {seed!r}.")


def check_shots(shots: int) -> None:
    """Raises `UserError` unless `shots` is a positive integer."""
    if not isinstance(shots, numbers.Integral) or shots < 1:
        raise UserError(f"`shots` must be an integer of at least 1, not {shots!r}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunSpec:
    """One training of one method.

    Attributes:
      method: the method.
      config: the settings, including the method's own.
      shots: the number of support items of each class.
      seed: determines the split, the model and the test tasks.
      problem_factory: loads the data.
      name: the name of the run's directory.
      tags: further JSON values for the result.
    """

    method: Method
    config: RunConfig
    shots: int
    seed: int
    problem_factory: ProblemFactory
    name: str
    tags: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def learner(self) -> Component[LearnerFactory]:
        """The method's learner factory, before the settings are applied."""
        return LEARNERS.resolve(self.method.learner)

    @property
    def weighting(self) -> Component[Weighting] | None:
        """The method's weighting, before the settings are applied."""
        return None if self.method.weighting is None else WEIGHTINGS.resolve(self.method.weighting)

    @property
    def components(self) -> list[Component[Any]]:
        """The learner and any weighting."""
        return [self.learner, *filter(None, [self.weighting])]


def format_run_name(method_name: str, shots: int, seed: int) -> str:
    """Returns the name of a run's directory."""
    return f"{method_name}-{shots}shot-seed{seed}"


def create_run_spec(
    method: Method, config: RunConfig, shots: int, seed: int, problem_factory: ProblemFactory
) -> RunSpec:
    """Validates the arguments, and applies the method's settings."""
    check_shots(shots)
    check_seed(seed)
    return RunSpec(
        method=method,
        config=config.replace(**method.settings),
        shots=int(shots),
        seed=int(seed),
        problem_factory=problem_factory,
        name=format_run_name(method.name, shots, seed),
    )
