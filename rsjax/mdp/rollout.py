"""Playing one episode."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, Node
from rsjax.core.node import NO_TABLE
from rsjax.core.numerics import at_step, look_up, scan_stage, stages, total
from rsjax.core.xla.branches import in_any_run
from rsjax.mdp.environment import Environment
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.model import MDP, require_horizon
from rsjax.mdp.policies.budget import BudgetPolicy
from rsjax.mdp.policies.compact import compact_form
from rsjax.mdp.policies.table import Policy, TablePolicy
from rsjax.mdp.policies.validity import flaws_of
from rsjax.mdp.reach import lattice_rewards, step_rewards
from rsjax.native import calls

_LEAST_DRAWS = 32


class Trajectory(Node):
    """One episode. It always has H steps: after termination the observation stays and the reward is 0.

    Attributes:
        observation: [H + 1, ...]. In an MDP, state indices.
        action: [H].
        reward: [H]. In an MDP, discounted and, except under a `BudgetPolicy`, on the lattice.
        so_far: [H + 1], the sum of the earlier rewards. The last is the return.
        terminated: [H], whether the episode had ended once this step was taken.
        shift: [H], the reward's index on the lattice. None without a table, or under a `BudgetPolicy`.
        level: [H + 1], the index of the reward so far. None where `shift` is.
    """

    observation: Array
    action: Array
    reward: Array
    so_far: Array
    terminated: Array
    shift: Array = NO_TABLE
    level: Array = NO_TABLE


def rollout(world: MDP | Environment, policy: Policy, key: jax.Array) -> Trajectory:
    """Play `policy` for one episode.

    The world's draws depend on `key` alone, so that two policies given one key meet the same luck.
    """
    if isinstance(world, Environment):
        return play_environment(world, policy, key)[0]
    play = _play_true_rewards if isinstance(policy, BudgetPolicy) else _play_table
    return play(require_horizon(world), policy, key)


def inverse_cdf(cumulative: jax.Array, draw: jax.Array) -> jax.Array:
    """The index that a uniform `draw` in [0, 1) picks. It never picks an entry of probability 0."""
    return total(((cumulative <= draw * cumulative[-1]) & (cumulative < cumulative[-1])).astype(jnp.int32))


def _action_draws(key: jax.Array, horizon: int) -> jax.Array:
    return jax.random.uniform(jax.random.fold_in(key, 2**31), (horizon,), jnp.float32)


def _play_table(mdp: MDP, policy: Policy, key: jax.Array) -> Trajectory:
    lattice, compact = mdp.lattice, compact_form(policy)
    draws = jax.random.uniform(key, (mdp.horizon + 1,), jnp.float32)
    if compact is not None and native.serves(mdp):
        state, action, shift, level = native.dispatch(
            lambda mdp, _, compact, draws: calls.rollout(mdp, compact, draws),
            lambda mdp, policy, _, draws: _follow(mdp, policy, draws, draws),  # It draws no action.
            *(mdp, policy, compact, draws),
        )
    else:
        state, action, shift, level = _follow(mdp, policy, draws, _action_draws(key, mdp.horizon))
    reward, so_far = lattice_rewards(lattice, slice(None), shift), _base(lattice) + lattice.step * level
    return Trajectory(state, action, reward, so_far, jnp.asarray(mdp.terminal)[state[1:]], shift, level)


def _base(lattice: Lattice) -> jax.Array:
    return jnp.asarray(lattice.step * np.asarray(lattice.base, np.float64))


def _follow(mdp: MDP, policy: Policy, draws: jax.Array, action_draws: jax.Array) -> tuple[jax.Array, ...]:
    """The states, actions, shifts and levels to which these uniform draws lead."""
    lattice, table = mdp.lattice, policy if isinstance(policy, TablePolicy) else None
    cumulative = jnp.cumsum(mdp.probability, -1)

    def move(stage: range, position: Any, step: Index) -> tuple[Any, Any]:
        state, level = position
        if table is None:
            choice = policy.action_probs(step, state, _base(lattice)[step] + lattice.step * level)
        else:
            choice = table._lookup(stage, step, state, level)
        action = (inverse_cdf(jnp.cumsum(choice), action_draws[step]) if choice.ndim else choice).astype(jnp.int32)
        outcome = inverse_cdf(look_up(at_step(cumulative, step), state, action), draws[step + 1])
        shift = look_up(at_step(mdp.shift, step), state, action, outcome)
        position = look_up(at_step(mdp.next_state, step), state, action, outcome), level + shift
        return position, (action, shift, *position)

    first = inverse_cdf(jnp.cumsum(mdp.start), draws[0]), jnp.zeros((), jnp.int32)
    position, parts = first, []
    for stage in stages(mdp.horizon) if table is None else table._stages():
        position, part = scan_stage(functools.partial(move, stage), position, stage)
        parts.append(part)
    action, shift, state, level = (jnp.concatenate(column) for column in zip(*parts, strict=True))
    return jnp.append(first[0], state), action, shift, jnp.append(first[1], level)


def _play_true_rewards(mdp: MDP, policy: Policy, key: jax.Array) -> Trajectory:
    """An episode of a deterministic policy, in which no reward is rounded."""
    draws, cumulative = jax.random.uniform(key, (mdp.horizon + 1,), jnp.float32), jnp.cumsum(mdp.probability, -1)

    def move(position: Any, step: jax.Array) -> tuple[Any, Any]:
        state, so_far = position
        action = policy.action_probs(step, state, so_far).argmax().astype(jnp.int32)
        taken = state, action, inverse_cdf(at_step(cumulative, step)[state, action], draws[step + 1])
        reward = step_rewards(mdp, step, False)[taken]
        position = at_step(mdp.next_state, step)[taken], so_far + reward
        return position, (action, reward, *position)

    first, steps = inverse_cdf(jnp.cumsum(mdp.start), draws[0]), jnp.arange(mdp.horizon, dtype=jnp.int32)
    action, reward, state, so_far = jax.lax.scan(move, (first, jnp.zeros(())), steps)[1]
    return Trajectory(
        jnp.append(first, state), action, reward, jnp.append(0.0, so_far), jnp.asarray(mdp.terminal)[state]
    )


def play_environment(
    env: Environment, policy: Policy, key: jax.Array, stop_early: bool = False
) -> tuple[Trajectory, jax.Array]:
    """One episode, and the number of a flaw that the policy showed in it, or 0.

    With `stop_early`, the steps after termination cost nothing. Their actions mean nothing, and the episode has no
    reverse derivative.
    """
    # XLA takes seconds to compile a batch of a few draws each. More draws begin with the same ones.
    draws = max(env.horizon, _LEAST_DRAWS * (stop_early and jax.threefry_partitionable.value))
    keys, action_draws = jax.random.split(key, draws + 1), _action_draws(key, draws)

    def move(position: Any, step: jax.Array) -> tuple[Any, Any]:
        observation, state, so_far, ended = position
        probs = policy.action_probs(step, observation, so_far)
        action = inverse_cdf(jnp.cumsum(probs), action_draws[step])
        flaw = ~ended * flaws_of(probs, jnp.ones(len(probs), bool))
        *moved, reward, terminated = env.step(keys[step + 1], state, action)
        observation, state = jax.tree.map(
            lambda old, new: jnp.where(ended, old, new).astype(old.dtype), [observation, state], moved
        )
        reward = jnp.where(ended, 0, reward).astype(so_far.dtype)
        so_far, ended = so_far + reward, ended | terminated
        return (observation, state, so_far, ended), (observation, action, reward, so_far, ended, flaw)

    first, state = jax.tree.map(jnp.asarray, env.reset(keys[0]))
    position, steps = (first, state, jnp.zeros(()), jnp.asarray(False)), jnp.arange(env.horizon, dtype=jnp.int32)
    if stop_early:
        played, (observation, action, reward, so_far, ended, flaws) = _until_ended(move, position, steps)
        reward = jnp.where(steps < played, reward, 0)
    else:
        observation, action, reward, so_far, ended, flaws = jax.lax.scan(move, position, steps)[1]
    observation, so_far = jnp.concatenate([first[None], observation]), jnp.append(0.0, so_far)
    return Trajectory(observation, action, reward, so_far, ended), flaws[jnp.argmax(flaws > 0)]


def _until_ended(move: Any, position: Any, steps: jax.Array) -> tuple[jax.Array, Any]:
    """The number of steps until the last part of `position` is true, and their outputs, of which the last repeats."""

    def advance(progress: Any) -> Any:
        step, position, outputs = progress
        position, output = move(position, step)
        return step + 1, position, jax.tree.map(lambda rows, row: rows.at[step].set(row), outputs, output)

    shapes = jax.eval_shape(move, position, steps[0])[1]
    blank = jax.tree.map(lambda row: jnp.zeros((len(steps), *row.shape), row.dtype), shapes)
    played, _, outputs = jax.lax.while_loop(
        lambda progress: (progress[0] < len(steps)) & in_any_run(~progress[1][-1]), advance, (steps[0], position, blank)
    )
    return played, jax.tree.map(lambda rows: rows[jnp.minimum(steps, played - 1)], outputs)
