"""The trainable map that is applied to frozen features, and the condition for using it."""

import math

import flax.linen as nn
import jax
import numpy as np

from iwml_jax.data.feature_scaling import normalize_rows, sample_rows

# Adam changes every entry of the kernel at the same rate, so its effect on a unit vector grows with
# the width. Scaling the residual by `_REFERENCE_WIDTH / width` lets one rate suit every width.
_REFERENCE_WIDTH = 384
# Wider inputs get a residual of rank `_BOTTLENECK_WIDTH`, whose cost is linear in the width.
_MAX_FULL_RANK_WIDTH = 2048
_BOTTLENECK_WIDTH = 256

_SOURCE_SAMPLE_SIZE = 1000
_TARGET_SAMPLE_SIZE = 500
_MAX_CLOSER_FRACTION = 0.05


class Adapter(nn.Module):
    """A residual linear map that starts as the identity, followed by normalisation.

    Attributes:
      logit_scale: minus the squared distance between two outputs equals `logit_scale` times
        their cosine similarity, up to a constant.
    """

    logit_scale: float = 25.0

    @nn.compact
    def __call__(self, features: jax.Array) -> jax.Array:
        """Maps `[..., d]` scaled features to `[..., d]` vectors of norm √(logit_scale / 2)."""
        width = features.shape[-1]
        hidden = features
        if width > _MAX_FULL_RANK_WIDTH:
            hidden = nn.Dense(_BOTTLENECK_WIDTH, use_bias=False, name="bottleneck")(features)
        layer = nn.Dense(width, use_bias=False, kernel_init=nn.initializers.zeros, name="residual")
        outputs = features + _REFERENCE_WIDTH / width * layer(hidden)
        return math.sqrt(self.logit_scale / 2) * normalize_rows(outputs)


def is_target_covered(
    source: np.ndarray, target: np.ndarray, source_probabilities: np.ndarray | None = None
) -> bool:
    """Returns whether a gain on held-out source classes can be expected on the target too.

    That is taken to hold if the nearest source item to a target item is, on average, nearer than
    all but `_MAX_CLOSER_FRACTION` of the other target items.

    Args:
      source: `[n, d]` outputs of `scale_features`, whose scaler was fitted to the target.
      target: `[m, d]` outputs of the same scaler, with m >= 1.
      source_probabilities: `[n]`, each row's importance-weighted sampling probability, which need
        not be normalised. The default is uniform.
    """
    if source_probabilities is None:
        source_probabilities = np.ones(len(source))
    if not source_probabilities.any():
        return False
    # The largest probabilities over exponential noise are a weighted sample without replacement.
    priorities = source_probabilities / np.random.default_rng(0).exponential(size=len(source))
    sample_size = min(_SOURCE_SAMPLE_SIZE, np.count_nonzero(source_probabilities))
    source_sample = source[np.argsort(-priorities)[:sample_size]]
    target_sample = sample_rows(target, _TARGET_SAMPLE_SIZE)
    nearest_source_similarities = (target_sample @ source_sample.T).max(1, keepdims=True)
    is_closer = target_sample @ target_sample.T > nearest_source_similarities
    np.fill_diagonal(is_closer, False)
    pair_count = len(target_sample) * (len(target_sample) - 1)
    return bool(is_closer.sum() < _MAX_CLOSER_FRACTION * pair_count)
