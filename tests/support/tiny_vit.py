"""A tiny pretrained transformer, and 16-pixel images for whole runs with it."""

import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

TINY_VIT = Path(__file__).parents[1] / "pretrained" / "fixtures" / "vit"
SETTINGS = {
    "steps": 10,
    "pool_classes": 8,
    "validation_tasks": 20,
    "test_tasks": 50,
    "compare": False,
}


def sample_images(seed, class_count, colour=128.0, contrast=25.0, noise=40.0):
    """Returns `(images, labels)`: 8 noisy copies of a random 2 × 2 pattern for each class."""
    rng = np.random.default_rng(seed)
    patterns = rng.normal(size=(class_count, 1, 2, 2, 3)).repeat(8, 2).repeat(8, 3)
    pixels = colour + contrast * patterns + noise * rng.normal(size=(class_count, 8, 16, 16, 3))
    images = pixels.clip(0, 255).astype(np.uint8).reshape(-1, 16, 16, 3)
    return images, np.repeat([f"class{index:02}" for index in range(class_count)], 8)


SOURCE = sample_images(0, 40)
TARGET = sample_images(1, 10)[0]
RED_STYLE = {"colour": np.array([250.0, 10.0, 10.0]), "contrast": 4, "noise": 4}
UNCOVERED_TARGET = sample_images(1, 10, **RED_STYLE)[0]
TEST = sample_images(2, 5)


def predict_test_images(classifier):
    images, labels = TEST
    return classifier.probabilities(images[::8], labels[::8], images)


def copy_checkpoint(directory):
    return shutil.copytree(TINY_VIT, directory / "vit")


def modify_weights(checkpoint_directory):
    path = checkpoint_directory / "model.safetensors"
    tensors = safetensors.numpy.load(path.read_bytes())
    safetensors.numpy.save_file({name: 2 * tensor for name, tensor in tensors.items()}, path)
