"""Backs a `gs://` output directory with a local directory, and uploads its changes."""

import contextlib
import logging
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from iwml_jax.errors import UserError
from iwml_jax.parallel.interrupts import request_stop
from iwml_jax.storage.cache import get_file_stamp
from iwml_jax.storage.gcs import TRANSFER_THREAD_COUNT, download_tree, format_path, open_bucket
from iwml_jax.storage.gcs_lease import LEASE_NAME, Lease, LeaseConflictError

UPLOAD_INTERVAL_SECONDS = 30.0  # each upload renews the lease
_INTERVALS_PER_LEASE = 3
_EXCLUDED_SUBSTRINGS = (LEASE_NAME, ".lock", ".partial", ".orbax-checkpoint-tmp")

_logger = logging.getLogger(__name__)


class _Uploader:
    """Uploads the changes to a local directory while it holds the remote directory's lease."""

    def __init__(self, remote_directory: Path, local_directory: Path, lease: Lease) -> None:
        self._remote_directory = remote_directory
        self._local_directory = local_directory
        self._lease = lease
        self._uploaded_stamps = self._collect_stamps()

    def _collect_stamps(self) -> dict[str, tuple[int, int]]:
        stamps = {}
        for path in self._local_directory.rglob("*"):
            name = path.relative_to(self._local_directory).as_posix()
            if not any(substring in name for substring in _EXCLUDED_SUBSTRINGS) and path.is_file():
                stamps[name] = get_file_stamp(path)
        return stamps

    def upload_changes(self) -> None:
        """Uploads results after the files that they refer to, and applies deletions last."""
        self._lease.renew()
        stamps = self._collect_stamps()
        changed = {name for name in stamps if stamps[name] != self._uploaded_stamps.get(name)}
        results = {name for name in changed if name.endswith("result.json")}
        with open_bucket(self._remote_directory) as (bucket, root):
            prefix = f"{root}/" if root else ""

            def upload_file(name: str) -> None:
                bucket.blob(prefix + name).upload_from_filename(str(self._local_directory / name))

            with ThreadPoolExecutor(TRANSFER_THREAD_COUNT) as pool:
                list(pool.map(upload_file, changed - results))
                list(pool.map(upload_file, results))
            deleted = [prefix + name for name in self._uploaded_stamps.keys() - stamps.keys()]
            bucket.delete_blobs(deleted, on_error=lambda _: None)
        self._uploaded_stamps = stamps

    def upload_periodically(self, stop_event: threading.Event) -> None:
        """Uploads until `stop_event` is set. The next upload retries whatever failed."""
        while not stop_event.wait(UPLOAD_INTERVAL_SECONDS):
            try:
                self.upload_changes()
            except LeaseConflictError as error:
                request_stop(error)
                return
            except FileNotFoundError:  # an old checkpoint was deleted during its upload
                pass
            except (UserError, OSError) as error:
                _logger.warning("An upload failed, and will be retried: %s", error)


@contextlib.contextmanager
def sync_directory(remote_directory: Path) -> Iterator[Path]:
    """Yields a temporary copy of `remote_directory`, which is kept if its final upload fails."""
    lease = Lease(remote_directory, _INTERVALS_PER_LEASE * UPLOAD_INTERVAL_SECONDS)
    lease.acquire()
    temporary_directory = Path(tempfile.mkdtemp(prefix="iwml-"))
    local_directory = temporary_directory / remote_directory.name
    local_directory.mkdir()
    download_tree(remote_directory, local_directory)
    uploader = _Uploader(remote_directory, local_directory, lease)
    stop_event = threading.Event()
    thread = threading.Thread(target=uploader.upload_periodically, args=(stop_event,), daemon=True)
    thread.start()
    try:
        yield local_directory
    except UserError as error:
        message = str(error).replace(str(local_directory), format_path(remote_directory))
        raise UserError(message) from error
    finally:
        stop_event.set()
        thread.join()
        try:
            uploader.upload_changes()
            lease.release()
        except (UserError, OSError) as error:
            raise UserError(f"{error} This run's files are in {local_directory}.") from error
        shutil.rmtree(temporary_directory)
