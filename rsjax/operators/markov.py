"""A learner's value iteration for objectives that need no memory of the reward so far."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core.errors import InputError
from rsjax.core.kernels import add_up, settle
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import first_maximum
from rsjax.core.steps import at_step, backward, stages
from rsjax.mdp.policy import TablePolicy, action_dtype
from rsjax.mdp.task import Task
from rsjax.native import calls
from rsjax.operators.entry import by_pair, checked, has_kernel, sizes_of
from rsjax.operators.outcomes import OutcomeWeights, mean_of, next_values
from rsjax.risk.entropic import certainty_equivalent


class MarkovPlan(Node):
    """What value iteration finds, in reward units.

    Attributes:
        policy: The greedy policy.
        value: V at the first step, [S].
        q: Q, [H, S, A]. It costs nothing in a compiled program that does not read it.
    """

    policy: TablePolicy
    value: jax.Array
    q: jax.Array


def value_iteration(task: Task, model: OutcomeWeights, bonus: Leaf = 0.0, *, aversion: Leaf = None) -> MarkovPlan:
    """Maximise the mean return under `model`, plus a bonus. From V_H = 0, backwards,

        Q_h(s, a) = min(Σ weight_h(s′, r | s, a) · (r + V_{h+1}(s′)) + bonus_h(s, a), the highest return that remains),
        V_h(s) = max_a Q_h(s, a).

    Ties go to the lowest action.

    Args:
        task: The sizes of the problem.
        model: The weights.
        bonus: [T, S, A], or anything that broadcasts to it, in reward units. Infinity gives the highest value.
        aversion: If given, the backup is the entropic risk, and the weights must be probabilities. Let β = −aversion,
            and count the return that remains from its lowest value, so that it lies in [0, R]. The bonus then adds
            (bonus / R)·(exp(βR) − 1) to the mean of exp(β(r + V)), and a bonus of R or more gives the highest value.
    """
    model, bonus = checked(task, model), settle(by_pair(task, "bonus", bonus))
    if model.radius is not None or (aversion is not None and model.features is not None):
        raise InputError("value_iteration takes no model with a radius, and with an aversion none with features.")
    if not has_kernel(task, model):
        return _definition(task, model, bonus, aversion)

    def kernel(task: Task, model: OutcomeWeights, bonus: jax.Array, aversion: Leaf) -> Any:
        by_step = [task.lattice.step * np.array(task.lattice.low, float), *(bound[:-1] for bound in task.to_go)]
        value, actions, q = calls.markov(model, bonus, task.allowed, aversion, by_step=by_step, unit=task.lattice.step)
        return value, actions[:, :, None].astype(action_dtype(task.num_actions)), q

    def in_one_block(*arguments: Any) -> Any:
        plan = _definition(*arguments)
        return plan.value, jnp.concatenate(plan.policy.blocks), plan.q

    value, actions, q = native.dispatch(kernel, in_one_block, sizes_of(task), model, bonus, aversion)
    blocks = tuple(actions[stage.start : stage.stop] for stage in stages(task.horizon))
    return MarkovPlan(TablePolicy(blocks, np.zeros(task.horizon, np.int32), task.num_actions), value, q)


def _definition(task: Task, model: OutcomeWeights, bonus: jax.Array, aversion: Leaf) -> MarkovPlan:
    def backup(step: Leaf, value: jax.Array) -> jax.Array:
        now, more, (low, high) = model.at(step), at_step(bonus, step), to_go(task, step)
        targets = targets_of(task, step, now, value)
        if aversion is None:
            return jnp.minimum(mean_of(now, targets if now.features is None else settle(targets)) + more, high)
        fitted, capped = certainty_equivalent(targets, now.weight, aversion), more >= high - low
        move = _entropic_move(fitted - low, jnp.where(capped, 0, more), jnp.where(high > low, high - low, 1), aversion)
        return jnp.where(capped, high, jnp.minimum(fitted + move, high))

    return iterate(task, backup)


def _entropic_move(fitted: jax.Array, bonus: jax.Array, extent: jax.Array, aversion: Leaf) -> jax.Array:
    """How far the bonus raises an entropic risk that lies `fitted` above the lowest return."""
    beta = jnp.where(aversion == 0, 1, -aversion)
    # The logarithm of the move over the mean, so that nothing overflows.
    ratio = (
        jnp.log(-bonus / extent * jnp.expm1(-jnp.abs(beta * extent))) + jnp.maximum(beta * extent, 0) - beta * fitted
    )
    moved = jnp.where(beta > 0, jax.nn.softplus(ratio), jnp.log1p(-jnp.exp(jnp.minimum(ratio, 0)))) / beta
    return jnp.where(aversion == 0, bonus, moved)


def iterate(task: Task, backup: Callable[[Leaf, Any], Any], *, paired: bool = False) -> MarkovPlan:
    """Maximise backwards. `backup` maps (step, the next step's V [S]) to Q [S, A]. Ties go to the lowest action.

    If `paired`, it maps a pair of V to a pair of Q: the first decides, and the second follows the same policy.
    """

    def back_up(values: Any, step: Leaf, _: range) -> tuple[Any, Any]:
        q, other = backup(step, values) if paired else (backup(step, values), None)
        q = settle(jnp.where(at_step(task.allowed, step), q, -jnp.inf))
        value, action = settle(first_maximum(q, axis=1, scale=task.lattice.step))
        values = (value, of_action(other, action)) if paired else value
        return values, (action[:, None].astype(action_dtype(task.num_actions)), q)

    last = jnp.zeros(task.num_states)
    value, outputs = backward(back_up, (last, last) if paired else last, stages(task.horizon))
    blocks, q = zip(*outputs, strict=True)
    policy = TablePolicy(blocks, np.zeros(task.horizon, np.int32), task.num_actions)
    return MarkovPlan(policy, jax.tree.leaves(value)[0], jnp.concatenate(q))


def of_action(q: Leaf, action: jax.Array) -> jax.Array:
    """The entries of Q [S, A, ...] at `action` [S, ...]."""
    return settle(add_up(jnp.where(action == index, q[:, index], 0) for index in range(q.shape[1])))


def targets_of(task: Task, step: Leaf, model: OutcomeWeights, value: jax.Array) -> jax.Array:
    """r + V(s′) for each column of one step's model."""
    reward = task.lattice.step * (jnp.asarray(np.asarray(task.lattice.low, float))[step] + model.shift)
    return reward + next_values(model, value)


def to_go(task: Task, step: Leaf) -> tuple[jax.Array, jax.Array]:
    """The lowest and the highest sum of the rewards from `step` on."""
    low, high = task.to_go
    return jnp.asarray(low)[step], jnp.asarray(high)[step]
