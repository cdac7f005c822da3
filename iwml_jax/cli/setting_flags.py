"""The flags of a run's settings, including the options of registered components."""

import argparse
import dataclasses
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_type_hints

from iwml_jax.cli.flags import add_flag
from iwml_jax.runs.backbones import AUTO, BACKBONES
from iwml_jax.runs.config import RunConfig
from iwml_jax.runs.methods import list_methods
from iwml_jax.runs.registries import HEADS, list_registered_components
from iwml_jax.runs.settings import SETTING_GROUPS

_DESTINATION_PREFIX = "setting:"
_PYTHON_ONLY_SETTINGS = ("optimizer",)


@dataclasses.dataclass(frozen=True, kw_only=True)
class _SettingFlag:
    name: str
    annotation: Any
    description: str
    default: Any


def _list_field_flags(owner: Any, names: Collection[str]) -> Iterator[_SettingFlag]:
    annotations = get_type_hints(type(owner))
    for field in dataclasses.fields(owner):
        if field.name in names and field.name not in _PYTHON_ONLY_SETTINGS:
            yield _SettingFlag(
                name=field.name,
                annotation=annotations[field.name],
                description=field.metadata.get("help", ""),
                default=getattr(owner, field.name),
            )


def _list_model_flags(defaults: RunConfig) -> list[_SettingFlag]:
    backbones = ", ".join([AUTO, *BACKBONES.names, "hf:ID"])
    return [
        _SettingFlag(
            name="backbone",
            annotation=str,
            description=f"{backbones}, or a checkpoint directory.",
            default=defaults.get_settings([])["backbone"],
        ),
        _SettingFlag(
            name="head",
            annotation=str,
            description=f"{', '.join(HEADS.names)}. The default depends on the backbone.",
            default=None,
        ),
    ]


def _list_mentioned_components(words: Collection[str]) -> set[str]:
    """Returns the names of the components that these words or their methods name."""
    methods = [method for name, method in list_methods().items() if name in words]
    return {*words, *(m.learner for m in methods), *(m.weighting for m in methods)}


def add_setting_flags(
    parser: argparse.ArgumentParser,
    defaults: RunConfig,
    words: Sequence[str],
    common_settings: Collection[str] | None = None,
    excluded_settings: Collection[str] = (),
) -> None:
    """Adds a flag for each setting, and `--help-all`.

    Args:
      parser: the parser.
      defaults: supplies the defaults that the help shows.
      words: the command line, and any default methods. `--help` shows a component's options only
        if these name the component, or a method that uses it.
      common_settings: the pipeline settings that `--help` shows. The default is all.
      excluded_settings: settings that get no flag.
    """
    shows_all = "--help-all" in words
    parser.add_argument("--help-all", action="help", help="Show the flags of every setting.")
    mentioned = _list_mentioned_components(words)
    sections: list[tuple[str, list[_SettingFlag], Collection[str] | None]] = [
        ("model", _list_model_flags(defaults), common_settings)
    ]
    for attribute in SETTING_GROUPS:
        group = getattr(defaults, attribute)
        flags = list(_list_field_flags(group, vars(group)))
        sections.append((attribute.replace("_", " "), flags, common_settings))
    components = list_registered_components()
    # Components can share an option. It is listed under one that is mentioned, if any is.
    for kind, component in sorted(components, key=lambda entry: entry[1].name not in mentioned):
        if component.fields:
            flags = list(_list_field_flags(defaults.configure(component).value, component.fields))
            is_mentioned = component.name in mentioned
            sections.append((f"{kind} {component.name}", flags, None if is_mentioned else ()))

    added_names = set(excluded_settings)
    for title, flags, visible_names in sections:
        container = parser.add_argument_group(title)
        for flag in flags:
            if flag.name in added_names:
                continue
            added_names.add(flag.name)
            is_visible = shows_all or visible_names is None or flag.name in visible_names
            description = flag.description if is_visible else None
            destination = _DESTINATION_PREFIX + flag.name
            add_flag(
                container, flag.name, flag.annotation, description, flag.default, dest=destination
            )


def create_config(namespace: argparse.Namespace) -> RunConfig:
    """Returns the configuration in which exactly the given flags are explicit."""
    return RunConfig(
        **{
            name.removeprefix(_DESTINATION_PREFIX): value
            for name, value in vars(namespace).items()
            if name.startswith(_DESTINATION_PREFIX)
        }
    )
