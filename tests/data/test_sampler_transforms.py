import jax
import jax.numpy as jnp
import numpy as np

from iwml_jax.data.episodes import sample_tasks, weighted_classes


def test_sampler_skips_small_and_zero_weight_classes_inside_pmap_and_vmap():
    def sample_rows(key, weights):
        table = weighted_classes(jnp.array([5, 5, 2, 5, 5]), weights)
        return sample_tasks(key, table, count=20, ways=2, items=3)

    weights = jnp.broadcast_to(jnp.array([1.0, 0, 9, 1, 1]), (8, 2, 5))
    rows = jax.pmap(jax.vmap(sample_rows))(jax.random.split(jax.random.key(0), (8, 2)), weights)
    assert set(np.ravel(rows).tolist()) == {*range(5), *range(12, 22)}
