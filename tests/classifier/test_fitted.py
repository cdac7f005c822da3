import dataclasses
import pickle

import jax
import numpy as np
import pytest
from PIL import Image

import iwml_jax as iwml
from iwml_jax.evaluation.calibration import compute_probabilities, compute_reliability
from iwml_jax.evaluation.staging import stage_function
from iwml_jax.runs.support_evaluation import evaluate_support
from tests.classifier.conftest import (
    FEATURE_COUNT,
    RELEASED_MODELS,
    VIT,
    record_compilations,
    sample_features,
)


def assert_exported_equal(fitted, inputs):
    exported = jax.export.deserialize(fitted.export().serialize())
    actual = exported.call(inputs)
    np.testing.assert_allclose(actual["probabilities"], fitted.predict_proba(inputs), atol=1e-4)
    np.testing.assert_allclose(actual["novelty"], fitted.score_novelty(inputs), atol=1e-4)


def assert_no_new_compilation(fitted, inputs):
    fitted.predict(inputs[:1])
    with record_compilations() as compilations:
        for count in (2, 5, 17, 40):
            fitted.classify(np.resize(inputs, (count, *inputs.shape[1:])))
    assert not compilations


@pytest.mark.parametrize(
    "name",
    [
        "mlp-protonet",
        "mlp-cnp",
        "mlp-meta-sgd",
        "mlp-maml-uncertainty",
        pytest.param("conv4-protonet", marks=pytest.mark.slow),
        pytest.param("conv4-atu", marks=pytest.mark.slow),
    ],
)
def test_each_learner_gives_its_released_probabilities_at_one_temperature(name, tmp_path):
    with np.load(RELEASED_MODELS / f"{name}-predictions.npz") as arrays:
        released = dict(arrays)
    classifier = iwml.load_classifier(RELEASED_MODELS / f"{name}.npz")
    with record_compilations() as compilations:
        fitted = classifier.fit(released["support"], released["labels"])
    assert compilations
    query = released["query"]
    scale = float(fitted.state.logit_scale)
    expected = compute_probabilities(np.log(released["probabilities"]), scale)
    np.testing.assert_allclose(fitted.predict_proba(query), expected, atol=2e-3)
    assert_no_new_compilation(fitted, query)
    fitted.save(tmp_path / "fitted.npz")
    loaded = iwml.load_classifier(tmp_path / "fitted.npz")
    np.testing.assert_array_equal(loaded.predict_proba(query), fitted.predict_proba(query))
    if name in ("mlp-meta-sgd", "conv4-protonet", "conv4-atu"):
        assert_exported_equal(fitted, query)


def test_transductive_model_classifies_each_query_alone():
    with np.load(RELEASED_MODELS / "mlp-meta-sgd-predictions.npz") as arrays:
        support, labels, query = (arrays[key] for key in ("support", "labels", "query"))
    trained = iwml.load_classifier(RELEASED_MODELS / "mlp-meta-sgd.npz").trained
    probabilities = []
    for is_transductive in (False, True):
        config = trained.config.replace(transductive=is_transductive)
        classifier = iwml.Classifier(dataclasses.replace(trained, config=config))
        probabilities.append(classifier.fit(support, labels).predict_proba(query))
    np.testing.assert_array_equal(*probabilities)


def test_staging_leaves_no_support_work_in_the_query_stage():
    def predict(support, query):
        return jax.numpy.sin(support).sum() * query

    support = np.arange(3.0, dtype=np.float32)
    staged = stage_function(predict, support, np.float32(0))
    residuals = staged.prepare(support)
    np.testing.assert_allclose(staged.apply(residuals, support), predict(support, support))
    assert "sin" not in str(jax.make_jaxpr(staged.apply)(residuals, support))


def test_results_depend_on_neither_order_nor_other_queries(classifier, rng):
    support, labels = sample_features(rng, 4)
    query, _ = sample_features(rng, 7)
    fitted = classifier.fit(support, labels)
    expected = fitted.predict_proba(query)
    np.testing.assert_allclose(fitted.predict_proba(query[::-1])[::-1], expected, atol=1e-6)
    np.testing.assert_allclose(fitted.predict_proba(query[3:4]), expected[3:4], atol=1e-5)
    reversed_fit = classifier.fit(support[::-1], labels[::-1])
    np.testing.assert_allclose(reversed_fit.predict_proba(query), expected, atol=1e-4)
    assert_no_new_compilation(fitted, query)
    assert_exported_equal(fitted, query)
    with record_compilations() as compilations:
        classifier.fit(*sample_features(rng, 9)).predict(query)
    assert not compilations


def test_labels_keep_their_type_and_order(classifier, rng):
    support, labels = sample_features(rng, 3, noise=0.5)
    fitted = pickle.loads(pickle.dumps(classifier.fit((support, 8 + labels))))
    assert fitted.classes_.tolist() == [8, 9, 10, 11, 12]
    assert fitted.predict(support).tolist() == (8 + labels).tolist()


@pytest.mark.parametrize("noise", [2.0, 5.0])
def test_probabilities_are_calibrated_on_easy_and_hard_classes(classifier, rng, noise):
    query, labels = sample_features(rng, 200, noise)
    fits = [classifier.fit(*sample_features(rng, 20, noise)) for _ in range(10)]
    probabilities = np.concatenate([fitted.predict_proba(query) for fitted in fits])
    is_correct = probabilities.argmax(1) == np.tile(labels, len(fits))
    assert compute_reliability(probabilities.max(1), is_correct).calibration_error < 0.04


@pytest.mark.parametrize("shots", [1, 8])
def test_rejection_keeps_its_rate_and_rejects_other_data(classifier, target, rng, shots):
    rates = []
    for _ in range(20):
        fitted = classifier.fit(*sample_features(rng, shots, noise=2.0), target=target)
        predictions = fitted.predict(sample_features(rng, 20)[0], false_rejection_rate=0.1)
        rates.append(np.mean([label is None for label in predictions]))
    assert 0.04 < np.mean(rates) < 0.13
    unrelated = np.tile(-fitted.state.centroid_means.mean(0), (3, 1))
    assert fitted.predict(unrelated, false_rejection_rate=0.1).tolist() == [None] * 3


@pytest.mark.parametrize("shots", [2, 5])
def test_cross_validated_interval_covers_the_query_accuracy(classifier, rng, shots):
    query, labels = sample_features(rng, 100, noise=2.5)
    covered_count = 0
    for _ in range(40):
        support = sample_features(rng, shots, noise=2.5)
        items = classifier.trained.load_items(support, "support", labelled=True)
        _, low, high = evaluate_support(classifier.trained, items, None).accuracy
        covered_count += low <= np.mean(classifier.fit(support).predict(query) == labels) <= high
    assert covered_count >= 36


def test_invalid_arguments_raise(classifier, rng):
    support, labels = sample_features(rng, 1)
    fitted = classifier.fit(support, labels)
    for empty in ([], np.empty((0, FEATURE_COUNT))):
        with pytest.raises(iwml.UserError, match="`inputs` is empty"):
            fitted.predict(empty)
    with pytest.raises(iwml.UserError, match="needs 19 reference items, and there are 0"):
        fitted.predict(support, false_rejection_rate=0.05)
    with pytest.raises(iwml.UserError, match="has no labels"):
        classifier.fit(support)
    with pytest.raises(iwml.UserError, match="only one class"):
        classifier.fit(support, 0 * labels)
    with pytest.raises(iwml.UserError, match="5 inputs"):
        classifier.fit(support, labels[1:])


def test_pretrained_backbone_takes_directories_paths_and_pil_images(tmp_path, rng):
    paths = []
    for name, colour in {"blue": (0, 0, 200), "red": (200, 0, 0)}.items():
        (tmp_path / name).mkdir()
        for index in range(5):
            paths.append(tmp_path / name / f"{index}.png")
            Image.fromarray(np.uint8(colour + rng.integers(0, 50, (16, 16, 3)))).save(paths[-1])
    fitted = iwml.run(None, paths, config=iwml.RunConfig(backbone=VIT)).classifier.fit(tmp_path)
    pixels = np.stack([np.asarray(Image.open(path)) for path in paths])
    expected = ["blue"] * 5 + ["red"] * 5
    for inputs in (tmp_path, paths, pixels, list(map(Image.fromarray, pixels))):
        assert fitted.predict(inputs).tolist() == expected
    assert_no_new_compilation(fitted, pixels)
    assert_exported_equal(fitted, pixels)
    estimator = iwml.FewShotClassifier(backbone=VIT).fit(paths, expected)
    assert estimator.predict(paths[4:6]).tolist() == ["blue", "red"]
