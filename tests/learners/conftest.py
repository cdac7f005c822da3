import numpy as np
import pytest

from iwml_jax.data.task import split_task
from iwml_jax.learners.maml import maml
from tests.learners.reference import NETWORK, sample_params


@pytest.fixture
def task(rng):
    return split_task(np.float32(rng.normal(size=(3, 5, 7))), 2)


@pytest.fixture
def params(task, rng):
    return sample_params(maml(NETWORK, 3), task.support, rng)
