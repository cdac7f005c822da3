"""Named components, their registries, and their options.

A component is a backbone, learner, weighting, head or data set. If it is a frozen dataclass, its
fields are its options: each is a setting, a flag and a stored key of the same name.
"""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Self

from iwml_jax.errors import UserError

_RESERVED_FIELDS = ("name", "parent")  # Every Linen module has these.


def _is_storable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_storable, value))
    return value is None or isinstance(value, bool | int | float | str)


@dataclasses.dataclass(frozen=True)
class Component[Value]:
    """A component and the name that it is stored under.

    Attributes:
      name: its registered name, or else the name of its function or class.
      value: the component.
      is_registered: whether it was looked up by name.
    """

    name: str
    value: Value
    is_registered: bool = True

    @property
    def fields(self) -> dict[str, dataclasses.Field]:
        """The dataclass fields that are options: those with JSON-compatible values."""
        if not dataclasses.is_dataclass(self.value) or isinstance(self.value, type):
            return {}
        return {
            field.name: field
            for field in dataclasses.fields(self.value)
            if field.name not in _RESERVED_FIELDS and _is_storable(getattr(self.value, field.name))
        }

    @property
    def options(self) -> dict[str, Any]:
        """The current value of each option."""
        return {name: getattr(self.value, name) for name in self.fields}

    def replace_options(self, settings: Mapping[str, Any]) -> Self:
        """Returns the component with those of `settings` that are its options applied."""
        changes = {name: settings[name] for name in self.fields if name in settings}
        if not changes:
            return self
        value: Any = self.value
        return dataclasses.replace(self, value=dataclasses.replace(value, **changes))


class Registry[Value]:
    """The components of one kind, by name."""

    def __init__(self, kind: str, convert: Callable[[Any], Value] = lambda value: value) -> None:
        """Creates an empty registry. `convert` validates and normalises each component."""
        self.kind = kind
        self._convert = convert
        self._components: dict[str, Component[Value]] = {}

    def __contains__(self, name: object) -> bool:
        return name in self._components

    def __iter__(self) -> Iterator[Component[Value]]:
        return iter(self._components.values())

    @property
    def names(self) -> list[str]:
        """The registered names, in order of registration."""
        return list(self._components)

    def _create_component(self, name: str, value: Any, is_registered: bool) -> Component[Value]:
        converted = self._convert(value)
        if not isinstance(value, Hashable):
            raise UserError(f"The {self.kind} {name!r} must be hashable: use a frozen dataclass.")
        return Component(name, converted, is_registered)

    def register(self, name: str, value: Any) -> None:
        """Adds a component, or replaces the one of that name, as when a notebook cell reruns."""
        if not name or not all(character.isalnum() or character in "-_" for character in name):
            raise UserError(f"`name` must consist of letters, digits, '-' and '_', not {name!r}.")
        self._components[name] = self._create_component(name, value, is_registered=True)

    def resolve(self, reference: Any) -> Component[Value]:
        """Returns the component for a registered name, or for an unregistered object."""
        if isinstance(reference, Component):
            return reference
        if not isinstance(reference, str):
            name = getattr(reference, "__name__", type(reference).__name__).strip("<>")
            return self._create_component(name, reference, is_registered=False)
        if reference not in self._components:
            raise UserError(
                f"There is no {self.kind} {reference!r}. Choose from {', '.join(self.names)}, or "
                f"call iwml.register_{self.kind} first."
            )
        return self._components[reference]
