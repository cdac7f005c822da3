"""Describes how an image becomes a network input."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """How an image is decoded to `[image_size, image_size, channels]` uint8 pixels.

    Attributes:
      image_size: the output height and width.
      channels: 1 for greyscale or 3 for RGB.
      crop_fraction: None resizes the whole image to a square. Otherwise, the centre square with
        this fraction of the shorter side is resized.
      resample: the resampling filter.
    """

    image_size: int = 32
    channels: int = 3
    crop_fraction: float | None = None
    resample: Literal["lanczos", "bicubic", "bilinear"] = "lanczos"

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """The shape of one decoded image."""
        return (self.image_size, self.image_size, self.channels)
