import jax
import numpy as np
import pytest

from iwml_jax.data import views
from iwml_jax.data.class_dataset import ClassDataset
from iwml_jax.data.image_content import are_drawings, find_mirrorable_classes

KEY = jax.random.key(0)
IMAGE = np.arange(8 * 8 * 3, dtype=np.uint8).reshape(8, 8, 3)
COPIES = np.broadcast_to(IMAGE, (400, 8, 8, 3))


@pytest.fixture
def _disable_jitter(monkeypatch):
    monkeypatch.setattr(views, "_MAX_TONE_CHANGE", 0)
    monkeypatch.setattr(views, "_MAX_CHANNEL_CHANGE", 0)


def get_distinct(images):
    return {np.asarray(image).tobytes() for image in images}


@pytest.mark.usefixtures("_disable_jitter")
def test_patches_are_exact_rotated_copies_and_never_mirrored():
    patches = views.PhotoViews(size=(6, 6), side_range=(0.75, 0.75), rotates=True)
    actual = views.create_views(KEY, COPIES, np.zeros(400, bool), patches)
    expected = [
        np.rot90(IMAGE[row : row + 6, column : column + 6], turn_count)
        for row, column, turn_count in np.ndindex(3, 3, 4)
    ]
    assert get_distinct(actual) == get_distinct(expected)


@pytest.mark.usefixtures("_disable_jitter")
def test_only_permitted_images_are_mirrored():
    full_image_views = views.PhotoViews(size=(8, 8), side_range=(1, 1))
    actual = np.asarray(views.create_views(KEY, COPIES, np.arange(400) < 200, full_image_views))
    assert get_distinct(actual[:200]) == get_distinct([IMAGE, IMAGE[:, ::-1]])
    assert get_distinct(actual[200:]) == get_distinct([IMAGE])


def test_jitter_is_bounded_and_greyscale_has_its_probability():
    images = np.broadcast_to(np.uint8([150, 100, 50]), COPIES.shape)
    crops = views.PhotoViews(size=(8, 8), greyscale_probability=0.25)
    pixels = np.float32(views.create_views(KEY, images, np.zeros(400, bool), crops))[:, 0, 0]
    assert (np.ptp(pixels, axis=1) < 20).mean() == pytest.approx(0.25, abs=0.06)
    assert 75 < pixels.mean(1).min() < 85
    assert 115 < pixels.mean(1).max() < 126


def test_characters_are_drawings_and_are_not_mirrored(glyph_classes):
    assert are_drawings(glyph_classes.inputs[::50])
    assert not find_mirrorable_classes(glyph_classes).any()


def test_character_on_a_texture_is_not_mirrored_but_the_texture_is(rng):
    images = rng.integers(96, 160, (2, 32, 24, 24, 3), np.uint8)
    ink = np.resize(np.uint8([0, 255]), (32, 1, 1, 1))
    images[1, :, 4:20, 6:9] = ink  # an L, alternately dark and light
    images[1, :, 17:20, 6:18] = ink
    classes = ClassDataset.from_counts(images.reshape(64, 24, 24, 3), ["texture", "L"], [32, 32])
    assert not are_drawings(classes.inputs)
    assert find_mirrorable_classes(classes).tolist() == [True, False]
