import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_wine
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import iwml_jax as iwml
from tests.classifier.conftest import sample_features


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_the_estimator_checks():
    results = check_estimator(iwml.FewShotClassifier(), on_fail=None)
    assert not {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"}


def test_cross_validates_in_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), iwml.FewShotClassifier())
    assert cross_val_score(pipeline, *load_wine(return_X_y=True), cv=3).mean() > 0.93


def test_unlabelled_rows_are_the_target_and_are_not_scored(classifier, target, rng):
    support, labels = sample_features(rng, 3)
    query, _ = sample_features(rng, 3)
    inputs = np.concatenate([support, target])
    all_labels = np.concatenate([labels, np.full(len(target), -1)])
    expected = classifier.fit(support, labels).predict_proba(query)
    for estimator in (iwml.FewShotClassifier(), clone(iwml.FewShotClassifier(classifier))):
        estimator.fit(inputs, all_labels)
        assert estimator.classes_.tolist() == [0, 1, 2, 3, 4]
        np.testing.assert_allclose(estimator.predict_proba(query), expected, atol=1e-5)
        assert estimator.score(inputs, all_labels) == estimator.score(support, labels)
