"""Dataclass fields that carry their help text and valid range."""

import dataclasses
import math
import operator
from typing import Any, Literal, get_args, get_origin

from iwml_jax.errors import UserError

_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "above": (operator.gt, "greater than"),
    "below": (operator.lt, "less than"),
}


def option(default: Any, description: str, **bounds: float) -> Any:
    """Declares a dataclass field as an option, which the commands expose as a flag.

    Args:
      default: the default value, or `dataclasses.MISSING` for a required option.
      description: the flag's help text.
      **bounds: any of `minimum` and `maximum` (inclusive), and `above` and `below` (exclusive).
        They apply to each element of a tuple.
    """
    return dataclasses.field(default=default, metadata={"help": description, "bounds": bounds})


def validate_option(field: dataclasses.Field, value: Any) -> None:
    """Raises `UserError` unless `value` has the field's type and lies within its bounds."""
    if get_origin(field.type) is Literal and value not in get_args(field.type):
        raise UserError(f"`{field.name}` must be one of {get_args(field.type)}, not {value!r}.")
    if value is None and type(None) in get_args(field.type):
        return
    if not (bounds := field.metadata.get("bounds")):
        return
    if value == ():
        raise UserError(f"`{field.name}` needs at least one value.")
    is_integer = int in (field.type, *get_args(field.type))
    for element in value if isinstance(value, tuple) else (value,):
        if not hasattr(element, "__index__" if is_integer else "__float__"):
            expected = "an integer" if is_integer else "a number"
            raise UserError(f"`{field.name}` must be {expected}, not {element!r}.")
        if not math.isfinite(element):
            raise UserError(f"`{field.name}` must be finite, not {element}.")
        for name, bound in bounds.items():
            is_within, relation = _BOUNDS[name]
            if not is_within(element, bound):
                raise UserError(f"`{field.name}` must be {relation} {bound}, not {element}.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Base class of a dataclass whose fields are validated on construction."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            validate_option(field, getattr(self, field.name))
