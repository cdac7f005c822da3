import jax
import numpy as np
import pytest

import iwml_jax as iwml
from iwml_jax.data.feature_scaling import normalize_rows
from iwml_jax.errors import UserError
from iwml_jax.models.pretrained.finetuning import OUTPUT_NORM
from iwml_jax.models.pretrained.loading import load_pretrained
from tests.runs.test_selection import create_spec, select_pipeline
from tests.support import tiny_vit
from tests.support.tiny_vit import SETTINGS, SOURCE, TARGET, TEST, TINY_VIT, UNCOVERED_TARGET


@pytest.mark.parametrize("target", [UNCOVERED_TARGET, None], ids=["all_parts", "class_token"])
def test_initial_network_computes_frozen_scaled_features(target):
    selected = select_pipeline(create_spec(target=target, backbone=TINY_VIT, finetune_blocks=1))
    images = selected.pipeline.problem.test.dataset.inputs
    params = selected.pipeline.untrained_model.state.model.params["backbone"]
    actual, _ = jax.jit(selected.pipeline.network.apply)(params, None, images)

    frozen = normalize_rows(selected.first.problem.test.dataset.inputs)
    assert frozen.shape[1] == (8 if target is None else 24)
    expected = OUTPUT_NORM * np.pad(frozen, ((0, 0), (0, 24 - frozen.shape[1])))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("source", "block_count", "message"),
    [(None, 1, "needs a `source`"), (SOURCE, 3, "`finetune_blocks` is 3, but .* has 2 blocks")],
)
def test_invalid_finetuning_is_refused(source, block_count, message):
    config = iwml.RunConfig(backbone=TINY_VIT, finetune_blocks=block_count)
    with pytest.raises(UserError, match=message):
        iwml.run(source, TARGET, config=config)


@pytest.mark.slow
def test_uncovered_target_adds_self_supervision():
    spec = create_spec(target=UNCOVERED_TARGET, method="iwml", backbone=TINY_VIT, finetune_blocks=1)
    selected = select_pipeline(spec)
    weighting = selected.pipeline.weighted_start.weighting
    assert weighting.self_supervised_fraction == pytest.approx(0.5 * (80 - 16) / (100 - 16))
    frozen_weights = selected.first.weighted_start.weighting.class_weights
    np.testing.assert_allclose(weighting.class_weights, frozen_weights, rtol=0.01, atol=1e-3)


@pytest.mark.slow
def test_finetuned_model_trains_last_block_and_loads_only_on_its_weights(tmp_path):
    checkpoint_directory = tiny_vit.copy_checkpoint(tmp_path)
    config = iwml.RunConfig(**SETTINGS, backbone=checkpoint_directory, finetune_blocks=1)
    config = config.replace(steps=100, learning_rate=1e-2)
    result = iwml.run(SOURCE, TARGET, TEST, "protonet", config)
    losses = result.history[:, 0]
    assert losses[-30:].mean() < 0.9 * losses[:30].mean()

    pretrained = load_pretrained(checkpoint_directory)
    params = result.load_model().state.model.params["backbone"]
    (block,) = params[f"blocks_of_sha256_{pretrained.weights_hash}"]
    initial_weight = pretrained.params["blocks"][-1]["qkv"]["weight"]
    assert np.abs(block["qkv"]["weight"] - initial_weight).max() > 1e-2
    target_mean = pretrained.apply(pretrained.params, TARGET)[:, :8].mean(0)
    np.testing.assert_allclose(params["scaler"]["part_mean_0"], target_mean, atol=1e-4)

    path = tmp_path / "model.npz"
    result.classifier.save(path)
    np.testing.assert_array_equal(
        tiny_vit.predict_test_images(iwml.load_classifier(path)),
        tiny_vit.predict_test_images(result.classifier),
    )
    tiny_vit.modify_weights(checkpoint_directory)
    with pytest.raises(UserError, match="SHA-256"):
        iwml.load_classifier(path)
