"""Backward induction on the expected shortfall of the true rewards, on a grid that follows from the learner's model.

V_h(s, x), with x the reward so far less the threshold, is a straight line far to the left and 0 far to the right. So
each (step, state) keeps a fixed number of columns around the x at which it bends, and is read between them along
straight lines. That keeps the mean of every reward, however small it is beside the spacing.
"""

import functools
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
    slope: Array  # [H + 1, S], how fast V rises to the left of the columns.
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
    expected = matmul(jnp.asarray(task.start)[None], _read(first, grid, 0, jnp.arange(task.num_states), moves))[0]
    thresholds, (low, high) = grid.start + (grid.bend - jnp.arange(COLUMNS)) * grid.spacing, task.return_range
    possible = (low - grid.spacing < thresholds) & (thresholds < high + grid.spacing)
    origin = -grid.centre[:-1, :states] - (grid.bend + 0.5) * grid.spacing
    policy = GridPolicy(table[:, :states], origin, 1 / grid.spacing, task.discount, task.num_actions)
    return GridInduction(
        jnp.where(possible, expected / grid.spacing, jnp.inf), policy, 1 - COLUMNS, None, thresholds[-1]
    )


def _grid_for(task: Task, model: RealWeights, bonus: jax.Array, tau: Scalar) -> Grid:
    """The grid around the optimistic mean return.

    Far to the left, Q_h(s, x, a) = slope·(−x − centre). The slope is the weight that the model has left by the last
    step, and the centre is the mean reward to go under that weight, plus the bonuses. Each state takes the line of the
    action with the highest centre. By Cantelli's inequality, that policy's CVaR is within √((1 − tau) / tau) standard
    deviations of its mean, and the best threshold of a better policy is no lower.
    """
    least_so_far = np.append(0, np.cumsum(task.step_range[0]))
    ceiling = jnp.asarray(task.return_range[1] - least_so_far)  # No threshold asks for more from each step on.
    size = float(np.abs(task.step_range).max()) or 1.0  # Squares are taken in this unit, so that they do not overflow.

    def back_up(following: Any, step: Index, _: range) -> tuple[Any, Any]:
        now = model._at(step)
        slope, centre, variance = (part[now.next_state] for part in following)
        totals, kept = now.reward + centre, mean_of(now, slope)
        divisor = jnp.maximum(kept, 1e-20)
        mean = mean_of(now, slope * totals) / divisor
        root = jnp.where(kept > 1e-20, jnp.minimum(mean + at_step(bonus, step) / divisor, ceiling[step]), ceiling[step])
        best, action = first_maximum(jnp.where(at_step(task.allowed, step), root, -jnp.inf), axis=1, scale=0.0)
        squares = slope * (variance + ((totals - of_action(mean, action)[:, None, None]) / size) ** 2)
        if now.features is not None:  # All the states have the same outcomes, each with weights of its own.
            now = now.replace(weight=matmul(now.features, now.weight), features=None)
        slope = jnp.where(best < ceiling[step], of_action(kept, action), 0)
        variance = jnp.where(slope > 0, jnp.maximum(of_action(mean_of(now, squares) / divisor, action), 0), 0)
        return (slope, best, variance), (slope, best)

    ones = jnp.ones(task.num_states)
    (slope, centre, variance), ((slopes, centres),) = backward(
        back_up, (ones, 0 * ones, 0 * ones), [range(task.horizon)]
    )
    weights = jnp.asarray(task.start) * jnp.maximum(slope, 1e-20)
    weights, (low, high) = weights / weights.sum(), task.return_range
    mean = weights @ centre
    deviation = size * jnp.sqrt(weights @ (variance + ((centre - mean) / size) ** 2))
    reach = _ABOVE + _BELOW + jnp.sqrt((1 - tau) / tau)
    finest = 32 * jnp.finfo(mean.dtype).eps * jnp.maximum(jnp.abs(jnp.clip(mean, low, high)), 1e-9 * size)
    spacing = jnp.maximum(jnp.minimum(reach * deviation, 2 * (high - low)) / (COLUMNS - 1), finest)
    centres, slopes = jnp.concatenate([centres, 0 * ones[None]]), jnp.concatenate([slopes, ones[None]])
    bend = jnp.round((COLUMNS - 1) * _ABOVE / reach)
    return jax.lax.stop_gradient(Grid(centres, slopes, spacing, bend, jnp.clip(mean, low, high)))


def _read(values: jax.Array, grid: Grid, step: Index, state: Array, move: jax.Array) -> jax.Array:
    """``values[state, j + move]`` for each column j, where `values` [S, columns] are those of `step`."""
    away, rise = jnp.arange(1, COLUMNS + 2), grid.spacing * jnp.asarray(grid.slope)[step]
    fall = jnp.clip((values[:, -1 - _TANGENT] - values[:, -1]) / _TANGENT, 0, grid.spacing)
    left, right = values[:, :1] + rise[:, None] * away[::-1], values[:, -1:] - fall[:, None] * away
    padded = jnp.concatenate([left, values, right], 1)

    def one(state: jax.Array, move: jax.Array) -> jax.Array:
        near = jnp.clip(move, -COLUMNS, COLUMNS)
        cut = window_of(padded, state, jnp.floor(near).astype(jnp.int32) + COLUMNS + 1, COLUMNS + 1)
        beyond = (near - move) * jnp.where(move < 0, rise[state], fall[state])
        return jnp.maximum(cut[:-1] + (near - jnp.floor(near)) * (cut[1:] - cut[:-1]) + beyond, 0)

    return jnp.vectorize(one, signature="(),()->(columns)")(jnp.asarray(state, jnp.int32), move)


def _moves(grid: Grid, step: Index, now: OutcomeWeights) -> jax.Array:
    """By how many columns each outcome of a step moves x."""
    centre = jnp.asarray(grid.centre)
    return (now.reward + centre[step + 1][now.next_state] - centre[step][:, None, None]) / grid.spacing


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
            return q + outcome[0][..., None] * _read(following, grid, step + 1, *outcome[1:]), None

        q = jnp.zeros((*weight.shape[:2], COLUMNS))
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
        read = functools.partial(_read, state=now.next_state, move=_moves(grid, step, now), step=step + 1)
        optimistic, pessimistic = read(values[0], grid), read(values[1], grid.replace(slope=1 + 0 * grid.slope))
        lower, upper, less = bonus._back_up(step, now.weight[..., None], optimistic, pessimistic, high - low)
        best = greedy_minimum(lower - less, at_step(task.allowed, step), grid.spacing, floor=0)
        wanted = jnp.asarray(grid.centre)[step][:, None, None] + (grid.bend - jnp.arange(COLUMNS)) * grid.spacing
        worst = jnp.maximum(wanted - least[step], 0)
        upper = jnp.where(at_step(bonus.tried, step)[..., None], jnp.minimum(upper + less, worst), worst)
        return best._replace(value=(best.value, of_action(upper, best.action)))

    return _induction(task, grid, back_up, copies=2)
