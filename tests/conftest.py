import os
from pathlib import Path

import hypothesis
import jax
import matplotlib
import pytest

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


@pytest.fixture
def quick_compile():
    """Skip LLVM's optimisations, for tests that compile for seconds and then run for milliseconds."""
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
