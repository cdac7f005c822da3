"""A method: a learner, a weighting, and any settings of its own."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from iwml_jax.errors import UserError
from iwml_jax.runs.learners import DEFAULT_LEARNER, LEARNERS
from iwml_jax.runs.registries import WEIGHTINGS


@dataclasses.dataclass(frozen=True)
class Method:
    """One row of a comparison.

    Attributes:
      name: its name in tables and directories.
      learner: a registered name, or a function from `LearnerContext` to `Learner`.
      weighting: a registered name, a `Weighting`, or None for unweighted training.
      settings: overrides of the run's settings, such as `backbone` or `head`.
    """

    name: str
    _: dataclasses.KW_ONLY
    learner: Any = DEFAULT_LEARNER
    weighting: Any = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if not self.name or set(self.name) & set("/\\"):
            raise UserError(f"`name` must be valid as a directory name, not {self.name!r}.")


def list_methods() -> dict[str, Method]:
    """Returns every combination of a registered learner and a registered weighting, or none."""
    methods = {}
    for learner in LEARNERS.names:
        suffix = "" if learner == DEFAULT_LEARNER else f"-{learner}"
        methods[learner] = Method(learner, learner=learner)
        for weighting in WEIGHTINGS.names:
            name = weighting + suffix
            methods[name] = Method(name, learner=learner, weighting=weighting)
    return methods


def describe_method_names() -> str:
    """Lists the valid method names, for help texts and error messages."""
    names = ", ".join([*LEARNERS.names, *WEIGHTINGS.names])
    return f"{names}. WEIGHTING-LEARNER, such as iwml-maml, weights a learner other than protonet."


def get_method(reference: str | Method) -> Method:
    """Returns the method of a name, and a `Method` unchanged."""
    if isinstance(reference, Method):
        return reference
    methods = list_methods()
    if not isinstance(reference, str) or reference not in methods:
        raise UserError(f"There is no method {reference!r}. Choose from {describe_method_names()}")
    return methods[reference]
