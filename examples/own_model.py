"""Your own Flax module and optimiser in our training step, on classes drawn by weight."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import iwml_jax as iwml


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16)(nn.relu(nn.BatchNorm()(nn.Dense(64)(x))))


# 200 classes of 20 items. Four features tell them apart, and twelve are noise.
keys = jax.random.split(jax.random.key(0), 4)
centres = jax.random.normal(keys[0], (200, 1, 16)) * (jnp.arange(16) < 4) * 3
classes = centres + jax.random.normal(keys[1], (200, 20, 16)) * jnp.where(jnp.arange(16) < 4, 1, 3)
source, unseen = classes[:150], classes[150:]
target = unseen[:25].reshape(-1, 16)

table = iwml.weighted_classes(jnp.full(150, 20), iwml.importance_weights(source, target))
learner, optimizer = iwml.protonet(iwml.linen_network(Encoder()), ways=5), optax.adamw(3e-3)
state = iwml.init_state(keys[2], learner, optimizer, source[0])
step = iwml.make_step(learner, optimizer)


@jax.jit
def batch(key):
    rows = iwml.sample_tasks(key, table, count=8, ways=5, items=6)
    items = source.reshape(-1, 16)[rows]
    return iwml.separate_tasks(jax.vmap(lambda task: iwml.split_task(task, shots=1))(items))


def accuracy(model):
    tasks = [iwml.split_task(task, shots=1) for task in unseen[25:].reshape(5, 5, 20, 16)]
    logits = [iwml.predict(learner, model, t.support, t.support_labels, t.query) for t in tasks]
    return float((jnp.stack(logits).argmax(-1) == tasks[0].query_labels).mean())


for number, key in enumerate(jax.random.split(keys[3], 301)):
    state, info = step(state, batch(key))
    if number % 300 == 0:
        print(f"step {number}: loss {info.loss:.2f}, accuracy {accuracy(state.model):.2f}")
