"""Wraps a Flax NNX module as a `Network`. NNX is imported on first use, as its import is slow."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from iwml_jax.models.batch_norm import (
    compute_moments,
    normalize_channels,
    validate_batch_norm_call,
)
from iwml_jax.models.network import Network, Params, Statistics, flatten_features
from iwml_jax.models.statistics import select_export_statistics, select_momentum
from iwml_jax.ops.inputs import Inputs


def _format_path(path: tuple[Any, ...]) -> str:
    return "/".join(map(str, path))


def _find_batch_norms(module: Any) -> dict[str, Any]:
    from flax import nnx

    nodes = nnx.iter_graph(module)
    return {_format_path(path): node for path, node in nodes if isinstance(node, nnx.BatchNorm)}


def _create_batch_norm(layer: Any, statistics: Statistics, name: str) -> Callable[..., jax.Array]:
    """Creates the replacement of an `nnx.BatchNorm`. It sets `statistics[name]` if absent."""

    def apply_batch_norm(x: jax.Array, *_: Any, **options: Any) -> jax.Array:
        validate_batch_norm_call(layer.axis, x, options.get("mask"))
        if name not in statistics:
            mean, variance = compute_moments(x)
            statistics[name] = {"mean": mean, "var": variance}
        scale = layer.scale[...] if layer.use_scale else 1
        bias = layer.bias[...] if layer.use_bias else 0
        moments = (statistics[name]["mean"], statistics[name]["var"])
        return normalize_channels(x, moments, scale, bias, layer.epsilon)

    return apply_batch_norm


@functools.cache
def _create_dropout_subclass(layer_class: Any) -> type:
    """Creates a subclass that ignores the `deterministic` call argument."""

    class AttributeControlledLayer(layer_class):
        def __call__(self, *args: Any, deterministic: bool | None = None, **kwargs: Any) -> Any:
            return super().__call__(*args, **kwargs)

    return AttributeControlledLayer


def _configure_dropout(module: Any, key: jax.Array | None) -> None:
    """Seeds every PRNG stream of `module` from `key` in place, or disables dropout if None."""
    from flax import nnx

    module.set_attributes(deterministic=key is None, raise_if_not_found=False)
    for index, (_, node) in enumerate(list(nnx.iter_graph(module))):
        if isinstance(node, nnx.Dropout | nnx.MultiHeadAttention):
            object.__setattr__(node, "__class__", _create_dropout_subclass(type(node)))
            if key is not None and node.rngs is None:
                node.rngs = nnx.data(nnx.RngStream(jax.random.fold_in(key, index), tag="dropout"))
        elif key is not None and isinstance(node, nnx.RngKey):
            node.set_value(jax.random.split(jax.random.fold_in(key, index), node.shape))


def nnx_network(module: Any, *, freeze_statistics: bool = False, **arguments: Any) -> Network:
    """Wraps an NNX module. Training starts from its current state, and does not mutate it.

    Dropout is enabled in training and disabled in prediction, whatever the `deterministic` flags.
    `nnx.BatchNorm` follows `Network.apply`, whatever its `use_running_average`.

    Args:
      module: maps inputs `[n, ...]` to features `[n, ...]`.
      freeze_statistics: whether batch norm always uses the current statistics of `module`.
      **arguments: keyword arguments of each call of `module`.

    Returns:
      A `Network` whose `export` returns a trained copy of `module` in evaluation mode.
    """
    from flax import nnx

    graph, initial_params, *other_states = nnx.split(nnx.clone(module), nnx.Param, ...)
    initial_statistics = {
        name: {"mean": layer.mean[...], "var": layer.var[...]}
        for name, layer in _find_batch_norms(module).items()
    }
    takes_key = any(
        isinstance(node, nnx.RngKey) or "deterministic" in getattr(node, "__dict__", ())
        for _, node in nnx.iter_graph(module)
    )

    def copy_module(params: Params) -> Any:
        module_copy = nnx.merge(graph, params, *other_states, copy=True)
        module_copy.eval()
        return module_copy

    def apply(
        params: Params, statistics: Statistics | None, inputs: Inputs, key: jax.Array | None = None
    ) -> tuple[jax.Array, Statistics]:
        statistics = dict(statistics or (initial_statistics if freeze_statistics else {}))

        def replace_batch_norm(path: tuple[Any, ...], node: Any) -> Any:
            if isinstance(node, nnx.BatchNorm):
                return _create_batch_norm(node, statistics, _format_path(path))
            return node

        module_copy = copy_module(params)
        _configure_dropout(module_copy, key)
        features = nnx.recursive_map(replace_batch_norm, module_copy)(inputs, **arguments)
        # A layer that was not called retains its initial statistics.
        return flatten_features(features, inputs), initial_statistics | statistics

    def export(params: Params, statistics: Statistics) -> Any:
        statistics = select_export_statistics(statistics, initial_statistics, freeze_statistics)
        module_copy = copy_module(params)
        for name, layer in _find_batch_norms(module_copy).items():
            layer.mean.set_value(statistics[name]["mean"])
            layer.var.set_value(statistics[name]["var"])
        return module_copy

    return Network(
        lambda key, inputs: nnx.to_pure_dict(initial_params),
        apply,
        takes_key=takes_key,
        init_statistics=lambda: initial_statistics,
        statistics_momentum=select_momentum(initial_statistics, freeze_statistics),
        export=export,
    )
