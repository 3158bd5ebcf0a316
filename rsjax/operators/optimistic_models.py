"""The optimistic version of an empirical model, after Bastani, Ma, Shen and Xu (2022).

Each transition probability is lowered by the radius ε, and that mass goes to an absorbing state that pays the highest
reward. The reward's CDF is lowered by ε, and that mass goes to the highest reward. Next state and reward stay coupled
as they were observed. A pair with no weight goes to the absorbing state with the highest reward.
"""

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index
from rsjax.core.numerics import running_total, total
from rsjax.core.xla.tuning import materialise
from rsjax.mdp import Task
from rsjax.operators.induction import StageWindows
from rsjax.operators.outcomes import OutcomeWeights, RealWeights


def optimistic_step(
    task: Task, window: StageWindows, step: Index, seen: OutcomeWeights, following: jax.Array
) -> tuple[OutcomeWeights, jax.Array]:
    """One step's optimistic model, and the next values with a last row for the absorbing state.

    The outcome with that state and the highest reward has no shortfall within the window, so it is left out.
    """
    levels = np.array(task.lattice.levels)
    top = jnp.asarray(np.diff(levels))[step]
    certain = jnp.asarray(levels[1:] - task.lattice.size - window.first[:-1])[step]
    absorbed = jnp.maximum(1.0 * certain - jnp.arange(following.shape[1]), 0)
    assert seen.radius is not None
    lowered = (_lower_dense if seen.code is None else _lower_sparse)(seen, seen.radius[..., None], top, task.num_states)
    return lowered, materialise(jnp.concatenate([following, absorbed[None]]))


def _share_kept(mass: Array, up_to: Array, epsilon: Array) -> jax.Array:
    """The part of `mass` that stays when ε is taken from the bottom of a pile that reaches `up_to` at its top."""
    return materialise(jnp.clip(up_to - epsilon, 0, mass) / jnp.where(mass > 0, mass, 1))


def _lower_dense(seen: OutcomeWeights, epsilon: Array, top: Array, absorbing: int) -> OutcomeWeights:
    pairs = seen.weight.shape[:2]
    joint = seen.weight.reshape(*pairs, absorbing, seen.span)
    to_state, to_reward = materialise((total(joint, -1), total(joint, -2)))
    staying = joint * _share_kept(to_state, to_state, epsilon)[..., None]
    joint = materialise(jnp.concatenate([staying, total(joint - staying, -2)[..., None, :]], -2))
    kept = joint * _share_kept(to_reward, running_total(to_reward), epsilon)[..., None, :]
    weight = kept + materialise(total(joint - kept, -1))[..., None] * (jnp.arange(seen.span) == top)
    return OutcomeWeights(materialise(weight.reshape(*pairs, -1)), None, seen.span)


def _lower_sparse(seen: OutcomeWeights, epsilon: Array, top: Array, absorbing: int) -> OutcomeWeights:
    state, shift = seen.next_state, seen.shift
    codes = [to * seen.span + paid for to, paid in [(state, shift), (state, top), (absorbing, shift)]]
    return OutcomeWeights(_lowered(seen.weight, state, shift, epsilon), jnp.concatenate(codes, -1), seen.span)


def _lowered(weight: Array, state: Array, reward: Array, epsilon: Array) -> jax.Array:
    """[..., 3C]: the weight of each outcome as it was, then with the highest reward, then with the absorbing state."""

    def mass(related: Array) -> jax.Array:
        return total(related * weight[..., None, :], -1)

    to_state = mass(state[..., None] == state[..., None, :])
    stays = _share_kept(to_state, to_state, epsilon)
    own, other = reward[..., None], reward[..., None, :]
    keeps = _share_kept(mass(other == own), mass(other <= own), epsilon)
    return jnp.concatenate([weight * stays * keeps, weight * stays * (1 - keeps), weight * (1 - stays) * keeps], -1)


def with_absorbing_state(task: Task, seen: RealWeights, bonus: jax.Array) -> tuple[Task, RealWeights, jax.Array]:
    """The optimistic version of a model of true rewards, with a task and a bonus for it. Its last state absorbs."""
    assert seen.radius is not None
    weight = seen.weight / (1 if seen.divisor is None else seen.divisor[..., None])
    top, absorbing = jnp.array(task.reward_bounds)[:, 1, None, None, None], task.num_states
    weight, state, reward, top, epsilon = jnp.broadcast_arrays(
        weight, seen.next_state, jnp.asarray(seen.reward), top, seen.radius[..., None]
    )
    kept = jax.lax.map(lambda step: _lowered(*step), (weight, state, reward, epsilon))
    rest = jnp.maximum(1 - kept.sum(-1, keepdims=True), 0)

    def with_last_state(table: Array, entry: Array | float) -> jax.Array:
        return jnp.concatenate([table, jnp.broadcast_to(entry, table[:, :1].shape).astype(table.dtype)], 1)

    weight = with_last_state(jnp.concatenate([kept, rest], -1), np.arange(kept.shape[-1] + 1) == kept.shape[-1])
    state = jnp.concatenate([state, state, 0 * state + absorbing, 0 * state[..., :1] + absorbing], -1)
    reward = jnp.concatenate([reward, top, reward, top[..., :1]], -1)
    model = RealWeights._for(
        task, weight, with_last_state(state, absorbing), with_last_state(reward, top[:, :1, :, :1])
    )
    task = task.replace(
        num_states=absorbing + 1, allowed=with_last_state(task.allowed, True), start=jnp.append(task.start, 0)
    )
    return task, model, with_last_state(bonus, 0)
