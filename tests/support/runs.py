"""One small data set and configuration, so that tests of whole runs share compiled code."""

import numpy as np

import iwml_jax as iwml

SETTINGS = {
    "widths": (16,),
    "steps": 40,
    "learning_rate": 1e-2,
    "inner_learning_rate": 0.5,
    "pool_classes": 10,
    "pool_tasks": 6,
    "references": 8,
    "validation_tasks": 20,
    "validate_every": 10,
    "test_tasks": 50,
    "compare": False,
}
CONFIG = iwml.RunConfig(**SETTINGS)
FLAGS = (
    "--widths 16 --steps 40 --learning-rate 1e-2 --inner-learning-rate 0.5 --pool-classes 10 "
    "--pool-tasks 6 --references 8 --validation-tasks 20 --validate-every 10 --test-tasks 50 "
    "--no-compare"
)
RELEVANT_CLASSES = [f"class{index:02}" for index in range(12)]


def sample_classes(seed, class_count, offsets=0.0):
    """Returns `(inputs, labels)` of Gaussian classes with 8 items and 6 features each."""
    rng = np.random.default_rng(seed)
    centres = 2 * rng.normal(size=(class_count, 1, 6)) + np.reshape(offsets, (-1, 1, 1))
    inputs = np.float32(centres + 0.7 * rng.normal(size=(class_count, 8, 6)))
    return inputs.reshape(-1, 6), np.repeat([f"class{i:02}" for i in range(class_count)], 8)


# The first 12 of the 40 source classes are in the target's region.
SOURCE = sample_classes(0, 40, np.where(np.arange(40) < 12, 6, 0))
TARGET = sample_classes(1, 20, 6)[0]
TEST = sample_classes(2, 8, 6)


def run_tiny(method="protonet", settings=None, source=SOURCE, target=TARGET, test=TEST, **options):
    return iwml.run(source, target, test, method, CONFIG.replace(**settings or {}), **options)


def get_model(result):
    return result.load_model().state.model


def predict_test_items(classifier):
    """Returns the probabilities of the items of five test classes, from one example of each."""
    inputs, labels = TEST
    return classifier.probabilities(inputs[:40:8], labels[:40:8], inputs[:40])


def write_feature_files(directory):
    """Writes the data set as `.npz` files, and returns the flags that name them."""
    np.savez(directory / "source.npz", features=SOURCE[0], labels=SOURCE[1])
    np.savez(directory / "target.npz", features=TARGET)
    np.savez(directory / "test.npz", features=TEST[0], labels=TEST[1])
    return " ".join(f"--{name} {directory / name}.npz" for name in ("source", "target", "test"))
