"""Meta-learning under task shift, in JAX. docs/library.md describes every name here."""

import typing

from iwml_jax.data.episodes import ClassTable, sample_tasks, weighted_classes
from iwml_jax.data.regression import RegressionTasks
from iwml_jax.data.task import Task, split_task
from iwml_jax.datasets.loading import ManifestColumns
from iwml_jax.errors import UserError
from iwml_jax.evaluation.prediction import predict
from iwml_jax.heads.adapted import AdaptedHead
from iwml_jax.heads.base import Head
from iwml_jax.heads.linear import CentroidHead, RidgeHead
from iwml_jax.importance.diagnosis import Diagnosis, diagnose
from iwml_jax.importance.kde import log_density
from iwml_jax.importance.kernel import gaussian_kernel, median_sigma
from iwml_jax.importance.mmd import mmd2, mmd2_matrix
from iwml_jax.importance.weights import (
    effective_sample_size,
    importance_weights,
    log_importance_weights,
)
from iwml_jax.learners.adaptation import InnerLoop
from iwml_jax.learners.anil import anil
from iwml_jax.learners.atu import atu
from iwml_jax.learners.base import Learner, LearnerSpec, Model, StepHooks
from iwml_jax.learners.cnp import cnp
from iwml_jax.learners.criteria import cross_entropy, squared_error
from iwml_jax.learners.export import export_module
from iwml_jax.learners.initialisation_pool import with_initialisation_pool
from iwml_jax.learners.maml import fomaml, maml
from iwml_jax.learners.meta_sgd import meta_sgd
from iwml_jax.learners.metamix import metamix
from iwml_jax.learners.metric import create_metric_learner
from iwml_jax.learners.protonet import protonet
from iwml_jax.learners.uncertainty import with_uncertainty
from iwml_jax.learners.weight_generator import with_weight_generator
from iwml_jax.models.backbones import MLP, Conv4, ResNet12
from iwml_jax.models.linen import linen_network
from iwml_jax.models.network import Network, function_network
from iwml_jax.models.nnx import nnx_network
from iwml_jax.options import option
from iwml_jax.runs.api import run, run_grid
from iwml_jax.runs.backbones import Backbone, register_backbone
from iwml_jax.runs.classifier import Classifier, load_classifier
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.fitted_classifier import FittedClassifier
from iwml_jax.runs.learners import LearnerContext, register_learner
from iwml_jax.runs.methods import Method
from iwml_jax.runs.progress import ProgressEvent
from iwml_jax.runs.registries import register_dataset, register_head, register_weighting
from iwml_jax.runs.regressor import Regressor, load_regressor
from iwml_jax.runs.result import RunResult
from iwml_jax.training.state import Batch, TrainState, separate_tasks
from iwml_jax.training.step import init_state, make_step
from iwml_jax.weighting.base import Weighting, WeightingInputs, WeightingResult

if typing.TYPE_CHECKING:
    from iwml_jax.runs.estimator import FewShotClassifier
else:

    def __getattr__(name: str) -> typing.Any:
        """Imports the estimator on first use, because importing scikit-learn is slow."""
        if name != "FewShotClassifier":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from iwml_jax.runs.estimator import FewShotClassifier

        return FewShotClassifier


__all__ = [
    "MLP",
    "AdaptedHead",
    "Backbone",
    "Batch",
    "CentroidHead",
    "ClassTable",
    "Classifier",
    "Conv4",
    "Diagnosis",
    "FewShotClassifier",
    "FittedClassifier",
    "Head",
    "InnerLoop",
    "Learner",
    "LearnerContext",
    "LearnerSpec",
    "ManifestColumns",
    "Method",
    "Model",
    "Network",
    "ProgressEvent",
    "RegressionTasks",
    "Regressor",
    "ResNet12",
    "RidgeHead",
    "RunConfig",
    "RunResult",
    "StepHooks",
    "Task",
    "TrainState",
    "UserError",
    "Weighting",
    "WeightingInputs",
    "WeightingResult",
    "anil",
    "atu",
    "cnp",
    "create_metric_learner",
    "cross_entropy",
    "diagnose",
    "effective_sample_size",
    "export_module",
    "fomaml",
    "function_network",
    "gaussian_kernel",
    "importance_weights",
    "init_state",
    "linen_network",
    "load_classifier",
    "load_regressor",
    "log_density",
    "log_importance_weights",
    "make_step",
    "maml",
    "median_sigma",
    "meta_sgd",
    "metamix",
    "mmd2",
    "mmd2_matrix",
    "nnx_network",
    "option",
    "predict",
    "protonet",
    "register_backbone",
    "register_dataset",
    "register_head",
    "register_learner",
    "register_weighting",
    "run",
    "run_grid",
    "sample_tasks",
    "separate_tasks",
    "split_task",
    "squared_error",
    "weighted_classes",
    "with_initialisation_pool",
    "with_uncertainty",
    "with_weight_generator",
]
