"""One training step on the same tasks, from the same parameters, at the same precision."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch

from benchmarks import peer
from benchmarks.flags import BenchmarkFlags
from benchmarks.jax_step import JaxStep, StepShape, create_jax_step
from benchmarks.timing import Row, measure_medians

_MEMORY_FORMATS = {"channels last": torch.channels_last, "contiguous": torch.contiguous_format}
_CPU_SHAPES = (
    StepShape(name="Omniglot 20-way", image_size=28, channels=1, ways=20),
    StepShape(name="84×84 5-way", image_size=84, channels=3, ways=5),
)


def _convert_to_tensor(array: Any) -> torch.Tensor:
    tensor = torch.tensor(np.array(array), device=peer.DEVICE)
    return tensor.movedim(-1, -3) / 255 if tensor.ndim > 2 else tensor.long()


def _create_peer_step(
    shape: StepShape, jax_step: JaxStep, form: str, memory_format: Any
) -> tuple[Callable[[], float], torch.nn.Module]:
    inner_steps = shape.inner_steps
    tasks = jax_step.tasks
    is_stacked = "all tasks at once" in form
    is_vmapped = "vmap" in form
    model = peer.create_conv4(
        shape.channels, shape.filters, task_count=shape.task_count if is_stacked else 1
    )
    values = peer.convert_params(jax_step.params)
    if inner_steps:
        model.append(torch.nn.Linear(values[-2].shape[1], shape.ways))
    model.to(peer.DEVICE, memory_format=memory_format)
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.data.copy_(value)

    loss = peer.create_protonet_loss(model, shape.ways)
    if inner_steps:
        create_loss = (
            peer.create_higher_maml_loss if form == "higher" else peer.create_func_maml_loss
        )
        step_size = shape.inner_step_size
        loss = create_loss(model, inner_steps, step_size, torch.nn.functional.cross_entropy)
    loss = peer.vectorize_loss(loss) if is_vmapped else loss
    loss = torch.autocast(peer.DEVICE, torch.bfloat16, enabled=shape.uses_bfloat16)(loss)
    if "compiled" in form:
        mode = "reduce-overhead" if "CUDA graphs" in form else None
        loss = torch.compile(loss, dynamic=False, mode=mode)
    arrays = (tasks.support, tasks.support_labels, tasks.query, tasks.query_labels)
    if is_stacked or is_vmapped:
        return peer.create_step(model, loss, [tuple(map(_convert_to_tensor, arrays))]), model
    task_tensors = [tuple(map(_convert_to_tensor, task)) for task in zip(*arrays, strict=True)]
    if memory_format == torch.contiguous_format:
        task_tensors = [tuple(tensor.contiguous() for tensor in task) for task in task_tensors]
    return peer.create_step(model, loss, task_tensors), model


def _list_peer_forms(inner_steps: int) -> list[tuple[str, str]]:
    """Returns the pairs of a form and a memory format. Five inner steps compile too slowly."""
    eager_forms = (
        ["torch.func", *["higher"] * bool(find_spec("higher"))] if inner_steps else ["eager"]
    )
    forms = list(itertools.product(eager_forms, _MEMORY_FORMATS))
    if peer.DEVICE == "cpu":
        return forms + [("compiled", "channels last")] * (inner_steps < 5)
    # A GPU waits on the kernel launches of single tasks.
    if inner_steps:
        return [*forms, ("vmap", "contiguous"), ("compiled, CUDA graphs", "channels last")]
    return [*forms, ("compiled, all tasks at once", "channels last")]


def compare_step(shape: StepShape) -> Row:
    """Times a step against the fastest PyTorch form."""
    jax_step = create_jax_step(shape)
    expected = torch.cat([part.ravel() for part in peer.convert_params(jax_step.gradient)])
    contenders = {"iwml_jax": jax_step.run}
    torch.compiler.reset()
    for form, format_name in _list_peer_forms(shape.inner_steps):
        step, model = _create_peer_step(shape, jax_step, form, _MEMORY_FORMATS[format_name])
        np.testing.assert_allclose(
            step(), jax_step.loss, rtol=0.05 if shape.uses_bfloat16 else 1e-3
        )
        actual = torch.cat([p.grad.ravel() for p in model.parameters() if p.grad is not None])
        error = float((actual - expected).norm() / expected.norm())
        if error > (0.5 if shape.uses_bfloat16 else 0.03):  # Rounding flips some ReLUs and maxima.
            raise AssertionError(f"The gradient of {form} differs from ours by {error:.1%}.")
        contenders[f"{form}, {format_name}"] = step
    times = measure_medians(contenders)
    seconds = times.pop("iwml_jax")
    fastest = min(times, key=times.__getitem__)
    return Row(shape.workload, seconds, times[fastest], f"PyTorch ({fastest})")


def measure_rows(_: BenchmarkFlags) -> Iterator[Row]:
    """Times ProtoNet, and MAML with one and with five inner steps."""
    for inner_steps, shape in itertools.product((0, 1, 5), _CPU_SHAPES):
        yield compare_step(dataclasses.replace(shape, inner_steps=inner_steps))
