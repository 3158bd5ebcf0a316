"""The best mean of random sparse models, beside QuantEcon's `DiscreteDP`. It needs `pip install quantecon`.

    python experiments/benchmarks/solving_means.py [STATES ...]

Each state has 4 actions with 5 next states. Times are the least CPU seconds of three warm solves. QuantEcon's modified
policy iteration has its default accuracy, 0.001, and rsjax checks a bound of one part in 10⁹.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import quantecon

import rsjax

sys.path.insert(0, str(Path(__file__).parents[2]))
from tests.bellman.models import sparse

CASES = {"horizon 20": (20, 1.0), "horizon 100": (100, 1.0), "discount 0.95": (math.inf, 0.95)}


def timed(function, *arguments):
    """The function's answer, and its least time after a first call."""
    times = []
    for _ in range(4):
        began, answer = time.process_time(), function(*arguments)
        times.append(time.process_time() - began)
    return answer, min(times[1:])


def with_quantecon(problem, horizon):
    if horizon == math.inf:
        return problem.solve("modified_policy_iteration").v[0]
    return quantecon.markov.backward_induction(problem, horizon)[0][0, 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("states", nargs="*", type=int, default=[10**4, 10**5, 10**6])
    print("| states | problem | rsjax | QuantEcon | ratio | difference of the values |\n" + "|---" * 6 + "|")
    for states in parser.parse_args().states:
        for name, (horizon, discount) in CASES.items():
            rows = (mdp := sparse(states, horizon=horizon, discount=discount))._rows
            problem = quantecon.markov.DiscreteDP(rows.mean_reward, rows.matrix, discount, rows.state, rows.action)
            (solution, own), (value, other) = timed(rsjax.solve, mdp, "mean"), timed(with_quantecon, problem, horizon)
            assert solution.exact
            figures = f"{own:.3g} | {other:.3g} | {own / other:.2f} | {abs(solution.value - value):.1g}"
            print(f"| {states:,} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
