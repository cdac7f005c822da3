import numpy as np
import pytest


@pytest.fixture
def create_run(tmp_path):
    """Returns a function that writes a run's arrays under `tmp_path` and returns its record."""
    run_count = 0

    def create_run(method, scores, *, seed=0, shots=1, metric="accuracy", references=None, **keys):
        nonlocal run_count
        run_count += 1
        run_directory = tmp_path / f"run{run_count}"
        run_directory.mkdir()

        def save_scores(file_name, values):
            # A scalar stands for two test tasks with that mean.
            values = values + np.array([-0.1, 0.1]) if np.isscalar(values) else np.array(values)
            np.save(run_directory / file_name, values)
            ci95 = 1.96 * values.std(ddof=1) / np.sqrt(len(values))
            return {metric: values.mean(), "ci95": ci95, "test_tasks": len(values)}

        np.save(run_directory / "history.npy", keys.pop("history", np.empty((0, 2))))
        record = {"method": method, "shots": shots, "seed": seed, "train_seconds": 10.0 + seed}
        record |= save_scores("scores.npy", scores)
        record["scores"] = f"{run_directory.name}/scores.npy"
        for key, values in (references or {}).items():
            reference = save_scores(f"{key}.npy", values) | {"scores": f"{key}.npy"}
            record.setdefault("references", {})[key] = reference
        return record | keys

    return create_run


@pytest.fixture
def create_runs(create_run):
    """Returns a function that creates seeds 0, 1, ... from `{method: [mean score per seed]}`."""

    def create_runs(means, **keys):
        return [
            create_run(method, mean, seed=seed, **keys)
            for method, seed_means in means.items()
            for seed, mean in enumerate(seed_means)
        ]

    return create_runs
