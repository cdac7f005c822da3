"""The output directory: its lock, and the guard against replacing a user's files."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import filelock

from iwml_jax.errors import UserError
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.storage.atomic import open_atomic
from iwml_jax.storage.gcs import format_path, is_gcs_path
from iwml_jax.storage.gcs_sync import sync_directory
from iwml_jax.storage.records import read_record, write_record

# The top-level files that a later command may rewrite.
OUTPUT_FILES = (
    *("results.json", "synthetic.json", "model.npz", "report.html"),
    *("table.md", "table.tex", "table.csv", "times.md", "times.tex", "tables.md"),
)
_MANIFEST_FILE = ".outputs.json"


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _has_format_1_outputs(directory: Path) -> bool:
    """Whether a version that kept no manifest wrote results or a sweep here."""
    paths = [*directory.glob("*/result.json"), *directory.glob("*/*/result.json")]
    for path in [directory / "synthetic.json", *paths]:
        with contextlib.suppress(UserError, OSError):
            if read_record(path)["format"] == 1:
                return True
    return False


def _load_manifest(directory: Path) -> dict[str, list[str]]:
    """Returns the digests of the contents that were written to each output file."""
    if (directory / _MANIFEST_FILE).exists():
        return read_record(directory / _MANIFEST_FILE)["digests"]
    if not _has_format_1_outputs(directory):
        return {}
    paths = [directory / name for name in OUTPUT_FILES]
    return {path.name: [_compute_digest(path.read_bytes())] for path in paths if path.is_file()}


def _check_replaceable(path: Path, manifest: Mapping[str, list[str]]) -> None:
    if not path.exists():
        return
    if not path.is_file() or _compute_digest(path.read_bytes()) not in manifest.get(path.name, ()):
        raise UserError(
            f"iwml_jax did not write {path}, or it was modified since, so it will not be replaced. "
            "Move it, or choose another `output_directory`."
        )


@on_first_host
def check_outputs(directory: Path) -> None:
    """Raises `UserError` if a file that a run would replace is not one that a run wrote."""
    manifest = _load_manifest(directory)
    for name in OUTPUT_FILES:
        _check_replaceable(directory / name, manifest)


@on_first_host
def write_outputs(directory: Path, files: Mapping[str, bytes]) -> None:
    """Writes files atomically. An existing top-level file must be one that this function wrote."""
    manifest = _load_manifest(directory)
    for name in files.keys() & set(OUTPUT_FILES):
        path = directory / name
        _check_replaceable(path, manifest)
        # The manifest also keeps the current digest, so a crash before the write is harmless.
        contents = [files[name], *([path.read_bytes()] if path.exists() else [])]
        manifest[name] = [_compute_digest(content) for content in contents]
    write_record(directory / _MANIFEST_FILE, {"digests": manifest})
    for name, content in files.items():
        with open_atomic(directory / name) as file:
            file.write(content)


@on_first_host
def check_run_directory(directory: Path) -> None:
    """Raises `UserError` if a run's directory has files, but is not one that a run created."""
    has_files = any(path.suffix != ".partial" for path in directory.glob("*"))
    if has_files and not (directory / "run.json").exists():
        raise UserError(
            f"iwml_jax did not create {directory}. Move it, or choose another `output_directory`."
        )


@on_first_host
def _acquire_directory(path: Path, stack: contextlib.ExitStack) -> Path:
    directory = stack.enter_context(sync_directory(path)) if is_gcs_path(path) else path
    directory.mkdir(parents=True, exist_ok=True)
    try:
        stack.enter_context(filelock.FileLock(directory / ".lock").acquire(blocking=False))
    except filelock.Timeout as error:
        raise UserError(
            f"Another run is using {format_path(path)}. Choose another `output_directory`."
        ) from error
    return directory


@contextlib.contextmanager
def lock_run_directory(path: Path) -> Iterator[Path]:
    """Yields the local directory for `path`, locked until the block or the process ends."""
    with contextlib.ExitStack() as stack:
        yield _acquire_directory(path, stack)
