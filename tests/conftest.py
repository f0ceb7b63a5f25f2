import gc
import os
import tempfile
from types import SimpleNamespace

# Each core has a worker of its own, and idle threads of BLAS and OpenMP would spin beside it.
os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import hypothesis
import jax
import numpy as np
import pytest

# Collecting a doctest in `methods/dp_sgd/` first would hide the function of that name.
import labeldp_jax.methods  # noqa: F401
from labeldp_jax.app.run.labels import RunLabels

jax.config.update("jax_num_cpu_devices", 4)
# The tests are small, so compiling them takes longer than running them.
os.environ["XLA_FLAGS"] = (
    "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true "
    "--xla_cpu_parallel_codegen_split_count=1"
)
if jax.__version_info__ < (
    0,
    11,
):  # Later ones have only the emitters that compile slowly.
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"

jax.config.update("jax_traceback_in_locations_limit", 0)

# One device is quicker. The tests of several ask for them.
jax.config.update("jax_default_device", jax.devices()[0])

gc.set_threshold(100_000)  # Tracing makes many objects, and few are garbage.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, max_examples=25, deadline=None, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _scratch_caches(tmp_path_factory, pytestconfig):
    """Keeps the user's cache out of it, and keeps compiled programs between test runs."""
    os.environ["LABELDP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["LABELDP_STATE"] = str(tmp_path_factory.mktemp("state"))
    compiled = pytestconfig.rootpath / ".pytest_cache" / "compiled"
    settings = {
        "compilation_cache_dir": str(compiled),
        "persistent_cache_min_compile_time_secs": 0.02,
    }
    for name, value in settings.items():
        jax.config.update(f"jax_{name}", value)
        # For the processes that tests start.
        os.environ[f"JAX_{name.upper()}"] = str(value)


@pytest.fixture(scope="session")
def _states(tmp_path_factory):
    return tmp_path_factory.mktemp("states")


@pytest.fixture(autouse=True)
def _new_machine(_states, monkeypatch):
    """Gives each test a history of releases of its own."""
    monkeypatch.setenv("LABELDP_STATE", tempfile.mkdtemp(dir=_states))


@pytest.fixture
def seeded_secret_keys(monkeypatch):
    """Makes the operating system's randomness repeatable, for tests that need secret noise."""
    entropy = SimpleNamespace(token_bytes=np.random.default_rng(0).bytes)
    monkeypatch.setattr("labeldp_jax.randomness.keys.secrets", entropy)


@pytest.fixture
def no_new_noise(monkeypatch):
    """Fails a run that draws a release, where it should find them all in its private folder."""
    draw = RunLabels._draw

    def stored_only(self, name, about, fresh):
        return draw(self, name, about, lambda: pytest.fail(f"{name} was drawn again"))

    monkeypatch.setattr(RunLabels, "_draw", stored_only)
