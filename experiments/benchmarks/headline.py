"""Episodes a second of 1,024 runs of `zero-mean` with exact regret, through `rsjax run`, beside other programs.

Timings take turns within one run of this script, and the median of each is shown.
"""

import argparse
import re
import statistics
import sys
import tempfile
from pathlib import Path

import jax
import linear_numpy
import numpy as np
from timing import call, rsjax_run

from rsjax import envs

RUNS = 1024


def printed_rate(*command):
    return float(re.search(r"([\d.]+) episodes/s", call(*command).output)[1])


def print_peers(python, scratch):
    problem = envs.zero_mean()
    joint = np.asarray(problem.mdp.joint(), float)[0]
    joint /= joint.sum((-1, -2), keepdims=True)
    np.savez(scratch / "model.npz", moves=joint.sum(-1), pays=joint.sum(-2), features=problem.features)
    print("\n| agent | rlberry-scool, one run, no regret | `rsjax run` | ratio |\n|---|---|---|---|")
    for kind, episodes in (("lsvi-ucb", 500), ("ucbvi", 5000)):
        theirs = printed_rate(
            python, Path(__file__).with_name("rlberry_peer.py"), kind, scratch / "model.npz", episodes
        )
        ours = rsjax_run(scratch, seeds=RUNS, episodes=episodes, agent=f'kind = "{kind}"').rate
        print(f"| `{kind}`, {episodes:,} episodes | {theirs:,.0f} | {ours:,.0f} | {ours / theirs:,.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--yardstick", type=Path, help='a script that takes RUNS EPISODES and prints "N episodes/s"')
    parser.add_argument("--limit", type=Path, help="a C file that does the same")
    parser.add_argument("--rlberry", type=Path, help="the Python of an environment that has rlberry-scool")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch, others = Path(folder), {"NumPy loop, one core": linear_numpy.rate}
        if options.yardstick:
            others["plain `vmap` yardstick"] = lambda: printed_rate(sys.executable, options.yardstick, RUNS, 300)
        if options.limit:
            call(
                "gcc", "-O3", "-march=native", "-ffast-math", "-fopenmp", options.limit, "-o", scratch / "limit", "-lm"
            )
            others["C with fixed shapes"] = lambda: printed_rate(scratch / "limit", RUNS, options.episodes)
        compiling, rates = rsjax_run(scratch, seeds=RUNS, episodes=1).compiling, {}
        for _ in range(options.repeats):
            sweep = rsjax_run(scratch, seeds=RUNS, episodes=options.episodes)
            found = {"`rsjax run`": sweep.rate, "the same, whole process": sweep.episodes / sweep.process.seconds}
            for name, rate in (found | {name: measure() for name, measure in others.items()}).items():
                rates.setdefault(name, []).append(rate)
        medians = {name: statistics.median(values) for name, values in rates.items()}
        print(
            f"jax {jax.__version__} on {jax.devices()[0].device_kind}; the first compilation took {compiling:.1f} s\n"
        )
        print("| program | episodes/s | range | `rsjax run` over this |\n|---|---|---|---|")
        for name, rate in medians.items():
            spread = f"{min(rates[name]):,.0f} to {max(rates[name]):,.0f}"
            print(f"| {name} | {rate:,.0f} | {spread} | {medians['`rsjax run`'] / rate:.3g} |", flush=True)
        if options.rlberry:
            print_peers(options.rlberry, scratch)


if __name__ == "__main__":
    main()
