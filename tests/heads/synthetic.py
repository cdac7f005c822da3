"""Synthetic features with a known class structure."""

import jax
import numpy as np

WIDTH = 96


def create_classes(class_count, items_per_class, width=WIDTH, noise=1.0, seed=0):
    """Returns `[class_count, items_per_class, width]` features of isotropic Gaussian classes."""
    rng = np.random.default_rng(seed)
    means = rng.normal(size=(class_count, 1, width))
    offsets = noise * rng.normal(size=(class_count, items_per_class, width))
    return (means + offsets).astype(np.float32)


def flatten_classes(classes):
    """Returns the `[n, d]` features and `[n]` labels of `[classes, items, d]` features."""
    class_count, items_per_class, width = classes.shape
    return classes.reshape(-1, width), np.arange(class_count).repeat(items_per_class)


def compute_logits(head, state, support, labels, queries, class_count):
    @jax.jit
    def classify(state, support, labels, queries):
        params = head.fit(state, head.transform(state, support), labels, class_count)
        return head.predict(params, head.transform(state, queries))

    return np.asarray(classify(state, support, labels, queries))


def compute_accuracy(head, state, classes, shots=1):
    """Returns the accuracy on the items after the first `shots` of each class."""
    support, labels = flatten_classes(classes[:, :shots])
    queries, expected = flatten_classes(classes[:, shots:])
    logits = compute_logits(head, state, support, labels, queries, len(classes))
    return (logits.argmax(1) == expected).mean()
