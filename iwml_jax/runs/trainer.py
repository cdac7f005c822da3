"""Runs a method's training stages in turn, and counts what they cost."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from iwml_jax.evaluation.predictor import Predictor, PredictorState
from iwml_jax.learners.base import Learner, Model
from iwml_jax.runs.compilation import CompiledLearner, compile_learner
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.features import PreparedProblem
from iwml_jax.runs.pretraining import PretrainingStage
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.episode_batches import BatchShape
from iwml_jax.training.loop import LoopState, Stage, run_stage
from iwml_jax.training.state import TrainState
from iwml_jax.training.task_source import TaskSource

# Called with the stage's name, the steps of all stages so far, the new losses, and any score.
type StageProgressHandler = Callable[[str, int, np.ndarray, float | None], None]


@dataclasses.dataclass(kw_only=True)
class Trainer:
    """The data and settings that a run's stages share, and their totals so far.

    Attributes:
      prepared: the data.
      config: the settings.
      shots: the number of support items of each class.
      validation_key: samples the validation tasks.
      on_progress: receives the progress of every stage.
      step_count: the number of steps taken.
      input_count: the number of inputs in those steps.
      seconds: their duration.
    """

    prepared: PreparedProblem
    config: RunConfig
    shots: int
    validation_key: jax.Array
    on_progress: StageProgressHandler
    step_count: int = 0
    input_count: int = 0
    seconds: float = 0.0

    @property
    def score_sign(self) -> int:
        """1 if a higher metric is better, and -1 otherwise."""
        return -1 if self.prepared.problem.is_regression else 1

    def count_steps(self, step_count: int, batch_input_count: int) -> None:
        """Adds steps and their inputs to the totals."""
        self.step_count += step_count
        self.input_count += step_count * batch_input_count

    def get_batch_shape(self, learner: Learner, source: TaskSource) -> BatchShape:
        """Returns the batch shape. Only a metric learner on fresh tasks can use a shared pool."""
        problem = self.prepared.problem
        assert problem.train is not None
        task = problem.get_task_shape(self.config, self.shots)
        batch = self.config.batch
        shape = BatchShape(
            ways=task.ways,
            shots=task.shots,
            queries=task.queries,
            task_count=batch.tasks_per_step,
            augment_fraction=batch.augment if self.prepared.has_images else 0.0,
            spare_count=learner.spec.spare_count,
        )
        has_fresh_classes = isinstance(source, ClassTaskSource) and source.fixed_tasks is None
        if not (has_fresh_classes and learner.embed and batch.batching == "shared"):
            return shape
        smallest_domain = int(np.unique(problem.train.dataset.domains, return_counts=True)[1].min())
        pool_classes = max(task.ways, min(batch.pool_classes, smallest_domain))
        return dataclasses.replace(
            shape,
            ways=min(max(task.ways, batch.pool_ways or 0), pool_classes),
            queries=batch.pool_queries,
            task_count=batch.pool_tasks,
            pool_classes=pool_classes,
        )

    def _create_validator(
        self, compiled: CompiledLearner, source: TaskSource
    ) -> Callable[[Model], float]:
        shape = self.prepared.problem.get_task_shape(self.config, self.shots)
        count = self.config.validation.validation_tasks
        task_rows = source.sample_task_rows(self.validation_key, count, shape)
        evaluate = source.create_evaluator(task_rows, self.shots, compiled.mesh)
        predictor = Predictor(compiled.learner)
        return lambda model: (
            self.score_sign * float(evaluate(predictor, PredictorState(model, {})).mean())
        )

    def run_stage(
        self,
        name: str,
        compiled: CompiledLearner,
        state: TrainState,
        *,
        key: jax.Array,
        train: TaskSource,
        validation: TaskSource | None,
        last_step: int,
        checkpoint_directory: Path | None,
    ) -> LoopState:
        """Trains from `state` until `last_step`, on batches of `train` that `key` determines."""
        shape = self.get_batch_shape(compiled.learner, train)
        target = self.prepared.problem.target
        spare_inputs = target.inputs if target and compiled.learner.spec.spare_from_target else None
        stage = Stage(
            step_fn=compiled.step_fn,
            create_loader=lambda: train.create_loader(key, shape, compiled.mesh, spare_inputs),
            step_count=last_step,
            validate=None if validation is None else self._create_validator(compiled, validation),
            validate_every=self.config.validation.validate_every,
            patience=self.config.validation.patience,
        )
        return self._run(name, stage, state, compiled.mesh, shape.input_count, checkpoint_directory)

    def run_pretraining_stage(
        self,
        plan: PretrainingStage,
        model: Model,
        *,
        key: jax.Array,
        mesh: Mesh,
        checkpoint_directory: Path | None,
    ) -> LoopState:
        """Trains the backbone of `model` for the steps of `plan`, with no validation."""
        compiled = compile_learner(plan.objective, plan.config, mesh)
        step_count = plan.config.optimizer.steps
        inputs = plan.batches.create_example_inputs()
        state = compiled.replace_backbone(compiled.init_state(key, inputs, step_count), model, 0)
        stage = Stage(
            step_fn=compiled.step_fn,
            create_loader=lambda: plan.batches.create_loader(key, mesh),
            step_count=step_count,
            validate_every=self.config.validation.validate_every,
        )
        input_count = plan.batches.input_count
        return self._run(plan.name, stage, state, mesh, input_count, checkpoint_directory)

    def _run(
        self,
        name: str,
        stage: Stage,
        state: TrainState,
        mesh: Mesh,
        batch_input_count: int,
        checkpoint_directory: Path | None,
    ) -> LoopState:
        first_step = int(state.step)
        step_offset = self.step_count - first_step

        def report_progress(step: int, losses: np.ndarray, score: float | None) -> None:
            metric = None if score is None else self.score_sign * score
            self.on_progress(name, step_offset + step, losses, metric)

        loop = run_stage(stage, state, mesh, checkpoint_directory, report_progress)
        self.count_steps(int(loop.state.step) - first_step, batch_input_count)
        self.seconds += loop.seconds
        return loop
