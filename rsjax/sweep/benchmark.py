"""A standard problem for each agent, and the speed of its compiled episode loop on this machine's device."""

import time
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from rsjax import agents, envs, hypotheses
from rsjax.agents.registry import KINDS
from rsjax.core import check_choice
from rsjax.core.xla.options import compile_for
from rsjax.envs import registry
from rsjax.mdp import Problem, ProblemLike
from rsjax.sweep.episode import program
from rsjax.sweep.plan.prepare import prepare_sweep
from rsjax.sweep.request.arguments import Request

SIZES: dict[str, dict[str, Any]] = {
    "small": {"states": 3, "actions": 2, "dimension": 2, "horizon": 6, "rewards": 3},
    "large": {"states": 50, "actions": 5, "dimension": 8, "horizon": 20, "rewards": 5},
}
PROBLEMS = {
    "zero-mean": ["linear-cvar"],
    "small": list(KINDS),
    "large": list(KINDS),
    "betting-game": ["linear-cvar", "cvar-ucbvi"],
    "trading": ["neural-disrl"],
}
"""The agents that are tried on each problem. `betting-game` is sparse, and `trading` has no table."""
_SECONDS = 0.25


def cases(problems: Collection[str], kinds: Collection[str] = ()) -> list[tuple[str, str]]:
    """Each kind of agent, or each of `kinds`, with each of these problems that it is tried on."""
    for what, names, known in (("problem", problems, PROBLEMS), ("agent", kinds, KINDS)):
        for name in names:
            check_choice(what, name, list(known))
    return [(kind, name) for name in problems for kind in PROBLEMS[name] if not kinds or kind in kinds]


def case(kind: str, name: str) -> tuple[ProblemLike, agents.Agent, str]:
    """The problem, agent and risk measure of a case. A key of `SIZES` stands for a random linear MDP."""
    problem = _random_linear(kind, SIZES[name]) if name in SIZES else registry.PROBLEMS[name]()
    return problem, getattr(agents, KINDS[kind])(), "entropic:1" if kind in ("rsvi2", "rodi") else "cvar:0.2"


def _random_linear(kind: str, sizes: dict[str, Any]) -> Problem:
    """The confidence-set agents get a class of the problem and others: 16 models, or the laws of 2."""
    problem = envs.random_linear(**sizes)
    if not kind.startswith("rs-disrl"):
        return problem
    count = 2 if kind == "rs-disrl-v" else 16
    models = hypotheses.ModelClass.of(envs.random_linear(seed=seed, **sizes).mdp for seed in range(count))
    if kind != "rs-disrl-v":
        return Problem(problem.mdp, models=models)
    policies = hypotheses.optimal_policies(models, "cvar:0.2")
    return Problem(problem.mdp, values=hypotheses.model_values(models, policies), policies=policies)


def episodes_a_second(kind: str, name: str) -> tuple[float, int]:
    """The speed of one full block of a case, and its width. It is the best of three, in CPU time on a CPU."""
    job, platform = prepare_sweep(Request.of(*case(kind, name), episodes=1000, seeds=1)).jobs[0], jax.default_backend()
    clock, width = time.process_time if platform == "cpu" else time.perf_counter, job.width
    shared, batch = jax.device_put((job.shared, job.batch([(0, 0, 0, seed) for seed in range(width)], width)))
    carry = program.begin(shared, batch)
    advance = compile_for(program.lower(job.options, shared, batch, carry), platform)

    def seconds(episodes: int) -> float:
        bounds, started = np.array([0] + [episodes] * program.stops(width), np.int32), clock()
        jax.block_until_ready(advance(shared, batch, carry, bounds, np.int32(1), np.int32(0)))
        return clock() - started

    seconds(1)
    episodes = 1000 if kind == "neural-disrl" else 1  # Its policy may be scored only once in hundreds of episodes.
    while seconds(episodes) < _SECONDS:
        episodes *= 3
    return width * episodes / min(seconds(episodes) for _ in range(3)), width
