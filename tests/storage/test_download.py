import hashlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from iwml_jax.errors import UserError
from iwml_jax.storage.download import download_file
from tests.support.file_server import DISCONNECT, serve_files

CONTENT = b"data" + np.random.default_rng(0).bytes(2**20 - 4)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    with serve_files(monkeypatch) as server:
        server.files["file"] = CONTENT
        yield server


def test_transient_failures_are_retried_and_resumed(server, tmp_path):
    server.failures += [503, DISCONNECT, 429]
    download_file(f"{server.url}/file", tmp_path / "file", SHA256)
    assert (tmp_path / "file").read_bytes() == CONTENT
    ranges = [headers["Range"] for headers in server.request_headers]
    assert ranges == [None, None, "bytes=524288-", "bytes=524288-"]
    assert all(headers["User-Agent"].startswith("iwml_jax") for headers in server.request_headers)


def test_file_that_changes_between_attempts_restarts(server, tmp_path, monkeypatch):
    server.failures.append(DISCONNECT)
    monkeypatch.setattr("time.sleep", lambda _: server.files.update(file=b"new content"))
    download_file(f"{server.url}/file", tmp_path / "file", None)
    assert (tmp_path / "file").read_bytes() == b"new content"


@pytest.mark.parametrize(
    ("failures", "content", "sha256", "message", "request_count"),
    [
        ([403], CONTENT, SHA256, "HTTP 403 Forbidden", 1),
        ([503] * 4, CONTENT, SHA256, "HTTP 503", 4),
        ([DISCONNECT] * 4, CONTENT, None, "ChunkedEncodingError", 4),
        ([], b"other", SHA256, "checksum is wrong", 1),
        ([], b"\n<!doctype html>", None, "error page", 1),
    ],
    ids=["forbidden", "unavailable", "truncated", "checksum", "html"],
)
def test_failure_names_its_cause_and_leaves_no_file(
    server, tmp_path, failures, content, sha256, message, request_count
):
    server.files["file"] = content
    server.failures += failures
    with pytest.raises(UserError, match=message):
        download_file(f"{server.url}/file", tmp_path / "file", sha256)
    assert len(server.request_headers) == request_count
    assert list(tmp_path.glob("file*")) == []


def test_concurrent_callers_download_once(server, tmp_path):
    def download_and_read(_):
        download_file(f"{server.url}/file", tmp_path / "new" / "file", SHA256)
        return (tmp_path / "new" / "file").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(download_and_read, range(4))) == {CONTENT}
    assert len(server.request_headers) == 1
