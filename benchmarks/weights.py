"""The exact KDE table against the direct computation, which is extrapolated from a sample."""

import resource
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import iwml_jax as iwml
from benchmarks.flags import BenchmarkFlags
from benchmarks.timing import Row, measure_medians
from iwml_jax.importance import kde
from iwml_jax.importance.tasks import create_task_set

_TASK_COUNT = 250_000
_SAMPLE_TASK_COUNT = 25
_TASK_SIZE = 80
_FEATURE_SHAPE = (27_000, 1600)


def measure_rows(_: BenchmarkFlags) -> Iterator[Row]:
    """Uses the paper's sizes: tasks of 80 images, 50 source references and 30 target tasks."""
    rng = np.random.default_rng(0)
    features = jnp.asarray(rng.random(_FEATURE_SHAPE, np.float32))
    tasks = rng.integers(len(features), size=(_TASK_COUNT, _TASK_SIZE), dtype=np.int32)
    references = create_task_set("references", features[tasks[-50:]], None, 3)
    target = create_task_set("target", features[tasks[-80:-50]] + 0.01, None, 3)
    sigma = iwml.median_sigma(features[:256])
    bandwidth = jnp.float32(0.03)
    log_ratios = {}

    def compute_from_table() -> None:
        table = kde.create_kde_table(features, references, target, sigma, bandwidth)
        log_ratios["table"] = jax.device_get(kde.compute_table_log_ratio(table, tasks))

    def compute_directly() -> None:
        sample = features[tasks[:_SAMPLE_TASK_COUNT]]
        source_density, target_density = (
            iwml.log_density(iwml.mmd2_matrix(sample, others.features, sigma), bandwidth)
            for others in (references, target)
        )
        log_ratios["direct"] = jax.device_get(target_density - source_density)

    times = measure_medians({"table": compute_from_table, "direct": compute_directly}, 3)
    np.testing.assert_allclose(
        log_ratios["table"][:_SAMPLE_TASK_COUNT], log_ratios["direct"], atol=2e-3
    )
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    workload = f"Weights for {_TASK_COUNT:,} tasks (peak {peak_gigabytes:.1f} GB)"
    direct_seconds = times["direct"] * _TASK_COUNT / _SAMPLE_TASK_COUNT
    yield Row(workload, times["table"], direct_seconds, "direct MMD matrix")
