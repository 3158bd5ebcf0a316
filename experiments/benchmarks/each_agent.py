"""Episodes a second of every agent through `rsjax.run`, with exact regret, at the demo's size and at a larger one."""

import argparse

import jax

import rsjax
from rsjax import agents, envs, hypotheses
from rsjax.agents.registry import KINDS
from rsjax.sweep.worker import slots

SIZES = {
    "S = 3, A = 2, d = 2, H = 6, M = 3": {"states": 3, "actions": 2, "dimension": 2, "horizon": 6, "rewards": 3},
    "S = 50, A = 5, d = 8, H = 20, M = 5": {"states": 50, "actions": 5, "dimension": 8, "horizon": 20, "rewards": 5},
}
SECONDS = 1.5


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
    """Fill every core with one block, compile, and lengthen the sweep until it can be timed."""
    case = (
        problem_for(kind, sizes),
        getattr(agents, KINDS[kind])(),
        "entropic:1" if kind in ("rsvi2", "rodi") else "cvar:0.2",
    )
    seeds = len(slots()) * 4096 // rsjax.sweep.estimate(*case, episodes=1, seeds=4096).blocks
    episodes, seconds = 2, 0.0
    rsjax.run(*case, episodes=1, seeds=seeds, progress=False)
    while seconds < SECONDS:
        episodes *= int(min(30, max(2, 1.5 * SECONDS / (seconds or SECONDS))))
        results = rsjax.run(*case, episodes=episodes, seeds=seeds, progress=False)
        seconds = results.wall_seconds
    return results.played_episodes / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}\n\n| agent | {' | '.join(SIZES)} |\n|---|---|---|")
    for kind in parser.parse_args().kinds:
        print(f"| `{kind}` | " + " | ".join(f"{rate(kind, sizes):,.0f}" for sizes in SIZES.values()) + " |", flush=True)


if __name__ == "__main__":
    main()
