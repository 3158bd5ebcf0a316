"""The five confidence-set agents against NumPy loops over seeds, and how M-MLE scales with episodes and models.

Planning and compilation are left out on both sides. rsjax also computes every diagnostic, and NumPy none. The NumPy
loop's time is proportional to the seeds, so it runs a few and its rate stands for all. The two mean regrets, NumPy's
and then rsjax's, come from different draws, and show that both sides do the same work.
"""

import argparse
import time

import confidence_numpy as baselines
import numpy as np

import rsjax
from rsjax import agents, envs, risk

MEASURE, SIZES = risk.CVaR(0.3), {"states": 5, "actions": 3, "horizon": 6}


def timed(function):
    """The answer, and the wall and CPU seconds that it took."""
    wall, cpu = time.perf_counter(), time.process_time()
    return function(), np.array([time.perf_counter() - wall, time.process_time() - cpu])


def sweep(problem, agent, episodes, seeds, **options):
    """The results, and the wall and CPU microseconds of one episode of one run, after a first call that compiles."""

    def run(count):
        return rsjax.run(
            problem, agent, [MEASURE], episodes=count, seeds=seeds, record=count, progress=False, **options
        )

    first = timed(lambda: run(1))[1][0]
    results, seconds = timed(lambda: run(episodes))
    # A call has a fixed cost, which is taken off. Short calls are repeated, so that noise in it does not decide.
    repeats = 4 if seconds[1] < 1.5 else 0
    seconds = np.min([seconds, *(timed(lambda: run(episodes))[1] for _ in range(repeats))], 0)
    fixed = np.min([timed(lambda: run(1))[1] for _ in range(repeats + 1)], 0)
    return results, 1e6 * (seconds - fixed) / (episodes * seeds), first


def against_numpy(cases):
    print("| agent | class | seeds × episodes | NumPy, µs | rsjax, µs | ratio | by CPU time | set-up, s | regrets |")
    print("|---" * 9 + "|")
    for name, problem, agent, baseline, seeds, episodes, numpy_seeds in cases:
        results, ours, first = sweep(problem, agent, episodes, seeds)
        run = baseline(problem, MEASURE, agent.resolve(agents.Task.of(problem), MEASURE, episodes).radius)
        regrets, seconds = timed(lambda run=run, k=episodes, n=numpy_seeds: [run(seed, k) for seed in range(n)])
        theirs = 1e6 * seconds / (episodes * numpy_seeds)
        size = " × ".join(map(str, problem.values.counts)) if problem.values else f"{len(problem.models):,}"
        figures = " | ".join(f"{figure:.1f}" for figure in (theirs[0], ours[0], *(theirs / ours), first))
        check = f"{np.mean(regrets):.1f}, {results.cumulative_regret.mean():.1f}"
        print(f"| {name} | {size} | {seeds} × {episodes:,} | {figures} | {check} |", flush=True)


def scaling(small, large, *larger):
    print("\n| M-MLE, 1,000 models, 4 seeds: episodes | µs an episode | CPU µs |\n|---|---|---|")
    for episodes in (10**4, 10**5, 10**6):
        micro = sweep(large, agents.RSDisRLM(), episodes, 4, block_size=4)[1]
        print(f"| {episodes:,} | {micro[0]:.2f} | {micro[1]:.2f} |", flush=True)
    print("\n| agent, 64 seeds | models | µs an episode | CPU µs | arrays, MB |\n|---|---|---|---|---|")
    for estimator, episodes, problems in [("mle", 2000, [small, large, *larger]), ("lsr", 150, [small, large])]:
        for problem in problems:
            agent, name = agents.RSDisRLM(estimator), f"M-{estimator.upper()} | {len(problem.models):,}"
            micro = sweep(problem, agent, episodes, 64)[1]
            memory = rsjax.sweep.estimate(problem, agent, [MEASURE], episodes=episodes, seeds=64).memory
            print(f"| {name} | {micro[0]:.2f} | {micro[1]:.2f} | {memory / 1e6:.1f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--huge", action="store_true", help="also time M-MLE with 10,000 models")
    options = parser.parse_args()
    small, large = (envs.random_models(models=count, **SIZES) for count in (100, 1000))
    values = envs.random_values()
    against_numpy(
        [
            ("M-MLE", large, agents.RSDisRLM("mle"), baselines.model_mle, 256, 10_000, 4),
            ("M-LSR", small, agents.RSDisRLM("lsr"), baselines.model_lsr, 256, 1000, 2),
            ("low rank", envs.random_low_rank(seed=2), agents.RSDisRLLowRank(), baselines.low_rank, 256, 2000, 4),
            ("V-MLE", values, agents.RSDisRLV("mle"), baselines.value_mle, 64, 1000, 4),
            ("V-LSR", values, agents.RSDisRLV("lsr"), baselines.value_lsr, 64, 1000, 2),
        ]
    )
    scaling(small, large, *([envs.random_models(models=10_000, **SIZES)] if options.huge else []))


if __name__ == "__main__":
    main()
