"""The last two Orbax checkpoints of a stage. They hold plain arrays, so any devices can resume."""

import functools
import hashlib
import logging
import shutil
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np

from iwml_jax.errors import UserError
from iwml_jax.parallel.hosts import on_first_host
from iwml_jax.storage.formats import FORMAT_VERSION, check_format_version, get_package_versions

logger = logging.getLogger(__name__)


class _CorruptCheckpointError(Exception):
    """A checkpoint's files are readable, but are incomplete or do not match its digest."""


@functools.cache
def _get_checkpointer() -> Any:
    import orbax.checkpoint as ocp  # The import is slow, and a run without a directory skips it.

    logging.getLogger("absl").setLevel(logging.CRITICAL)  # This module reports each failure.
    options = ocp.options.MultiprocessingOptions(active_processes={0})
    handler = ocp.StandardCheckpointHandler(multiprocessing_options=options)
    return ocp.Checkpointer(handler, multiprocessing_options=options)


def _list_steps(directory: Path) -> list[int]:
    """Returns the steps that have a checkpoint, latest first."""
    steps = (int(path.name) for path in directory.glob("*") if path.name.isdigit())
    return sorted(steps, reverse=True)


def _compute_digest(tree: Any) -> np.ndarray:
    """Returns the SHA-256 of the leaves, because Orbax does not detect every corrupt byte."""
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        digest.update(np.asarray(leaf).tobytes())
    return np.frombuffer(digest.digest(), np.uint8)


def _format_key_path(key_path: Any) -> str:
    return jax.tree_util.keystr(key_path, simple=True, separator="/")


def _get_leaves_by_path(tree: Any) -> dict[str, Any]:
    return {_format_key_path(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _check_readable(path: Path) -> None:
    """Raises the `OSError`, such as a permission error, that Orbax would report as missing data."""
    for child in path.iterdir():
        if child.is_dir():
            _check_readable(child)
        else:
            child.read_bytes()


def _read_checkpoint[Tree](path: Path, template: Tree) -> Tree:
    _check_readable(path)
    checkpointer = _get_checkpointer()
    try:
        stored = checkpointer.restore(path.resolve())
        metadata = checkpointer.metadata(path.resolve()).custom_metadata or {}
    except MemoryError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many types for invalid content.
        raise _CorruptCheckpointError from error
    check_format_version(path, metadata.get("format", FORMAT_VERSION))
    stored_leaves = _get_leaves_by_path(stored.get("progress"))
    expected_leaves = _get_leaves_by_path(template)
    for name in sorted(stored_leaves.keys() | expected_leaves.keys()):
        stored_shape, expected_shape = (
            np.shape(leaves[name]) if name in leaves else "no array"
            for leaves in (stored_leaves, expected_leaves)
        )
        if stored_shape != expected_shape:
            raise UserError(
                f"The checkpoint {path} belongs to a different model or optimiser: at {name} it "
                f"has {stored_shape}, and this run has {expected_shape}. Choose another "
                "`output_directory`."
            )
    tree = jax.tree.map_with_path(lambda path, _: stored_leaves[_format_key_path(path)], template)
    if not np.array_equal(stored.get("digest"), _compute_digest(tree)):
        raise _CorruptCheckpointError
    return tree


@on_first_host
def restore_checkpoint[Tree](directory: Path, template: Tree) -> Tree | None:
    """Returns the latest intact checkpoint, with the structure of `template`, or None.

    A corrupt checkpoint is renamed and logged. Any other failure raises, and changes nothing.
    """
    steps = _list_steps(directory)
    for step, previous_step in zip(steps, [*steps[1:], 0], strict=False):
        path = directory / str(step)
        try:
            return _read_checkpoint(path, template)
        except _CorruptCheckpointError:
            path.rename(directory / f"{step}-damaged-{time.time_ns()}")
            logger.warning(f"The checkpoint {path} is corrupt. Resuming from step {previous_step}.")
    return None


@on_first_host
def save_checkpoint(directory: Path, step: int, tree: object) -> None:
    """Saves `tree` atomically, then removes all checkpoints but this one and the previous one."""
    previous_steps = _list_steps(directory)
    content = {"progress": jax.tree.map(np.asarray, tree), "digest": _compute_digest(tree)}
    metadata = {"format": FORMAT_VERSION, "versions": get_package_versions()}
    try:
        directory.mkdir(parents=True, exist_ok=True)
        _get_checkpointer().save(directory.resolve() / str(step), content, custom_metadata=metadata)
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise UserError(
            f"Could not save step {step} in {directory}; is the disk full? The same command "
            f"resumes from step {max(previous_steps, default=0)}. ({str(error).partition(' [')[0]})"
        ) from error
    finally:
        for temporary_path in directory.glob("*.orbax-checkpoint-tmp*"):
            shutil.rmtree(temporary_path, ignore_errors=True)
    for old_step in previous_steps[1:]:
        shutil.rmtree(directory / str(old_step))
