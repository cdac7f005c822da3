"""Our training step on a batch of random tasks."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import iwml_jax as iwml


@dataclasses.dataclass(frozen=True, kw_only=True)
class StepShape:
    """Conv4 on a batch of 1-shot tasks of random pixels. No inner steps means ProtoNet."""

    name: str
    image_size: int
    channels: int
    ways: int
    queries: int = 5
    task_count: int = 4
    filters: int = 64
    inner_steps: int = 0
    uses_bfloat16: bool = False

    @property
    def inner_step_size(self) -> float:
        """A step size that keeps the inner loop stable on random pixels."""
        return 0.05 / self.image_size

    @property
    def workload(self) -> str:
        """The first cell of a table row."""
        learner_name = f"MAML-{self.inner_steps}" if self.inner_steps else "ProtoNet"
        return f"{learner_name} step, {self.task_count} tasks, {self.name}"


@dataclasses.dataclass(frozen=True)
class JaxStep:
    """The step and its tasks, and the parameters, loss and gradient of its first call."""

    run: Callable[[], object]
    tasks: iwml.Task
    params: Any
    loss: float
    gradient: Any


def create_jax_step(shape: StepShape) -> JaxStep:
    """Compiles the step, and calls it once."""
    image_shape = (shape.image_size, shape.image_size, shape.channels)
    size = (shape.task_count, shape.ways, 1 + shape.queries, *image_shape)
    pixels = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    tasks = jax.vmap(lambda items: iwml.split_task(items, 1))(pixels)
    dtype = "bfloat16" if shape.uses_bfloat16 else None
    network = iwml.linen_network(iwml.Conv4(shape.filters, dtype))
    learner = iwml.protonet(network, shape.ways)
    if shape.inner_steps:
        inner = iwml.InnerLoop(shape.inner_step_size, shape.inner_steps, transductive=True)
        learner = iwml.maml(network, shape.ways, inner)
    adam = optax.adam(1e-4)
    batch = iwml.separate_tasks(tasks)
    state = iwml.init_state(jax.random.key(0), learner, adam, tasks.support[0])
    params = state.model.params
    if shape.inner_steps:  # A head of zeros would remove most of the second-order terms.
        head = params["head"]
        head["kernel"] = 0.01 * jax.random.normal(jax.random.key(1), head["kernel"].shape)
    step = iwml.make_step(learner, adam)
    next_state, info = step(state, batch)
    gradient = optax.tree.scale(10, optax.tree.get(next_state.optimizer, "mu"))

    def run_step() -> object:
        return jax.block_until_ready(step(next_state, batch))

    return JaxStep(run_step, tasks, params, float(info.loss), gradient)
