import os

import jax
import numpy as np
import pytest

from iwml_jax.datasets.script_shift import create_script_split, load_glyph_classes
from iwml_jax.parallel.compiler import lower_cpu_optimization, release_compiled_code
from iwml_jax.parallel.sharding import create_mesh
from iwml_jax.runs.backbones import BACKBONES
from iwml_jax.runs.learners import LEARNERS
from iwml_jax.runs.registries import DATASETS, HEADS, WEIGHTINGS

os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"  # bounds the test that downloads a model
jax.config.update("jax_num_cpu_devices", 8)
# The tests spend most of their time compiling.
os.environ["XLA_FLAGS"] = (
    "--xla_cpu_opt_preset=FAST_COMPILE --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_llvm_disable_expensive_passes=true"
)
lower_cpu_optimization()


@pytest.fixture(scope="session", autouse=True)
def _use_private_cache(tmp_path_factory):
    """Uses one temporary cache for all workers, and one device unless a test asks for more."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "cache"
    jax.config.update("jax_compilation_cache_dir", str(directory / "compiled"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IWML_CACHE", str(directory))
        patch.setattr(create_mesh, "__defaults__", (1,))
        yield


@pytest.fixture(autouse=True)
def _release_compiled_code():
    release_compiled_code()


@pytest.fixture(autouse=True)
def _restore_registries(monkeypatch):
    for registry in (BACKBONES, LEARNERS, WEIGHTINGS, HEADS, DATASETS):
        monkeypatch.setattr(registry, "_components", dict(registry._components))


@pytest.fixture(scope="session")
def glyph_classes(_use_private_cache):
    return load_glyph_classes(16)


@pytest.fixture(scope="session")
def split(glyph_classes):
    return create_script_split(glyph_classes, 0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
