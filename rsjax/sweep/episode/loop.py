"""One run's episodes, as pure functions. `rsjax.simulate` and the compiled program of a sweep both call these."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from rsjax.agents import Agent, Audit, Context, Decision
from rsjax.agents.protocol import checked_decision
from rsjax.core import Index, Node
from rsjax.core.captured import user_parts
from rsjax.core.numerics import Sum, member, to_device
from rsjax.core.user_code import attributed
from rsjax.core.xla.barriers import materialise
from rsjax.core.xla.branches import replace_if
from rsjax.mdp import MDP, Environment, Policy, Trajectory
from rsjax.mdp.policies.validity import check_form
from rsjax.mdp.rollout import play_environment
from rsjax.operators.statistics.history import dropped_transitions
from rsjax.referee import Referee, Score
from rsjax.sweep.episode import faults, trial
from rsjax.sweep.episode.scoring import monte_carlo
from rsjax.sweep.episode.setup import PreparedProblem, RunParameters
from rsjax.sweep.names import REGRET_ERROR

# Each draw comes from (run, stream, episode), never from a position in a batch or a chunk.
WORLD_STREAM, _INIT, _PLAN, _UPDATE, _SCORE = range(5)


class Carry(Node):
    """All that one run carries from episode to episode: the agent's state and, apart from it, the tallies."""

    state: Any
    summed: dict[str, Sum]
    least: dict[str, jax.Array]
    latest: dict[str, jax.Array]
    scored: tuple[Any, ...] | None = None
    """The fields of the last episode's `Score`, for an agent whose policies are `repeated`."""
    fault: faults.Fault | None = None
    """The first fault. Whoever will report it sets it before playing, and takes it off again: it is never stored."""


def stream(key: jax.Array, name: int, episode: Index) -> jax.Array:
    """The key of one stream of one episode of the run with `key`."""
    return jax.random.fold_in(jax.random.fold_in(key, name), episode)


def begin(shared: PreparedProblem, parameters: RunParameters, key: jax.Array) -> Carry:
    """The carry before the first episode."""
    with jax.default_matmul_precision("highest"):
        state = parameters.agent.init(_context(shared, parameters, 0), stream(key, _INIT, 0))
    trial.check_first_state(parameters.agent, state)
    state = jax.tree.map(lambda leaf: jnp.asarray(leaf).astype(jnp.result_type(leaf)), state)
    _, audit, scored, _ = jax.eval_shape(_play, shared, parameters, state, None, key, jnp.int32(0))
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
    state, audit, scored, kind = _play(shared, parameters, carry.state, carry.scored, key, episode)
    regret = (audit.summed or {}).get("cumulative_regret", 0.0)
    return Carry(
        state,
        {name: carry.summed[name].add(value) for name, value in (audit.summed or {}).items()},
        {name: jnp.minimum(carry.least[name], value) for name, value in (audit.least or {}).items()},
        {name: jnp.asarray(value, float) for name, value in (audit.latest or {}).items()},
        scored,
        carry.fault and carry.fault.then(kind, episode + 1, regret),
    )


def final_policy(
    shared: PreparedProblem, parameters: RunParameters, carry: Carry, key: jax.Array, episodes: Index
) -> Policy:
    """The policy that the agent would hand over after this many episodes."""
    with jax.default_matmul_precision("highest"):
        context = _context(shared, parameters, episodes)
        policy = parameters.agent.final_policy(context, carry.state, stream(key, _PLAN, episodes))
    if faults.has_own_plan(parameters.agent):
        with attributed(f"in {type(parameters.agent).__name__}.final_policy"):
            check_form(shared.world, policy)
    return policy


def sampled_score(
    shared: PreparedProblem, parameters: RunParameters, carry: Carry, key: jax.Array, episodes: Index, rollouts: int
) -> tuple[dict[str, jax.Array], faults.Fault | None]:
    """The Monte Carlo score of `final_policy`, and the run's first fault."""
    env: Any = shared.world
    policy = final_policy(shared, parameters, carry, key, episodes)
    values, kind = monte_carlo(env, policy, parameters.risk, stream(key, _SCORE, episodes), rollouts)
    return values, carry.fault and carry.fault.then(kind, episodes)


def _context(shared: PreparedProblem, parameters: RunParameters, episode: Index) -> Context:
    return Context(shared.task, parameters.objective, shared.prepared, jnp.asarray(episode, jnp.int32))


@jax.jit  # Traced once, however often its shapes are asked for.
def _play(
    shared: PreparedProblem, parameters: RunParameters, state: Any, scored: Any, key: jax.Array, episode: Index
) -> tuple[Any, Audit, Any, jax.Array]:
    """One turn of the loop over k. The line numbers are those of the paper's Algorithms 1 and 2."""
    agent, world, context = parameters.agent, shared.world, _context(shared, parameters, episode)
    with jax.default_matmul_precision("highest"):
        decision = checked_decision(agent, context, state, stream(key, _PLAN, episode))  # Line 4: plan.
        if faults.has_own_plan(agent):
            faults.check_decision(world, decision, shared.menu is not None)
        if isinstance(world, MDP):
            scored = _score(shared, parameters, decision, scored)
            trajectory = _execute(shared.referee, decision, scored, stream(key, WORLD_STREAM, episode))  # Line 5: play.
            audit = _audit(shared, parameters, context, state, decision, trajectory, scored)
            kind = _fault(shared, parameters, decision, scored, episode)
        else:
            trajectory, kind = _execute_in(world, agent, decision, stream(key, WORLD_STREAM, episode))
            audit = Audit()
        after = agent.update(context, state, decision, trajectory, stream(key, _UPDATE, episode))  # Line 6: learn.
        trial.check_next_state(agent, state, after)
        if (dropped := dropped_transitions(after)) is not None:
            audit = audit.replace(latest={"dropped_transitions": dropped})
            kind = faults.first_of(kind, faults.HISTORY_FULL * (dropped != dropped_transitions(state)))
        return after, audit, None if decision.repeated is None or scored is None else tuple(scored), kind


def _execute_in(env: Environment, agent: Agent, decision: Decision, key: jax.Array) -> tuple[Trajectory, jax.Array]:
    """`_execute` for a problem with no table, with the kind of any fault that shows on the way."""
    if decision.executed is None:  # A user's agent may learn from the actions that follow termination.
        trajectory, flaws = play_environment(env, decision.policy, key, stop_early=not user_parts(agent))
    else:
        keys = jax.random.split(key, len(jax.tree.leaves(decision.executed)[0]))
        trajectory, flaws = jax.vmap(play_environment, (None, 0, 0))(env, decision.executed, keys)
    return trajectory, faults.play_fault(flaws, trajectory.reward, faults.EXECUTED * (decision.executed is not None))


def _execute(referee: Referee, decision: Decision, score: Score, key: jax.Array) -> Trajectory:
    """The trajectory of the decision's policy, or a stack of those of the policies that it asks to have executed."""
    if decision.executed is not None:
        keys = jax.random.split(key, len(jax.tree.leaves(decision.executed)[0]))
        return jax.vmap(referee.play, (0, None, 0))(decision.executed, score, keys)
    trajectory = referee.play(decision.policy, score, key, anew=decision.repeated is None)
    # An agent with a menu reads the trajectory once for each member of its class, so it is stored.
    return trajectory if decision.choice is None else materialise(trajectory)


def _score(shared: PreparedProblem, parameters: RunParameters, decision: Decision, last: Any) -> Score:
    """The score of the episode's policy. `last` is that of the episode before, if it was kept."""
    if decision.choice is not None and shared.menu is not None:
        return member(to_device(shared.menu), decision.choice)
    anew = functools.partial(shared.referee.score, parameters.risk, parameters.optimum, decision.policy)
    if last is None:
        return anew()
    return replace_if(~jnp.asarray(decision.repeated, bool), functools.partial(anew, Score(*last)), Score(*last))


def _audit(
    shared: PreparedProblem,
    parameters: RunParameters,
    context: Context,
    state: Any,
    decision: Decision,
    trajectory: Trajectory,
    score: Score,
) -> Audit:
    """The episode's regret, with the agent's own diagnostics."""
    truth = shared.truth(parameters.risk, parameters.optimum)
    truth = truth.replace(probs=score.probs, value=truth.optimum - score.regret, trajectory=trajectory)
    audit = parameters.agent.audit(context, state, decision, truth)
    trial.check_audit(parameters.agent, audit)
    error = {} if score.error is None else {REGRET_ERROR: score.error}
    return audit.replace(summed={**(audit.summed or {}), "cumulative_regret": score.regret, **error})


def _fault(
    shared: PreparedProblem, parameters: RunParameters, decision: Decision, score: Score, episode: Index
) -> jax.Array:
    """The kind of fault in an episode of an MDP, or 0."""
    kind = faults.score_fault(score, parameters.optimum)
    if not faults.has_own_plan(parameters.agent):
        return kind
    menu_size = 0 if shared.menu is None else len(shared.menu.regret)
    return faults.first_of(faults.decision_fault(shared.referee, decision, menu_size, episode), kind)
