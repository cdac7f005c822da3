"""Importance weights in your own training loop: fit a line where the target's inputs lie."""

import jax
import jax.numpy as jnp

import iwml_jax as iwml

keys = jax.random.split(jax.random.key(0), 3)
centres = jax.random.uniform(keys[0], (300, 1, 1), minval=-3, maxval=3)
source = centres + 0.3 * jax.random.normal(keys[1], (300, 20, 1))  # [tasks, items, features]
target = 2 + 0.5 * jax.random.normal(keys[2], (400, 1))  # one pile, with no labels
weights = iwml.importance_weights(source, target)  # [tasks], mean one


def task_loss(line, x):
    return jnp.square(line[0] * x + line[1] - jnp.abs(x)).mean()


@jax.jit
def step(line, weights):
    losses = jax.vmap(task_loss, in_axes=(None, 0))
    return line - 0.1 * jax.grad(lambda line: (weights * losses(line, source)).mean())(line)


for name, each in {"unweighted": jnp.ones(300), "weighted": weights}.items():
    line = jnp.zeros(2)
    for _ in range(300):
        line = step(line, each)
    print(name, round(float(task_loss(line, target)), 3))
