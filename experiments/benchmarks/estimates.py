"""A dry run's estimate of the time of playing, beside the time that the sweep then takes. Both are in CPU seconds."""

import math
import sys
import time
import warnings

import rsjax
from rsjax import agents, envs
from rsjax.sweep import driver, timing

SOURCES = {"lake": ("gym:FrozenLake8x8-v1", 100), "taxi": ("gym:Taxi-v4", 30)}
LINEAR, PRESET = agents.LinearCVaR(), {"preset": "practical"}
SWEEPS = {  # The problem, the agent, the episodes, the seeds and other arguments.
    "leaps, zero-mean": (envs.zero_mean, LINEAR, 1e12, 32, PRESET),
    "leaps, lake": ("lake", LINEAR, 1e9, 1, PRESET),
    "leaps, taxi": ("taxi", agents.CVaRUCBVI(), 1e7, 1, PRESET),
    "leaps, machine replacement": (envs.machine_replacement, agents.OptimisticMDP(), 1e12, 2, PRESET),
    "every episode, zero-mean": (envs.zero_mean, LINEAR, 30_000, 128, {}),
    "every episode, lake": ("lake", LINEAR, 20_000, 1, {}),
    "every episode, taxi": ("taxi", agents.LinearCVaR(pooled=True), 5000, 1, {}),
    "rare plans, lake": ("lake", agents.Replan(LINEAR, leap=False), 300_000, 1, PRESET),
    "doubling, lake": ("lake", agents.Replan(LINEAR, rule="doubling"), 100_000, 1, PRESET),
    "no table, trading": (envs.trading, agents.NeuralDisRL(), 3000, 1, {"reference": False}),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", rsjax.RsjaxWarning)
    print("| sweep | estimate, s | taken, s | ratio | seconds for each unit of work |\n" + "|---" * 5 + "|")
    for name, (source, agent, episodes, seeds, options) in SWEEPS.items():
        if not any(word in name for word in sys.argv[1:] or [""]):
            continue
        problem = source() if callable(source) else rsjax.load(SOURCES[source][0], horizon=SOURCES[source][1])
        request, chosen = driver.checked(
            problem, agent, "cvar:0.5", episodes=episodes, seeds=seeds, out=None, **options
        )
        sweep = driver.plan_sweep(request, None)[0]
        (job,) = sweep.jobs
        estimate = timing._time_block(job, sweep, "cpu")[1] * math.ceil(seeds / job.width)
        started = time.process_time()
        driver.play_sweep(sweep, driver.RunOptions(None, progress=False), None)  # It has been compiled above.
        taken, work = time.process_time() - started, seeds * job.work(request.episodes)
        print(f"| {name} | {estimate:.1f} | {taken:.1f} | {estimate / taken:.2f} | {taken / work:.1e} |", flush=True)
