"""Runs each part of the benchmarks in its own process, and prints one table."""

import argparse
import importlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.flags import BenchmarkFlags
from benchmarks.timing import Row
from iwml_jax.cli.flags import add_command_flags, create_command
from iwml_jax.report.formats import format_markdown


def measure_part(part: str, flags: BenchmarkFlags) -> list[Row]:
    """Returns a part's rows, and prints each as it is measured."""
    rows = []
    for row in importlib.import_module(f"benchmarks.{part}").measure_rows(flags):
        print(*row.format_cells(), sep=" | ", file=sys.stderr, flush=True)
        rows.append(row)
    return rows


def main() -> None:
    """Runs the parts that the command line names."""
    parser = argparse.ArgumentParser(description=BenchmarkFlags.__doc__)
    add_command_flags(parser, BenchmarkFlags)
    flags = create_command(BenchmarkFlags, parser.parse_args())
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Leave GPU memory for PyTorch.
    table = [["Workload", "iwml_jax, s", "Reference, s", "Reference", "Ratio"]]
    for part in flags.parts:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            table += [row.format_cells() for row in pool.submit(measure_part, part, flags).result()]
    print(format_markdown(table))


if __name__ == "__main__":
    # A spawned process cannot import functions from a package's running `__main__`.
    importlib.import_module("benchmarks.__main__").main()
