import dataclasses
import itertools
import shutil

import chex
import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.data.views import DrawingViews, PhotoViews
from iwml_jax.report.records import get_head
from iwml_jax.runs.pretraining import select_contrastive_views
from tests.support.runs import get_model, predict_test_items, run_tiny

CLASSIFICATION = {"classification_share": 0.75}


@dataclasses.dataclass(frozen=True, kw_only=True)
class FixedFractionWeighting(iwml.Weighting):
    fraction: float

    def estimate(self, inputs):
        result = inputs.reweight_classes(
            np.ones(len(inputs.train.dataset) + len(inputs.validation.dataset))
        )
        return dataclasses.replace(result, self_supervised_fraction=self.fraction)


def count_stage_steps(events):
    groups = itertools.groupby(events, lambda event: event.stage)
    return {stage: sum(len(event.losses) for event in group) for stage, group in groups}


def create_interrupt(step):
    def interrupt(event):
        if event.step > step:
            raise KeyboardInterrupt

    return interrupt


def run_on_textures(fraction, head=None, **options):
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (160, 4, 4, 3), np.uint8)
    source = (images, np.repeat(np.arange(20), 8))
    method = iwml.Method("fixed", weighting=FixedFractionWeighting(fraction=fraction))
    settings = {"backbone": "mlp", "image_size": 4, "head": head}
    return run_tiny(method, settings, source, images[:80], test=None, **options)


@pytest.mark.parametrize("method", ["iwml", "maml-pool"])
def test_classification_shares_the_budget_and_its_backbone_is_saved(method, tmp_path):
    events = []
    result = run_tiny(method, CLASSIFICATION, output_directory=tmp_path, callbacks=[events.append])
    expected = {"classification": 30, "learner": 10}
    if method == "iwml":
        expected = {"encoder": 2, "classification": 28, "learner": 10}
    assert count_stage_steps(events) == expected
    assert (result.record["steps"], events[-1].step) == (40, 40)
    assert result.record["training_images"] == run_tiny(method).record["training_images"]
    losses = result.history[:, 0]
    assert losses[25:30].mean() < 0.7 * losses[2]
    assert result.accuracy > 0.4  # Chance is 0.2.
    loaded = iwml.load_classifier(next(tmp_path.glob("*/model.npz")))
    np.testing.assert_allclose(predict_test_items(loaded), predict_test_items(result.classifier))


def test_episodes_continue_from_the_pretrained_backbone_at_the_end_of_the_schedule():
    def get_backbone(steps, share):
        settings = {"steps": steps, "classification_share": share}
        return get_model(run_tiny(settings=settings)).params["backbone"]

    # Both classify for 40 steps. The episodes take steps of at most 1.5% of the peak rate, 0.01.
    chex.assert_trees_all_close(get_backbone(41, 0.98), get_backbone(43, 0.94), atol=3e-4)


def test_interrupted_pretraining_resumes_exactly(tmp_path):
    options = {"settings": CLASSIFICATION, "output_directory": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        run_tiny(**options, callbacks=[create_interrupt(10)])
    events = []
    actual = run_tiny(**options, callbacks=[events.append])
    assert count_stage_steps(events) == {"classification": 20, "learner": 10}
    chex.assert_trees_all_equal(get_model(actual), get_model(run_tiny(settings=CLASSIFICATION)))


def test_self_supervision_selects_the_adapted_head_unless_one_is_given():
    events = []
    result = run_on_textures(0.5, callbacks=[events.append])
    assert count_stage_steps(events) == {"encoder": 2, "self-supervision": 19, "learner": 19}
    assert result.record["settings"]["head"] == "adapted"
    assert "whitening_axes" in result.load_model().state.head_state
    assert get_head(result.record) == "learner"  # Tables pair it with a default baseline.
    assert run_on_textures(0.5, head="learner").record["settings"]["head"] == "learner"
    assert run_on_textures(0.25).record["settings"]["head"] == "learner"


@pytest.mark.parametrize(
    ("stop_step", "expected"), [(20, {"self-supervision": 10, "learner": 10}), (None, {})]
)
def test_checkpoint_without_a_pretraining_stage_is_continued(stop_step, expected, tmp_path):
    """Format 1 stored all of a self-supervised run's later steps under `learner0`."""
    old, new = tmp_path / "old", tmp_path / "new"
    if stop_step:
        with pytest.raises(KeyboardInterrupt):
            run_on_textures(0.0, output_directory=old, callbacks=[create_interrupt(stop_step)])
    else:
        run_on_textures(0.0, output_directory=old)
    run_name = "fixed-1shot-seed0"
    shutil.copytree(old / run_name / "learner0", new / run_name / "learner0")
    (new / run_name / "run.json").write_text('{"format": 2}')
    events = []
    result = run_on_textures(0.5, output_directory=new, callbacks=[events.append])
    assert count_stage_steps(events) == {"encoder": 2} | expected
    assert result.record["steps"] == 40
    assert result.record["training_images"] == run_on_textures(0.5).record["training_images"]
    assert np.isfinite(result.history[:, 0]).all()


@pytest.mark.parametrize(
    ("backbone", "image_size", "view_size", "rotates"),
    [
        ("conv4", 84, 42, True),
        ("resnet12", 20, 16, True),
        ("conv4", 16, 16, False),
        ("mlp", 32, 32, False),
    ],
)
def test_photos_give_patches_only_if_the_backbone_takes_them(
    backbone, image_size, view_size, rotates, rng, glyph_classes
):
    config = iwml.RunConfig(backbone=backbone)
    photos = rng.integers(0, 256, (4, image_size, image_size, 3), np.uint8)
    views = select_contrastive_views(config, photos)
    assert isinstance(views, PhotoViews)
    assert (views.size, views.rotates) == ((view_size, view_size), rotates)
    assert select_contrastive_views(config, glyph_classes.inputs[::50]) == DrawingViews()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classification_size": 16}, "`classification_size` needs the `backbone` conv4"),
        ({"classification_share": 1}, "`classification_share` must be less than 1"),
    ],
)
def test_invalid_settings_are_refused(settings, message):
    with pytest.raises(iwml.UserError, match=message):
        run_tiny(settings=settings)


@pytest.mark.slow
@pytest.mark.parametrize("global_pooling", ["none", "average"])
def test_classification_on_small_crops_gives_a_model_of_full_images(global_pooling, rng, tmp_path):
    labels = np.repeat(np.arange(20), 8)
    colours = rng.integers(0, 200, (20, 1, 1, 3), np.uint8)
    images = colours[labels] + rng.integers(0, 56, (160, 32, 32, 3), np.uint8)
    settings = CLASSIFICATION | {"backbone": "conv4", "filters": 4, "classification_size": 16}
    settings["global_pooling"] = global_pooling
    data = {"source": (images, labels), "target": None, "test": None}
    result = run_tiny(settings=settings, output_directory=tmp_path, **data)
    loaded = iwml.load_classifier(next(tmp_path.glob("*/model.npz")))
    task = (images[:40:8], np.arange(5), images[1:40:8])
    np.testing.assert_allclose(loaded.probabilities(*task), result.classifier.probabilities(*task))
    assert result.history[25:30, 0].mean() < 0.95 * np.log(15)  # 15 training classes
    assert result.record["validation_accuracy"] > 0.4  # Chance is 0.2.
    with pytest.raises(iwml.UserError, match="from 16 to the `image_size`, 32, not 48"):
        run_tiny(settings=settings | {"classification_size": 48}, **data)
