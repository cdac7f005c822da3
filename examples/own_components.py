"""Registers a weighting and a backbone, and compares them with iwml over two seeds."""

import dataclasses

import flax.linen as nn
import numpy as np

import iwml_jax as iwml


class DropoutEncoder(nn.Module):
    hidden_size: int = 32  # Each field becomes a setting.

    @nn.compact
    def __call__(self, x):
        x = nn.Dropout(0.1)(nn.relu(nn.Dense(self.hidden_size)(x)))
        return nn.Dense(8)(x)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NearestClasses(iwml.Weighting):
    """Trains on the source classes whose mean embeddings are nearest to the target's."""

    kept_fraction: float = iwml.option(0.25, "Fraction of classes to keep.", above=0, maximum=1)

    def estimate(self, inputs):
        classes = inputs.embed_classes()
        class_means = classes.features.mean(1, where=classes.mask[..., None])
        distances = np.linalg.norm(class_means - inputs.embed_target().mean(0), axis=1)
        return inputs.reweight_classes(distances <= np.quantile(distances, self.kept_fraction))


iwml.register_backbone("dropout-encoder", DropoutEncoder())
iwml.register_weighting("nearest", NearestClasses())


def sample_classes(rng, class_count, is_target):
    """Classes differ in columns 0-2 in the target's domain, and in columns 3-5 in the other."""
    is_signal = (np.arange(6) < 3) == is_target
    centres = 2 * is_signal * rng.normal(size=(class_count, 1, 6)) + 6 * is_target
    points = centres + np.where(is_signal, 0.5, 2) * rng.normal(size=(class_count, 8, 6))
    return points.reshape(-1, 6)


rng = np.random.default_rng(0)
source_inputs = np.concatenate([sample_classes(rng, 90, False), sample_classes(rng, 30, True)])
source = (source_inputs, np.arange(120).repeat(8))
target = sample_classes(rng, 20, True)
test = (sample_classes(rng, 20, True), np.arange(20).repeat(8))

config = iwml.RunConfig(backbone="dropout-encoder", hidden_size=16, steps=100, compare=False)
methods = ["protonet", "iwml", "nearest"]
results = iwml.run_grid(source, target, test, methods, config, seeds=[0, 1])
for method in methods:
    accuracies = [result.accuracy for result in results if result.record["method"] == method]
    print(method, *np.round(accuracies, 3))
