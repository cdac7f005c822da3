"""What can be checked about TPUs and GPUs without one."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import iwml_jax as iwml
from benchmarks import gpu
from benchmarks.first_layers import compare_first_layers
from benchmarks.runs import run_on_split
from experiments import mini_imagenet
from iwml_jax.cli.experiment import create_grid, create_parser
from iwml_jax.importance.simplex import solve_simplex_weights
from iwml_jax.importance.tasks import TaskSet
from iwml_jax.parallel.sharding import create_mesh, replicate
from iwml_jax.runs.compilation import build_learner, compile_learner
from iwml_jax.runs.inputs import InputSpec
from iwml_jax.runs.learners import LEARNERS, resolve_encoder_learner
from iwml_jax.training.class_source import ClassTaskSource
from iwml_jax.training.episode_batches import BatchShape
from iwml_jax.training.loop import run_steps

KEY = jax.random.key(0)
CONFIG = iwml.RunConfig(backbone="conv4", image_size=16, filters=8, pool_classes=10, compare=False)


def lower_for_accelerators(function, *arguments):
    exported = jax.export.export(jax.jit(function), platforms=["tpu", "cuda"])(*arguments)
    assert "callback" not in exported.mlir_module()
    return exported.mlir_module()


def create_training(name, config, dataset):
    """Returns the compiled learner, and a function from step numbers to their batches."""
    factory = resolve_encoder_learner(name).value
    learner = build_learner(factory, config, InputSpec("image", dataset.inputs.shape[1:]))
    compiled = compile_learner(learner, config, create_mesh())
    shape = BatchShape(
        ways=5, shots=1, queries=2, task_count=2, spare_count=learner.spec.spare_count
    )
    spare_inputs = dataset.inputs[:20] if learner.spec.spare_from_target else None
    key = replicate(KEY, compiled.mesh)
    loader = ClassTaskSource(dataset).create_loader(key, shape, compiled.mesh, spare_inputs)
    return compiled, lambda steps: loader.prefetch(steps)()


@pytest.mark.parametrize(
    "name",
    [
        name if name == "protonet" else pytest.param(name, marks=pytest.mark.slow)
        for name in [*LEARNERS.names, "autoencoder"]
    ],
)
def test_step_lowers_with_every_backbone_convolution_in_bfloat16(split, name):
    compiled, load_batches = create_training(
        name, CONFIG.replace(precision="bfloat16"), split.train
    )
    state = jax.eval_shape(lambda: compiled.init_state(KEY, split.train.inputs[:2], 10))
    batches = jax.eval_shape(load_batches, np.arange(2))
    module = lower_for_accelerators(partial(run_steps, compiled.step_fn), state, batches, 2)
    dtypes = re.findall(r"stablehlo.convolution.*x(\w+)>", module)
    assert dtypes.count("bf16") >= 4  # Conv4's forward pass
    assert set(dtypes) == (
        {"bf16", "f32"} if name == "atu" else {"bf16"}
    )  # ATU's generator is f32.
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.model)} == {"float32"}


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    [
        partial(iwml.mmd2_matrix, sigma=1.0),
        iwml.diagnose,
        lambda x, y: solve_simplex_weights(
            x[0], np.eye(4, dtype=int), TaskSet(y, y[..., 0] < 1), 1.0
        ),
        *(partial(iwml.importance_weights, estimator=e) for e in ("logistic", "kliep", "kde")),
        partial(iwml.importance_weights, estimator="paper"),
    ],
)
def test_distances_and_weights_request_full_precision(function):
    tasks = np.zeros((12, 6, 4), jax.numpy.bfloat16)
    products = re.findall(
        r"stablehlo.dot_general.*", lower_for_accelerators(function, tasks, tasks)
    )
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line or "bf16" in line] == []


def test_step_and_sampling_make_no_host_transfer(split):
    config = iwml.RunConfig(backbone="mlp", widths=(8,))
    compiled, load_batches = create_training("protonet", config, split.train)
    steps, step_count = replicate((np.arange(3, dtype=np.int32), 3), compiled.mesh)
    state = compiled.init_state(KEY, split.train.inputs[:2], 3)
    with jax.transfer_guard("disallow"):
        state, _ = run_steps(compiled.step_fn, state, load_batches(steps), step_count)
    assert state.step == 3


@pytest.mark.slow
def test_bfloat16_trains_as_well_as_float32(split):
    config = CONFIG.replace(steps=200, learning_rate=1e-2, augment=0, test_tasks=20)
    mixed, full = (
        run_on_split(split, "protonet", config.replace(precision=precision)).record
        for precision in ("bfloat16", "float32")
    )
    assert mixed["validation_accuracy"] > 0.5  # Chance is 0.2.
    assert mixed["validation_accuracy"] == pytest.approx(full["validation_accuracy"], abs=0.04)


@pytest.mark.slow
def test_gpu_benchmark_run_counts_its_images():
    config = iwml.RunConfig(
        backbone="mlp", widths=(8,), steps=4, augment=0, references=8, test_tasks=20
    )
    row = gpu.measure_paper_run(gpu.create_random_split(4, images_per_class=6), config)
    assert row.workload.endswith(f" {4 * 30 * 4} images")


@pytest.mark.slow
def test_gpu_benchmark_compares_equivalent_first_layers_and_checks_methods(capsys):
    config = gpu.CHECK_CONFIG.replace(tasks_per_step=2, ways=2, queries=1)
    rows = list(compare_first_layers(gpu.create_step_shape(config)))  # It compares the losses.
    assert len({row.reference for row in rows}) == 3
    gpu.check_methods(["protonet"], gpu.CHECK_CONFIG.replace(backbone="mlp", augment=0))
    assert "protonet trains" in capsys.readouterr().err


def test_accelerators_default_to_bfloat16_at_paper_scale(monkeypatch):
    def get_defaults():
        namespace = create_parser(mini_imagenet.EXPERIMENT, []).parse_args([])
        flags, grid = create_grid(mini_imagenet.EXPERIMENT, namespace)
        return flags.scale, grid.config.backbone.options["precision"]

    assert get_defaults() == ("quick", "float32")
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    assert get_defaults() == ("paper", "bfloat16")
