"""Everything that prediction with a trained model needs."""

import dataclasses
import functools
from collections import Counter
from typing import Any

from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.datasets.loading import (
    Items,
    ManifestColumns,
    check_input_shape,
    load_items,
    log_class_counts,
)
from iwml_jax.errors import UserError
from iwml_jax.evaluation.predictor import Predictor, PredictorState
from iwml_jax.learners.export import export_module
from iwml_jax.runs.backbones import convert_to_backbone
from iwml_jax.runs.compilation import build_learner, build_network
from iwml_jax.runs.components import Component
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.inputs import FeatureTransform, InputSpec, pack_data
from iwml_jax.runs.learners import LearnerFactory


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainedModel:
    """A model with its preprocessing, learner and head.

    Attributes:
      config: the settings, with a specific backbone.
      learner: the configured learner factory.
      input_spec: the kind and shape of one input.
      transform: the frozen steps before the network.
      network_input_shape: the shape of one output of `transform`.
      state: the trained arrays, and the head's state.
    """

    config: RunConfig
    learner: Component[LearnerFactory]
    input_spec: InputSpec
    transform: FeatureTransform
    network_input_shape: tuple[int, ...]
    state: PredictorState

    @functools.cached_property
    def preprocessing(self) -> Preprocessing:
        """How to decode images for the model."""
        if self.input_spec.kind != "image":
            return Preprocessing()
        image_size, _, channels = self.input_spec.shape
        return convert_to_backbone(self.config.backbone.value).get_preprocessing(
            image_size, channels
        )

    def load_items(
        self, data: Any, name: str, labelled: bool = False, columns: ManifestColumns | None = None
    ) -> Items:
        """Loads `data`, the argument called `name`, as inputs of the model's shape."""
        data = pack_data(data, self.input_spec.layout, name)
        columns = columns or ManifestColumns()
        items = load_items(data, self.preprocessing, labelled, columns=columns, name=name)
        check_input_shape(f"`{name}`", items.inputs.shape, (0, *self.input_spec.shape))
        if labelled:
            log_class_counts(f"`{name}`", Counter(items.labels))
        return items

    def create_predictor(self, class_count: int | None = None) -> Predictor:
        """Returns the predictor for `class_count` classes; by default, as in training."""
        ways = self.config.task.ways
        head = self.config.head.value
        config = self.config
        if class_count is not None and head is None:
            config = config.replace(ways=class_count)
        learner = build_learner(self.learner.value, config, self.input_spec)
        if learner.embed is None and class_count not in (None, ways):
            raise UserError(
                f"This {self.learner.name} model has an output layer for {ways} classes, not "
                f"{class_count}. Train with `ways` {class_count}, or with iwml, which accepts any "
                "number."
            )
        return Predictor(learner, head)

    def export_module(self, inputs: Any = None) -> Any:
        """Returns the trained backbone in its original form. See `iwml.export_module`."""
        # The network without a layout takes dict inputs unpacked.
        network = build_network(self.config, dataclasses.replace(self.input_spec, layout=None))
        return export_module(network, self.state.model, inputs)
