"""Run the kernels' tests under the address and undefined-behaviour sanitisers. Any arguments go to pytest.

The kernels are built with both in a scratch folder. Python is not built with them, so their runtimes are preloaded.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from rsjax.native.build import build, compiler

FLAGS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-Wall", "-Wextra", "-Werror"]
# Python leaks at exit. XLA's compiler allocates so often that recording each stack would take most of the time.
OPTIONS = "detect_leaks=0:malloc_context_size=0:quarantine_size_mb=4"
CASES = [
    "tests/operators/test_kernels.py",
    "tests/operators/test_leap.py::test_on_true_rewards_a_leap_is_as_single_episodes[native-3-True-True]",
    "tests/operators/test_leap.py::test_the_back_ends_draw_alike_and_follow_the_occupancy[ragged-False-False]",
    "tests/operators/test_leap.py::test_adding_visits_is_adding_their_episodes[native-features and true rewards]",
    "tests/bellman/test_layers.py::test_free_cycles_negative_amounts_and_a_random_start[native]",
    "tests/bellman/test_layers.py::test_the_policy_is_saved_scored_and_exported",
    "tests/bellman/test_layers.py::test_cycles_that_both_gain_and_lose_are_left_to_the_grids",
]  # fmt: skip
TESTS = """
import pathlib, sys, pytest
from rsjax import native
native.FOLDER = pathlib.Path(sys.argv[1])
assert not isinstance(native.load(), str), native.load()
sys.exit(pytest.main(["-q", "--capture=sys", *sys.argv[2:]]))
"""


def runtime(name):
    return subprocess.check_output([*compiler(), f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        build(Path(scratch), FLAGS)
        # The C++ library must be there when the sanitiser starts, or it cannot follow an exception.
        preload = " ".join(map(runtime, ["libasan.so", "libstdc++.so"]))
        # jaxlib 0.10 logs a false alarm about the CPU's features for each program that it reads from its cache.
        environment = os.environ | {"LD_PRELOAD": preload, "ASAN_OPTIONS": OPTIONS, "TF_CPP_MIN_LOG_LEVEL": "3"}
        command = [sys.executable, "-c", TESTS, scratch, *CASES, *sys.argv[1:]]
        sys.exit(subprocess.run(command, cwd=Path(__file__).parents[1], env=environment).returncode)
