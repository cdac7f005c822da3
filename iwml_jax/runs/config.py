"""The configuration of a run."""

import copy
import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from iwml_jax.errors import UserError
from iwml_jax.runs.backbones import AUTO, BackboneLike, resolve_backbone
from iwml_jax.runs.components import Component
from iwml_jax.runs.registries import HEADS, LEARNER_HEAD, list_registered_components
from iwml_jax.runs.settings import (
    SETTING_GROUPS,
    BatchSettings,
    DataSettings,
    EvaluationSettings,
    InnerLoopSettings,
    OptimizerSettings,
    PretrainingSettings,
    TaskSettings,
    ValidationSettings,
    get_default_inner_learning_rate,
)

PIPELINE_SETTING_NAMES = frozenset(
    {"backbone", "head"}
    | {field.name for group in SETTING_GROUPS.values() for field in dataclasses.fields(group)}
)


def _normalize_value(name: str, value: Any) -> Any:
    """Makes a value hashable and storable, and resolves a component."""
    if name == "backbone" and not (isinstance(value, str) and value == AUTO):
        return resolve_backbone(value)
    if name == "head" and value is not None:
        return HEADS.resolve(value)
    if isinstance(value, list):
        return tuple(value)
    return value.item() if isinstance(value, np.generic) else value


class RunConfig:
    """The settings of a run, given as flat keyword arguments and read by group.

    A setting is a field of a group in `runs/settings.py`, `backbone`, `head`, or an option of a
    component. Each is also a flag. Settings that are not given take their defaults from the
    backbone, the experiment or the device.

    >>> config = RunConfig(steps=200, backbone="conv4", filters=16)
    >>> config.optimizer.steps, config.backbone.value.filters
    (200, 16)
    """

    task: TaskSettings
    data: DataSettings
    inner_loop: InnerLoopSettings
    optimizer: OptimizerSettings
    pretraining: PretrainingSettings
    batch: BatchSettings
    validation: ValidationSettings
    evaluation: EvaluationSettings

    def __init__(self, **settings: Any) -> None:
        self._explicit: dict[str, Any] = {}
        self._defaults: dict[str, Any] = {}
        self._update(explicit=settings, defaults={})

    def _update(self, explicit: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._explicit = self._explicit | {k: _normalize_value(k, v) for k, v in explicit.items()}
        self._defaults = self._defaults | {k: _normalize_value(k, v) for k, v in defaults.items()}
        settings = self._defaults | self._explicit
        for attribute, group in SETTING_GROUPS.items():
            names = {field.name for field in dataclasses.fields(group)} & settings.keys()
            setattr(self, attribute, group(**{name: settings[name] for name in names}))
        if "inner_learning_rate" not in settings:
            rate = get_default_inner_learning_rate(self.task.ways)
            self.inner_loop = dataclasses.replace(self.inner_loop, inner_learning_rate=rate)

    def __repr__(self) -> str:
        arguments = (
            f"{name}={value.name if isinstance(value, Component) else value!r}"
            for name, value in self._explicit.items()
        )
        return f"RunConfig({', '.join(arguments)})"

    def replace(self, **settings: Any) -> Self:
        """Returns a copy with these settings changed."""
        config = copy.copy(self)
        config._update(explicit=settings, defaults={})
        return config

    def with_defaults(self, **defaults: Any) -> Self:
        """Returns a copy with new defaults. Explicit settings take precedence over them."""
        config = copy.copy(self)
        config._update(explicit={}, defaults=defaults)
        return config

    @property
    def explicit_settings(self) -> Mapping[str, Any]:
        """The settings that were given, as opposed to defaulted."""
        return self._explicit

    def configure[Value](self, component: Component[Value]) -> Component[Value]:
        """Applies the settings that are options of `component`.

        Defaults apply only to a registered component, so an object keeps its own field values.
        """
        defaults = self._defaults if component.is_registered else {}
        return component.replace_options(defaults | self._explicit)

    @property
    def selects_backbone(self) -> bool:
        """Whether `backbone` is "auto", so that the run selects one."""
        return not isinstance((self._defaults | self._explicit).get("backbone"), Component)

    @property
    def backbone(self) -> Component[BackboneLike]:
        """The configured backbone. It is undefined while `selects_backbone` is true."""
        return self.configure((self._defaults | self._explicit)["backbone"])

    @property
    def selects_head(self) -> bool:
        """Whether neither a setting nor a default names a head, so that the run selects one."""
        return not (self._explicit.get("head") or self._defaults.get("head"))

    @property
    def head(self) -> Component[Any]:
        """The configured head, whose value is None for the learner's own `predict`."""
        head = self._explicit.get("head") or self._defaults.get("head")
        return self.configure(head or HEADS.resolve(LEARNER_HEAD))

    def get_settings(self, components: Iterable[Component[Any]]) -> dict[str, Any]:
        """Returns the flat settings of the pipeline and of these components."""
        settings: dict[str, Any] = {
            "backbone": AUTO if self.selects_backbone else self.backbone.name,
            "head": self.head.name,
        }
        for attribute in SETTING_GROUPS:
            settings |= vars(getattr(self, attribute))
        for component in components:
            settings = self.configure(component).options | settings
        return settings

    def validate_names(self, components: Iterable[Component[Any]] = ()) -> None:
        """Raises `UserError` unless each setting is known and valid.

        Args:
          components: components in use, in addition to the registered ones.
        """
        components = [*components, self.head, *([] if self.selects_backbone else [self.backbone])]
        for component in components:
            if conflicts := PIPELINE_SETTING_NAMES & component.fields.keys():
                raise UserError(
                    f"The field {min(conflicts)!r} of {component.name} has the name of a pipeline "
                    "setting. Rename it."
                )
        components += [component for _, component in list_registered_components()]
        known_names = self.get_settings(components).keys()
        for name in sorted(self._explicit.keys() - known_names):
            matches = difflib.get_close_matches(name, known_names, n=1)
            hint = f" Did you mean `{matches[0]}`?" if matches else ""
            raise UserError(f"There is no setting {name!r}.{hint}")
