"""Episodes a second of CPU time for every agent, with exact regret, at the demo's size and at a larger one."""

import argparse
import time

import jax
import numpy as np

import rsjax
from rsjax import agents, envs, hypotheses
from rsjax.agents.registry import KINDS
from rsjax.core.xla.barriers import compile_for
from rsjax.sweep.episode import program
from rsjax.sweep.plan.jobs import prepare_sweep
from rsjax.sweep.request.arguments import Request

SIZES = {
    "S = 3, A = 2, d = 2, H = 6, M = 3": {"states": 3, "actions": 2, "dimension": 2, "horizon": 6, "rewards": 3},
    "S = 50, A = 5, d = 8, H = 20, M = 5": {"states": 50, "actions": 5, "dimension": 8, "horizon": 20, "rewards": 5},
}
SECONDS = 0.25
CLOCK = time.process_time if jax.default_backend() == "cpu" else time.perf_counter


def problem_for(kind, sizes):
    """A random linear MDP. The confidence-set agents get a class of it and others: 16 models, or the laws of 2."""
    problem = envs.random_linear(**sizes)
    if not kind.startswith("rs-disrl"):
        return problem
    count = 2 if kind == "rs-disrl-v" else 16
    models = hypotheses.ModelClass.of(envs.random_linear(seed=seed, **sizes).mdp for seed in range(count))
    if kind != "rs-disrl-v":
        return rsjax.Problem(problem.mdp, models=models)
    policies = hypotheses.optimal_policies(models, "cvar:0.2")
    return rsjax.Problem(problem.mdp, values=hypotheses.model_values(models, policies), policies=policies)


def rate(kind, sizes):
    """Compile the episode loop of one full block, lengthen it until it can be timed, and take the best of three."""
    agent, risk = getattr(agents, KINDS[kind])(), "entropic:1" if kind in ("rsvi2", "rodi") else "cvar:0.2"
    job = prepare_sweep(Request.of(problem_for(kind, sizes), agent, risk, episodes=1000, seeds=1)).jobs[0]
    shared, batch = jax.device_put((job.shared, job.batch([(0, 0, 0, seed) for seed in range(job.width)], job.width)))
    carry, one = program.begin(shared, batch), np.int32(1)

    def arguments(episodes):
        return shared, batch, carry, np.array([0] + [episodes] * program.STOPS, np.int32), one, one

    advance = compile_for(program.advance.lower(job.options, *arguments(1)), jax.default_backend())

    def seconds(episodes):
        started = CLOCK()
        jax.block_until_ready(advance(*arguments(episodes)))
        return CLOCK() - started

    seconds(1)
    episodes = 1000 if kind == "neural-disrl" else 1  # Its policy may be scored only once in hundreds of episodes.
    while seconds(episodes) < SECONDS:
        episodes *= 3
    return job.width * episodes / min(seconds(episodes) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n\n| agent | {' | '.join(SIZES)} |\n|---|---|---|")
    for kind in parser.parse_args().kinds:
        print(f"| `{kind}` | " + " | ".join(f"{rate(kind, sizes):,.0f}" for sizes in SIZES.values()) + " |", flush=True)


if __name__ == "__main__":
    main()
