"""Adversarial task up-sampling (Wu, Huang and Wei, 2022), for image classification."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from iwml_jax.data.task import Task
from iwml_jax.errors import UserError
from iwml_jax.learners.adaptation import Adapter, InnerLoop, get_adapted_subtrees
from iwml_jax.learners.base import Learner, StepHooks
from iwml_jax.learners.labels import create_class_mean_matrix
from iwml_jax.learners.metamix import create_metamix_learner
from iwml_jax.learners.transport import compute_earth_movers_distance
from iwml_jax.models.batch_norm import STATISTICS_COLLECTION
from iwml_jax.models.network import Network, Params
from iwml_jax.models.upsampler import Upsampler
from iwml_jax.ops.distances import compute_squared_distances, exact_matmul
from iwml_jax.ops.inputs import Inputs, flatten_inputs, get_shapes

_MEMORY_SIZE = 3  # images of other classes in `task.spare`
_MIN_IMAGE_SIZE = 8  # the generator's attention halves the size three times
_ADVERSARIAL_WEIGHT = 0.5  # of a generated task's difficulty, relative to its distance
_PRETRAINING_LEARNING_RATE = 1e-3  # of the generator
_ADVERSARIAL_LEARNING_RATE = 1e-5


def _scale_gradient(tree: Params, scale: jax.Array | float) -> Params:
    """Scales the gradient of `tree` only. Unlike optax's function, it accepts a traced `scale`."""
    constants = jax.lax.stop_gradient(tree)
    return jax.tree.map(lambda x, constant: constant + scale * (x - constant), tree, constants)


def sample_mixed_targets(
    key: jax.Array, images: jax.Array, labels: jax.Array, memory: jax.Array, ways: int
) -> jax.Array:
    """Interpolates each of `[n, h, w, c]` images with the memory image nearest its class mean.

    Returns:
      `[2, n, h, w, c]`, for two sorted mixing ratios from Beta(3, 5).
    """
    class_means = exact_matmul(create_class_mean_matrix(labels, ways), flatten_inputs(images))
    nearest_indices = compute_squared_distances(class_means, flatten_inputs(memory)).argmin(1)
    ratios = jnp.sort(jax.random.beta(key, 3, 5, (2,))).reshape(2, 1, 1, 1, 1)
    return ratios * images + (1 - ratios) * memory[nearest_indices[labels]]


def compute_gradient_cosine(adapter: Adapter, params: Params, task: Task) -> jax.Array:
    """Computes the cosine similarity of the support and query gradients at θ."""

    def compute_flat_gradient(inputs: jax.Array, labels: jax.Array) -> jax.Array:
        theta = get_adapted_subtrees(params)
        return ravel_pytree(jax.grad(adapter.compute_support_loss)(theta, inputs, labels))[0]

    support_gradient = compute_flat_gradient(task.support, task.support_labels)
    query_gradient = compute_flat_gradient(task.query, task.query_labels)
    return optax.cosine_similarity(support_gradient, query_gradient, epsilon=1e-12)


def _validate_images(inputs: Inputs) -> None:
    if getattr(inputs, "ndim", None) != 4 or min(inputs.shape[1:3]) < _MIN_IMAGE_SIZE:
        raise UserError(
            "ATU generates images, so its inputs must have shape [n, height, width, channels] with "
            f"height and width at least {_MIN_IMAGE_SIZE}, not {get_shapes(inputs)}. Use metamix "
            "for feature vectors."
        )


def atu(
    network: Network,
    ways: int,
    inner: InnerLoop = InnerLoop(),
    *,
    filters: int = 32,
    pretraining_steps: int = 500,
    cosine_gradient: bool = False,
    adapt: Literal["last-block", "all"] = "last-block",
    decoder: Literal["batch-norm", "relu"] = "batch-norm",
) -> Learner:
    """Creates a learner that applies MAML to adversarially generated tasks, and MetaMix to others.

    One gradient trains both networks. The generator minimises the earth mover's distance plus
    0.5 Σ (gradient cosine − adapted query loss) over its two tasks. The backbone minimises the
    adapted query loss of one of them. Only the last inner step is on the generated support; any
    others are on the real one.

    Args:
      network: a backbone with `blocks`.
      ways: the number of classes in a task.
      inner: the inner loop.
      filters: the number of filters in the generator's first layer; the others are proportional.
      pretraining_steps: the initial steps, in which the generator minimises only the distance and
        its tasks are not used.
      cosine_gradient: whether the cosine term trains the generator. In the authors' code it does
        not.
      adapt: the blocks that the inner loop adapts, in addition to the head.
      decoder: the layer between the convolutions of the generator's decoder.
    """
    frozen_blocks = network.blocks - 1 if adapt == "last-block" else 0
    adapter = Adapter(network, ways, inner, frozen_blocks=frozen_blocks)
    generator = Upsampler(filters, decoder)
    maml_learner = adapter.learner()
    metamix_learner = create_metamix_learner(adapter)

    def init(key: jax.Array, inputs: Inputs) -> Params:
        _validate_images(inputs)
        image = inputs[:1]
        variables = generator.init(jax.random.fold_in(key, 1), image, jnp.ones((1, 1)), image)
        return maml_learner.init(key, inputs) | {"generator": variables["params"]}

    def compute_generated_loss(params: Params, task: Task, real_support: jax.Array) -> jax.Array:
        real_key, generated_key = adapter.split_key(task.key, 2)
        labels = task.support_labels
        phi = adapter.adapt_params(inner.steps - 1, params, real_support, labels, real_key)
        outputs = adapter.predict(1, phi, task.support, labels, task.query, generated_key)
        return inner.criterion(outputs, task.query_labels)

    def compute_adversarial_loss(
        params: Params, task: Task, generated: jax.Array, key: jax.Array
    ) -> jax.Array:
        """Returns the loss of one generated task, with the gradients of both networks."""

        def replace_images(images: jax.Array) -> Task:
            support, query = jnp.split(images, [len(task.support)])
            return task._replace(support=support, query=query)

        def compute_candidate_loss(candidate: tuple[jax.Array, jax.Array]) -> jax.Array:
            images, is_selected = candidate
            loss = compute_generated_loss(
                _scale_gradient(params, is_selected),
                replace_images(_scale_gradient(images, -_ADVERSARIAL_WEIGHT)),
                task.support,
            )
            surrogate = loss
            if cosine_gradient:
                constant_params = jax.lax.stop_gradient(params)
                cosine = compute_gradient_cosine(adapter, constant_params, replace_images(images))
                surrogate += _ADVERSARIAL_WEIGHT * cosine
            return surrogate + jax.lax.stop_gradient(is_selected * loss - surrogate)

        selection = jax.nn.one_hot(jax.random.randint(key, (), 0, 2), 2)
        return jax.lax.map(compute_candidate_loss, (generated, selection)).sum()

    def compute_loss(params: Params, task: Task) -> jax.Array:
        if task.key is None or task.spare is None or task.step is None:
            raise UserError("ATU requires `task.key`, `task.step` and images in `task.spare`.")
        target_key, replace_key, select_key, mix_key = jax.random.split(task.key, 4)
        images = jnp.concatenate([task.support, task.query])
        labels = jnp.concatenate([task.support_labels, task.query_labels])
        generated, _ = generator.apply(
            {"params": params["generator"]},
            images,
            create_class_mean_matrix(labels, ways),
            task.spare,
            mutable=STATISTICS_COLLECTION,
        )
        targets = sample_mixed_targets(target_key, images, labels, task.spare, ways)
        distance = jax.vmap(compute_earth_movers_distance)(generated, targets).mean()
        is_pretraining = jnp.less(task.step, pretraining_steps)
        replacement_probability = 0.8 if len(task.support) < 5 * ways else 0.5
        is_replaced = jax.random.bernoulli(replace_key, replacement_probability)
        adversarial_task = task._replace(key=jax.random.fold_in(task.key, 4))
        backbone_loss = jax.lax.cond(
            is_replaced & ~is_pretraining,
            lambda: compute_adversarial_loss(params, adversarial_task, generated, select_key),
            lambda: metamix_learner.loss(params, task._replace(key=mix_key)),
        )
        return backbone_loss + (is_replaced | is_pretraining) * distance

    def get_learning_rate(step: jax.typing.ArrayLike) -> jax.Array:
        is_pretraining = jnp.less(step, pretraining_steps)
        return jnp.where(is_pretraining, _PRETRAINING_LEARNING_RATE, _ADVERSARIAL_LEARNING_RATE)

    return maml_learner._replace(
        init=init,
        loss=compute_loss,
        spec=dataclasses.replace(metamix_learner.spec, spare_count=_MEMORY_SIZE),
        hooks=StepHooks(optimizers=(("generator", optax.adam(get_learning_rate)),)),
    )
