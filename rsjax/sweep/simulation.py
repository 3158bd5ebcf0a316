"""One run as a pure function."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax import bellman, native
from rsjax.agents.base import Agent
from rsjax.core.checks import check_count, is_traced
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import fresh, to_device
from rsjax.mdp import MDP, Policy
from rsjax.mdp.problem import ProblemLike, as_problem
from rsjax.risk import RiskMeasure
from rsjax.sweep import loop
from rsjax.sweep.request import coarsened


class Simulation(Node):
    """The record of one run.

    Attributes:
        cumulative_regret: [episodes], exact. NaN for a problem with no table.
        optimum: The reference for regret, in reward units.
        diagnostics: The agent's diagnostics by name, each [episodes].
        state: The agent's last state.
        policy: The policy that it would hand over.
    """

    cumulative_regret: Leaf
    optimum: Leaf
    diagnostics: dict[str, Leaf]
    state: Any
    policy: Policy


def simulate(problem: ProblemLike, agent: Agent, risk: RiskMeasure, key: jax.Array, *, episodes: int) -> Simulation:
    """Run `agent` on `problem`, scored by `risk`. It can be called inside `jax.jit` and `jax.vmap`.

    With ``key=jax.random.key(seed)`` it meets the same draws as that seed of `rsjax.run` on a single problem.
    """
    episodes = check_count("episodes", episodes)
    problem, agent, risk = fresh((as_problem(problem), agent, risk))
    optimum: Leaf = jnp.nan
    if isinstance(problem.mdp, MDP):
        if not is_traced(problem.mdp):
            problem = coarsened("the problem", problem).rounded()
        optimum = bellman.plan(problem.mdp, risk).value
    with native.pinned():
        ready = loop.set_up(loop.share(problem), agent, risk, optimum, episodes)
        return _simulate(*to_device(fresh(ready)), key, episodes)


@jax.jit(static_argnums=3)
def _simulate(shared: loop.Shared, setting: loop.Setting, key: jax.Array, episodes: int) -> Simulation:
    def advance(carry: loop.Carry, episode: jax.Array) -> tuple[loop.Carry, dict[str, jax.Array]]:
        carry = loop.play_episode(shared, setting, carry, key, episode)
        return carry, {name: tally.total for name, tally in carry.summed.items()} | carry.least | carry.latest

    carry, record = jax.lax.scan(advance, loop.begin(shared, setting, key), jnp.arange(episodes, dtype=jnp.int32))
    regret = record.pop("cumulative_regret", jnp.full(episodes, jnp.nan))
    return Simulation(
        regret, setting.optimum, record, carry.state, loop.final_policy(shared, setting, carry, key, episodes)
    )
