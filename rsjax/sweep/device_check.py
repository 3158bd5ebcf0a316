"""Whether this machine's device gives the CPU's results, and the same results twice.

Run as a module, it prints the outcomes of the cases that its arguments name, as JSON.
"""

import json
import os
import subprocess
import sys
import warnings

import numpy as np

from rsjax.core import RsjaxWarning
from rsjax.sweep.benchmark import case
from rsjax.sweep.driver import run

SEEDS, EPISODES = 16, 60
_TOLERANCE, _STANDARD_ERRORS = 1e-3, 5


def outcomes(kind: str, name: str) -> np.ndarray:
    """Each seed's regret, or else its Monte Carlo value, after a short sweep on this process's device."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RsjaxWarning)  # The classes of the cases need not meet the theorems' terms.
        results = run(
            *case(kind, name), episodes=EPISODES, seeds=SEEDS, record=EPISODES, reference=False, progress=False
        )
    return results.get("monte_carlo_value", results.cumulative_regret).values.ravel()


def outcomes_on_cpu(cases: list[tuple[str, str]]) -> list[np.ndarray]:
    """`outcomes` from the JAX forms on a CPU. They need a process of their own, since JAX chooses its device once."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "RSJAX_NATIVE": "0"}
    command = [sys.executable, "-m", __name__, json.dumps(cases)]
    printed = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    return [np.array(values) for values in json.loads(printed)]


def agreement(found: np.ndarray, expected: np.ndarray) -> tuple[int, bool]:
    """How many runs agree up to rounding, and whether the device passes.

    Rounding can break a near-tie another way, after which a run differs as another seed would. So a device passes if
    the mean difference is within the rounding or a few standard errors, and some run agrees.
    """
    difference, rounding = found - expected, _TOLERANCE * (1 + np.abs(expected))
    equal, error = int((np.abs(difference) <= rounding).sum()), difference.std(ddof=1) / np.sqrt(len(difference))
    return equal, bool(equal and abs(difference.mean()) <= rounding.mean() + _STANDARD_ERRORS * error)


if __name__ == "__main__":
    print(json.dumps([outcomes(*one).tolist() for one in json.loads(sys.argv[1])]))
