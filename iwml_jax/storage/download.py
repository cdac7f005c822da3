"""Downloads files over HTTP, with retries and verification."""

import hashlib
import logging
import time
from http import HTTPStatus
from pathlib import Path
from typing import BinaryIO

import filelock
import requests

from iwml_jax.errors import UserError
from iwml_jax.storage.atomic import open_atomic

RETRY_DELAYS_SECONDS: tuple[float, ...] = (1, 4, 15, 60)
_USER_AGENT = "iwml_jax (data set downloader)"  # some hosts refuse the default of `requests`
_TIMEOUT_SECONDS = 60
_CHUNK_BYTES = 2**16
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}

_logger = logging.getLogger(__name__)


class _Transfer:
    """Copies a URL to a file, and resumes after a failure if the server's file is unchanged."""

    def __init__(self, url: str, file: BinaryIO) -> None:
        self._url = url
        self._file = file
        self._validator: str | None = None

    def _request_remainder(self) -> None:
        headers = {"User-Agent": _USER_AGENT, "Accept-Encoding": "identity"}
        if self._file.tell() and self._validator:
            headers |= {"Range": f"bytes={self._file.tell()}-", "If-Range": self._validator}
        response = requests.get(self._url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
        with response:
            response.raise_for_status()
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                self._file.seek(0)
                self._file.truncate()
                self._validator = response.headers.get(
                    "ETag", response.headers.get("Last-Modified")
                )
            self._file.writelines(response.iter_content(_CHUNK_BYTES))

    def run_with_retries(self) -> None:
        """Completes the copy, or raises the first permanent error or the last transient one."""
        for delay in RETRY_DELAYS_SECONDS:
            try:
                return self._request_remainder()
            except requests.RequestException as error:
                response = error.response
                if response is not None and response.status_code not in _TRANSIENT_STATUSES:
                    raise
                _logger.warning(
                    "%s: %s. Retrying in %g s.", self._url, _describe_error(error), delay
                )
                time.sleep(delay)
        return self._request_remainder()


def _describe_error(error: Exception) -> str:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code} {error.response.reason}"
    return type(error).__name__ if isinstance(error, requests.RequestException) else str(error)


def _verify_content(path: str, sha256: str | None) -> None:
    with open(path, "rb") as file:
        if sha256 is None:
            if file.read(64).lstrip()[:1] in (b"<", b"{", b""):
                raise ValueError("the server sent an error page")
        elif hashlib.file_digest(file, "sha256").hexdigest() != sha256:
            raise ValueError("its checksum is wrong")


def download_file(url: str, path: Path, sha256: str | None) -> None:
    """Downloads `url` to `path` atomically, unless `path` exists.

    Of the processes and hosts that share the directory, one downloads and the others wait.

    Args:
      url: the file to download.
      path: its destination.
      sha256: the expected digest. If None, only an empty, HTML or JSON response is rejected.
    """
    if path.exists():
        return
    try:
        with filelock.FileLock(path.with_name(f".{path.name}.lock")):
            if path.exists():
                return
            _logger.info("Downloading %s to %s.", url, path)
            with open_atomic(path) as file:
                _Transfer(url, file).run_with_retries()
                file.flush()
                _verify_content(file.name, sha256)
    except (OSError, ValueError) as error:
        raise UserError(
            f"Could not download {url} ({_describe_error(error)}). Save that file in "
            f"{path.parent} yourself, or set `data` to a directory that contains it."
        ) from error
