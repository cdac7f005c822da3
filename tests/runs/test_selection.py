import hashlib

import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.errors import UserError
from iwml_jax.models.pretrained import checkpoint
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs import selection
from iwml_jax.runs.api import create_user_grid
from iwml_jax.runs.backbones import BACKBONES, DEFAULT_PRETRAINED, PretrainedBackbone
from iwml_jax.runs.candidates import ProblemCache, list_candidates
from iwml_jax.runs.model_file import read_model_file
from iwml_jax.runs.pipeline import RunEnvironment
from iwml_jax.runs.user_data import UserData
from tests.support import tiny_vit
from tests.support.tiny_vit import SETTINGS, SOURCE, TARGET, TEST, TINY_VIT, UNCOVERED_TARGET


@pytest.fixture
def tiny_default_backbone(_restore_registries):
    BACKBONES.register(DEFAULT_PRETRAINED, PretrainedBackbone(name=str(TINY_VIT)))


def create_spec(source=SOURCE, target=TARGET, method="protonet", **settings):
    data = UserData(source=source, target=target, test=TEST)
    config = iwml.RunConfig(**settings)
    return create_user_grid(data, [method], config, [1], [0]).specs[0]


def select_pipeline(spec):
    cache = ProblemCache(create_mesh())
    environment = RunEnvironment(mesh=cache.mesh)
    return selection.select_pipeline(spec, list_candidates(spec), cache, environment)


def list_backbone_names(spec):
    return [candidate.backbone.name for candidate in list_candidates(spec)]


def classify_pipeline(pipeline):
    if pipeline.environment.label == "pilot":
        return "pilot"
    if pipeline.config.backbone.name == "conv4":
        return "conv4"
    return "adapter" if pipeline.is_trained else "frozen"


@pytest.mark.usefixtures("tiny_default_backbone")
@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ({"frozen": 0.80, "adapter": 0.84, "pilot": 0.40}, "adapter"),
        ({"frozen": 0.80, "adapter": 0.797, "pilot": 0.40}, "adapter"),
        ({"frozen": 0.80, "adapter": 0.79, "pilot": 0.40}, "frozen"),
        ({"frozen": 0.96, "pilot": 0.40}, "frozen"),
        ({"frozen": 0.80, "adapter": 0.84, "pilot": 0.70, "conv4": 0.90}, "conv4"),
        ({"frozen": 0.80, "adapter": 0.84, "pilot": 0.70, "conv4": 0.82}, "adapter"),
        ({"frozen": 0.96, "pilot": 0.90, "conv4": 0.99}, "conv4"),
    ],
)
def test_covered_target_trains_only_candidates_that_can_win(monkeypatch, scores, expected):
    scored = []

    def score_on_validation(pipeline, _):
        scored.append(classify_pipeline(pipeline))
        return scores[scored[-1]]

    monkeypatch.setattr(selection, "_score_on_validation", score_on_validation)
    assert classify_pipeline(select_pipeline(create_spec()).pipeline) == expected
    assert scored == list(scores)


@pytest.mark.usefixtures("tiny_default_backbone")
@pytest.mark.parametrize(
    ("source", "target", "expected_cause"),
    [
        (SOURCE, UNCOVERED_TARGET, "no source items are near the target's"),
        (
            [tiny_vit.sample_images(3, 10, **tiny_vit.RED_STYLE), tiny_vit.sample_images(1, 9)],
            TARGET,
            "the domains that cover the target are too small for validation classes",
        ),
        (SOURCE, None, "there is no target"),
        (None, TARGET, "there is no source"),
    ],
)
def test_frozen_features_are_selected_without_validation(source, target, expected_cause):
    selected = select_pipeline(create_spec(source, target))
    assert selected.reason == f"Chose frozen dinov2-small: {expected_cause}."
    assert not selected.pipeline.is_trained


@pytest.mark.usefixtures("tiny_default_backbone")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, ["dinov2-small", "conv4"]),
        ({"image_size": 64}, ["dinov2-small", "conv4"]),
        ({"filters": 8}, ["conv4"]),
        ({"global_pooling": "average"}, ["conv4"]),
        ({"image_size": 28}, ["conv4"]),
        ({"method": "maml"}, ["conv4"]),
        ({"method": "iwml-paper"}, ["conv4"]),
        ({"backbone": "dinov2-small"}, ["dinov2-small"]),
        ({"source": None}, ["dinov2-small"]),
    ],
)
def test_explicit_settings_determine_candidates(arguments, expected):
    assert list_backbone_names(create_spec(**arguments)) == expected


def test_unavailable_weights_fall_back_to_conv4_only_if_selected_automatically(monkeypatch, caplog):
    def fetch_hub_file(*_):
        raise checkpoint.WeightsUnavailableError("Connect to the network once.")

    monkeypatch.setattr(checkpoint, "fetch_hub_file", fetch_hub_file)
    assert list_backbone_names(create_spec()) == ["conv4"]
    assert "Connect to the network once." in caplog.text
    for arguments in ({"backbone": "dinov2-small"}, {"source": None}, {"finetune_blocks": 1}):
        with pytest.raises(checkpoint.WeightsUnavailableError):
            list_candidates(create_spec(**arguments))


def test_small_domain_does_not_limit_adapter_tasks():
    sources = [SOURCE, tiny_vit.sample_images(3, 5)]
    spec = create_spec(sources, backbone=TINY_VIT, adapter="always")
    pipeline = select_pipeline(spec).pipeline
    shape = pipeline._trainer.get_batch_shape(pipeline._compiled.learner, pipeline.problem.train)
    assert shape.ways == 32


@pytest.mark.slow
def test_saved_model_names_its_weights_and_refuses_others(tmp_path):
    checkpoint_directory = tiny_vit.copy_checkpoint(tmp_path)
    config = iwml.RunConfig(**SETTINGS, backbone=checkpoint_directory)
    result = iwml.run(SOURCE, TARGET, TEST, config=config)
    assert "by 1-shot validation accuracy: frozen" in result.record["selection"]
    assert ", an adapter on frozen" in result.record["selection"]

    path = tmp_path / "model.npz"
    result.classifier.save(path)
    description, _ = read_model_file(path)
    weights = (checkpoint_directory / "model.safetensors").read_bytes()
    assert description["settings"]["backbone"] == str(checkpoint_directory)
    assert description["weights_hash"] == hashlib.sha256(weights).hexdigest()
    np.testing.assert_array_equal(
        tiny_vit.predict_test_images(iwml.load_classifier(path)),
        tiny_vit.predict_test_images(result.classifier),
    )
    tiny_vit.modify_weights(checkpoint_directory)
    with pytest.raises(UserError, match=description["weights_hash"]):
        iwml.load_classifier(path)
