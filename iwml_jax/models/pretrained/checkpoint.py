"""Locates, downloads and reads the files of a Hugging Face checkpoint."""

import contextlib
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from iwml_jax.errors import UserError
from iwml_jax.storage.cache import load_cached_array

_logger = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"

type Tensors = dict[str, np.ndarray]


class WeightsUnavailableError(UserError):
    """The weights are not in the local cache and could not be downloaded."""


def get_local_file(directory: Path, filename: str) -> Path:
    """Returns the path of a file that the checkpoint `directory` must contain."""
    path = directory / filename
    if not path.is_file():
        raise UserError(f"The `backbone` directory {directory} does not contain {filename}.")
    return path


def fetch_hub_file(repository: str, filename: str) -> Path:
    """Returns the path of a Hugging Face repository's file. A cached file needs no network."""
    import httpx2
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        cached_path = hub.try_to_load_from_cache(repository, filename)
        if isinstance(cached_path, str):
            return Path(cached_path)
        # This request fails at once without a network, whereas a download retries with backoff.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, filename))
        _logger.info("Downloading %s of %s.", filename, repository)
        return Path(hub.hf_hub_download(repository, filename))
    except errors.HFValidationError as error:
        raise UserError(f"`backbone` has an invalid repository ID: {error}") from error
    except (errors.RepositoryNotFoundError, errors.RemoteEntryNotFoundError) as error:
        raise UserError(
            f"Hugging Face has no accessible file {filename} in {repository}. `backbone` must name "
            f"a repository with {WEIGHTS_FILE}. For a private or gated one, run 'hf auth login'."
        ) from error
    except (httpx2.HTTPError, OSError) as error:
        raise WeightsUnavailableError(
            f"{filename} of {repository} is not cached, and downloading it failed: {error}\n"
            f"Connect to the network once, or run 'hf download {repository} --local-dir DIRECTORY' "
            "on another machine and pass a copy of that directory as `backbone`."
        ) from error


def read_tensor_shapes(weights_path: Path) -> dict[str, list[int]]:
    """Reads the shape of every tensor from the header of a safetensors file."""
    with _open_weights(weights_path) as file:
        names = file.keys()
        return {name: file.get_slice(name).get_shape() for name in names}


def read_tensors(weights_path: Path) -> Tensors:
    """Reads every tensor of a safetensors file as float32."""
    with _open_weights(weights_path) as file:
        names = file.keys()
        return {name: file.get_tensor(name).astype(np.float32, copy=False) for name in names}


def compute_weights_hash(weights_path: Path) -> str:
    """Returns the SHA-256 of a file, which is read again only after it changes."""
    path = weights_path.resolve()
    status = path.stat()
    identity = ("sha256", str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def hash_file() -> list[np.ndarray]:
        with path.open("rb") as file:
            return [np.frombuffer(hashlib.file_digest(file, "sha256").digest(), np.uint8)]

    return load_cached_array(identity, (32,), hash_file).tobytes().hex()


@contextlib.contextmanager
def _open_weights(weights_path: Path) -> Iterator[Any]:
    import safetensors

    try:
        with safetensors.safe_open(weights_path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise UserError(
            f"{weights_path} is not a valid safetensors file ({error}). Download it again."
        ) from error
