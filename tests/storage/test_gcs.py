import threading
from pathlib import Path

import pytest

from iwml_jax.datasets.loading import load_items
from iwml_jax.errors import UserError
from iwml_jax.storage import gcs_sync
from iwml_jax.storage.gcs_lease import Lease, LeaseConflictError
from iwml_jax.storage.gcs_sync import sync_directory
from tests.support.bucket import serve_bucket
from tests.support.image_files import GREY, encode_constant_image, get_values

OUTPUT_DIRECTORY = Path("gs://bucket/runs/out")


@pytest.fixture
def bucket(monkeypatch, tmp_path):
    with serve_bucket(monkeypatch, tmp_path) as server:
        yield server


def test_data_is_downloaded_once_and_follows_changes(bucket):
    def load_values():
        return get_values(load_items("gs://bucket/mini", GREY, True).inputs)

    for name, value in {"mini/a/1": 1, "mini/a/2": 2, "mini/b é/1": 3, "mini2/c/1": 4}.items():
        bucket.put(f"{name}.png", encode_constant_image(value))
    assert load_values() == load_values() == [1, 2, 3]
    assert len(bucket.downloads) == 3
    bucket.put("mini/a/1.png", encode_constant_image(9))
    del bucket.contents["mini/a/2.png"]
    assert load_values() == [9, 3]
    bucket.put("mini/list.csv", b"a/1.png,x\n")
    assert load_items("gs://bucket/mini/list.csv", GREY, True).names == ["gs://bucket/mini/a/1.png"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://bucket/absent", "gs://bucket/absent does not"),
        ("gs://absent/x", "access gs://absent"),
    ],
)
def test_error_names_a_wrong_path(bucket, path, message):
    with pytest.raises(UserError, match=message):
        load_items(path, GREY, True)


def test_files_are_uploaded_during_a_run_and_a_second_run_is_refused(bucket, monkeypatch):
    monkeypatch.setattr(gcs_sync, "UPLOAD_INTERVAL_SECONDS", 0.5)
    with sync_directory(OUTPUT_DIRECTORY) as directory:
        (directory / "first").write_text("1")
        message = "Another run is using gs://bucket/runs/out"
        with pytest.raises(UserError, match=message), sync_directory(OUTPUT_DIRECTORY):
            pass
        assert bucket.contents["runs/out/first"] == b"1"
    assert list(bucket.contents) == ["runs/out/first"]


def test_expired_lease_is_taken_and_its_owner_cannot_renew_it(bucket):
    expired = Lease(OUTPUT_DIRECTORY, 0.1)
    expired.acquire()
    Lease(OUTPUT_DIRECTORY, 0.1).acquire()
    with pytest.raises(LeaseConflictError):
        expired.renew()
    expired.release()
    assert list(bucket.contents) == ["runs/out/.lease"]


def test_lease_without_an_owner_token_expires(bucket):
    bucket.put("runs/out/.lease", b"")
    Lease(OUTPUT_DIRECTORY, 0.1).acquire()
    assert "owner" in bucket.resources["runs/out/.lease"]["metadata"]


def test_lease_survives_writes_that_commit_and_return_503(bucket):
    bucket.failing_methods += ["POST", "DELETE"]
    with sync_directory(OUTPUT_DIRECTORY) as directory:
        (directory / "result").touch()
    assert bucket.failing_methods == []
    assert list(bucket.contents) == ["runs/out/result"]


def test_lease_that_is_released_during_the_wait_is_acquired(bucket):
    first = Lease(OUTPUT_DIRECTORY, 15)
    first.acquire()

    def finish_first_run():
        first.renew()
        first.release()

    timer = threading.Timer(0.2, finish_first_run)
    timer.start()
    Lease(OUTPUT_DIRECTORY, 15).acquire()
    timer.join()
    assert list(bucket.contents) == ["runs/out/.lease"]


def test_files_are_kept_if_the_final_upload_fails(bucket):
    def write_result():
        with sync_directory(OUTPUT_DIRECTORY) as directory:
            (directory / "result").write_text("1")
            bucket.read_only = True

    with pytest.raises(UserError, match="This run's files are in") as error:
        write_result()
    local_directory = str(error.value).rpartition(" in ")[2].removesuffix(".")
    assert Path(local_directory, "result").read_text() == "1"
