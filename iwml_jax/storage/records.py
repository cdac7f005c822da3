"""JSON records that carry their format version."""

import json
from pathlib import Path
from typing import Any

from iwml_jax.errors import UserError
from iwml_jax.storage.atomic import open_atomic
from iwml_jax.storage.formats import FORMAT_VERSION, check_format_version

type Record = dict[str, Any]


def encode_record(record: Record) -> bytes:
    """Serialises `record` with the current format version."""
    return (json.dumps(record | {"format": FORMAT_VERSION}, indent=1) + "\n").encode()


def write_record(path: Path, record: Record) -> None:
    """Writes `record` atomically."""
    with open_atomic(path) as file:
        file.write(encode_record(record))


def read_record(path: Path) -> Record:
    """Reads a record of any released format, including its `format` key."""
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON. Restore it, or move it.") from error
    check_format_version(path, record.get("format") if isinstance(record, dict) else None)
    return record
