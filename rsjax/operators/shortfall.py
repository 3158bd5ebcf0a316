"""A learner's backward induction on the expected shortfall E[(b − Z)⁺], for every threshold b at once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import native
from rsjax.core import Index, PyTree, Scalar
from rsjax.core.numerics import add_up, at_step, first_minimum_of, stages, tie_tolerance
from rsjax.core.xla.tuning import for_cpu, materialise
from rsjax.mdp import Task, action_dtype
from rsjax.mdp.policies.table import CompactPolicy, full_form
from rsjax.native.calls import Shape, call, typed
from rsjax.operators.fitted import fitted_shortfall
from rsjax.operators.grid_shortfall import grid_shortfall
from rsjax.operators.induction import Greedy, Induction, StageWindows, greedy_minimum, run_induction
from rsjax.operators.optimistic_models import optimistic_step
from rsjax.operators.outcomes import (
    OutcomeWeights,
    RealWeights,
    by_pair,
    checked,
    expectation,
    has_kernel,
    next_columns,
    sizes_of,
    window_of,
)
from rsjax.operators.statistics.counts import BernsteinBonus
from rsjax.operators.statistics.history import SampledModel

# On a CPU, rows at least this wide are backed up one state at a time, if a state has no more than this many terms.
_LEAST_SERIAL_WIDTH, _MOST_SERIAL_TERMS = 512, 32


def backward_induction(
    task: Task,
    model: OutcomeWeights,
    bonus: Scalar | BernsteinBonus = 0.0,
    *,
    proper: bool = False,
    tau: Scalar | None = None,
) -> Induction:
    """Minimise the expected shortfall under `model`, less a bonus. This is the recursion of Algorithm 10.

    With y the reward so far less the threshold, V(s, y) = (−y)⁺ after the last step, and then backwards

        Q_h(s, y, a) = Σ weight_h(s′, r | s, a) · V_{h+1}(s′, y + r) − bonus_h(s, a),
        V_h(s, y) = max(min_a Q_h(s, y, a), 0).

    The policy is the argmin of the unclipped Q, with ties to the lowest action. V is taken to be 0 where y plus the
    least rewards that remain is above 0. The thresholds are the lattice's returns within ``task.return_range``.

    A model of true rewards is planned on a grid of 256 points around its optimistic mean, with straight lines between
    them, and gives a `GridPolicy`.

    Args:
        task: The sizes of the problem.
        model: The weights, or the `Ridge.model` of a problem with no table.
        bonus: [T, S, A], or anything that broadcasts to it, in reward units. It should not be negative. It may also
            be a `BernsteinBonus`.
        proper: A promise that there is no bonus, and that each pair's weights are probabilities. V then falls with
            slope −1 wherever a shortfall is certain, so those columns are not computed. A radius is such a promise.
        tau: On true rewards, the tail mass for which the threshold will be chosen, so that the grid suits it. By
            default the grid serves every tail mass from 0.01 up.

    In this bandit one action pays 1, and the other pays 0 or 3. Only the mean prefers the gamble.

    >>> import rsjax
    >>> mdp = rsjax.mdp.from_arrays([[[1.0], [1.0]]], [0, 1, 3], reward_probs=[[[0, 1, 0], [0.5, 0, 0.5]]], horizon=1)
    >>> shortfall = backward_induction(rsjax.agents.Task.of(rsjax.Problem(mdp)), OutcomeWeights.of(mdp))
    >>> float(shortfall.cvar(0.5)), float(shortfall.cvar(1.0))
    (1.0, 1.5)
    """
    if isinstance(model, SampledModel):
        return fitted_shortfall(task, model, bonus)
    model, proper = checked(task, model, bonus), proper or model.radius is not None
    if isinstance(model, RealWeights):
        return grid_shortfall(task, model, bonus, tau)
    if isinstance(bonus, BernsteinBonus):
        return _with_bernstein(task, model, bonus)
    window, bonus = _window(task, proper), by_pair(task, "bonus", bonus) / task.lattice.step
    if not has_kernel(task, model):
        return _definition(window, proper, task, model, materialise(bonus))
    forms = (functools.partial(form, window, proper) for form in (_kernel, _as_the_kernel_gives_it))
    expected, heads, ends, tails, q = native.dispatch(*forms, sizes_of(task), model, bonus)
    policy = full_form(CompactPolicy(heads, window.offset(), ends, tails), task.num_actions, task.lattice)
    return Induction(expected, policy, window.start, q)


def _window(task: Task, proper: bool) -> StageWindows:
    """The positions at which the shortfall is not known beforehand, and that an episode can reach."""
    (low, high), levels = task.return_levels, np.array(task.lattice.levels)
    remaining = task.lattice.size - levels
    first = np.maximum(-remaining, -high) if proper else np.maximum(low - remaining, 0) - high
    widths = np.minimum(levels - 1 - low, 0) - first + 1
    by_stage = {stage: int(widths[stage.start : stage.stop].max()) for stage in stages(task.horizon)}
    return StageWindows(tuple(first.tolist()), by_stage, -high, high - low + 1)


def _worst_shortfall(window: StageWindows, step: Index, width: int) -> jax.Array:
    """The shortfall in each column of a step if every remaining reward is the lowest."""
    first = window.first[step] if isinstance(step, int) else jnp.asarray(window.first)[step]
    return jnp.maximum(-1.0 * first - jnp.arange(width), 0)


def _at_horizon(task: Task, window: StageWindows) -> jax.Array:
    width = 1 - window.first[-1]
    return jnp.broadcast_to(_worst_shortfall(window, -1, width), (task.num_states, width))


def _definition(window: StageWindows, proper: bool, task: Task, model: OutcomeWeights, bonus: jax.Array) -> Induction:
    def back_up(step: Index, following: jax.Array, width: int) -> Greedy:
        now, less, allowed = model.at(step), at_step(bonus, step), at_step(task.allowed, step)
        if now.radius is not None:
            now, following = optimistic_step(task, window, step, now, following)
        few_terms = now.code is not None and now.code.ndim == 3 and now.weight[0].size <= _MOST_SERIAL_TERMS
        if width >= _LEAST_SERIAL_WIDTH and few_terms and for_cpu():
            return _state_by_state(now, less, allowed, following, width)
        return greedy_minimum(expectation(now, following, width) - less[..., None], allowed, floor=0)

    return run_induction(task, window, _at_horizon(task, window), back_up, (-1.0 if proper else None, None))


def _kernel(window: StageWindows, proper: bool, task: Task, model: OutcomeWeights, bonus: jax.Array) -> PyTree:
    """The shortfall at the start, the heads, ends and tails of a `CompactPolicy`, and Q.

    Q comes from a second call, which skips nothing. XLA drops that call where Q is not read.
    """
    real, states, actions = bonus.dtype, task.num_states, task.num_actions
    tables = [Shape((len(stage), states, width), action_dtype(actions)) for stage, width in window.widths.items()]
    rows, q = (
        Shape((task.horizon, states), np.int32),
        [Shape((*t.shape[:2], actions, t.shape[2]), real) for t in tables],
    )
    bounds = typed(np.int32, window.first, np.diff(task.lattice.levels).tolist())
    arrays = *model._for_kernel(bonus), task.allowed, task.start.astype(real), *bounds
    attributes = {"span": np.int32(model.span), "proper": proper, "tolerance": tie_tolerance(real)}
    results = [Shape(tables[0].shape[2:], real), rows, rows, *tables]
    expected, ends, tails, *heads = call("shortfall", arrays, results, **attributes)
    with_q = call("shortfall", arrays, results + q, **attributes)
    return window.at_start(expected), tuple(heads), ends, tails, tuple(with_q[len(results) :])


def _as_the_kernel_gives_it(window: StageWindows, proper: bool, task: Task, *arguments: PyTree) -> PyTree:
    """The definition, with each row of its policy as a head that has no tail."""
    found, rows = _definition(window, proper, task, *arguments), jnp.zeros((task.horizon, task.num_states), jnp.int32)
    return found.expected, found.policy.blocks, rows + max(window.widths.values()), rows, found.q


def _with_bernstein(task: Task, model: OutcomeWeights, bonus: BernsteinBonus) -> Induction:
    (low, high), window = task.return_levels, _window(task, proper=False)

    def back_up(step: Index, values: PyTree, width: int) -> Greedy:
        now, worst = model.at(step), _worst_shortfall(window, step, width)
        following = materialise([next_columns(now, value, width) for value in values])
        return bonus._minimise(task, step, now.weight, following, worst, high - low, 1.0)

    return run_induction(task, window, (_at_horizon(task, window),) * 2, back_up, (None, None))


def _state_by_state(
    model: OutcomeWeights, bonus: jax.Array, allowed: jax.Array, following: jax.Array, width: int
) -> Greedy:
    """The same backup as one pass over slices for each state, in which Q is never stored."""
    following = materialise(following)

    def one_action(weights: jax.Array, states: jax.Array, shifts: jax.Array, constant: jax.Array) -> jax.Array:
        outcomes = zip(weights, states, shifts, strict=True)
        return add_up(p * window_of(following, state, shift, width) for p, state, shift in outcomes) + constant

    def one_state(row: PyTree) -> Greedy:
        q = [one_action(*pair) for pair in zip(*row, strict=True)]
        least, action = first_minimum_of(q)
        return Greedy(jnp.maximum(least, 0), action.astype(action_dtype(len(q))), jnp.stack(q))

    return jax.lax.map(one_state, (model.weight, model.next_state, model.shift, jnp.where(allowed, -bonus, jnp.inf)))
