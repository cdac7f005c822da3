import jax
import numpy as np
import optax
import pytest
from scipy.spatial.distance import cdist
from sklearn.preprocessing import normalize

from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.heads.linear import CentroidHead
from iwml_jax.models.adapter import Adapter, is_target_covered
from tests.heads.synthetic import compute_accuracy, create_classes


@pytest.mark.parametrize("width", [16, 2100], ids=["full rank", "bottleneck"])
def test_initial_distances_are_scaled_cosine_distances(width):
    features = normalize(np.random.default_rng(0).normal(size=(5, width)))
    outputs, _ = jax.jit(Adapter().init_with_output)(jax.random.key(0), features)
    expected = 25 * cdist(features, features, "cosine")
    np.testing.assert_allclose(cdist(outputs, outputs, "sqeuclidean"), expected, atol=1e-3)


def test_training_removes_noise_columns_for_unseen_classes():
    classes = create_classes(42, 20, width=32, noise=0.3)
    classes[..., 24:] = 4 * np.random.default_rng(1).normal(size=(42, 20, 8))
    classes = normalize_rows(classes)
    source = classes[:32]
    adapter = Adapter()
    optimizer = optax.adamw(5e-4, weight_decay=1.0)

    def compute_loss(params, pairs):
        outputs = adapter.apply(params, pairs)
        logits = 2 * outputs[:, 1] @ outputs[:, 0].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, np.arange(32)).mean()

    @jax.jit
    def update_params(params, optimizer_state, pairs):
        gradients = jax.grad(compute_loss)(params, pairs)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    params = jax.jit(adapter.init)(jax.random.key(0), source[0])
    optimizer_state = optimizer.init(params)
    rng = np.random.default_rng(2)
    for _ in range(300):
        pairs = source[:, rng.permutation(20)[:2]]
        params, optimizer_state = update_params(params, optimizer_state, pairs)
    assert compute_accuracy(CentroidHead(), {}, classes[32:]) < 0.5
    assert compute_accuracy(CentroidHead(), {}, adapter.apply(params, classes[32:])) > 0.9


def test_target_is_covered_only_by_source_items_of_its_domain():
    rng = np.random.default_rng(0)
    target_basis, other_basis = rng.normal(size=(2, 6, 64))
    target = normalize(rng.normal(size=(200, 6)) @ target_basis)
    related = normalize(rng.normal(size=(300, 6)) @ target_basis)
    unrelated = normalize(rng.normal(size=(300, 6)) @ other_basis)
    mixed = np.concatenate([related, unrelated])
    assert is_target_covered(related, target)
    assert not is_target_covered(unrelated, target)
    assert is_target_covered(mixed, target, np.repeat([1, 0.01], 300))
    assert not is_target_covered(mixed, target, np.repeat([0, 1], 300))
    assert not is_target_covered(related, target[:1])
