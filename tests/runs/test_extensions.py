"""A user's own components, inputs and optimisers in a whole run."""

import dataclasses
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import iwml_jax as iwml
from iwml_jax import cli
from iwml_jax.learners.adaptation import Adapter
from tests.support.runs import (
    CONFIG,
    FLAGS,
    SOURCE,
    TARGET,
    TEST,
    predict_test_items,
    run_tiny,
    write_feature_files,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FirstClasses(iwml.Weighting):
    class_limit: int = iwml.option(10, "Classes that get a weight.", minimum=1)

    def estimate(self, inputs):
        class_count = len(inputs.train.dataset) + len(inputs.validation.dataset)
        return inputs.reweight_classes(np.arange(class_count) < self.class_limit)


@dataclasses.dataclass(frozen=True)
class ConstantHead:
    """Predicts the class `constant_label`, with a logit of the number of unlabelled items."""

    constant_label: int = 0

    def prepare(self, unlabelled):
        return {"count": np.float32(len(unlabelled))}

    def transform(self, state, features):
        return features

    def fit(self, state, support, labels, class_count):
        return state["count"] * jax.nn.one_hot(self.constant_label, class_count)

    def predict(self, params, queries):
        return jnp.broadcast_to(params, (len(queries), len(params)))


class LinenEncoder(nn.Module):
    hidden_size: int = 16

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.hidden_size)(x)


class DictEncoder(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        assert inputs["token"].dtype == jnp.int32
        return nn.Dense(6)(inputs["nested"]["point"]) + nn.Embed(2, 6)(inputs["token"])


def test_weighting_options_work_as_flags_settings_and_identity(tmp_path):
    iwml.register_weighting("first", FirstClasses())
    command = f"train {write_feature_files(tmp_path)} {FLAGS} --methods first".split()
    cli.main([*command, "--class-limit", "7", "--workdir", str(tmp_path / "out")])
    (record,) = json.loads((tmp_path / "out/results.json").read_text())["runs"]
    assert record["settings"]["class_limit"] == 7
    assert record["ess"] == pytest.approx(7 / 35)
    with pytest.raises(SystemExit, match="--class-limit was 7, and is now 10"):
        cli.main([*command, "--workdir", str(tmp_path / "out")])


def test_unregistered_weighting_works_in_a_sweep():
    method = iwml.Method("first", weighting=FirstClasses())
    results = iwml.run_grid(SOURCE, TARGET, TEST, [method], CONFIG, sweep=("class_limit", [7, 14]))
    assert [result.record["ess"] for result in results] == pytest.approx([0.2, 0.4])


def test_invalid_weights_are_refused():
    class NegativeWeights(iwml.Weighting):
        def estimate(self, inputs):
            return inputs.reweight_classes(np.full(40, -1))

    with pytest.raises(iwml.UserError, match="`weights` must be finite and non-negative"):
        run_tiny(iwml.Method("negative", weighting=NegativeWeights()))


def test_registered_head_keeps_its_options_and_state_in_a_saved_model(tmp_path):
    iwml.register_head("constant", ConstantHead())
    settings = {"head": "constant", "constant_label": 3}
    assert run_tiny(settings=settings, output_directory=tmp_path).accuracy == pytest.approx(0.2)
    classifier = iwml.load_classifier(tmp_path)
    assert classifier.trained.state.head_state == {"count": len(TARGET)}
    assert set(predict_test_items(classifier).argmax(1)) == {3}


def test_registered_datasets_replace_paths():
    for name, data in {"my-source": SOURCE, "my-target": TARGET, "my-test": TEST}.items():
        iwml.register_dataset(name, lambda data=data: data)
    actual = run_tiny(source="my-source", target="my-target", test="my-test")
    np.testing.assert_array_equal(actual.scores, run_tiny().scores)


@pytest.mark.slow
def test_documented_learner_trains_with_weights(tmp_path):
    def create_sign_maml(context):
        def compute_update(_, grads):
            return jax.tree.map(lambda g: context.inner.step_size * jnp.sign(g), grads)

        return Adapter(context.network, context.outputs, context.inner, compute_update).learner()

    iwml.register_learner("sign-maml", create_sign_maml, baseline="maml")
    result = run_tiny("iwml-sign-maml", {"inner_learning_rate": 0.02}, output_directory=tmp_path)
    assert (result.record["baseline"], result.record["learner"]) == ("maml", "sign-maml")
    assert result.accuracy > 0.4
    actual = predict_test_items(iwml.load_classifier(tmp_path))
    np.testing.assert_allclose(actual, predict_test_items(result.classifier), atol=1e-6)


def test_unregistered_module_and_optimizer_are_saved_and_identified(tmp_path):
    def create_optimizer(learning_rate):
        return optax.masked(optax.sgd(learning_rate), {"backbone": True})

    settings = {"backbone": LinenEncoder(), "hidden_size": 12, "optimizer": create_optimizer(0.01)}
    result = run_tiny(settings=settings, output_directory=tmp_path)
    assert result.classifier.export_module()["params"]["Dense_0"]["kernel"].shape == (6, 12)
    with pytest.raises(iwml.UserError, match=r"no backbone 'LinenEncoder'.*register_backbone"):
        iwml.load_classifier(tmp_path)
    expected = predict_test_items(result.classifier)
    for classifier in (
        iwml.load_classifier(tmp_path, backbone=LinenEncoder()),
        run_tiny(settings=settings, output_directory=tmp_path).classifier,
    ):
        np.testing.assert_allclose(predict_test_items(classifier), expected, atol=1e-6)
    with pytest.raises(iwml.UserError, match="optimizer_digest"):
        run_tiny(
            settings=settings | {"optimizer": create_optimizer(0.02)}, output_directory=tmp_path
        )


@pytest.mark.slow
def test_nnx_module_is_handed_back_trained_with_its_frozen_statistics(tmp_path):
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(nnx.Linear(6, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs))
    module.layers[1].var[...] = jnp.full(16, 4.0)
    initial_kernel = np.array(module.layers[0].kernel[...])
    settings = {"backbone": iwml.nnx_network(module, freeze_statistics=True)}
    trained = run_tiny("iwml", settings, output_directory=tmp_path).classifier.export_module()
    np.testing.assert_array_equal(module.layers[0].kernel[...], initial_kernel)
    np.testing.assert_array_equal(trained.layers[1].var[...], 4)
    assert np.abs(trained.layers[0].kernel[...] - initial_kernel).max() > 0.01
    module.layers[0].kernel[...] *= 2
    with pytest.raises(iwml.UserError, match="module_digest"):
        run_tiny("iwml", {"backbone": iwml.nnx_network(module)}, output_directory=tmp_path)


@pytest.mark.slow
def test_dict_inputs_train_predict_and_load(tmp_path):
    def create_dict(points):
        return {"nested": {"point": points}, "token": np.arange(len(points)) % 2}

    iwml.register_backbone("dict-encoder", DictEncoder())
    source, test = ((create_dict(inputs), labels) for inputs, labels in (SOURCE, TEST))
    settings = {"backbone": "dict-encoder"}
    result = run_tiny("protonet", settings, source, None, test, output_directory=tmp_path)
    assert result.accuracy > 0.8
    classifier = iwml.load_classifier(tmp_path)
    probabilities = classifier.probabilities(*test, test[0])
    assert np.mean(probabilities.argmax(1) == np.arange(64) // 8) > 0.9
    with pytest.raises(iwml.UserError, match=r"`query` must be a dict .* token: int32"):
        classifier.probabilities(*test, TEST[0])


def test_option_that_shadows_a_setting_is_refused():
    class Shadowing(nn.Module):
        steps: int = 3

    with pytest.raises(iwml.UserError, match="'steps' of Shadowing"):
        run_tiny(settings={"backbone": Shadowing()})
