"""ATU's up-sampling network, which generates the images of two tasks from those of one."""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp

from iwml_jax.models.batch_norm import BatchNorm
from iwml_jax.ops.convolution import Convolution

_LATENT_VALUES = (-0.5, 0.5)  # z, one for each generated task
_ATTENTION_SCALE = 20


def _extract_strided_patches(x: jax.Array) -> jax.Array:
    """Extracts 4×4 patches at stride 2, so that a dense layer computes a strided convolution."""
    height = x.shape[1] // 2 * 2
    width = x.shape[2] // 2 * 2
    x = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    x = jnp.concatenate([x[:, i : i + height : 2] for i in range(4)], axis=-1)
    return jnp.concatenate([x[:, :, i : i + width : 2] for i in range(4)], axis=-1)


class Upsampler(nn.Module):
    """Computes sigmoid(x + Σ_j softmax_j(20 × score) r_j), with a residual r_j per memory image.

    The paper's transposed convolutions have stride 1, and so equal convolutions with flipped
    kernels. The submodule names are keys of stored models.

    Attributes:
      filters: the number of filters in the first layer.
      decoder: the layer between the decoder's convolutions.
    """

    filters: int = 32
    decoder: Literal["batch-norm", "relu"] = "batch-norm"

    @nn.compact
    def __call__(
        self, images: jax.Array, class_mean_matrix: jax.Array, memory: jax.Array
    ) -> jax.Array:
        """Generates `[2, n, h, w, c]` images.

        Args:
          images: `[n, h, w, c]`, the items of a task.
          class_mean_matrix: `[ways, n]`, from `create_class_mean_matrix`.
          memory: `[j, h, w, c]`, images of other classes.
        """
        encoded = jnp.concatenate([images[None], memory[:, None] - images])
        for index, filters in enumerate((self.filters, 2 * self.filters)):
            encoded = Convolution(filters, name=f"Convolution_{index}")(encoded)
            encoded = nn.relu(BatchNorm(name=f"BatchNorm_{index}")(encoded))
        residuals = self._decode_residuals(images, encoded)
        attention = self._compute_attention(class_mean_matrix, encoded)
        return nn.sigmoid(images + (attention[..., None, None, None] * residuals).sum(1))

    @nn.nowrap
    def _decode_residuals(self, images: jax.Array, encoded: jax.Array) -> jax.Array:
        """Maps the `[1 + j, n, h, w, d]` encodings e(x), e(m − x) to `[2, j, n, h, w, c]`."""
        latents = jnp.array(_LATENT_VALUES).reshape(2, 1, 1, 1, 1, 1)
        latents = latents * jnp.ones_like(images[:1, ..., :1])
        # The sum equals one convolution of [e(x), e(m − x), z], without broadcasting its inputs.
        image_term, memory_term, latent_term = (
            Convolution(2 * self.filters, name=f"Convolution_{index}")(channels)
            for index, channels in enumerate((encoded[:1], encoded[1:], latents), start=2)
        )
        hidden = image_term + memory_term + latent_term
        for index, filters in enumerate((self.filters, images.shape[-1])):
            if self.decoder == "relu":
                hidden = nn.relu(hidden)
            else:
                hidden = BatchNorm(name=f"BatchNorm_{2 + index}")(hidden)
            hidden = Convolution(filters, name=f"Convolution_{5 + index}")(hidden)
        return hidden

    @nn.nowrap
    def _compute_attention(self, class_mean_matrix: jax.Array, encoded: jax.Array) -> jax.Array:
        """Returns `[j, n]`, the weight of each memory image for the class of each item."""
        means = jnp.einsum("kn,jn...->jk...", class_mean_matrix, encoded)
        hidden = jnp.concatenate(jnp.broadcast_arrays(means[:1], means[1:]), axis=-1)
        memory_count, class_count = hidden.shape[:2]
        hidden = hidden.reshape(-1, *hidden.shape[2:])
        widths = (2 * self.filters, self.filters, max(1, self.filters // 2))
        for index, width in enumerate(widths):
            dense = nn.Dense(width, name=f"Dense_{index}")
            hidden = nn.relu(dense(_extract_strided_patches(hidden)))
        hidden = hidden.reshape(memory_count, class_count, -1)
        hidden = nn.relu(nn.Dense(2 * self.filters, name="Dense_4")(hidden))
        scores = nn.Dense(1, name="Dense_3")(hidden)[..., 0]
        return nn.softmax(_ATTENTION_SCALE * scores, axis=0)[:, class_mean_matrix.argmax(0)]
