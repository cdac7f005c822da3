"""`iwml predict` and `iwml evaluate`."""

import dataclasses
import json
import logging
import sys
from dataclasses import MISSING
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from iwml_jax.cli.columns import ColumnFlags
from iwml_jax.errors import UserError
from iwml_jax.evaluation.intervals import Estimate, TaskOutcomes
from iwml_jax.options import option
from iwml_jax.report.classification import (
    describe_evaluation,
    describe_target_effect,
    format_evaluation,
    format_target_effect,
)
from iwml_jax.report.formats import write_csv
from iwml_jax.runs.classifier import Classifier, load_classifier
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.fitted_classifier import FittedClassifier
from iwml_jax.runs.frozen_classifier import create_frozen_classifier
from iwml_jax.runs.spec import check_seed
from iwml_jax.runs.support_evaluation import evaluate_support, select_queries
from iwml_jax.runs.task_evaluation import evaluate_on_tasks
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.training.task_source import TaskShape

logger = logging.getLogger(__name__)

_DEFAULT_FALSE_REJECTION_RATE = 0.05
_PROBABILITY_DIGITS = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class _ModelFlags(ColumnFlags):
    common_settings: ClassVar[tuple[str, ...]] = ()

    model: Path | None = option(None, "The --workdir of iwml train, or a model.npz.")
    target: Path | None = option(None, "Without --model: unlabelled data to adapt to.")
    backbone: str | None = option(None, "Without --model: dinov2-small, resnet18 or hf:ID.")
    image_size: int | None = option(None, "Without --model: the input height and width.")

    def load_classifier(
        self, config: RunConfig, target: Path | None, labelled: Path | None
    ) -> Classifier | FittedClassifier:
        """Loads `model`, or else calls `create_frozen_classifier`."""
        settings = {"backbone": self.backbone, "image_size": self.image_size}
        settings = {name: value for name, value in settings.items() if value is not None}
        if self.model is None:
            config = config.replace(**settings)
            return create_frozen_classifier(target, labelled, config, self.columns)
        if target or settings:
            raise UserError("`model` already determines `target`, `backbone` and `image_size`.")
        return load_classifier(self.model)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictCommand(_ModelFlags):
    """Labels each query from a few examples of each class. Prints CSV: path,label,probability.

    Example: iwml predict --target unlabelled --support examples --query new > labels.csv
    """

    support: Path | None = option(
        None, "Labelled examples, any number of each class. A fitted --model needs none."
    )
    query: Path = option(MISSING, "An image, a directory, an archive, or a .csv or .npz file.")
    top_k: int = option(1, "Labels to print: adds label_2,probability_2 and so on.", minimum=1)
    reject_unknown: bool = option(False, "Leave the label empty for a query unlike every class.")
    false_rejection_rate: float | None = option(
        None,
        "The fraction of the known classes' queries to reject at most. It implies "
        f"--reject-unknown. Default: {_DEFAULT_FALSE_REJECTION_RATE}.",
    )

    @property
    def _rejection_rate(self) -> float | None:
        if self.false_rejection_rate is None and self.reject_unknown:
            return _DEFAULT_FALSE_REJECTION_RATE
        return self.false_rejection_rate

    def _fit_classifier(self, config: RunConfig) -> FittedClassifier:
        if self.support is None and self.model is None:
            raise UserError("Pass labelled examples as `support`.")
        # With a model, a target is accepted only for the threshold of rejection.
        threshold_target = None if self._rejection_rate is None else self.target
        head_target = None if self.model and threshold_target else self.target
        classifier = self.load_classifier(config, head_target, self.support)
        if self.support is None:
            if isinstance(classifier, Classifier):
                raise UserError("`model` has no classes. Pass labelled examples as `support`.")
            return classifier
        trained = classifier.trained
        support = trained.load_items(self.support, "support", True, self.columns)
        target = None
        if threshold_target:
            target = trained.load_items(threshold_target, "target", False, self.columns).inputs
        return Classifier(trained).fit(support.inputs, support.labels, target=target)

    def run(self, config: RunConfig) -> None:
        fitted = self._fit_classifier(config)
        rate = self._rejection_rate
        threshold = None if rate is None else fitted.compute_novelty_threshold(rate)
        query = fitted.trained.load_items(self.query, "query", False, self.columns)
        probabilities, novelty = fitted.classify(
            query.inputs, with_novelty=threshold is not None, use_cache=True
        )
        is_rejected = np.zeros(len(probabilities), bool)
        if threshold is not None:
            is_rejected = novelty > threshold
            logger.info(
                f"Rejected {is_rejected.sum():,} of {len(is_rejected):,} queries, at a "
                f"false-rejection rate of at most {rate}."
            )
        rankings = np.argsort(-probabilities, axis=1, kind="stable")[:, : self.top_k]
        headings = ["path", "label", "probability"]
        for rank in range(2, rankings.shape[1] + 1):
            headings += [f"label_{rank}", f"probability_{rank}"]
        rows: list[list[Any]] = [headings]
        for row, name in enumerate(query.names):
            cells: list[Any] = []
            for index in rankings[row]:
                probability = round(float(probabilities[row, index]), _PROBABILITY_DIGITS)
                cells += [fitted.classes_[index].item(), probability]
            rows.append([name, *([""] * len(cells) if is_rejected[row] else cells)])
        write_csv(sys.stdout, rows)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Evaluation:
    """The output of `iwml evaluate` as JSON values and as text, and any effect of the target."""

    values: dict[str, Any]
    text: str
    target_effect: Estimate | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvaluateCommand(_ModelFlags):
    """Measures accuracy, with its confidence interval, on your classes or on random tasks.

    Example: iwml evaluate --target unlabelled --support examples
    Example: iwml evaluate --model out --data labelled --ways 5 --shots 1
    """

    support: Path | None = option(None, "Labelled examples, which are cross-validated.")
    query: Path | None = option(None, "With --support: labelled items to score instead.")
    data: Path | None = option(None, "Instead of --support: unseen classes to sample tasks from.")
    ways: int | None = option(
        None, "With --data: classes in a task; by default as in training.", minimum=2
    )
    shots: int = option(1, "With --data: support items of each class.", minimum=1)
    queries: int = option(3, "With --data: queries of each class.", minimum=1)
    test_tasks: int = option(2000, "With --data: tasks to sample.", minimum=2)
    seed: int = option(0, "With --data: the same seed samples the same tasks.")
    json: bool = option(False, "Print JSON.")

    def _evaluate_support(
        self, trained: TrainedModel, without_target: TrainedModel | None
    ) -> _Evaluation:
        support = trained.load_items(self.support, "support", True, self.columns)
        query = None
        if self.query:
            query = trained.load_items(self.query, "query", True, self.columns)
            query = select_queries(support, query)
        evaluation = evaluate_support(trained, support, query)
        effect = None
        if without_target:
            baseline = evaluate_support(without_target, support, query)
            effect = evaluation.compare_accuracy(baseline)
        return _Evaluation(
            values=describe_evaluation(evaluation),
            text=format_evaluation(evaluation),
            target_effect=effect,
        )

    def _evaluate_tasks(
        self, trained: TrainedModel, without_target: TrainedModel | None
    ) -> _Evaluation:
        shape = TaskShape(self.ways or trained.config.task.ways, self.shots, self.queries)

        def evaluate(model: TrainedModel) -> TaskOutcomes:
            return evaluate_on_tasks(
                model, self.data, shape, self.test_tasks, self.seed, self.columns
            )

        outcomes = evaluate(trained)
        accuracy = float(outcomes.values.mean())
        ci95 = outcomes.compute_half_width()
        effect = None
        if without_target:
            differences = outcomes.subtract(evaluate(without_target))
            mean = float(differences.values.mean())
            half_width = differences.compute_half_width()
            effect = Estimate(mean, mean - half_width, mean + half_width)
        sizes = vars(shape) | {"test_tasks": self.test_tasks, "items": outcomes.item_count}
        return _Evaluation(
            values={"accuracy": accuracy, "ci95": ci95} | sizes,
            text=(
                f"{shape.ways}-way {shape.shots}-shot accuracy: {100 * accuracy:.1f} ± "
                f"{100 * ci95:.1f}% (95% interval over {outcomes.item_count:,} items of "
                f"{len(np.unique(outcomes.classes))} classes, in {self.test_tasks:,} tasks)."
            ),
            target_effect=effect,
        )

    def run(self, config: RunConfig) -> None:
        check_seed(self.seed)
        if (self.support is None) == (self.data is None):
            raise UserError("Pass exactly one of `support` and `data`.")
        if self.query and self.data:
            raise UserError("`query` needs `support`, not `data`.")
        labelled = self.support or self.data
        trained = self.load_classifier(config, self.target, labelled).trained
        without_target = None
        if self.target:
            without_target = self.load_classifier(config, None, labelled).trained
        evaluate = self._evaluate_support if self.support else self._evaluate_tasks
        evaluation = evaluate(trained, without_target)
        effect = evaluation.target_effect
        if self.json:
            effect_values = {"target_effect": describe_target_effect(effect)} if effect else {}
            print(json.dumps(evaluation.values | effect_values))
            return
        print(evaluation.text)
        if effect:
            print(format_target_effect(effect))
