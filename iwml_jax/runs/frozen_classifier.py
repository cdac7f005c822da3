"""Creates a classifier from frozen features, with no source and no training."""

import logging
from typing import Any

from iwml_jax.datasets import loading
from iwml_jax.datasets.loading import ManifestColumns
from iwml_jax.runs.api import create_classifier
from iwml_jax.runs.classifier import Classifier
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.user_data import UserData


def create_frozen_classifier(
    target: Any, labelled: Any, config: RunConfig, columns: ManifestColumns = ManifestColumns()
) -> Classifier:
    """Creates a classifier whose head is adapted to `target`.

    Args:
      target: unlabelled data, or None.
      labelled: without a target, the inputs of this data determine the feature scales. The default
        head is then not adapted, because it would be fitted to the items that it is tested on.
      config: the settings.
      columns: the columns of any CSV manifests.
    """
    if target is not None:
        return create_classifier(UserData(source=None, target=target, columns=columns), config)
    if "head" not in config.explicit_settings:
        config = config.replace(head="ridge")

    def is_relevant(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO  # The reader would report the items as unlabelled.

    reader_logger = logging.getLogger(loading.__name__)
    reader_logger.addFilter(is_relevant)
    try:
        return create_classifier(UserData(source=None, target=labelled, columns=columns), config)
    finally:
        reader_logger.removeFilter(is_relevant)
