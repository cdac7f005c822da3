"""Wraps a Flax Linen module as a `Network`."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from flax.traverse_util import flatten_dict, unflatten_dict

from iwml_jax.errors import UserError
from iwml_jax.models.backbones import MLP, Conv4, ResNet12
from iwml_jax.models.batch_norm import (
    STATISTICS_COLLECTION,
    get_or_compute_moments,
    normalize_channels,
    validate_batch_norm_call,
)
from iwml_jax.models.network import Network, Params, Statistics, flatten_features
from iwml_jax.models.statistics import select_export_statistics, select_momentum
from iwml_jax.ops.inputs import Inputs

_DETERMINISTIC_MODULES = (Conv4, ResNet12, MLP)


def _intercept_batch_norm(
    call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], context: Any
) -> Any:
    """Makes `nn.BatchNorm` use given statistics, or else compute and store the batch's.

    Flax's own layer stops the gradient through the statistics that it stores, which MAML requires.
    """
    if not isinstance(context.module, nn.BatchNorm) or context.method_name != "__call__":
        return call(*args, **kwargs)
    layer: Any = context.module
    x = args[0] if args else kwargs["x"]
    validate_batch_norm_call(layer.axis, x, kwargs.get("mask"))

    def get_param(name: str, initializer: Any) -> Any:
        if layer.has_variable("params", name):
            return layer.get_variable("params", name)
        return layer.scope.param(name, initializer, x.shape[-1:], jnp.float32)

    scale = get_param("scale", layer.scale_init) if layer.use_scale else 1
    bias = get_param("bias", layer.bias_init) if layer.use_bias else 0
    moments = get_or_compute_moments(layer, ("mean", "var"), x)
    return normalize_channels(x, moments, scale, bias, layer.epsilon)


def _intercept_deterministic(
    is_deterministic: bool,
    call: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    context: Any,
) -> Any:
    """Overrides a module's `deterministic` call argument if given, and otherwise its attribute."""
    if context.method_name != "__call__":
        return call(*args, **kwargs)
    positional = dict(zip(inspect.signature(context.orig_method).parameters, args, strict=False))
    if positional.get("deterministic") is not None:
        index = list(positional).index("deterministic")
        args = (*args[:index], is_deterministic, *args[index + 1 :])
    elif kwargs.get("deterministic") is not None:
        kwargs = kwargs | {"deterministic": is_deterministic}
    elif "deterministic" in vars(context.module):
        # The module is frozen, and is a clone that exists only during this `apply`.
        object.__setattr__(context.module, "deterministic", is_deterministic)
    return call(*args, **kwargs)


@contextlib.contextmanager
def _override_layers(is_deterministic: bool) -> Iterator[None]:
    with (
        nn.intercept_methods(_intercept_batch_norm),
        nn.intercept_methods(partial(_intercept_deterministic, is_deterministic)),
    ):
        yield


def linen_network(
    module: nn.Module,
    *,
    variables: Mapping[str, Any] | None = None,
    freeze_statistics: bool = False,
    **arguments: Any,
) -> Network:
    """Wraps a Linen module.

    Dropout is enabled in training and disabled in prediction, whatever the `deterministic` flags.
    `nn.BatchNorm` follows `Network.apply`, whatever its `use_running_average`.

    Args:
      module: maps inputs `[n, ...]` to features `[n, ...]`.
      variables: pretrained variables to start from. Collections other than `params` and
        `batch_stats` are constants.
      freeze_statistics: whether batch norm always uses the `batch_stats` of `variables`.
      **arguments: keyword arguments of each call of `module`.

    Returns:
      A `Network` whose `export` returns variables for `module.apply`.
    """
    if freeze_statistics and variables is None:
        raise UserError("`freeze_statistics` requires the `variables` that hold the statistics.")
    if variables is not None and not variables.keys() & {"params", STATISTICS_COLLECTION}:
        raise UserError(
            f"`variables` must have the collection 'params' or '{STATISTICS_COLLECTION}'. Its keys "
            f"are {sorted(variables)}."
        )
    constants = {name: unfreeze(collection) for name, collection in (variables or {}).items()}
    initial_params = constants.pop("params", {})
    initial_statistics = constants.pop(STATISTICS_COLLECTION, {})

    def init(key: jax.Array, inputs: Inputs) -> Params:
        if variables is not None:
            return initial_params
        with _override_layers(is_deterministic=True):
            collections = module.init(key, inputs, **arguments)
        if unsupported := collections.keys() - {"params", STATISTICS_COLLECTION}:
            raise UserError(
                f"`module` has collections that training cannot update: {sorted(unsupported)}. If "
                "they are constant, pass them in `variables`."
            )
        return collections.get("params", {})

    def apply(
        params: Params,
        statistics: Statistics | None,
        inputs: Inputs,
        key: jax.Array | None = None,
        **options: Any,
    ) -> tuple[jax.Array, Statistics]:
        statistics = statistics or (initial_statistics if freeze_statistics else {})
        # Flax derives any PRNG stream that is not named here from "params".
        rngs = {} if key is None else {"dropout": key, "params": jax.random.fold_in(key, 1)}
        with _override_layers(is_deterministic=key is None):
            features, updated = module.apply(
                constants | {"params": params, STATISTICS_COLLECTION: statistics},
                inputs,
                rngs=rngs,
                mutable=[] if freeze_statistics else [STATISTICS_COLLECTION],
                **arguments,
                **options,
            )
        # A layer that was not called retains its initial statistics.
        statistics = flatten_dict(updated.get(STATISTICS_COLLECTION, statistics))
        statistics = unflatten_dict(flatten_dict(initial_statistics) | statistics)
        return flatten_features(features, inputs), statistics

    def export(params: Params, statistics: Statistics) -> dict[str, Any]:
        statistics = select_export_statistics(statistics, initial_statistics, freeze_statistics)
        collections = constants | {"params": params}
        return collections | {STATISTICS_COLLECTION: statistics} if statistics else collections

    return Network(
        init,
        apply,
        blocks=getattr(module, "tapped_blocks", 0),
        takes_key=type(module) not in _DETERMINISTIC_MODULES,
        init_statistics=(lambda: initial_statistics) if initial_statistics else None,
        statistics_momentum=select_momentum(initial_statistics, freeze_statistics),
        export=export,
    )
