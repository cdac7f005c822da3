import os

import numpy as np
import pytest

from iwml_jax.storage.cache import load_cached_array


@pytest.mark.parametrize("truncated_size", [0, 50, 120])
def test_array_is_built_once_and_rebuilt_after_truncation(tmp_path, monkeypatch, truncated_size):
    monkeypatch.setenv("IWML_CACHE", str(tmp_path))
    expected = np.arange(100, dtype=np.uint8).reshape(10, 10)
    builds = []

    def build_blocks():
        builds.append(None)
        return np.split(expected, 2)

    def load_copy():
        return np.array(load_cached_array(["key"], expected.shape, build_blocks))

    load_copy()
    np.testing.assert_array_equal(load_copy(), expected)
    assert len(builds) == 1
    os.truncate(next(tmp_path.rglob("*.raw")), truncated_size)
    np.testing.assert_array_equal(load_copy(), expected)
    assert len(builds) == 2
