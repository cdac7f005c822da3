"""An on-disk cache of feature vectors, with one entry per image."""

import contextlib
import hashlib
import logging
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from filelock import FileLock

from iwml_jax.storage.cache import get_cache_directory

_logger = logging.getLogger(__name__)

_SCHEMA = "CREATE TABLE IF NOT EXISTS features (digest BLOB PRIMARY KEY, vector BLOB, checksum INT)"
_CORRUPTION_ERRORS = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")


class FeatureCache:
    """A SQLite table from image digests to float32 vectors, which processes can share.

    Args:
      key: identifies the function that computes the vectors. Each key has its own database.
    """

    def __init__(self, key: str) -> None:
        name = hashlib.sha256(key.encode()).hexdigest()[:32]
        self.path = get_cache_directory() / "features" / f"{name}.sqlite"

    def read(self, digests: Sequence[bytes]) -> dict[bytes, np.ndarray]:
        """Returns the vectors of those `digests` that have an entry with a valid checksum."""
        vectors = {}
        with self._open_transaction() as connection:
            for digest in digests:
                query = "SELECT vector, checksum FROM features WHERE digest = ?"
                for vector, checksum in connection.execute(query, (digest,)):
                    if isinstance(vector, bytes) and zlib.crc32(vector) == checksum:
                        vectors[digest] = np.frombuffer(vector, "<f4")
        return vectors

    def write(self, vectors: Mapping[bytes, np.ndarray]) -> None:
        """Stores `vectors` by digest."""
        blobs = {digest: vector.astype("<f4").tobytes() for digest, vector in vectors.items()}
        rows = [(digest, blob, zlib.crc32(blob)) for digest, blob in blobs.items()]
        with self._open_transaction() as connection:
            connection.executemany("INSERT OR REPLACE INTO features VALUES (?, ?, ?)", rows)

    @contextlib.contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        """Opens a transaction. If the database is corrupt, aborts it and deletes the database."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_suffix(".lock")):
            try:
                connection = self._connect()
            except sqlite3.DatabaseError as error:
                self._delete_if_corrupt(error)
                connection = self._connect()
            try:
                with contextlib.closing(connection), connection:
                    yield connection
            except sqlite3.DatabaseError as error:
                self._delete_if_corrupt(error)

    def _connect(self) -> sqlite3.Connection:
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(contextlib.closing(sqlite3.connect(self.path)))
            connection.execute(_SCHEMA)
            stack.pop_all()
        return connection

    def _delete_if_corrupt(self, error: sqlite3.DatabaseError) -> None:
        if not error.sqlite_errorname.startswith(_CORRUPTION_ERRORS):
            raise OSError(f"Cannot access the feature cache {self.path}: {error}") from error
        _logger.warning("Rebuilding the corrupt feature cache %s: %s", self.path, error)
        self.path.unlink()
