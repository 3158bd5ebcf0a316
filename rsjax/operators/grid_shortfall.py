"""Backward induction on the expected shortfall of the true rewards, on a grid that follows from the learner's model.

V_h(s, x), with x the reward so far less the threshold, has the slope −1 far to the left, and is 0 far to the right. So
each (step, state) keeps a fixed number of columns around the x at which it bends, and is read between them along
straight lines. That keeps the mean of every reward, however small it is beside the spacing.

Where a pair's weights sum to less than 1, the rest goes to the highest return that remains. On a lattice it has no
shortfall at all, which under a discount would let the last steps promise to make up for the first.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, Node, PyTree, Scalar
from rsjax.core.numerics import at_step, backward, matmul, tie_tolerance, to_device, total
from rsjax.mdp import GridPolicy, Task, action_dtype
from rsjax.native.calls import Shape, call, typed
from rsjax.operators.induction import Greedy, Induction, greedy_minimum, maximise_threshold
from rsjax.operators.markov import value_iteration
from rsjax.operators.optimistic_models import with_absorbing_state
from rsjax.operators.outcomes import OutcomeWeights, RealWeights, by_pair, mean_of, predict, sizes_of, window_of
from rsjax.operators.statistics.counts import BernsteinBonus

COLUMNS = 256
_TANGENT = 16  # To the right of its columns, V goes on with its slope over this many of them.
# The columns reach this many standard deviations of the return above its mean, and below its lowest possible VaR.
_ABOVE, _BELOW = 3.0, 2.0
_LEAST_TAU = 0.01  # What the columns allow for, if the tail mass is not known.


class Grid(Node):
    """Column j of (h, s) stands for x = (j − `bend`)·`spacing` − `centre`[h, s]. At the horizon the centre is 0."""

    centre: Array  # [H + 1, S].
    highest: Array  # [H], the highest reward to go.
    spacing: Scalar
    bend: Scalar  # A whole number.
    start: Scalar  # The threshold in column `bend` at the start.
    steepest: Scalar  # The most by which V falls in each column to the right of the last.


class GridInduction(Induction):
    """An `Induction` with a `GridPolicy`. The threshold of level i is `lowest` plus i spacings."""

    policy: GridPolicy  # type: ignore[assignment]
    lowest: Scalar = 0.0

    def greedy(self, threshold: Scalar) -> GridPolicy:  # type: ignore[override]
        return self.policy.replace(origin=self.policy.origin + (self.lowest + threshold / self.policy.density))

    def cvar(self, tau: Scalar) -> jax.Array:
        return maximise_threshold(self.expected, self.first, tau)[0] / self.policy.density + self.lowest


def grid_shortfall(task: Task, model: RealWeights, bonus: Scalar | BernsteinBonus, tau: Scalar | None) -> GridInduction:
    """`backward_induction` on true rewards, on a grid that holds the best threshold for the tail mass `tau`.

    The grid follows the policy with the best mean. That may seek untried actions or take a rare gamble, whose size
    hides the differences among the other choices. So two other grids compete with it where they are enough finer, and
    the highest CVaR wins.
    """
    states, task = task.num_states, sizes_of(task)
    if isinstance(bonus, BernsteinBonus):
        added, recursion = _markov_bonus(task, model, bonus), functools.partial(_with_bernstein, task, model, bonus)
    else:
        added = by_pair(task, "bonus", bonus)
        if model.radius is not None:
            task, model, added = with_absorbing_state(task, model, added)
        recursion = functools.partial(_recursion, task, model, added)

    def on(grid: Grid) -> GridInduction:
        (first, table), moves = recursion(grid), (grid.centre[0] - grid.start) / grid.spacing
        expected = matmul(jnp.asarray(task.start)[None], _read(first, grid, jnp.arange(task.num_states), moves))[0]
        thresholds, (low, high) = grid.start + (grid.bend - jnp.arange(COLUMNS)) * grid.spacing, task.return_range
        possible = (jnp.minimum(low, grid.start) - grid.spacing < thresholds) & (thresholds < high + grid.spacing)
        origin = -grid.centre[:-1, :states] - (grid.bend + 0.5) * grid.spacing
        policy = GridPolicy(table[:, :states], origin, 1 / grid.spacing, task.discount, task.num_actions)
        expected = jnp.where(possible, expected / grid.spacing, jnp.inf)
        return GridInduction(expected, policy, 1 - COLUMNS, None, thresholds[-1])

    kappa = jnp.sqrt((1 - (tail := _LEAST_TAU if tau is None else tau)) / tail)
    best = on(first := _grid_for(task, model, added, kappa, None))
    if tau is None:
        return best

    def better(grid: Grid, best: GridInduction) -> GridInduction:
        other = on(grid)
        return jax.tree.map(functools.partial(jnp.where, other.cvar(tau) > best.cvar(tau)), other, best)

    plain, cautious = (_grid_for(task, model, added, kappa, caution) for caution in (0.0, kappa))
    # The cautious grid may be too narrow to show a slope, so its V stays level to the right.
    for grid, finer in (plain, 1.2), (cautious.replace(steepest=0 * cautious.steepest), 8):
        best = jax.lax.cond(finer * grid.spacing < first.spacing, better, lambda _, best: best, grid, to_device(best))
    return best


def _grid_for(task: Task, model: RealWeights, bonus: jax.Array, kappa: Scalar, caution: Scalar | None) -> Grid:
    """The grid around the mean return of a Markov policy.

    With no `caution`, that policy takes the action with the best optimistic mean. The part of that mean which is due to
    the weight that goes to the highest return is its *hope*: it raises the mean and leaves the tail where it is.
    Otherwise the policy takes the tried action with the best mean less `caution` standard deviations, and the outcomes
    that lead to a state with no tried action are left out.

    By Cantelli's inequality, a CVaR is at most κ = √((1 − tau) / tau) standard deviations below the mean, and a better
    policy's threshold is no lower. The grid reaches that far down, and further by the hope in the mean.
    """
    highest, (low, high) = jnp.asarray(task.to_go[1][:-1]), task.return_range
    unit = 1e-15 * float(np.abs(task.step_range).max()) or 1.0  # In this unit, squares neither overflow nor vanish.

    def back_up(following: jax.Array, step: Index, _: range) -> tuple[jax.Array, jax.Array]:
        """For each state: the mean reward to go, its hope, its variance without the hope, and 1 if it is left out."""
        now, more, top = model._at(step), at_step(bonus, step), highest[step]
        centre, hope, variance, left_out = jnp.moveaxis(following[now.next_state], -1, 0)
        weight = predict(now, jnp.asarray(now.weight)) * (1 - left_out)
        kept, totals = total(weight, -1), now.reward + centre
        optimistic = jnp.minimum(total(weight * totals, -1) + (1 - kept) * top + more, top)
        share, tried = weight / jnp.maximum(kept, 1e-20)[..., None], kept > 0
        mean, plain = total(share * totals, -1), total(share * (totals - hope), -1)
        variance = jnp.maximum(total(share * (variance + ((totals - hope - plain[..., None]) / unit) ** 2), -1), 0)
        if caution is None:
            hope = jnp.where(tried, jnp.maximum(mean - plain + (1 - kept) * (top - mean), 0), 0)
            rank, outlook = optimistic, (optimistic, hope, variance, jnp.zeros_like(kept))
        else:
            centre = jnp.where(tried, jnp.minimum(mean + more, top), optimistic)
            rank = jnp.where(tried, centre - caution * unit * jnp.sqrt(variance), jnp.finfo(centre.dtype).min)
            outlook = centre, jnp.zeros_like(kept), variance, 1.0 * ~tried
        action = jnp.where(at_step(task.allowed, step), rank, -jnp.inf).argmax(1)
        chosen = jnp.stack(outlook, -1)[jnp.arange(task.num_states), action]
        return chosen, chosen[:, 0]

    first, (centres,) = backward(back_up, jnp.zeros((task.num_states, 4)), [range(task.horizon)])
    (centre, hope, variance, _), start = first.T, jnp.asarray(task.start)
    mean, plain = start @ centre, centre - hope
    deviation = unit * jnp.sqrt(start @ (variance + ((plain - start @ plain) / unit) ** 2))
    least = 32 * COLUMNS * jnp.finfo(mean.dtype).eps * jnp.maximum(jnp.abs(mean), 1e-9 * unit)  # Floats are no finer.
    below = jnp.maximum(jnp.fmin(start @ hope + (_BELOW + kappa) * deviation, high - low), least)
    above = jnp.maximum(jnp.fmin(_ABOVE * deviation, high - low), below / 8)
    spacing, centres = (below + above) / (COLUMNS - 1), jnp.pad(centres, [(0, 1), (0, 0)])
    return jax.lax.stop_gradient(Grid(centres, highest, spacing, jnp.round(above / spacing), mean, spacing))


def _read(values: jax.Array, grid: Grid, state: Array, move: jax.Array) -> jax.Array:
    """``values[state, j + move]`` for each column j of the `values` [S, columns]."""
    away = jnp.arange(1, COLUMNS + 2)
    fall = jnp.clip((values[:, -1 - _TANGENT] - values[:, -1]) / _TANGENT, 0, grid.steepest)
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
    return (centre[step + 1][now.next_state] + jnp.asarray(now.reward) - centre[step][:, None, None]) / grid.spacing


def _shortfall_of(grid: Grid, step: Index, to_go: Scalar) -> jax.Array:
    """[S, 1, columns]: the shortfall if this reward is sure to come from `step` on."""
    return jnp.maximum(
        jnp.asarray(grid.centre)[step, :, None, None] - to_go + (grid.bend - jnp.arange(COLUMNS)) * grid.spacing, 0
    )


def _induction(
    task: Task, grid: Grid, back_up: Callable[[Index, PyTree], Greedy], copies: int = 0
) -> tuple[jax.Array, jax.Array]:
    """V at the first step, [S, columns], and the actions [H, S, columns]."""
    last = jnp.broadcast_to(grid.spacing * jnp.maximum(grid.bend - jnp.arange(COLUMNS), 0), (task.num_states, COLUMNS))
    values, (actions,) = backward(lambda v, h, _: back_up(h, v)[:2], (last,) * copies or last, [range(task.horizon)])
    return jax.tree.leaves(values)[0], actions


def _recursion(task: Task, model: RealWeights, bonus: jax.Array, grid: Grid) -> tuple[jax.Array, jax.Array]:
    if model.features is None and native.backend() == "native":
        return native.dispatch(_kernel, _definition, task, model, bonus, grid)
    return _definition(task, model, bonus, grid)


def _definition(task: Task, model: RealWeights, bonus: jax.Array, grid: Grid) -> tuple[jax.Array, jax.Array]:
    def back_up(step: Index, following: jax.Array) -> Greedy:
        now = model._at(step)
        weight = predict(now, jnp.asarray(now.weight))
        outcomes = (jnp.broadcast_to(part, weight.shape) for part in (weight, now.next_state, _moves(grid, step, now)))

        def add(q: jax.Array, outcome: list[jax.Array]) -> tuple[jax.Array, None]:
            return q + outcome[0][..., None] * _read(following, grid, *outcome[1:]), None

        q = (1 - weight.sum(-1, keepdims=True)) * _shortfall_of(grid, step, jnp.asarray(grid.highest)[step])
        q = jax.lax.scan(add, q, [jnp.moveaxis(part, -1, 0) for part in outcomes])[0] - at_step(bonus, step)[..., None]
        return greedy_minimum(q, at_step(task.allowed, step), grid.spacing, floor=0)

    return _induction(task, grid, back_up)


def _kernel(task: Task, model: RealWeights, bonus: jax.Array, grid: Grid) -> tuple[jax.Array, jax.Array]:
    real, shape = bonus.dtype, (task.horizon, task.num_states, COLUMNS)
    numbers = typed(real, model.reward, task.worth, grid.centre, grid.highest, grid.spacing, grid.bend, grid.steepest)
    arrays = *model._for_kernel(bonus), task.allowed, *numbers
    results = Shape(shape[1:], real), Shape(shape, action_dtype(task.num_actions))
    value, table = call("grid_shortfall", arrays, results, tangent=np.int32(_TANGENT), tolerance=tie_tolerance(real))
    return value, table


def _markov_bonus(task: Task, model: RealWeights, bonus: BernsteinBonus) -> jax.Array:
    """[H, S, A]: what the Bernstein bonus adds to the mean, which tells where the shortfall bends."""
    q = jnp.asarray(value_iteration(task, model, bonus).q)
    following = jnp.concatenate([q[1:].max(2), jnp.zeros((1, task.num_states))])

    def added(step: jax.Array) -> jax.Array:
        now = model._at(step)
        return jnp.maximum(q[step] - mean_of(now, following[step][now.next_state] + jnp.asarray(now.reward)), 0)

    return jax.lax.map(added, jnp.arange(task.horizon))


def _with_bernstein(task: Task, model: RealWeights, bonus: BernsteinBonus, grid: Grid) -> tuple[jax.Array, jax.Array]:
    (low, high), least = task.return_range, jnp.asarray(task.to_go[0])

    def back_up(step: Index, values: PyTree) -> Greedy:
        now, worst = model._at(step), _shortfall_of(grid, step, least[step])
        following = [_read(value, grid, now.next_state, _moves(grid, step, now)) for value in values]
        return bonus._minimise(task, step, now.weight, following, worst, high - low, grid.spacing)

    return _induction(task, grid, back_up, copies=2)
