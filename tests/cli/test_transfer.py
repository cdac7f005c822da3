import numpy as np
import pytest

from experiments import eurosat
from iwml_jax.cli.experiment import ExperimentFlags
from iwml_jax.data.preprocessing import Preprocessing
from iwml_jax.errors import UserError
from iwml_jax.runs.config import RunConfig
from tests.cli.test_cross_domain import write_eurosat, write_images


def load_problem(root):
    flags = ExperimentFlags(data=root)
    return eurosat.EXPERIMENT.load_problem(flags, RunConfig(), Preprocessing(16, 3), 1, 0)


def test_target_has_every_unlabelled_image_in_random_order(tmp_path, rng):
    for part in ("train", "val", "test"):
        directory = tmp_path / "miniImageNet" / part
        write_images(directory, 2, 2, rng)
        for path in list(directory.iterdir()):
            path.rename(directory / f"{part}{path.name}")
    write_eurosat(tmp_path, 10, 6, rng)

    problem = load_problem(tmp_path)
    assert problem.train.dataset.names == ("train/train0", "train/train1")
    target = problem.target.inputs
    test_inputs = problem.test.dataset.inputs[:]
    assert (len(target), len(test_inputs)) == (50, 30)
    assert len({image.tobytes() for image in [*target, *test_inputs]}) == 80
    is_same_class = np.abs(np.diff(target.mean((1, 2)), axis=0)).max(1) < 5
    assert is_same_class.mean() < 0.5  # In class order, it would be 45 / 49.


def test_missing_data_is_refused():
    with pytest.raises(UserError, match="needs `data`, with miniImageNet and EuroSAT"):
        load_problem(None)
