"""CVaR planning against a NumPy loop, many values of tau against one, and the memory that Taxi needs.

    python experiments/benchmarks/planning.py --data DIR

DIR holds dra-q-la/inventory1.csv, from github.com/MonkieDein/DRA-Q-LA (experiment/domain/csv). Without it, only Taxi is
solved. Times are the best of several repeats, in CPU seconds and on the clock.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import rsjax
from rsjax import bellman, risk
from rsjax.bellman.planners.penalties import StateWindows
from rsjax.bellman.planners.thresholds import shortfall_penalty

TAU = 0.1
TAXI = """
import resource, sys, time, gymnasium, rsjax
name = max(name for name in gymnasium.registry if name.startswith("Taxi-"))
began = time.perf_counter()
solution = rsjax.solve(rsjax.load(f"gym:{name}", horizon=200), "cvar:0.1")
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
seconds = time.perf_counter() - began
print(f"{name}, horizon 200: CVaR {solution.value:g} in {seconds:.1f} s, peak memory {peak / 1e9:.2f} GB")
"""


def numpy_plan(mdp, windows):
    """The optimal CVaR and the tables of actions, by one shifted slice per outcome. The MDP is stationary."""
    lattice, states = mdp.lattice, mdp.num_states
    first, last = (np.broadcast_to(ends, (mdp.horizon + 1, states)) for ends in (windows.first, windows.last))
    outcomes = [
        [
            (
                action,
                [
                    row
                    for row in zip(
                        *(t[0, state, action].tolist() for t in (mdp.probability, mdp.next_state, mdp.shift)),
                        strict=True,
                    )
                    if row[0]
                ],
            )
            for action in np.flatnonzero(mdp.allowed[0, state])
        ]
        for state in range(states)
    ]

    def spread(row, origin, start, stop):
        """The shortfall at positions from `start` to `stop`. It has slope -1 before its window, and is 0 after."""
        before, after = max(origin - start, 0), max(stop - origin - len(row), 0)
        line = np.concatenate([row[0] + np.arange(before, 0, -1), row, np.zeros(after)])
        return line[max(start - origin, 0) :][: stop - start]

    values, tables = [np.zeros(1)] * states, []
    for step in reversed(range(mdp.horizon)):
        start, stop = first[step].min(), last[step].max() + lattice.span
        following = [spread(row, origin, start, stop) for row, origin in zip(values, first[step + 1], strict=True)]
        values = []
        for state in range(states):
            place, width = first[step, state] - start, last[step, state] - first[step, state] + 1
            least, chosen, term = np.full(width, np.inf), np.zeros(width, np.int8), np.empty(width)
            for action, rows in outcomes[state]:
                q = np.zeros(width)
                for probability, to, shift in rows:
                    q += np.multiply(following[to][place + shift : place + shift + width], probability, out=term)
                np.putmask(chosen, q < least, action)
                np.minimum(least, q, out=least)
            values.append(least)
            tables.append(chosen)
    state = mdp.start.argmax()
    thresholds = -np.arange(first[0, state], last[0, state] + 1)
    return lattice.lowest + lattice.step * (thresholds - values[state] / TAU).max(), tables


def timed(function):
    began = np.array([time.process_time(), time.perf_counter()])
    result = function()
    return np.array([time.process_time(), time.perf_counter()]) - began, result


def compare(file, repeats):
    mdp = rsjax.load(file, horizon=10, start=10, resolution=0.01)
    runs = {
        "rsjax, with the policy": lambda: bellman.plan(mdp, risk.CVaR(TAU)).value,
        "NumPy, with the policy": lambda: numpy_plan(mdp, StateWindows.of_lattice(mdp.lattice, shortfall_penalty()))[0],
        "NumPy on rsjax's narrower windows": lambda: numpy_plan(mdp, StateWindows.of_model(mdp, shortfall_penalty()))[
            0
        ],
        "rsjax, the value at 1 tau": lambda: bellman.optimal_cvar(mdp, [TAU])[0],
        "rsjax, the values at 100 taus": lambda: bellman.optimal_cvar(mdp, np.arange(1, 101) / 100)[9],
    }
    firsts = {name: timed(run) for name, run in runs.items()}
    np.testing.assert_allclose([value for _, value in firsts.values()], firsts["NumPy, with the policy"][1], rtol=1e-10)
    best = np.min([[timed(run)[0] for run in runs.values()] for _ in range(repeats)], axis=0)
    print(f"{file.name}, horizon 10, resolution 0.01: {mdp.lattice.size:,} returns\n")
    print("| planner | CPU s | clock s | first call, with compiling, clock s |\n|---|---|---|---|")
    for name, (cpu, clock) in zip(runs, best, strict=True):
        print(f"| {name} | {cpu:.3f} | {clock:.3f} | {firsts[name][0][1]:.2f} |")
    print()
    ratios = {
        "rsjax's speed over NumPy's (target: at least 2)": best[1] / best[0],
        "the same, with NumPy given the narrower windows": best[2] / best[0],
        "the cost of 100 taus over one (target: under 1.5)": best[4] / best[3],
    }
    for name, (cpu, clock) in ratios.items():
        print(f"{name}: {cpu:.2f} by CPU time, {clock:.2f} by the clock")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="the folder that holds dra-q-la/")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    # First, because a child's peak memory counts that of its parent at the fork.
    subprocess.run([sys.executable, "-c", TAXI], check=True)
    if options.data:
        compare(options.data / "dra-q-la" / "inventory1.csv", options.repeats)


if __name__ == "__main__":
    main()
