"""One run's episodes, as pure functions. `rsjax.simulate` and the compiled program of a sweep both call these."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents import Agent, Audit, Context, Decision, Truth
from rsjax.agents.protocol import checked_decision
from rsjax.core import Index, InputError, Node
from rsjax.core.numerics import Sum, member
from rsjax.core.xla.barriers import materialise
from rsjax.core.xla.branches import replace_if
from rsjax.mdp import MDP, Environment, Policy, TablePolicy, Trajectory, rollout, tabulate
from rsjax.sweep.episode.scoring import monte_carlo, score
from rsjax.sweep.episode.setup import PreparedProblem, RunParameters
from rsjax.sweep.names import OUTLINE_VARIABLES, RUN_DIMENSIONS

# Each draw comes from (run, stream, episode), never from a position in a batch or a chunk.
WORLD_STREAM, _INIT, _PLAN, _UPDATE, _SCORE = range(5)


class Carry(Node):
    """All that one run carries from episode to episode: the agent's state and, apart from it, the tallies."""

    state: Any
    summed: dict[str, Sum]
    least: dict[str, jax.Array]
    latest: dict[str, jax.Array]
    scored: tuple[jax.Array, jax.Array] | None = None
    """The return law and the regret of the last episode, for an agent whose policies are `repeated`."""


def stream(key: jax.Array, name: int, episode: Index) -> jax.Array:
    """The key of one stream of one episode of the run with `key`."""
    return jax.random.fold_in(jax.random.fold_in(key, name), episode)


def begin(shared: PreparedProblem, parameters: RunParameters, key: jax.Array) -> Carry:
    """The carry before the first episode."""
    with jax.default_matmul_precision("highest"):
        state = parameters.agent.init(_context(shared, parameters, 0), stream(key, _INIT, 0))
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.result_type(leaf)), state)
    after, audit, scored = jax.eval_shape(_play, shared, parameters, state, None, key, jnp.int32(0))
    _check_state(parameters.agent, state, after)
    return Carry(
        state,
        {name: Sum.of(0.0) for name in audit.summed or {}},
        {name: jnp.asarray(jnp.inf, float) for name in audit.least or {}},
        {name: jnp.asarray(jnp.nan, float) for name in audit.latest or {}},
        jax.tree.map(jnp.zeros_like, scored),
    )


def play_episode(
    shared: PreparedProblem, parameters: RunParameters, carry: Carry, key: jax.Array, episode: Index
) -> Carry:
    """Plan, play, score and learn. `episode` counts from 0."""
    state, audit, scored = _play(shared, parameters, carry.state, carry.scored, key, episode)
    return Carry(
        state,
        {name: carry.summed[name].add(value) for name, value in (audit.summed or {}).items()},
        {name: jnp.minimum(carry.least[name], value) for name, value in (audit.least or {}).items()},
        {name: jnp.asarray(value, float) for name, value in (audit.latest or {}).items()},
        scored,
    )


def final_policy(
    shared: PreparedProblem, parameters: RunParameters, carry: Carry, key: jax.Array, episodes: Index
) -> Policy:
    """The policy that the agent would hand over after this many episodes."""
    with jax.default_matmul_precision("highest"):
        context = _context(shared, parameters, episodes)
        return parameters.agent.final_policy(context, carry.state, stream(key, _PLAN, episodes))


def sampled_score(
    shared: PreparedProblem, parameters: RunParameters, carry: Carry, key: jax.Array, episodes: Index, rollouts: int
) -> dict[str, jax.Array]:
    """The Monte Carlo score of `final_policy`."""
    policy = final_policy(shared, parameters, carry, key, episodes)
    return monte_carlo(shared.world, policy, parameters.risk, stream(key, _SCORE, episodes), rollouts)


def _context(shared: PreparedProblem, parameters: RunParameters, episode: Index) -> Context:
    return Context(shared.task, parameters.objective, shared.prepared, jnp.asarray(episode, jnp.int32))


@jax.jit  # Traced once, however often its shapes are asked for.
def _play(
    shared: PreparedProblem, parameters: RunParameters, state: Any, scored: Any, key: jax.Array, episode: Index
) -> tuple[Any, Audit, Any]:
    """One turn of the loop over k. The line numbers are those of the paper's Algorithms 1 and 2."""
    agent, world, context = parameters.agent, shared.world, _context(shared, parameters, episode)
    with jax.default_matmul_precision("highest"):
        decision = checked_decision(agent, context, state, stream(key, _PLAN, episode))  # Line 4: plan.
        trajectory = _execute(world, decision, stream(key, WORLD_STREAM, episode))  # Line 5: play.
        scored = _score(shared, parameters, decision, scored) if isinstance(world, MDP) else None
        audit = Audit() if scored is None else _audit(shared, parameters, context, state, decision, scored)
        state = agent.update(context, state, decision, trajectory, stream(key, _UPDATE, episode))  # Line 6: learn.
        return state, audit, None if decision.repeated is None else scored


def _execute(world: MDP | Environment, decision: Decision, key: jax.Array) -> Trajectory:
    """The trajectory of the decision's policy, or a stack of those of the policies that it asks to have executed."""
    if decision.executed is not None:
        keys = jax.random.split(key, len(jax.tree.leaves(decision.executed)[0]))
        return jax.vmap(rollout, (None, 0, 0))(world, decision.executed, keys)
    policy = decision.policy
    # Scoring tabulates the policy anyway, and a table is faster to play. A repeated policy is not scored.
    if isinstance(world, MDP) and (decision.repeated is None or isinstance(policy, TablePolicy)):
        policy = tabulate(world, policy)
    trajectory = rollout(world, policy, key)
    # An agent with a menu reads the trajectory once for each member of its class, so it is stored.
    return trajectory if decision.choice is None else materialise(trajectory)


def _score(
    shared: PreparedProblem, parameters: RunParameters, decision: Decision, last: Any
) -> tuple[jax.Array, jax.Array]:
    """The return law of the episode's policy, and its exact regret. `last` is that of the episode before, if kept."""
    if decision.choice is not None:
        return member((jnp.asarray(shared.menu_probs), jnp.asarray(shared.menu_gaps)), decision.choice)
    mdp: Any = shared.world
    anew = functools.partial(score, mdp, parameters.risk, parameters.target, decision.policy, shared.push)
    return anew() if last is None else replace_if(~jnp.asarray(decision.repeated, bool), anew, last)


def _audit(
    shared: PreparedProblem, parameters: RunParameters, context: Context, state: Any, decision: Decision, scored: Any
) -> Audit:
    """The episode's regret, with the agent's own diagnostics."""
    mdp: Any = shared.world
    risk, optimum, (probs, gap) = parameters.risk, parameters.optimum, scored
    values = None if shared.menu_gaps is None else optimum - shared.menu_gaps
    truth = Truth(mdp, risk, optimum, shared.menu_probs, values, shared.audit, probs, optimum - gap)
    audit = parameters.agent.audit(context, state, decision, truth)
    taken = {"cumulative_regret", "label", *RUN_DIMENSIONS, *OUTLINE_VARIABLES}
    for name, value in (item for group in (audit.latest, audit.summed, audit.least) for item in (group or {}).items()):
        if name in taken or not name.isidentifier() or jnp.ndim(value):
            raise InputError(
                f"{type(parameters.agent).__name__}.audit gives {name!r} of shape {jnp.shape(value)}; a diagnostic is "
                "one number, under a plain name that the results do not already use."
            )
        taken.add(name)
    return audit.replace(summed={**(audit.summed or {}), "cumulative_regret": gap})


def _check_state(agent: Agent, before: Any, after: Any) -> None:
    def layout(state: Any) -> list[str]:
        leaves = jax.tree.leaves_with_path(state)
        return [f"state{jax.tree_util.keystr(path)}: {leaf.dtype}{list(leaf.shape)}" for path, leaf in leaves]

    if layout(before) != layout(after):
        raise InputError(
            f"{type(agent).__name__}.update must return a state laid out like that of init. "
            f"init gives {layout(before)}, and update gives {layout(after)}."
        )
