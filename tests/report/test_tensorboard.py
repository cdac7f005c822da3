import struct

import jax
import pytest
from tensorboardX.proto.event_pb2 import Event, SessionLog

from iwml_jax.report.tensorboard import write_scalars
from iwml_jax.runs.progress import ProgressEvent


def send_steps(callback, directory, start, stop, *, total_steps, block_size=5, loss_offset=0):
    """Sends blocks of steps whose loss is `step + loss_offset`, each followed by a validation."""
    fields = {"run_name": "a", "directory": directory, "stage": "learner", "metric": "accuracy"}
    for step in range(start + block_size, stop + 1, block_size):
        losses = tuple(loss_offset + step - lag for lag in reversed(range(block_size)))
        fields |= {"step": step, "total_steps": total_steps}
        callback(ProgressEvent(**fields, losses=losses, validation_score=None))
        callback(ProgressEvent(**fields, losses=(), validation_score=step / total_steps))


def read_events(path):
    """Yields the events of a TFRecord file: length, checksum, payload, checksum."""
    with path.open("rb") as file:
        while header := file.read(12):
            length, _ = struct.unpack("<QI", header)
            yield Event.FromString(file.read(length))
            file.read(4)


def read_scalars(directory, tag):
    """Returns `(step, value)` points, discarding those that a session start supersedes."""
    points = []
    for path in sorted((directory / "tensorboard").iterdir()):
        for event in read_events(path):
            if event.session_log.status == SessionLog.START:
                points = [(step, value) for step, value in points if step < event.step]
            values = (value for value in event.summary.value if value.tag == tag)
            points += [(event.step, value.simple_value) for value in values]
    return points


def test_each_run_gets_its_own_scalars(tmp_path):
    with write_scalars() as callback:
        send_steps(callback, tmp_path / "a", 0, 10, total_steps=10)
        send_steps(callback, tmp_path / "b", 0, 5, total_steps=5, loss_offset=100)
        assert read_scalars(tmp_path / "a", "loss") == [(step, step) for step in range(1, 11)]
    assert read_scalars(tmp_path / "a", "validation") == [(5, 0.5), (10, 1.0)]
    assert read_scalars(tmp_path / "b", "loss") == [(step, 100 + step) for step in range(1, 6)]


def test_long_run_is_averaged_in_windows(tmp_path):
    with write_scalars() as callback:
        send_steps(callback, tmp_path, 0, 69_990, total_steps=70_000, block_size=10)
    losses = read_scalars(tmp_path, "loss")
    assert len(losses) == len(read_scalars(tmp_path, "validation")) == 1000
    assert losses[0] == (70, 35.5)
    assert losses[-1] == (69_990, 69_960.5)


def test_resume_replaces_only_steps_after_checkpoint(tmp_path):
    with write_scalars() as callback:
        send_steps(callback, tmp_path, 0, 15, total_steps=20)
    with write_scalars() as callback:
        send_steps(callback, tmp_path, 10, 20, total_steps=20, loss_offset=100)
    expected = [(step, step if step <= 10 else 100 + step) for step in range(1, 21)]
    assert read_scalars(tmp_path, "loss") == expected
    assert [step for step, _ in read_scalars(tmp_path, "validation")] == [5, 10, 15, 20]


@pytest.mark.parametrize(("process_index", "has_directory"), [(1, True), (0, False)])
def test_nothing_is_written(tmp_path, monkeypatch, process_index, has_directory):
    monkeypatch.setattr(jax, "process_index", lambda: process_index)
    monkeypatch.chdir(tmp_path)
    with write_scalars() as callback:
        send_steps(callback, tmp_path if has_directory else None, 0, 5, total_steps=5)
    assert list(tmp_path.iterdir()) == []
