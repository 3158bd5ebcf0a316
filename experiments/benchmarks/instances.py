"""512 instances of one seed against one instance of 512 seeds, and the set-up of a sweep that fills a GPU."""

import statistics
import time

import rsjax
from rsjax import agents, envs
from rsjax.sweep.arguments import SweepRequest
from rsjax.sweep.cells import prepare_sweep
from rsjax.sweep.devices import Device

RUNS, TURNS = 512, 3
PROBLEMS = {
    "random-linear, S = 3, A = 2": lambda seed: envs.random_linear(seed=seed, states=3, actions=2, dimension=2),
    "random-linear": lambda seed: envs.random_linear(seed=seed),
    "random-tabular": lambda seed: envs.random_tabular(seed=seed),
}


def seconds(problems, seeds, episodes):
    """Of the whole call, and of playing alone."""
    started = time.perf_counter()
    results = rsjax.run(problems, agents.LinearCVaR(), "cvar:0.2", episodes=episodes, seeds=seeds, progress=False)
    return time.perf_counter() - started, results.wall_seconds


def set_up(runs):
    """The seconds from a request to the arguments of its first block on a GPU."""
    started = time.perf_counter()
    request = SweepRequest(envs.zero_mean(), agents.LinearCVaR(), "cvar:0.2", episodes=10_000, seeds=runs)
    block = prepare_sweep(request, Device("gpu")).new_blocks()[0]
    block.job.batch(block.runs, block.width)
    return time.perf_counter() - started


def main():
    print("| problem | episodes | seeds, s | instances, s | ratio | ratio of playing alone |\n" + "|---" * 6 + "|")
    for name, make in PROBLEMS.items():
        instances = {str(seed): make(seed) for seed in range(RUNS)}
        sweeps = [({"0": instances["0"]}, RUNS), (instances, 1)]
        for sweep in sweeps:
            seconds(*sweep, 1)
        for episodes in (1000, 10_000):
            turns = [[seconds(*sweep, episodes) for sweep in sweeps] for _ in range(TURNS)]
            times = [statistics.median(turn[side][0] for turn in turns) for side in (0, 1)]
            ratios = [statistics.median(many[part] / one[part] for one, many in turns) for part in (0, 1)]
            print(f"| {name} | {episodes:,} | " + " | ".join(f"{x:.2f}" for x in times + ratios) + " |", flush=True)
    set_up(1)
    print(f"\nSetting up 65,536 runs takes {statistics.median(set_up(2**16) for _ in range(TURNS)):.2f} s.")


if __name__ == "__main__":
    main()
