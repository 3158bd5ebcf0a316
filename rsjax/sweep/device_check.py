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
# In so few episodes, the default bonuses of these agents would hide all that they learn.
_SLOW_TO_LEARN, _BONUS = ("ucbvi", "rsvi2", "rodi"), 0.001


def outcomes(kind: str, name: str) -> np.ndarray:
    """Each seed's regret, or else its Monte Carlo value, after a short sweep on this process's device."""
    problem, agent, risk = case(kind, name)
    if kind in _SLOW_TO_LEARN:
        agent = agent.replace(bonus=_BONUS)
    results = run(
        problem, agent, risk, episodes=EPISODES, seeds=SEEDS, record=EPISODES, reference=False, progress=False
    )
    return results.get("monte_carlo_value", results.cumulative_regret).values.ravel()


def outcomes_on_cpu(cases: list[tuple[str, str]]) -> list[np.ndarray]:
    """`outcomes` from the JAX forms on a CPU. They need a process of their own, since JAX chooses its device once."""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "RSJAX_NATIVE": "0"}
    command = [sys.executable, "-m", __name__, json.dumps(cases)]
    child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=False)
    if child.returncode:
        raise ChildProcessError(f"the reference runs on the CPU ended with status {child.returncode}.")
    return [np.array(values) for values in json.loads(child.stdout)]


def agreement(found: np.ndarray, expected: np.ndarray) -> tuple[int, bool]:
    """How many runs agree up to rounding, and whether the device passes.

    Rounding can break a near-tie another way, after which a run differs as another seed would. So a device passes if
    most runs agree, and the mean difference is within the rounding and a few standard errors.
    """
    difference, rounding = found - expected, _TOLERANCE * (1 + np.abs(expected))
    equal, error = int((np.abs(difference) <= rounding).sum()), difference.std(ddof=1) / np.sqrt(len(difference))
    unbiased = abs(difference.mean()) <= rounding.mean() + _STANDARD_ERRORS * error
    return equal, bool(2 * equal > len(difference) and unbiased)


if __name__ == "__main__":
    warnings.simplefilter("ignore", RsjaxWarning)
    print(json.dumps([outcomes(*one).tolist() for one in json.loads(sys.argv[1])]))
