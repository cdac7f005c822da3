"""The stages of a run with one backbone: encoder, weights, pretraining, episodes and head.

The same arguments give the same model, whether or not the run is interrupted. Nothing here reads
the test set.
"""

import dataclasses
import functools
import math
import time
from pathlib import Path
from typing import NamedTuple, Self

import jax
import numpy as np
from jax.sharding import Mesh

from iwml_jax.evaluation.embedding import compute_batch_statistics
from iwml_jax.evaluation.predictor import PredictorState
from iwml_jax.learners.base import Model
from iwml_jax.models.pretrained.finetuning import replace_scaler
from iwml_jax.ops.lazy_arrays import InputArray
from iwml_jax.parallel.sharding import replicate
from iwml_jax.runs.backbones import convert_to_backbone
from iwml_jax.runs.compilation import CompiledLearner, build_learner, build_network, compile_learner
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.features import PreparedProblem
from iwml_jax.runs.head_state import prepare_head
from iwml_jax.runs.learners import LearnerFactory, resolve_encoder_learner
from iwml_jax.runs.pretraining import PretrainingStage, plan_pretraining
from iwml_jax.runs.progress import Callback, ProgressEvent
from iwml_jax.runs.registries import LEARNER_HEAD
from iwml_jax.runs.spec import RunSpec, format_run_name
from iwml_jax.runs.trained_model import TrainedModel
from iwml_jax.runs.trainer import Trainer
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.episode_batches import BatchShape
from iwml_jax.training.loop import restore_loop_state
from iwml_jax.training.state import TrainState
from iwml_jax.training.task_source import TaskSource
from iwml_jax.weighting.base import EncoderPlan, WeightingInputs, WeightingResult
from iwml_jax.weighting.encoder import (
    STATISTICS_SAMPLE_SIZE,
    Encoder,
    create_identity_encoder,
    create_network_encoder,
)

# The adapted head is the default from this self-supervised fraction. On a target that is near the
# source, it is less accurate than the learner's own.
_MIN_ADAPTED_HEAD_FRACTION = 0.5


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunEnvironment:
    """Where a run executes and reports.

    Attributes:
      mesh: the devices.
      directory: the run's directory, or None to write nothing.
      checkpoint_directory: the parent of its stages' checkpoints.
      encoder_directory: the parent of separate encoders that runs share, if they do.
      callbacks: receive progress events.
      label: distinguishes an auxiliary training from the run's main one.
    """

    mesh: Mesh
    directory: Path | None = None
    checkpoint_directory: Path | None = None
    encoder_directory: Path | None = None
    callbacks: tuple[Callback, ...] = ()
    label: str | None = None

    def create_child(self, label: str) -> Self:
        """Returns the environment of an auxiliary training, in subdirectories called `label`."""
        return dataclasses.replace(
            self,
            directory=self.directory and self.directory / label,
            checkpoint_directory=self.checkpoint_directory and self.checkpoint_directory / label,
            encoder_directory=None,
            label=label,
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightedStart:
    """The outcome of the stages before the main training.

    Attributes:
      weighting: the weighted sources.
      encoder: the encoder that the weights were estimated with, or None without a weighting.
      state: the state that the main training starts from.
      history: the history of any steps that led to `state`.
    """

    weighting: WeightingResult
    encoder: Encoder | None
    state: TrainState
    history: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingOutcome:
    """The models of a run, and what they cost.

    Attributes:
      models: the best model of each of the weighting's sources; usually one.
      validation_score: their mean metric on the validation tasks, or None without training.
      step_count: the number of steps taken, including the encoder's.
      input_count: the number of inputs in those steps.
      seconds: the duration of those steps, of validation and of the weights.
      history: `[steps, 2]`, the first model's loss and validation metric at each step, or NaN.
    """

    models: tuple[TrainedModel, ...]
    validation_score: float | None
    step_count: int
    input_count: int
    seconds: float
    history: np.ndarray


class _RunKeys(NamedTuple):
    validation: jax.Array
    batches: jax.Array
    init: jax.Array
    encoder: jax.Array
    weighting: jax.Array


class Pipeline:
    """Trains one method with one backbone on prepared data. Each stage runs at most once."""

    def __init__(
        self,
        spec: RunSpec,
        config: RunConfig,
        prepared: PreparedProblem,
        environment: RunEnvironment,
    ) -> None:
        """`config` is `spec.config` with a specific backbone and that backbone's defaults."""
        self.spec = spec
        self.prepared = prepared
        self.problem = prepared.problem
        self.environment = environment
        self.learner = config.configure(spec.learner)
        self.weighting = None if spec.weighting is None else config.configure(spec.weighting).value
        learner = build_learner(self.learner.value, config, self.problem.input_spec)
        has_embeddings = learner.embed is not None and not self.problem.is_regression
        self.config = config if has_embeddings else config.replace(head=LEARNER_HEAD)
        self.network = build_network(config, self.problem.input_spec)
        self.keys = _RunKeys(*jax.random.split(jax.random.key(spec.seed), len(_RunKeys._fields)))
        self._compiled = self._compile(self.learner.value)
        self._trainer = Trainer(
            prepared=prepared,
            config=config,
            shots=spec.shots,
            validation_key=self.keys.validation,
            on_progress=self._report_progress,
        )

    @property
    def is_trained(self) -> bool:
        """Whether there is a source, and the backbone has something to learn from it."""
        is_trainable = convert_to_backbone(self.config.backbone.value).is_trainable
        return is_trainable and self.problem.train is not None

    @property
    def _encoder_plan(self) -> EncoderPlan:
        """In regression, the kernel compares the inputs themselves, so no encoder is trained."""
        if self.weighting is None or self.problem.is_regression or not self.is_trained:
            return EncoderPlan(step_fraction=0)
        return self.weighting.encoder_plan

    @property
    def _encoder_step_count(self) -> int:
        steps = self.config.optimizer.steps
        fraction = self._encoder_plan.step_fraction
        return min(max(round(fraction * steps), 1), steps - 1) if fraction else 0

    @property
    def _last_step(self) -> int:
        """The step at which the main training ends. A separate encoder's steps count against it."""
        separate_steps = self._encoder_step_count if self._encoder_plan.learner else 0
        return self.config.optimizer.steps - separate_steps

    def _report_progress(
        self, stage: str, step: int, losses: np.ndarray, score: float | None
    ) -> None:
        model_count = self.weighting.model_count if self.weighting else 1
        main_steps = self.config.optimizer.steps - self._encoder_step_count
        label = self.environment.label
        event = ProgressEvent(
            run_name=f"{self.spec.name} ({label})" if label else self.spec.name,
            directory=self.environment.directory,
            stage=stage,
            step=step,
            total_steps=self._encoder_step_count + model_count * main_steps,
            losses=tuple(losses.tolist()),
            metric=self.problem.metric,
            validation_score=score,
        )
        for callback in self.environment.callbacks:
            callback(event)

    def _compile(self, factory: LearnerFactory) -> CompiledLearner:
        learner = build_learner(factory, self.config, self.problem.input_spec)
        if learner.embed and (self.config.batch.pool_ways or 0) > self.config.task.ways:
            # A metric learner ignores absent classes, so this one handles smaller tasks too.
            config = self.config.replace(ways=self.config.batch.pool_ways)
            learner = build_learner(factory, config, self.problem.input_spec)
        return compile_learner(learner, self.config, self.environment.mesh)

    def _get_checkpoint_directory(self, stage: str) -> Path | None:
        parent = self.environment.checkpoint_directory
        return parent and parent / stage

    @functools.cached_property
    def _initial_state(self) -> TrainState:
        inputs = self.prepared.example_inputs
        state = self._compiled.init_state(self.keys.init, inputs, self._last_step)
        return state._replace(model=self._insert_scaler(state.model))

    def _insert_scaler(self, model: Model) -> Model:
        """In fine-tuning, gives the network the feature scaler that was fitted to the target."""
        transform = self.prepared.initial_transform
        if transform is None or transform.scaler is None:
            return model
        backbone_params = replace_scaler(model.params["backbone"], transform.scaler)
        params = model.params | {"backbone": backbone_params}
        return model._replace(params=replicate(params, self.environment.mesh))

    def _train_separate_encoder(self, learner_name: str) -> Model:
        assert self.problem.train is not None
        compiled = self._compile(self.config.configure(resolve_encoder_learner(learner_name)).value)
        directory = self._get_checkpoint_directory("encoder")
        if shared_directory := self.environment.encoder_directory:
            directory = shared_directory / format_run_name(
                learner_name, self.spec.shots, self.spec.seed
            )
        step_count = self._encoder_step_count
        return self._trainer.run_stage(
            "encoder",
            compiled,
            compiled.init_state(self.keys.encoder, self.prepared.example_inputs, step_count),
            key=self.keys.encoder,
            train=self.problem.train,
            validation=self.problem.validation,
            last_step=step_count,
            checkpoint_directory=directory,
        ).best_model

    @functools.cached_property
    def weighted_start(self) -> WeightedStart:
        """Trains the encoder and estimates the weights. It requires a source."""
        train, validation = self.problem.train, self.problem.validation
        assert train is not None
        assert validation is not None
        state = self._initial_state
        history = np.empty((0, 2), np.float32)
        if self.weighting is None:
            unweighted = WeightingResult(train_sources=(train,), validation=validation)
            return WeightedStart(weighting=unweighted, encoder=None, state=state, history=history)

        encoder_model = state.model
        if learner_name := self._encoder_plan.learner:
            encoder_model = self._train_separate_encoder(learner_name)
        elif self._encoder_step_count:
            loop = self._trainer.run_stage(
                "encoder",
                self._compiled,
                state,
                key=self.keys.batches,
                train=train,
                validation=None,
                last_step=self._encoder_step_count,
                checkpoint_directory=self._get_checkpoint_directory("encoder"),
            )
            state, encoder_model, history = loop.state, loop.best_model, loop.history

        start_time = time.perf_counter()
        mesh = self.environment.mesh
        if self.problem.is_regression:
            encoder = create_identity_encoder(train.dataset, standardize=True)
        elif transform := self.prepared.initial_transform:
            encoder = Encoder(encode_rows=functools.partial(transform.encode_rows, mesh=mesh))
        else:
            params = encoder_model.params["backbone"]
            encoder = create_network_encoder(self.network, params, train.dataset, mesh)
        assert self.problem.target is not None
        inputs = WeightingInputs(
            key=self.keys.weighting,
            encoder=encoder,
            train=train,
            validation=validation,
            target=self.problem.target,
            has_images=self.prepared.has_images,
            task_shape=self.problem.get_task_shape(self.config, self.spec.shots),
            batch_shape=self._trainer.get_batch_shape(self._compiled.learner, train),
            mesh=mesh,
        )
        weighting = self.weighting.estimate(inputs)
        self._trainer.seconds += time.perf_counter() - start_time
        return WeightedStart(weighting=weighting, encoder=encoder, state=state, history=history)

    @property
    def _batch_shape(self) -> BatchShape:
        source = self.weighted_start.weighting.train_sources[0]
        return self._trainer.get_batch_shape(self._compiled.learner, source)

    def _plan_pretraining(self, first_step: int) -> list[PretrainingStage]:
        weighting = self.weighted_start.weighting
        learner = self._compiled.learner
        return plan_pretraining(
            self.config,
            self.prepared,
            self.network,
            weighting,
            contrastive_fraction=weighting.self_supervised_fraction if learner.embed else 0.0,
            step_count=self._last_step - first_step,
            input_count=self._batch_shape.input_count,
        )

    def _pretrain(self) -> tuple[WeightedStart, str]:
        """Runs any pretraining. Returns the start of the episodes, and their checkpoints' prefix.

        In format 1, the stage "learner" included the self-supervision. If it has a checkpoint,
        the pretraining continues from there, with the steps that remain.
        """
        start = self.weighted_start
        first_step = int(start.state.step)
        if not (stages := self._plan_pretraining(first_step)):
            return start, "learner"
        mesh = self.environment.mesh
        directory = self._get_checkpoint_directory("learner0")
        loop = restore_loop_state(start.state, self._last_step, mesh, directory)
        step = int(loop.state.step)
        if step != first_step:
            stages = self._plan_pretraining(step)
        if not stages:
            return start, "learner"
        self._trainer.count_steps(step - first_step, self._batch_shape.input_count)
        model = loop.state.model
        histories = [start.history, loop.history[len(start.history) : step]]
        for index, stage in enumerate(stages):
            loop = self._trainer.run_pretraining_stage(
                stage,
                model,
                key=jax.random.fold_in(self.keys.encoder, index),
                mesh=mesh,
                checkpoint_directory=self._get_checkpoint_directory(stage.name),
            )
            model = loop.state.model
            histories.append(loop.history)
        history = np.concatenate(histories)
        state = self._compiled.replace_backbone(self._initial_state, model, len(history))
        return dataclasses.replace(start, state=state, history=history), "episodes"

    def _add_view_tasks(self, source: TaskSource, fraction: float) -> TaskSource:
        """An inner loop gains little from contrastive features, so it trains on tasks of views."""
        learner = self._compiled.learner
        if learner.embed or not fraction:
            return source
        assert isinstance(source, ClassTaskSource)
        assert self.problem.target is not None
        shape = self._trainer.get_batch_shape(learner, source)
        return source.add_view_tasks(self.problem.target.inputs, fraction, shape)

    def _replace_statistics(self, model: Model, inputs: InputArray) -> Model:
        """Recomputes running statistics on a sample of `inputs`, unless the module owns them."""
        if not model.statistics or self.network.statistics_momentum is not None:
            return model
        sample = inputs[:: math.ceil(len(inputs) / STATISTICS_SAMPLE_SIZE)]
        statistics = compute_batch_statistics(self.network, model.params["backbone"], sample)
        return model._replace(statistics=statistics)

    def _attach_head(self, model: Model, config: RunConfig) -> TrainedModel:
        """Prepares the head of `config` on the model's embeddings of the target."""
        head_state = prepare_head(
            config, self.prepared, self._compiled.learner.embed, model, self.environment.mesh
        )
        return TrainedModel(
            config=config,
            learner=self.learner,
            input_spec=self.problem.input_spec,
            transform=self.prepared.transform,
            network_input_shape=self.prepared.example_inputs.shape[1:],
            state=PredictorState(model, head_state),
        )

    @functools.cached_property
    def untrained_model(self) -> TrainedModel:
        """The initial model, with the source's batch-norm statistics and the head."""
        model = self._initial_state.model
        if self.problem.train is not None:
            model = self._replace_statistics(model, self.problem.train.dataset.inputs)
        return self._attach_head(model, self.config)

    @functools.cached_property
    def outcome(self) -> TrainingOutcome:
        """Runs all stages."""
        if not self.is_trained:
            return self._create_outcome([self.untrained_model], [], np.empty((0, 2), np.float32))
        start, checkpoint_prefix = self._pretrain()
        weighting = start.weighting
        config = self.config
        if weighting.self_supervised_fraction >= _MIN_ADAPTED_HEAD_FRACTION and config.selects_head:
            config = config.with_defaults(head="adapted")
        models, loops = [], []
        for index, source in enumerate(weighting.train_sources):
            loop = self._trainer.run_stage(
                "learner",
                self._compiled,
                start.state,
                key=self.keys.batches,
                train=self._add_view_tasks(source, weighting.self_supervised_fraction),
                validation=weighting.validation,
                last_step=self._last_step,
                checkpoint_directory=self._get_checkpoint_directory(f"{checkpoint_prefix}{index}"),
            )
            model = loop.best_model
            if weighting.use_target_statistics and self.problem.target is not None:
                model = self._replace_statistics(model, self.problem.target.inputs)
            models.append(self._attach_head(model, config))
            loops.append(loop)
        history = np.concatenate([start.history, loops[0].history[len(start.history) :]])
        return self._create_outcome(models, [loop.best_score for loop in loops], history)

    def _create_outcome(
        self, models: list[TrainedModel], scores: list[float], history: np.ndarray
    ) -> TrainingOutcome:
        sign = self._trainer.score_sign
        return TrainingOutcome(
            models=tuple(models),
            validation_score=sign * float(np.mean(scores)) if scores else None,
            step_count=self._trainer.step_count,
            input_count=self._trainer.input_count,
            seconds=self._trainer.seconds,
            history=history * np.float32([1, sign]),
        )
