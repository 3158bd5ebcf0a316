"""Backward induction on the expected shortfall of the true rewards, on a grid that follows from the learner's model.

V_h(s, x), with x the reward so far less the threshold, has the slope −1 far to the left, and is 0 far to the right. So
each (step, state) keeps a fixed number of columns around the x at which it bends, and is read between them along
straight lines. That keeps the mean of every reward, however small it is beside the spacing.

Where a pair's weights sum to less than 1, the rest goes to the highest return that remains. On a lattice it has no
shortfall at all, which under a discount would let the last steps promise to make up for the first.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, Node, Scalar
from rsjax.core.numerics import at_step, backward, first_maximum, matmul
from rsjax.mdp import GridPolicy, Task
from rsjax.native import calls
from rsjax.operators.backward.induction import Greedy, Induction, greedy_minimum, maximise_threshold, of_action
from rsjax.operators.backward.optimistic_models import with_absorbing_state
from rsjax.operators.backward.value_iteration import value_iteration
from rsjax.operators.entry import by_pair, sizes_of
from rsjax.operators.outcomes import OutcomeWeights, RealWeights, mean_of, predict, window_of
from rsjax.operators.statistics.bonuses import BernsteinBonus

COLUMNS = 256
_TANGENT = 16  # To the right of its columns, V goes on with its slope over this many of them.
# The columns reach this many standard deviations of the return above its mean, and below its lowest possible VaR.
_ABOVE, _BELOW = 3.0, 2.0


class Grid(Node):
    """Column j of (h, s) stands for x = (j − `bend`)·`spacing` − `centre`[h, s]. At the horizon the centre is 0."""

    centre: Array  # [H + 1, S].
    highest: Array  # [H], the highest reward to go.
    spacing: Scalar
    bend: Scalar  # A whole number.
    start: Scalar  # The threshold in column `bend` at the start.


class GridInduction(Induction):
    """An `Induction` with a `GridPolicy`. The threshold of level i is `lowest` plus i spacings."""

    policy: Any
    lowest: Scalar = 0.0

    def greedy(self, threshold: Scalar) -> Any:
        return self.policy.replace(origin=self.policy.origin + (self.lowest + threshold / self.policy.density))

    def cvar(self, tau: Scalar) -> jax.Array:
        return self.lowest + maximise_threshold(self.expected, self.first, tau)[0] / self.policy.density


def grid_shortfall(task: Task, model: RealWeights, bonus: Scalar | BernsteinBonus, tau: Scalar) -> GridInduction:
    """`backward_induction` on true rewards, on a grid that holds the best threshold for tail masses from `tau` up."""
    states = task.num_states
    if isinstance(bonus, BernsteinBonus):
        grid = _grid_for(task, model, _markov_bonus(task, model, bonus), tau)
        first, table = _with_bernstein(task, model, bonus, grid)
    else:
        task, bonus = sizes_of(task), by_pair(task, "bonus", bonus)
        if model.radius is not None:
            task, model, bonus = with_absorbing_state(task, model, bonus)
        grid = _grid_for(task, model, bonus, tau)
        if model.features is None and native.backend() == "native":
            first, table = native.dispatch(_kernel, _definition, task, model, bonus, grid)
        else:
            first, table = _definition(task, model, bonus, grid)

    moves = (grid.centre[0] - grid.start) / grid.spacing
    expected = matmul(jnp.asarray(task.start)[None], _read(first, grid, jnp.arange(task.num_states), moves))[0]
    thresholds, (low, high) = grid.start + (grid.bend - jnp.arange(COLUMNS)) * grid.spacing, task.return_range
    possible = (low - grid.spacing < thresholds) & (thresholds < high + grid.spacing)
    origin = -grid.centre[:-1, :states] - (grid.bend + 0.5) * grid.spacing
    policy = GridPolicy(table[:, :states], origin, 1 / grid.spacing, task.discount, task.num_actions)
    return GridInduction(
        jnp.where(possible, expected / grid.spacing, jnp.inf), policy, 1 - COLUMNS, None, thresholds[-1]
    )


def _grid_for(task: Task, model: RealWeights, bonus: jax.Array, tau: Scalar) -> Grid:
    """The grid around the optimistic mean return.

    Each state's centre is its optimistic mean reward to go. By Cantelli's inequality, the CVaR of the policy that has
    it is within √((1 − tau) / tau) standard deviations of its mean, and a better policy's threshold is no lower. Weight
    that goes to the highest return raises the mean and not the tail, so the columns reach further by what that adds.
    """
    highest, (low, high) = jnp.asarray(task.to_go[1][:-1]), task.return_range
    size = float(np.abs(task.step_range).max()) or 1.0  # Squares are taken in this unit, so that they do not overflow.

    def back_up(following: Any, step: Index, _: range) -> tuple[Any, Any]:
        now = model._at(step)
        weight = now.weight if now.features is None else predict(now, now.weight)
        centre, hope, variance = (jnp.broadcast_to(part[now.next_state], weight.shape) for part in following)
        totals, kept = now.reward + centre, weight.sum(-1)
        q = jnp.minimum((weight * totals).sum(-1) + (1 - kept) * highest[step] + at_step(bonus, step), highest[step])
        best, action = first_maximum(jnp.where(at_step(task.allowed, step), q, -jnp.inf), axis=1, scale=0.0)
        weight, totals, hope, variance = (part[jnp.arange(len(q)), action] for part in (weight, totals, hope, variance))
        kept, weight = weight.sum(-1), weight / jnp.maximum(weight.sum(-1, keepdims=True), 1e-20)
        mean, plain = (weight * totals).sum(-1), (weight * (totals - hope)).sum(-1)
        variance = (weight * (variance + ((totals - hope - plain[:, None]) / size) ** 2)).sum(-1)
        hope = jnp.where(kept > 0, mean - plain + (1 - kept) * (highest[step] - mean), 0)
        return (best, jnp.maximum(hope, 0), jnp.maximum(variance, 0)), best

    zeros, start = jnp.zeros(task.num_states), jnp.asarray(task.start)
    (centre, hope, variance), (centres,) = backward(back_up, (zeros,) * 3, [range(task.horizon)])
    mean, plain = start @ centre, centre - hope
    deviation = size * jnp.sqrt(start @ (variance + ((plain - start @ plain) / size) ** 2))
    below = jnp.minimum(start @ hope + (_BELOW + jnp.sqrt((1 - tau) / tau)) * deviation, high - low)
    least = 32 * COLUMNS * jnp.finfo(mean.dtype).eps * jnp.maximum(jnp.abs(mean), 1e-9 * size)  # Floats are no finer.
    below, above = jnp.maximum(below, least), jnp.clip(_ABOVE * deviation, jnp.maximum(below / 8, least), high - low + least)
    spacing = (below + above) / (COLUMNS - 1)
    grid = Grid(jnp.concatenate([centres, zeros[None]]), highest, spacing, jnp.round(above / spacing), mean)
    return jax.lax.stop_gradient(grid)


def _read(values: jax.Array, grid: Grid, state: Array, move: jax.Array) -> jax.Array:
    """``values[state, j + move]`` for each column j of the `values` [S, columns]."""
    away = jnp.arange(1, COLUMNS + 2)
    fall = jnp.clip((values[:, -1 - _TANGENT] - values[:, -1]) / _TANGENT, 0, grid.spacing)
    left, right = values[:, :1] + grid.spacing * away[::-1], values[:, -1:] - fall[:, None] * away
    padded = jnp.concatenate([left, values, right], 1)

    def one(state: jax.Array, move: jax.Array) -> jax.Array:
        near = jnp.clip(move, -COLUMNS, COLUMNS)
        cut = window_of(padded, state, jnp.floor(near).astype(jnp.int32) + COLUMNS + 1, COLUMNS + 1)
        beyond = (near - move) * jnp.where(move < 0, grid.spacing, fall[state])
        return jnp.maximum(cut[:-1] + (near - jnp.floor(near)) * (cut[1:] - cut[:-1]) + beyond, 0)

    return jnp.vectorize(one, signature="(),()->(columns)")(jnp.asarray(state, jnp.int32), move)


def _moves(grid: Grid, step: Index, now: OutcomeWeights) -> jax.Array:
    """By how many columns each outcome of a step moves x."""
    centre = jnp.asarray(grid.centre)
    return (now.reward + centre[step + 1][now.next_state] - centre[step][:, None, None]) / grid.spacing


def _shortfall_of(grid: Grid, step: Index, to_go: Scalar) -> jax.Array:
    """[S, 1, columns]: the shortfall if this reward is sure to come from `step` on."""
    return jnp.maximum(jnp.asarray(grid.centre)[step, :, None, None] - to_go + (grid.bend - jnp.arange(COLUMNS)) * grid.spacing, 0)


def _induction(task: Task, grid: Grid, back_up: Callable[[Index, Any], Greedy], copies: int = 0) -> tuple[Any, Any]:
    """V at the first step, [S, columns], and the actions [H, S, columns]."""
    last = jnp.broadcast_to(grid.spacing * jnp.maximum(grid.bend - jnp.arange(COLUMNS), 0), (task.num_states, COLUMNS))
    values, (actions,) = backward(lambda v, h, _: back_up(h, v)[:2], (last,) * copies or last, [range(task.horizon)])
    return jax.tree.leaves(values)[0], actions


def _definition(task: Task, model: RealWeights, bonus: jax.Array, grid: Grid) -> tuple[Any, Any]:
    def back_up(step: Index, following: jax.Array) -> Greedy:
        now = model._at(step)
        weight = now.weight if now.features is None else predict(now, now.weight)
        outcomes = (jnp.broadcast_to(part, weight.shape) for part in (weight, now.next_state, _moves(grid, step, now)))

        def add(q: jax.Array, outcome: Any) -> tuple[jax.Array, None]:
            return q + outcome[0][..., None] * _read(following, grid, *outcome[1:]), None

        q = (1 - weight.sum(-1, keepdims=True)) * _shortfall_of(grid, step, jnp.asarray(grid.highest)[step])
        q = jax.lax.scan(add, q, [jnp.moveaxis(part, -1, 0) for part in outcomes])[0] - at_step(bonus, step)[..., None]
        return greedy_minimum(q, at_step(task.allowed, step), grid.spacing, floor=0)

    return _induction(task, grid, back_up)


def _kernel(task: Task, model: RealWeights, bonus: jax.Array, grid: Grid) -> tuple[Any, Any]:
    return calls.grid_shortfall(model, bonus, task.allowed, task.worth, grid, columns=COLUMNS, tangent=_TANGENT)


def _markov_bonus(task: Task, model: RealWeights, bonus: BernsteinBonus) -> jax.Array:
    """[H, S, A]: what the Bernstein bonus adds to the mean, which tells where the shortfall bends."""
    q = value_iteration(task, model, bonus).q
    following = jnp.concatenate([q[1:].max(2), jnp.zeros((1, task.num_states))])

    def added(step: jax.Array) -> jax.Array:
        now = model._at(step)
        return jnp.maximum(q[step] - mean_of(now, now.reward + following[step][now.next_state]), 0)

    return jax.lax.map(added, jnp.arange(task.horizon))


def _with_bernstein(task: Task, model: RealWeights, bonus: BernsteinBonus, grid: Grid) -> tuple[Any, Any]:
    """The optimistic shortfall chooses the actions, and a pessimistic one of the same policy is carried beside it."""
    (low, high), least = task.return_range, jnp.asarray(task.to_go[0])

    def back_up(step: Index, values: Any) -> Greedy:
        now = model._at(step)
        optimistic, pessimistic = (_read(value, grid, now.next_state, _moves(grid, step, now)) for value in values)
        lower, upper, less = bonus._back_up(step, now.weight[..., None], optimistic, pessimistic, high - low)
        best = greedy_minimum(lower - less, at_step(task.allowed, step), grid.spacing, floor=0)
        worst = _shortfall_of(grid, step, least[step])
        upper = jnp.where(at_step(bonus.tried, step)[..., None], jnp.minimum(upper + less, worst), worst)
        return best._replace(value=(best.value, of_action(upper, best.action)))

    return _induction(task, grid, back_up, copies=2)
