"""`rsjax.solve` with its default settings on problems of a real size, each in a process of its own.

    python experiments/benchmarks/solving.py [NAME ...]

Times run from the built problem to the answer, and include compiling. The last rows are ten times the horizon or the
states of an earlier one. A policy that acts on the true rewards is also played for 100,000 episodes.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import rsjax
from rsjax.mdp import BudgetPolicy, Distribution, rollout

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.bellman import models

CASES = {
    "put": (models.put, "cvar:0.7"),
    "maintenance": (models.maintenance, "cvar:0.05"),
    "maintenance, discounted": (lambda: models.maintenance(400, 0.98), "cvar:0.05"),
    "maintenance, no horizon": (lambda: models.maintenance(math.inf, 0.98), "cvar:0.05"),
    "maintenance, VaR": (models.maintenance, "var:0.05"),
    "maintenance, Wang": (models.maintenance, "wang:0.75"),
    "clinic": (models.clinic, "cvar:0.9"),
    "coins": (models.coins, "cvar:0.1"),
    "maintenance, longer": (lambda: models.maintenance(520), "cvar:0.05"),
    "maintenance, discounted, longer": (lambda: models.maintenance(4000, 0.98), "cvar:0.05"),
    "maintenance, larger": (lambda: models.maintenance(levels=2000), "cvar:0.05"),
    "clinic, longer": (lambda: models.clinic(horizon=5000), "cvar:0.9"),
    "clinic, larger": (lambda: models.clinic(states=7160), "cvar:0.9"),
}


def simulated(solution, batches=10):
    """The measure of 100,000 episodes, with two standard errors."""
    with jax.enable_x64(True):
        play = jax.jit(jax.vmap(lambda mdp, policy, key: rollout(mdp, policy, key).so_far[-1], (None, None, 0)))
        keys = jax.random.split(jax.random.key(0), (batches, 100_000 // batches))
        returns = np.array([play(solution.mdp._with(shift=None), solution.policy, batch) for batch in keys])
    values = [solution.risk(Distribution.from_samples(x).in_sense(solution.sense)) for x in (returns.ravel(), *returns)]
    return f"{values[0]:,.5g} ± {2 * np.std(values[1:], ddof=1) / batches**0.5:.2g}"


def measure(name):
    make, spec = CASES[name]
    mdp, began = make(), time.perf_counter()
    solution = rsjax.solve(mdp, spec)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    width = (solution.upper - solution.lower) / abs(solution.value)
    bracket = "exact" if solution.exact else f"{solution.lower:,.5g} to {solution.upper:,.5g} ({width:.2%})"
    bracket += f", limited by {solution.limit}" * bool(solution.limit)
    played = simulated(solution) if isinstance(solution.policy, BudgetPolicy) and not mdp.infinite_horizon else ""
    cells = [name, f"{mdp.num_states:,}", mdp.horizon, spec, f"{solution.value:,.5g}", bracket, played]
    print(json.dumps([[*map(str, cells), f"{seconds:.1f}", f"{peak / 1e9:.2f}"], seconds]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES), help="the problems to solve; by default all")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    options, times = parser.parse_args(), {}
    if options.one:
        measure(options.one)
        return
    print(
        "| problem | states | horizon | measure | value | bracket | simulated | seconds | GB | time over the original |"
    )
    print("|---" * 10 + "|")
    for name in options.names:
        cells, times[name] = json.loads(subprocess.check_output([sys.executable, __file__, "--one", name]))
        original = times.get(name.rpartition(", ")[0]) if name.endswith(("longer", "larger")) else None
        print("|", " | ".join([*cells, f"{times[name] / original:.1f}" if original else ""]), "|", flush=True)


if __name__ == "__main__":
    main()
