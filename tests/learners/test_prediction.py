from functools import partial

import jax
import numpy as np
import optax
import pytest

from iwml_jax.errors import UserError
from iwml_jax.evaluation.prediction import predict
from iwml_jax.learners.adaptation import InnerLoop
from iwml_jax.learners.cnp import cnp
from iwml_jax.learners.criteria import cross_entropy, squared_error
from iwml_jax.learners.maml import maml
from iwml_jax.learners.protonet import protonet
from iwml_jax.models.network import function_network
from iwml_jax.training.step import init_state

IDENTITY = function_network(lambda key, inputs: {}, lambda params, inputs: inputs)
ITEMS = np.eye(4, dtype=np.float32)
LABELS = np.array([0, 1, 2, 2])


def create_predictor(learner):
    state = init_state(jax.random.key(0), learner, optax.sgd(0.1), ITEMS)
    return partial(predict, learner, state.model)


@pytest.fixture(scope="module", params=[protonet, cnp, maml])
def predict_with_each_learner(request):
    return create_predictor(request.param(IDENTITY, 3))


@pytest.fixture(scope="module")
def predict_with_protonet():
    return create_predictor(protonet(IDENTITY, 3))


def test_class_with_no_support_item_has_probability_zero(predict_with_each_learner):
    logits = np.asarray(predict_with_each_learner(ITEMS, np.array([0, 0, 2, 2]), ITEMS))
    assert (logits[:, 1] == -np.inf).all()
    assert np.isfinite(logits[:, [0, 2]]).all()


def test_invalid_label_raises_if_concrete_and_gives_nan_if_traced(predict_with_each_learner):
    predict_traced = jax.jit(predict_with_each_learner)
    for label in (-1, 3):
        labels = np.array([0, 1, 2, label])
        with pytest.raises(UserError, match=r"`labels` .* range\(3\)"):
            predict_with_each_learner(ITEMS, labels, ITEMS)
        assert np.isnan(predict_traced(ITEMS, labels, ITEMS)).all()


@pytest.mark.parametrize("label", [-1, 4])
def test_cross_entropy_of_an_invalid_label_is_nan(label):
    assert np.isnan(jax.jit(cross_entropy)(ITEMS, np.array([0, 1, 2, label])))


def test_lists_and_uint8_give_the_result_of_float_arrays(predict_with_protonet):
    expected = predict_with_protonet(ITEMS, LABELS, ITEMS)
    assert expected.argmax(1).tolist() == LABELS.tolist()
    actual = predict_with_protonet(ITEMS.tolist(), LABELS.tolist(), list(ITEMS))
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    pixels = np.uint8(255 * ITEMS)
    np.testing.assert_allclose(predict_with_protonet(pixels, LABELS, pixels), expected, atol=1e-6)


@pytest.mark.parametrize("query", [[], ITEMS[:0]])
def test_empty_query_gives_empty_logits(predict_with_protonet, query):
    assert predict_with_protonet(ITEMS, LABELS, query).shape == (0, 3)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("support", ITEMS[:0]),
        ("support", ITEMS * np.nan),
        ("labels", LABELS[:3]),
        ("labels", ["a", "b", "c", "c"]),
        ("query", ITEMS[:, :3]),
        ("query", [[1.0], [1.0, 2.0]]),
        ("query", {"x": ITEMS}),
    ],
)
def test_invalid_argument_is_named(predict_with_protonet, name, value):
    arguments = {"support": ITEMS, "labels": LABELS, "query": ITEMS} | {name: value}
    with pytest.raises(UserError, match=f"`{name}`"):
        predict_with_protonet(**arguments)


def test_integer_regression_targets_are_not_class_indices():
    learner = maml(IDENTITY, 2, InnerLoop(0.5, steps=100, criterion=squared_error))
    targets = np.array([[7, -1], [0, 9], [3, 3], [-5, 2]])
    actual = create_predictor(learner)(ITEMS, targets, ITEMS)
    np.testing.assert_allclose(actual, targets, atol=1e-3)
