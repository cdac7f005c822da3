"""Converts dataclass fields to command-line flags."""

import argparse
import dataclasses
import inspect
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

_METAVARS = {int: "N", float: "X", Path: "PATH", str: "NAME"}


def format_flag(name: str) -> str:
    """Returns the flag of a parameter.

    >>> format_flag("test_tasks")
    '--test-tasks'
    """
    return "--" + name.replace("_", "-")


def _allow_none(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    def parse_optional(text: str) -> Any:
        return None if text == "None" else parse(text)

    parse_optional.__name__ = parse.__name__  # argparse shows it in errors.
    return parse_optional


def _get_argument_options(annotation: Any) -> dict[str, Any]:
    """Returns the arguments of `add_argument` that parse a value of this type."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if origin is Literal:
        return {"type": type(arguments[0]), "choices": arguments}
    if origin is tuple:
        return _get_argument_options(arguments[0]) | {"nargs": "*"}
    if origin in (Union, types.UnionType):
        options = _get_argument_options(arguments[0])
        return options | {"type": _allow_none(options["type"])} if "type" in options else options
    parse = annotation if annotation in _METAVARS else str
    return {"type": parse, "metavar": _METAVARS[parse]}


def _format_help(description: str, default: Any) -> str:
    if default is dataclasses.MISSING or default is None or default is False or default == ():
        return description.replace("%", "%%")
    text = " ".join(map(str, default)) if isinstance(default, tuple) else default
    return f"{description} Default: {text}.".replace("%", "%%").strip()


def add_flag(
    container: Any,
    name: str,
    annotation: Any,
    description: str | None,
    default: Any,
    **options: Any,
) -> None:
    """Adds a flag that is absent from the parsed namespace unless it is given.

    Args:
      container: a parser or an argument group.
      name: the parameter's name. The flag accepts hyphens or underscores.
      annotation: its type.
      description: the help text, or None to hide the flag from the help.
      default: the default to show.
      **options: further arguments of `add_argument`.
    """
    options = _get_argument_options(annotation) | {"default": argparse.SUPPRESS} | options
    help_text = argparse.SUPPRESS if description is None else _format_help(description, default)
    container.add_argument(format_flag(name), help=help_text, **options)
    if "_" in name:
        options |= {"dest": options.get("dest", name), "required": False}
        container.add_argument(f"--{name}", help=argparse.SUPPRESS, **options)


def _create_groups(parser: argparse.ArgumentParser, command_type: type) -> dict[str, Any]:
    """Returns the help section of each field: the `flag_group` of its class, if any."""
    groups: dict[str, Any] = {}
    for base in command_type.__mro__:
        title = vars(base).get("flag_group")
        group = parser.add_argument_group(title) if title else parser
        groups |= dict.fromkeys(inspect.get_annotations(base), group)
    return groups


def add_command_flags(
    parser: argparse.ArgumentParser, command_type: type, defaults: Mapping[str, Any] | None = None
) -> None:
    """Adds a flag for each field of a dataclass. `defaults` replace those of the fields."""
    annotations = get_type_hints(command_type)
    groups = _create_groups(parser, command_type)
    for field in dataclasses.fields(command_type):
        default = (defaults or {}).get(field.name, field.default)
        description = field.metadata["help"]
        if field.metadata.get("is_positional"):
            parser.add_argument(field.name, type=annotations[field.name], help=description)
            continue
        options = {"required": default is dataclasses.MISSING}
        add_flag(
            groups[field.name], field.name, annotations[field.name], description, default, **options
        )


def create_command[Command](
    command_type: type[Command], namespace: argparse.Namespace, **defaults: Any
) -> Command:
    """Creates a dataclass from the flags of `add_command_flags`."""
    names = get_type_hints(command_type).keys() & vars(namespace).keys()
    values = {name: getattr(namespace, name) for name in names}
    tuples = {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
    return command_type(**defaults | values | tuples)
