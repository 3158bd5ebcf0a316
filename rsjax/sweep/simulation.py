"""One run as a pure function."""

from typing import Any

import jax
import jax.numpy as jnp

from rsjax import bellman, native
from rsjax.agents import Agent
from rsjax.core import Array, Node, Scalar, check_count, is_traced
from rsjax.core.captured import forget_stale_traces
from rsjax.core.numerics import new_views, to_device
from rsjax.mdp import MDP, Policy, ProblemLike, as_problem
from rsjax.risk import RiskMeasure
from rsjax.sweep.episode import loop
from rsjax.sweep.episode.setup import PreparedProblem, RunParameters, prepare_problem, set_up
from rsjax.sweep.request.arguments import coarsened


class Simulation(Node):
    """The record of one run.

    Attributes:
        cumulative_regret: [episodes], exact. NaN for a problem with no table.
        optimum: The reference for regret, in reward units.
        diagnostics: The agent's diagnostics by name, each [episodes].
        state: The agent's last state.
        policy: The policy that it would hand over.
    """

    cumulative_regret: Array
    optimum: Scalar
    diagnostics: dict[str, jax.Array]
    state: Any
    policy: Policy


def simulate(problem: ProblemLike, agent: Agent, risk: RiskMeasure, key: jax.Array, *, episodes: int) -> Simulation:
    """Run `agent` on `problem`, scored by `risk`. It can be called inside `jax.jit` and `jax.vmap`.

    With ``key=jax.random.key(seed)`` it meets the same draws as that seed of `rsjax.run` on a single problem.
    """
    episodes = check_count("episodes", episodes)
    forget_stale_traces(problem, agent, risk)
    problem, agent, risk = new_views((as_problem(problem), agent, risk))
    optimum: Scalar = jnp.nan
    if isinstance(problem.mdp, MDP):
        if not is_traced(problem.mdp):
            problem = coarsened("the problem", problem).rounded()
        optimum = bellman.plan(problem.mdp, risk).value
    with native.pinned():
        ready = set_up(prepare_problem(problem), agent, risk, optimum, episodes)
        return _simulate(*to_device(new_views(ready)), key, episodes)


@jax.jit(static_argnums=3)
def _simulate(shared: PreparedProblem, parameters: RunParameters, key: jax.Array, episodes: int) -> Simulation:
    def advance(carry: loop.Carry, episode: jax.Array) -> tuple[loop.Carry, dict[str, jax.Array]]:
        carry = loop.play_episode(shared, parameters, carry, key, episode)
        return carry, {name: tally.total for name, tally in carry.summed.items()} | carry.least | carry.latest

    carry, record = jax.lax.scan(advance, loop.begin(shared, parameters, key), jnp.arange(episodes, dtype=jnp.int32))
    regret = record.pop("cumulative_regret", jnp.full(episodes, jnp.nan))
    policy = loop.final_policy(shared, parameters, carry, key, episodes)
    return Simulation(regret, parameters.optimum, record, carry.state, policy)
