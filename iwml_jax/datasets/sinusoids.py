"""Sine waves to regress (Finn et al., 2017), and a rare family with a different input range."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.data.regression import RegressionTasks


@partial(jax.jit, static_argnames=("count", "points"))
def _sample_waves(
    key: jax.Array, count: int, points: int, rare_fraction: float
) -> tuple[jax.Array, jax.Array]:
    def sample_wave(key: jax.Array) -> tuple[jax.Array, jax.Array]:
        wave_key, input_key = jax.random.split(key)
        family, amplitude, phase = jax.random.uniform(wave_key, (3,))
        is_rare = family < rare_fraction
        x = jax.random.uniform(input_key, (points, 1), minval=jnp.where(is_rare, 0, -5), maxval=5)
        return x, (0.1 + 4.9 * amplitude) * jnp.sin((1 + is_rare) * x - jnp.pi * phase)

    return jax.vmap(sample_wave)(jax.random.split(key, count))


def sample_sinusoids(
    key: jax.Array, count: int, points: int, rare_fraction: float = 0.0
) -> RegressionTasks:
    """Samples `count` tasks y = A sin(ωx − φ), with A in [0.1, 5] and φ in [0, π].

    In the common family, ω is 1 and x lies in [−5, 5]. In the rare family, which has probability
    `rare_fraction`, ω is 2 and x lies in [0, 5].
    """
    inputs, values = _sample_waves(key, count, points, rare_fraction)
    return RegressionTasks(np.asarray(inputs), np.asarray(values))
