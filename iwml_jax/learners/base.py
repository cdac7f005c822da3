"""The interface between a learner and the training step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import optax

from iwml_jax.data.task import Task
from iwml_jax.models.network import Params, Statistics
from iwml_jax.ops.inputs import Inputs

type HookState = Any
type TaskLoss = Callable[[Params, Task], jax.Array]
type Predict = Callable[[Params, Inputs, jax.Array, Inputs], jax.Array]
type Embed = Callable[..., tuple[jax.Array, Statistics]]


class Model(NamedTuple):
    """The trained arrays that prediction requires.

    Attributes:
      params: the learner's parameters, with the network's under `"backbone"`.
      statistics: the running batch-norm statistics of a learner with `embed`; otherwise empty.
      hook_state: the state of the learner's `StepHooks`, or None.
    """

    params: Params
    statistics: Statistics
    hook_state: HookState = None


class EvaluateTasks(Protocol):
    """Evaluates a loss on the current batch, with the step's sharding and micro-batching."""

    def __call__(self, loss: TaskLoss, params: Params, /) -> jax.Array:
        """Returns `loss(params, task)` for each task, as `[groups, tasks]`."""
        ...


class StepHooks(NamedTuple):
    """Optional extension points of the training step and of prediction.

    Attributes:
      init_state: `params -> hook_state`.
      select_step_params: `(model, evaluate_tasks) -> params`, the parameters that a step
        updates. The default is `model.params`.
      select_prediction_params: `(model, support, labels) -> params`, likewise for a prediction.
      reweight_tasks: `(params, evaluate_tasks) -> [groups, tasks]` factors of the task weights.
      update_state: `(hook_state, updated_params, step) -> hook_state`.
      init_statistics: `() -> statistics`, the initial running statistics. The default is mean 0
        and variance 1.
      statistics_momentum: the decay of the running statistics; 1 freezes them. The default
        discards the initial values and has momentum 0.9.
      optimizers: pairs of a top-level key of `params` and the optimiser of that subtree.
    """

    init_state: Callable[[Params], HookState] | None = None
    select_step_params: Callable[[Model, EvaluateTasks], Params] | None = None
    select_prediction_params: Callable[[Model, Inputs, jax.Array], Params] | None = None
    reweight_tasks: Callable[[Params, EvaluateTasks], jax.Array] | None = None
    update_state: Callable[[HookState, Params, jax.Array], HookState] | None = None
    init_statistics: Callable[[], Statistics] | None = None
    statistics_momentum: float | None = None
    optimizers: tuple[tuple[str, optax.GradientTransformation], ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class LearnerSpec:
    """Static properties of a learner.

    Attributes:
      spare_count: the number of unlabelled items that `task.spare` must hold in training.
      spare_from_target: whether those are target items. Otherwise each is a source item of a
        distinct class outside the task.
      is_transductive: whether a query's prediction depends on the other queries.
      is_stochastic: whether `loss` reads `task.key`.
      embed_takes_key: whether `embed` accepts `key=`, which enables dropout in training.
    """

    spare_count: int = 0
    spare_from_target: bool = False
    is_transductive: bool = False
    is_stochastic: bool = False
    embed_takes_key: bool = False


class Learner(NamedTuple):
    """A few-shot learner as pure functions of one task. Only the first three are required.

    Attributes:
      init: `(key, inputs) -> params`, a dict with the network's parameters under `"backbone"`.
      loss: `(params, task) -> scalar`, the query loss given the support.
      predict: `(params, support, support_labels, query) -> [queries, outputs]`.
      embed: `(params, statistics, inputs) -> (embeddings, statistics)`, for a metric learner.
        Tasks then share embeddings, which `loss` and `predict` take instead of inputs.
      support_loss: `(params, support, support_labels) -> scalar`, before adaptation.
      spec: static properties.
      hooks: additions to the training step and to prediction.
    """

    init: Callable[[jax.Array, Inputs], Params]
    loss: TaskLoss
    predict: Predict
    embed: Embed | None = None
    support_loss: Callable[[Params, Inputs, jax.Array], jax.Array] | None = None
    spec: LearnerSpec = LearnerSpec()
    hooks: StepHooks = StepHooks()
