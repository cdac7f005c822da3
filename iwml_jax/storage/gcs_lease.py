"""A lease that gives one run exclusive use of a `gs://` directory."""

import contextlib
import logging
import time
import uuid
from pathlib import Path
from typing import Any

from iwml_jax.errors import UserError
from iwml_jax.storage.gcs import format_path, open_bucket

LEASE_NAME = ".lease"
_POLLS_PER_TIMEOUT = 30

_logger = logging.getLogger(__name__)


class LeaseConflictError(UserError):
    """Another run holds the lease."""


class Lease:
    """An object that is written only with a precondition on its generation.

    It carries its owner's token, because a write can commit although its response is an error.
    The client's retry then fails the precondition, exactly as if another run had written.
    """

    def __init__(self, directory: Path, timeout_seconds: float) -> None:
        self._directory = directory
        self._timeout_seconds = timeout_seconds
        self._token = uuid.uuid4().hex
        self._generation = 0  # as a precondition, 0 requires that the object does not exist

    def _fetch_blob(self) -> Any:
        with open_bucket(self._directory / LEASE_NAME) as (bucket, name):
            return bucket.get_blob(name)

    def _wait_until_released_or_expired(self, blob: Any) -> None:
        age_seconds = max(time.time() - blob.updated.timestamp(), 0)
        remaining_seconds = self._timeout_seconds - age_seconds
        if remaining_seconds > 0:
            _logger.warning("Waiting up to %.0f s for another run's lease.", remaining_seconds)
        deadline = time.monotonic() + remaining_seconds
        while time.monotonic() < deadline and self._fetch_blob() is not None:
            time.sleep(self._timeout_seconds / _POLLS_PER_TIMEOUT)

    def acquire(self) -> None:
        """Takes the lease once it is released or expired, and raises if its owner renews it."""
        if (blob := self._fetch_blob()) is not None:
            self._wait_until_released_or_expired(blob)
            self._generation = blob.generation
            with contextlib.suppress(LeaseConflictError):
                return self.renew()
            self._generation = 0  # the owner either renewed the lease or released it
        return self.renew()

    def renew(self) -> None:
        """Restarts the timeout. Raises `LeaseConflictError` if another run has taken the lease."""
        with open_bucket(self._directory / LEASE_NAME) as (bucket, name):
            from google.api_core.exceptions import PreconditionFailed

            blob = bucket.blob(name)
            blob.metadata = {"owner": self._token}
            try:
                blob.upload_from_string("", if_generation_match=self._generation)
            except PreconditionFailed as error:
                blob = bucket.get_blob(name)
                if blob is None or (blob.metadata or {}).get("owner") != self._token:
                    raise LeaseConflictError(
                        f"Another run is using {format_path(self._directory)}."
                    ) from error
            self._generation = blob.generation

    def release(self) -> None:
        """Deletes the lease, so that the next run starts without waiting."""
        with open_bucket(self._directory / LEASE_NAME) as (bucket, name):
            from google.api_core.exceptions import NotFound, PreconditionFailed

            # Either error means that the lease is no longer this run's, as after a retried delete.
            with contextlib.suppress(NotFound, PreconditionFailed):
                bucket.delete_blob(name, if_generation_match=self._generation)
