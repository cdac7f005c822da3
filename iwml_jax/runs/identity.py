"""The identity of a run, which keeps one directory from mixing different runs."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

from iwml_jax.errors import UserError
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.runs.backbones import ADAPTER_SETTINGS, Backbone, convert_to_backbone
from iwml_jax.runs.candidates import SCRATCH_SETTINGS
from iwml_jax.runs.compilation import build_learner, build_network
from iwml_jax.runs.components import Component
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.problem import Problem
from iwml_jax.runs.registries import HEADS
from iwml_jax.runs.spec import RunSpec
from iwml_jax.storage.formats import FORMAT_1_IMPLIED_SETTINGS
from iwml_jax.storage.records import Record, read_record, write_record

_DIGEST_LENGTH = 16
_PROBE_STEP_COUNT = 2


def _digest_arrays(tree: Any) -> str:
    """Hashes the leaves to about three significant digits, which rounding errors rarely reach."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        magnitude = np.abs(np.asarray(leaf, np.float64)).sum()
        digest.update(f"{np.shape(leaf)} {magnitude:.2e}".encode())
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _describe_optimizer(spec: RunSpec, config: RunConfig, problem: Problem) -> str | None:
    """Identifies an optax optimiser, which has no settings to store, by its first updates."""
    if config.optimizer.optimizer is None:
        return None
    optimizer = optax.with_extra_args_support(config.optimizer.optimizer)
    learner = build_learner(config.configure(spec.learner).value, config, problem.input_spec)
    has_extractor = convert_to_backbone(config.backbone.value).load_extractor() is not None
    # An adapter's parameter names do not depend on the number of pretrained features.
    inputs = np.zeros((2, *((1,) if has_extractor else problem.input_spec.shape)), np.float32)

    def compute_loss(params: Any) -> jax.Array:
        return optax.tree.norm(params) ** 4

    @jax.jit
    def compute_updates() -> list[Any]:
        params = optax.tree.ones_like(jax.eval_shape(learner.init, jax.random.key(0), inputs))
        state = optimizer.init(params)
        all_updates = []
        for _ in range(_PROBE_STEP_COUNT):
            value, grad = jax.value_and_grad(compute_loss)(params)
            updates, state = optimizer.update(
                grad, state, params, value=value, grad=grad, value_fn=compute_loss
            )
            all_updates.append(updates)
        return all_updates

    return _digest_arrays(compute_updates())


def _describe_module(config: RunConfig, problem: Problem) -> str | None:
    """Identifies a user's module, whose name says little, by its initial parameters."""
    if isinstance(config.backbone.value, Backbone) or problem.train is None:
        return None
    inputs = np.zeros((2, *problem.input_spec.shape), np.float32)
    network = build_network(config, problem.input_spec)
    return _digest_arrays(jax.jit(network.init)(jax.random.key(0), inputs))


def list_evaluation_settings(config: RunConfig) -> list[str]:
    """Returns the names of the settings that no training stage reads."""
    head_options = (name for head in [*HEADS, config.head] for name in head.fields)
    return [*vars(config.evaluation), "head", *head_options]


def describe_settings(config: RunConfig, components: Iterable[Component[Any]]) -> Record:
    """Returns the settings that determine a result, as JSON values.

    `micro_batch` changes a result only by rounding, so it is omitted.
    """
    settings = config.get_settings(components)
    del settings["micro_batch"]
    return json.loads(json.dumps(settings | {"optimizer": settings["optimizer"] and "custom"}))


def describe_training_settings(config: RunConfig, components: Iterable[Component[Any]]) -> Record:
    """Returns `describe_settings` without the evaluation settings."""
    settings = describe_settings(config, components)
    return {
        name: settings[name] for name in settings if name not in list_evaluation_settings(config)
    }


def describe_evaluation(config: RunConfig) -> Record:
    """Returns the evaluation settings. Those of the head are included only if explicit."""
    explicit = config.explicit_settings
    names = [name for name in list_evaluation_settings(config) if explicit.get(name) is not None]
    values = {name: explicit[name] for name in names} | vars(config.evaluation)
    values["head"] = config.head.name if "head" in names else None
    return json.loads(json.dumps(values))


def describe_run(spec: RunSpec, candidates: list[RunConfig], problem: Problem) -> Record:
    """Returns the contents of `run.json`."""
    config = candidates[-1]
    description = {
        "method": spec.method.name,
        "shots": spec.shots,
        "seed": spec.seed,
        "learner": spec.learner.name,
        "weighting": spec.weighting and spec.weighting.name,
        "optimizer_digest": _describe_optimizer(spec, config, problem),
        "module_digest": _describe_module(config, problem),
        **describe_training_settings(config, [config.backbone, *spec.components]),
        **problem.identity,
    }
    if len(candidates) > 1:
        # The pretrained candidate has other defaults, so it matters which settings are explicit.
        names = (*ADAPTER_SETTINGS, *SCRATCH_SETTINGS, "image_size", *candidates[0].backbone.fields)
        explicit = spec.config.explicit_settings
        description["explicit_settings"] = {
            name: explicit[name] for name in names if name in explicit and name != "head"
        }
    return description


def _contains_work(directory: Path) -> bool:
    """Whether there is a checkpoint or a result. A run that failed at once has neither."""
    return any(path.name.isdigit() or path.name == "result.json" for path in directory.rglob("*"))


@on_first_host
def verify_run_identity(path: Path, description: Mapping[str, Any]) -> None:
    """Records `description` at `path`, or raises `UserError` if it conflicts with stored work.

    A key that the stored record lacks, such as the option of a new component, does not conflict.
    """
    if not path.exists():
        write_record(path, dict(description))
        return
    stored = read_record(path)
    if stored["format"] == 1:
        stored = FORMAT_1_IMPLIED_SETTINGS | stored
    differences = [
        f"{name} differ"
        if name.endswith("class_names")
        else f"`{name}` was {stored[name]}, and is now {value}"
        for name, value in json.loads(json.dumps(description)).items()
        if stored.get(name, value) != value
    ]
    if differences and _contains_work(path.parent):
        raise UserError(
            f"{path} belongs to a different run: {'; '.join(differences)}. Choose another "
            "`output_directory`."
        )
    if differences:
        write_record(path, dict(description))
