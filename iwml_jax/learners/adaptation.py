"""The inner loop of MAML and its variants: gradient descent on the support loss."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from iwml_jax.data.task import Task
from iwml_jax.learners.base import Learner, LearnerSpec
from iwml_jax.learners.criteria import Criterion, cross_entropy
from iwml_jax.models.network import Network, Params, Statistics
from iwml_jax.ops.inputs import Inputs


class InnerLoop(NamedTuple):
    """The configuration of the adaptation steps φ ← φ − α ∇ L(support), starting from θ.

    Attributes:
      step_size: α, applied to the gradient of the mean loss. In classification, scale it with the
        number of classes.
      steps: the number of inner steps in training.
      test_steps: the number of inner steps in prediction. The default is `steps`.
      transductive: whether batch norm uses the queries' own statistics, as the original MAML
        does. By default it uses the support's, so that the queries are independent.
      criterion: the loss of outputs against labels, in the inner and the outer loop.
    """

    step_size: float = 0.05
    steps: int = 1
    test_steps: int | None = None
    transductive: bool = False
    criterion: Criterion = cross_entropy


def get_adapted_subtrees(params: Params) -> Params:
    """Returns the subtrees of `params` that the inner loop updates."""
    return {name: params[name] for name in ("backbone", "head")}


class Adapter(NamedTuple):
    """A network with a linear head, and its inner loop.

    In every method, `key` is the PRNG key of dropout, and None disables dropout.

    Attributes:
      network: the backbone.
      outputs: the width of the head.
      inner: the inner loop.
      change: `(θ, gradients) -> update`, which an inner step subtracts. The default is
        α × gradients.
      frozen_blocks: the number of the network's first blocks that the inner loop does not adapt.
    """

    network: Network
    outputs: int
    inner: InnerLoop
    change: Callable[[Params, Params], Params] | None = None
    frozen_blocks: int = 0

    def init(self, key: jax.Array, inputs: Inputs) -> Params:
        """Initialises θ. The head is zero, so initial predictions are invariant to class order."""
        backbone = self.network.init(key, inputs)
        _, width = self.network.infer_feature_shape(backbone, inputs)
        head = {"kernel": jnp.zeros((width, self.outputs)), "bias": jnp.zeros(self.outputs)}
        return {"backbone": backbone, "head": head}

    def split_key(self, key: jax.Array | None, count: int) -> list[jax.Array | None]:
        """Returns `count` dropout keys, or as many Nones if there is no dropout."""
        if key is None or not self.network.takes_key:
            return [None] * count
        return list(jax.random.split(key, count))

    def compute_outputs(
        self, params: Params, statistics: Statistics | None, inputs: Inputs, **options: Any
    ) -> tuple[jax.Array, Statistics]:
        """Returns the head's outputs `[n, outputs]` and the batch-norm statistics used."""
        features, statistics = self.network.compute_features(
            params["backbone"], statistics, inputs, **options
        )
        return features @ params["head"]["kernel"] + params["head"]["bias"], statistics

    def compute_support_loss(
        self,
        params: Params,
        support: Inputs,
        labels: jax.Array,
        key: jax.Array | None = None,
        **options: Any,
    ) -> jax.Array:
        """Computes the loss that the inner loop minimises."""
        outputs, _ = self.compute_outputs(params, None, support, key=key, **options)
        return self.inner.criterion(outputs, labels)

    def _freeze_blocks(
        self, params: Params, support: Inputs, key: jax.Array | None
    ) -> Callable[[int, jax.Array], jax.Array]:
        """Creates a `tap` that replaces the output of the frozen blocks with its value at θ.

        Their inner gradients are then zero, while the outer gradient still passes through them.
        """
        activations: dict[int, jax.Array] = {}
        self.compute_outputs(params, None, support, key=key, tap=activations.setdefault)
        return lambda block, x: activations[block] if block == self.frozen_blocks else x

    def adapt_params(
        self,
        step_count: int,
        params: Params,
        support: Inputs,
        labels: jax.Array,
        key: jax.Array | None = None,
    ) -> Params:
        """Returns φ, the backbone and head after `step_count` inner steps."""
        options: dict[str, Any] = {}
        if self.frozen_blocks:
            options["tap"] = self._freeze_blocks(params, support, key)
        compute_gradients = jax.grad(partial(self.compute_support_loss, **options))

        def take_step(phi: Params, step_key: jax.Array | None) -> tuple[Params, None]:
            gradients = compute_gradients(phi, support, labels, step_key)
            if self.change:
                return optax.tree.sub(phi, self.change(params, gradients)), None
            return jax.tree.map(lambda p, g: p - self.inner.step_size * g, phi, gradients), None

        # Rematerialisation keeps the activation memory constant in `step_count`.
        body = jax.checkpoint(take_step, prevent_cse=False) if step_count > 1 else take_step
        step_keys = None if key is None else jax.random.split(key, step_count)
        theta = get_adapted_subtrees(params)
        phi, _ = jax.lax.scan(body, theta, step_keys, length=step_count, unroll=step_count == 1)
        return phi

    def predict(
        self,
        step_count: int,
        params: Params,
        support: Inputs,
        labels: jax.Array,
        query: Inputs,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """Returns the queries' outputs `[q, outputs]` after `step_count` inner steps."""
        inner_key, support_key, query_key = self.split_key(key, 3)
        phi = self.adapt_params(step_count, params, support, labels, inner_key)
        statistics = None
        if not self.inner.transductive:
            _, statistics = self.compute_outputs(phi, None, support, key=support_key)
        outputs, _ = self.compute_outputs(phi, statistics, query, key=query_key)
        return outputs

    def learner(self, predict: Callable[..., jax.Array] | None = None) -> Learner:
        """Creates the learner.

        Args:
          predict: a replacement for `self.predict`. It receives `key` only if the network takes
            one.
        """
        inner = self.inner
        predict = predict or self.predict

        def compute_loss(params: Params, task: Task) -> jax.Array:
            options = {"key": task.key} if self.network.takes_key else {}
            outputs = predict(
                inner.steps, params, task.support, task.support_labels, task.query, **options
            )
            return inner.criterion(outputs, task.query_labels)

        return Learner(
            self.init,
            compute_loss,
            partial(predict, inner.steps if inner.test_steps is None else inner.test_steps),
            support_loss=self.compute_support_loss,
            spec=LearnerSpec(
                is_transductive=inner.transductive, is_stochastic=self.network.takes_key
            ),
        )
