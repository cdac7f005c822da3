"""`iwml predict` from image files, as a whole process, against `peer_predict.py`."""

import csv
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.flags import BenchmarkFlags
from benchmarks.timing import Row

_WAYS = 10
_SHOTS = 5
_QUERIES = 50
_PEER_IMAGE_SIZES = (56, 84, 112, 168, 224)


def _copy_problem(images: Path, directory: Path) -> None:
    """Copies random images of random classes to `support` and `query` in `directory`."""
    rng = random.Random(0)
    for source in rng.sample(sorted(images.glob("[!.]*/")), _WAYS):
        for index, path in enumerate(rng.sample(sorted(source.glob("[!.]*")), _SHOTS + _QUERIES)):
            destination = directory / ("support" if index < _SHOTS else "query") / source.name
            destination.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, destination)


def _run_predictor(directory: Path, *arguments: str) -> tuple[float, float]:
    """Returns the seconds and the accuracy of a Python command that prints labels as CSV."""
    environment = os.environ | {"IWML_CACHE": str(directory / "cache")}
    start_time = time.perf_counter()
    output = subprocess.check_output(
        [sys.executable, *arguments], cwd=directory, env=environment, text=True
    )
    seconds = time.perf_counter() - start_time
    rows = list(csv.DictReader(output.splitlines()))
    accuracy = sum(Path(row["path"]).parent.name == row["label"] for row in rows) / len(rows)
    print(f"  {accuracy:.1%} in {seconds:.1f} s", file=sys.stderr, flush=True)
    return seconds, accuracy


def measure_rows(flags: BenchmarkFlags) -> Iterator[Row]:
    """Our caches start empty. The peer's image size rises until it is as accurate as we are."""
    if flags.images is None:
        print("Skipping the part predict, which needs --images.", file=sys.stderr)
        return
    peer_script = str(Path(__file__).with_name("peer_predict.py"))
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        _copy_problem(flags.images, directory)
        arguments = ("predict", "--support", "support", "--query", "query")
        seconds, accuracy = _run_predictor(
            directory, "-c", "from iwml_jax.cli import main; main()", *arguments
        )
        for size in _PEER_IMAGE_SIZES:
            peer_seconds, peer_accuracy = _run_predictor(
                directory, peer_script, "support", "query", str(size)
            )
            if peer_accuracy >= accuracy:
                break
    workload = f"`iwml predict`, {_WAYS * (_SHOTS + _QUERIES)} files ({accuracy:.1%})"
    reference = f"transformers and scikit-learn at {size}×{size} ({peer_accuracy:.1%})"
    yield Row(workload, seconds, peer_seconds, reference)
