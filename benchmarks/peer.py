"""ProtoNet and MAML in PyTorch, in each of their usual forms."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call, grad
from torch.nn import functional

type Loss = Callable[..., Tensor]  # of a task: support, labels, query, labels
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
torch.backends.cudnn.benchmark = True


class _PerTaskBatchNorm(nn.BatchNorm2d):
    """Batch norm on several tasks' images at once, each task with its own statistics."""

    def __init__(self, filters: int, task_count: int) -> None:
        super().__init__(filters, track_running_stats=False)
        self.task_count = task_count

    def forward(self, x: Tensor) -> Tensor:
        channels_last = x.permute(0, 2, 3, 1)
        flat = channels_last.reshape(self.task_count, -1, self.num_features).float()
        variance, mean = torch.var_mean(flat, 1, correction=0, keepdim=True)
        flat = (flat - mean) * (self.weight * torch.rsqrt(variance + self.eps)) + self.bias
        return flat.to(x.dtype).view(channels_last.shape).permute(0, 3, 1, 2)


def create_conv4(
    channels: int, filters: int, track_statistics: bool = False, task_count: int = 1
) -> nn.Sequential:
    """Creates Conv4. Pooling precedes the ReLU, which is equivalent and faster."""
    layers: list[nn.Module] = []
    for input_channels in (channels, filters, filters, filters):
        convolution = nn.Conv2d(input_channels, filters, 3, padding=1, bias=False)
        norm = nn.BatchNorm2d(filters, track_running_stats=track_statistics)
        norm = _PerTaskBatchNorm(filters, task_count) if task_count > 1 else norm
        layers += [convolution, norm, nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())


def convert_params(params: Any) -> list[Tensor]:
    """Converts Conv4's parameters or gradients to the order and shapes of `parameters()`."""
    arrays = []
    backbone = params["backbone"]
    for block in range(4):
        norm = backbone[f"norm{block}"]
        arrays += [backbone[f"kernel{block}"].transpose(3, 2, 0, 1), norm["scale"], norm["bias"]]
    if head := params.get("head"):
        kernel = head["kernel"].reshape(-1, len(arrays[-1]), len(head["bias"]))
        arrays += [kernel.T.reshape(len(head["bias"]), -1), head["bias"]]
    return [torch.tensor(np.array(array), device=DEVICE) for array in arrays]


def compute_protonet_logits(support: Tensor, query: Tensor, ways: int) -> Tensor:
    """Computes logits from `[..., n, d]` embeddings, with the support sorted by class."""
    prototypes = support.unflatten(-2, (ways, -1)).mean(-2)
    return 2 * query @ prototypes.mT - prototypes.square().sum(-1).unsqueeze(-2)


def create_protonet_loss(model: nn.Module, ways: int) -> Loss:
    """Creates the loss of one task, or the mean loss of stacked tasks."""

    def compute_loss(support: Tensor, _: Tensor, query: Tensor, labels: Tensor) -> Tensor:
        images = torch.cat([support, query], -4)
        features = model(images.flatten(0, -4)).float().unflatten(0, images.shape[:-3])
        with torch.autocast(DEVICE, enabled=False):
            support_features, query_features = features.tensor_split([support.shape[-4]], -2)
            logits = compute_protonet_logits(support_features, query_features, ways)
        return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())

    return compute_loss


def create_func_maml_loss(
    model: nn.Module, steps: int, step_size: float, criterion: Callable[..., Tensor]
) -> Loss:
    """Creates the loss of one task with `torch.func`."""

    def compute_loss_at(params: dict[str, Tensor], inputs: Tensor, labels: Tensor) -> Tensor:
        return criterion(functional_call(model, params, inputs), labels)

    def compute_loss(
        support: Tensor, labels: Tensor, query: Tensor, query_labels: Tensor
    ) -> Tensor:
        params: dict[str, Tensor] = dict(model.named_parameters())
        for _ in range(steps):
            grads = grad(compute_loss_at)(params, support, labels)
            params = {name: value - step_size * grads[name] for name, value in params.items()}
        return compute_loss_at(params, query, query_labels)

    return compute_loss


def create_higher_maml_loss(
    model: nn.Module, steps: int, step_size: float, criterion: Callable[..., Tensor]
) -> Loss:
    """Creates the loss of one task with `higher`."""
    import higher

    sgd = torch.optim.SGD(model.parameters(), step_size)

    def compute_loss(
        support: Tensor, labels: Tensor, query: Tensor, query_labels: Tensor
    ) -> Tensor:
        with higher.innerloop_ctx(model, sgd, copy_initial_weights=False) as (adapted, inner):
            for _ in range(steps):
                inner.step(criterion(adapted(support), labels))
            return criterion(adapted(query), query_labels)

    return compute_loss


def vectorize_loss(loss: Loss) -> Loss:
    """Creates the mean of a one-task loss over stacked tasks."""
    return lambda *tensors: torch.vmap(loss)(*tensors).mean()


def create_step(
    model: nn.Module, loss: Loss, tasks: list[tuple[Tensor, ...]]
) -> Callable[[], float]:
    """Creates an Adam step on these tasks, which returns their mean loss and keeps the gradient."""
    adam = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def step() -> float:
        adam.zero_grad()
        total = torch.zeros((), device=DEVICE)
        for task in tasks:
            task_loss = loss(*task) / len(tasks)
            task_loss.backward()
            total += task_loss.detach()
        adam.step()
        return total.item()

    return step
