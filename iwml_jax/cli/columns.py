"""The flags that select the columns of CSV manifests."""

import dataclasses
from typing import ClassVar

from iwml_jax.datasets.loading import ManifestColumns
from iwml_jax.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ColumnFlags(Options):
    """Base class of the commands that read a user's data."""

    flag_group: ClassVar[str] = "CSV manifests"

    path_column: str | None = option(None, "The heading of a CSV file's image paths.")
    label_column: str | None = option(None, "The heading of a CSV file's labels.")

    @property
    def columns(self) -> ManifestColumns:
        """The selected columns."""
        return ManifestColumns(path_column=self.path_column, label_column=self.label_column)
