import os
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest
from jax._src import compiler

from rsjax.core.xla.programs import make_room_to_compile
from rsjax.native import library
from tests.backends import using

matplotlib.use("Agg")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=15)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of third-party benchmark files (docs/architecture.md). Tests that need it skip without it."""
    folder = Path(os.environ.get("RSJAX_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("the benchmark MDP files are absent; set RSJAX_DATA")
    return folder


def pytest_configure(config):
    """The tests mostly compile, so workers and later runs share a compilation cache. `--cache-clear` empties it."""
    jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_runtest_setup():
    """One worker compiles more programs than a process can hold, many of them through the operators alone."""
    make_room_to_compile()


@pytest.fixture
def quick_compile(monkeypatch):
    """Skip LLVM's optimisations, for tests that compile for seconds and then run for milliseconds."""
    # There the older code generator is a third quicker, and JAX has no switch for it.
    if jax.__version_info__ < (0, 11):
        options = compiler.get_compile_options

        def with_older_generator(*arguments, env_options_overrides=None, **others):
            overrides = {**(env_options_overrides or {}), "xla_cpu_use_fusion_emitters": False}
            return options(*arguments, env_options_overrides=overrides, **others)

        monkeypatch.setattr(compiler, "get_compile_options", with_older_generator)
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture
def kernels():
    """Skip a test that needs the native kernels where they are not compiled. `.ci/run` checks that they are."""
    if isinstance(reason := library.load(), str) or jax.default_backend() != "cpu":
        pytest.skip(f"the native kernels are not in use: {reason}")


@pytest.fixture(params=["jax", "native"])
def backend(request):
    """Run a test on each back end."""
    if request.param == "native":
        request.getfixturevalue("kernels")
    with using(request.param):
        yield request.param
