"""A standard problem for each agent, and the speed of its compiled episode loop on this machine's device."""

import time
from typing import Any

import jax
import numpy as np

from rsjax import agents, envs, hypotheses
from rsjax.agents.registry import KINDS
from rsjax.core.xla.barriers import compile_for
from rsjax.mdp import Problem
from rsjax.sweep.episode import program
from rsjax.sweep.plan.jobs import Job

SIZES: dict[str, dict[str, Any]] = {
    "small": {"states": 3, "actions": 2, "dimension": 2, "horizon": 6, "rewards": 3},
    "large": {"states": 50, "actions": 5, "dimension": 8, "horizon": 20, "rewards": 5},
}
_SECONDS = 0.25


def case(kind: str, problem: Problem | str) -> tuple[Problem, agents.Agent, str]:
    """The problem, agent and risk measure for a kind of agent. A key of `SIZES` stands for a random linear MDP."""
    problem = _random_linear(kind, SIZES[problem]) if isinstance(problem, str) else problem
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


def episodes_a_second(job: Job, width: int, episodes: int = 1) -> float:
    """The speed of one block, in CPU time on a CPU. At least `episodes` are timed, and the best of three counts."""
    platform = jax.default_backend()
    clock = time.process_time if platform == "cpu" else time.perf_counter
    cell = next(iter(job.cells))
    shared, batch = jax.device_put((job.shared, job.batch([(*cell, seed) for seed in range(width)], width)))
    carry, one = program.begin(shared, batch), np.int32(1)
    advance = compile_for(program.lower(job.options, shared, batch, carry), platform)

    def seconds(episodes: int) -> float:
        bounds, started = np.array([0] + [episodes] * program.stops(width), np.int32), clock()
        jax.block_until_ready(advance(shared, batch, carry, bounds, one, np.int32(0)))
        return clock() - started

    seconds(1)
    while seconds(episodes) < _SECONDS:
        episodes *= 3
    return width * episodes / min(seconds(episodes) for _ in range(3))
