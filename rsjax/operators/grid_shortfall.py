"""Backward induction on the expected shortfall of the true rewards, on a grid that follows from the learner's model.

V_h(s, x), with x the reward so far less the threshold, has the slope −1 far to the left, and is 0 far to the right. So
each (step, state) keeps a fixed number of columns around the x at which it bends, and is read between them along
straight lines. That keeps the mean of every reward, however small it is beside the spacing.

Where a pair's weights sum to less than 1, the rest goes to the highest return that remains. On a lattice it has no
shortfall at all, which under a discount would let the last steps promise to make up for the first.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Array, Index, Node, PyTree, Scalar
from rsjax.core.numerics import at_step, backward, matmul, to_device, total
from rsjax.mdp import GridPolicy, Task
from rsjax.native import calls
from rsjax.operators.induction import Greedy, Induction, greedy_minimum, maximise_threshold, of_action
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
    best = on(first := _grid_for(task, model, added, kappa, _hopeful))
    if tau is None:
        return best

    def better(grid: Grid, best: GridInduction) -> GridInduction:
        other = on(grid)
        return jax.tree.map(functools.partial(jnp.where, other.cvar(tau) > best.cvar(tau)), other, best)

    plain = _grid_for(task, model, added, kappa, functools.partial(_tried_only, 0.0))
    cautious = _grid_for(task, model, added, kappa, functools.partial(_tried_only, kappa))
    # The cautious grid may be too narrow to show a slope, so its V stays level to the right.
    for grid, finer in (plain, 1.2), (cautious.replace(steepest=0 * cautious.steepest), 8):
        best = jax.lax.cond(finer * grid.spacing < first.spacing, better, lambda _, best: best, grid, to_device(best))
    return best


class _Outlook(NamedTuple):
    """What a Markov policy expects from each state [S], or from each pair [S, A]."""

    centre: jax.Array  # The mean reward to go, with its bonuses.
    hope: jax.Array  # How much of that is due to the weight that goes to the highest return.
    variance: jax.Array  # Of the reward to go without its hope.
    left_out: jax.Array  # 1 where the steps before are to ignore the outcomes that lead here, and otherwise 0.


class _Backup(NamedTuple):
    """One step's means [S, A] over the outcomes that are not left out."""

    kept: jax.Array  # Their total weight.
    mean: jax.Array  # Their mean reward to go.
    plain: jax.Array  # The same without its hope.
    variance: jax.Array
    deviation: jax.Array  # Its root, in reward units.
    optimistic: jax.Array  # The capped mean with the bonus, if the rest of the weight goes to the `highest` return.
    bonus: jax.Array
    highest: jax.Array


def _hopeful(pair: _Backup) -> tuple[jax.Array, _Outlook]:
    """Rank the actions by their optimistic mean. Its hope raises the mean and leaves the tail where it is."""
    hope = jnp.maximum(pair.mean - pair.plain + (1 - pair.kept) * (pair.highest - pair.mean), 0)
    return pair.optimistic, _Outlook(
        pair.optimistic, jnp.where(pair.kept > 0, hope, 0), pair.variance, jnp.zeros_like(pair.kept)
    )


def _tried_only(caution: Scalar, pair: _Backup) -> tuple[jax.Array, _Outlook]:
    """Rank the tried actions by their mean less `caution` deviations, and leave out the states that have none."""
    tried = pair.kept > 0
    centre = jnp.where(tried, jnp.minimum(pair.mean + pair.bonus, pair.highest), pair.optimistic)
    rank = jnp.where(tried, centre - caution * pair.deviation, jnp.finfo(centre.dtype).min)
    return rank, _Outlook(centre, jnp.zeros_like(pair.kept), pair.variance, 1.0 * ~tried)


def _grid_for(
    task: Task,
    model: RealWeights,
    bonus: jax.Array,
    kappa: Scalar,
    rule: Callable[[_Backup], tuple[jax.Array, _Outlook]],
) -> Grid:
    """The grid around the mean return of the Markov policy that takes the action which `rule` ranks highest.

    By Cantelli's inequality, a CVaR is at most κ = √((1 − tau) / tau) standard deviations below the mean, and a better
    policy's threshold is no lower. The grid reaches that far down, and further by the hope in the mean.
    """
    highest, (low, high) = jnp.asarray(task.to_go[1][:-1]), task.return_range
    unit = 1e-15 * float(np.abs(task.step_range).max()) or 1.0  # In this unit, squares neither overflow nor vanish.

    def back_up(following: jax.Array, step: Index, _: range) -> tuple[jax.Array, jax.Array]:
        now, more, top = model._at(step), at_step(bonus, step), highest[step]
        centre, hope, variance, left_out = jnp.moveaxis(following[now.next_state], -1, 0)
        weight = predict(now, jnp.asarray(now.weight)) * (1 - left_out)
        kept, totals = total(weight, -1), now.reward + centre
        optimistic = jnp.minimum(total(weight * totals, -1) + (1 - kept) * top + more, top)
        share = weight / jnp.maximum(kept, 1e-20)[..., None]
        mean, plain = total(share * totals, -1), total(share * (totals - hope), -1)
        variance = jnp.maximum(total(share * (variance + ((totals - hope - plain[..., None]) / unit) ** 2), -1), 0)
        rank, outlook = rule(_Backup(kept, mean, plain, variance, unit * jnp.sqrt(variance), optimistic, more, top))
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
    return calls.grid_shortfall(model, bonus, task.allowed, task.worth, grid, columns=COLUMNS, tangent=_TANGENT)


def _markov_bonus(task: Task, model: RealWeights, bonus: BernsteinBonus) -> jax.Array:
    """[H, S, A]: what the Bernstein bonus adds to the mean, which tells where the shortfall bends."""
    q = jnp.asarray(value_iteration(task, model, bonus).q)
    following = jnp.concatenate([q[1:].max(2), jnp.zeros((1, task.num_states))])

    def added(step: jax.Array) -> jax.Array:
        now = model._at(step)
        return jnp.maximum(q[step] - mean_of(now, following[step][now.next_state] + jnp.asarray(now.reward)), 0)

    return jax.lax.map(added, jnp.arange(task.horizon))


def _with_bernstein(task: Task, model: RealWeights, bonus: BernsteinBonus, grid: Grid) -> tuple[jax.Array, jax.Array]:
    """The optimistic shortfall chooses the actions, and a pessimistic one of the same policy is carried beside it."""
    (low, high), least = task.return_range, jnp.asarray(task.to_go[0])

    def back_up(step: Index, values: PyTree) -> Greedy:
        now = model._at(step)
        optimistic, pessimistic = (_read(value, grid, now.next_state, _moves(grid, step, now)) for value in values)
        lower, upper, less = bonus._back_up(step, now.weight[..., None], optimistic, pessimistic, high - low)
        best = greedy_minimum(lower - less, at_step(task.allowed, step), grid.spacing, floor=0)
        worst = _shortfall_of(grid, step, least[step])
        upper = jnp.where(at_step(bonus.tried, step)[..., None], jnp.minimum(upper + less, worst), worst)
        return best._replace(value=(best.value, of_action(upper, best.action)))

    return _induction(task, grid, back_up, copies=2)
