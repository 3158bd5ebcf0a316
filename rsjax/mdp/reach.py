"""What the paths through an MDP can pay: bounds on their sums and on the lattice's error, and dominated actions."""

from collections.abc import Callable
from types import EllipsisType

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, Index, jit
from rsjax.core.numerics import at_step, at_step_on_host, backward, once_on_host
from rsjax.mdp.lattice import Lattice, common_step
from rsjax.mdp.model import MDP, require_horizon

_LEAST_MARGIN = 50  # A penalty loses more than this many of the largest reward that matters, and more than H of them.
_Outcomes = tuple[Index, ...] | EllipsisType


def step_rewards(mdp: MDP, step: Index, rounded: bool, index: _Outcomes = ...) -> jax.Array:
    """A step's [S, A, O] discounted rewards, or those at `index`: the lattice's if `rounded`, and else its own."""
    if rounded:
        return lattice_rewards(mdp.lattice, step, at_step(mdp.shift, step)[index])
    return jnp.asarray(mdp.discount ** np.arange(mdp.horizon, dtype=np.float64))[step] * own_rewards(mdp, step, index)


def own_rewards(mdp: MDP, step: Index, index: _Outcomes = ...) -> jax.Array:
    """A step's [S, A, O] rewards, or those at `index`, as paid. The last step's include the terminal reward."""
    rewards = at_step(mdp.reward, step)[index]
    if mdp.terminal_reward is None:
        return rewards
    last = mdp.discount * jnp.asarray(mdp.terminal_reward)[at_step(mdp.next_state, mdp.horizon - 1)[index]]
    return rewards + jnp.where(step == mdp.horizon - 1, last, 0)


def lattice_rewards(lattice: Lattice, step: Index | slice, shift: Array) -> jax.Array:
    """The rewards that have these shifts at a step."""
    return lattice.step * (jnp.asarray(np.asarray(lattice.low, np.float64))[step] + shift)


@jit(static_argnums=1)
def return_bounds(mdp: MDP, rounded: bool) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest return that some policy gets with positive probability, in reward units."""
    return _path_bounds(mdp, lambda step: step_rewards(mdp, step, rounded))


def _path_bounds(mdp: MDP, terms_at: Callable[[Index], jax.Array]) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest sum of one [S, A, O] term a step, over the paths that can occur."""

    def back_up(ends: jax.Array, step: Index, _: range) -> tuple[jax.Array, None]:
        terms = terms_at(step)  # `ends` is minus the least, and the greatest, from each state on.
        totals = jnp.stack([-terms, terms]) + ends[:, at_step(mdp.next_state, step)]
        possible = (at_step(mdp.probability, step) > 0) & at_step(mdp.allowed, step)[..., None]
        return jnp.where(possible, totals, -jnp.inf).max((2, 3)), None

    ends = backward(back_up, jnp.zeros((2, mdp.num_states)), [range(mdp.horizon)])[0]
    lowest, highest = jnp.where(mdp.start > 0, ends, -jnp.inf).max(1)
    return 0.0 - lowest, highest


def reachable_returns(mdp: MDP) -> tuple[float, float]:
    """The `return_bounds` of the unrounded rewards, in float64, for an MDP that is not traced."""
    lowest, highest = once_on_host(return_bounds)(require_horizon(mdp)._with(shift=None), False)
    return float(lowest) + 0.0, float(highest)


def _amounts(mdp: MDP) -> np.ndarray:
    """The reward of every outcome, and the terminal rewards."""
    return np.append(mdp._rows.reward, () if mdp.terminal_reward is None else mdp.terminal_reward)


def exact_step(mdp: MDP) -> float | None:
    """The largest number of which every reward is a multiple, if there is one and no discount."""
    paid = np.unique(_amounts(mdp))
    if mdp.discount < 1:
        return None
    if (step := common_step([paid], largest := float(np.abs(paid).max()))) is None and largest < 2**52:
        step = float(np.gcd.reduce(paid.astype(np.int64)))  # Whole numbers may differ in size by any factor.
    if not step or not _are_multiples(paid, step):
        return None
    return step if (np.abs(step * np.round(paid / step) - paid) <= 1e-6 * step + 4e-16 * np.abs(paid)).all() else None


def is_exact(mdp: MDP) -> bool:
    """Whether no reward was moved. Unlike `Lattice.exact`, this does not take a tiny reward for float noise."""
    return mdp.lattice.exact and all(_are_multiples(paid, mdp.lattice.step) for paid in mdp._possible_rewards())


def _are_multiples(rewards: np.ndarray, step: float) -> bool:
    """Each reward is judged by its own size, however large the others are, unless it is what a subtraction leaves."""
    errors = np.abs(step * np.round(rewards / step) - rewards)
    return bool(((errors <= 1e-9 * np.abs(rewards)) | (errors <= 1e-14)).all())


def rounding_error(mdp: MDP) -> tuple[float, float]:
    """Bounds on the true return less the lattice's, over the paths that can occur. A reward paid once counts once."""
    if is_exact(mdp):
        return 0.0, 0.0
    # A lattice is static, so it goes in as numbers: problems of one shape then share one compiled program.
    unit, low = mdp.lattice.step, np.asarray(mdp.lattice.low, np.float64)
    below, above = once_on_host(_rounding_error)(mdp._with(lattice=None), unit, low)
    return min(float(below), 0.0), max(float(above), 0.0)


def largest_rounding_error(mdp: MDP) -> float:
    """The most by which rounding moves a return that can occur."""
    return 0.0 if mdp.lattice.exact else min(mdp.lattice.largest_error, max(map(abs, rounding_error(mdp))))


@jit
def _rounding_error(mdp: MDP, unit: float, low: Array) -> tuple[jax.Array, jax.Array]:
    def errors(step: Index) -> jax.Array:
        true, rounded = step_rewards(mdp, step, False), unit * (low[step] + at_step(mdp.shift, step))
        return jnp.where(jnp.abs(true - rounded) <= 1e-15 * jnp.abs(true), 0, true - rounded)

    return _path_bounds(mdp, errors)


def so_far_bounds(mdp: MDP) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest level at which an episode, from any first state, can be in each state: [H + 1, S]."""
    if "_so_far_bounds" in vars(mdp):  # It is no field, so a changed copy does not inherit it.
        return vars(mdp)["_so_far_bounds"]
    least = np.full((mdp.horizon + 1, mdp.num_states), mdp.lattice.size)
    most = np.full_like(least, -1)
    least[0] = most[0] = 0
    for step in range(mdp.horizon):
        if step < len(mdp.probability):
            used = np.flatnonzero(mdp.probability[step])
            state, to = used // (mdp.num_actions * mdp.num_outcomes), mdp.next_state[step].ravel()[used]
        shift = at_step_on_host(mdp.shift, step).ravel()[used]
        np.minimum.at(least[step + 1], to, least[step, state] + shift)
        np.maximum.at(most[step + 1], to, most[step, state] + shift)
        unreached = most[step + 1] < 0
        least[step + 1, unreached] = most[step + 1, unreached] = least[step + 1].min()
    return vars(mdp).setdefault("_so_far_bounds", (least, most))


def levels_in_reach(mdp: MDP) -> np.ndarray:
    """The number of levels from the least to the greatest that can occur, before each step and after the last."""
    least, most = so_far_bounds(mdp)
    return most.max(1) - least.min(1) + 1


def is_resolved(mdp: MDP) -> bool:
    """Whether the lattice may stand for the rewards: it is exact, or the user's choice, or very fine beside them."""
    if mdp.infinite_horizon or mdp.lattice.exact or not mdp.lattice.automatic:
        return not mdp.infinite_horizon
    sizes = np.abs(mdp.reward[mdp.probability > 0])
    return bool(sizes.any() and mdp.lattice.largest_error <= 0.01 * np.quantile(sizes[sizes > 0], 0.25))


def without_penalties(mdp: MDP) -> MDP:
    """`mdp` without the huge costs that only serve to forbid an action, and would make any lattice too coarse.

    An action is dominated if the best that can follow it is below what another action guarantees. No monotone measure
    then needs it, so it is removed if it loses by far. The rewards of states that can no longer be reached are clipped.
    If there is nothing to remove, the result is `mdp` itself.
    """
    if mdp.infinite_horizon:
        return mdp
    sizes = np.abs(_amounts(mdp))
    if sizes.max() / _LEAST_MARGIN <= (smallest := sizes.min(initial=np.inf, where=sizes > 0)):
        return mdp
    losses = _losses(mdp)
    least, most = _reward_range(mdp, *_reached(mdp, [loss <= 0 for loss in losses]))
    margin = max(_LEAST_MARGIN, min(mdp.horizon, 1 / max(1 - mdp.discount, 1e-9))) * max(-least, most, smallest)
    if sizes.max() <= margin:
        return mdp
    usable = [loss <= margin for loss in losses]
    reached, taken = _reached(mdp, usable)
    least, most = _reward_range(mdp, reached, taken)
    if sizes.max() <= max(-least, most):
        return mdp
    kept = _kept(mdp, usable, reached, taken)
    whole = mdp if len(kept) == 1 else mdp._by_step()
    last = None if whole.terminal_reward is None else np.clip(whole.terminal_reward, least, most)
    least, most = (least, most) if whole.terminal_reward is mdp.terminal_reward else (2 * least, 2 * most)
    tables = {"probability": whole.probability * kept[..., None], "reward": np.clip(whole.reward, least, most)}
    return whole._with(**tables, allowed=kept, terminal_reward=last).with_resolution(mdp.lattice.resolution)


def _losses(mdp: MDP) -> list[np.ndarray]:
    """For each step, [S, A]: what the state guarantees, less the best that can follow the action, if it exists."""
    best = sure = np.zeros(mdp.num_states)
    losses: list[np.ndarray] = []
    for step in reversed(range(mdp.horizon)):
        to, possible = at_step_on_host(mdp.next_state, step), at_step_on_host(mdp.probability, step) > 0
        rewards, allowed, before = mdp._rewards_at(step), at_step_on_host(mdp.allowed, step), (best, sure)
        at_best = np.max(rewards + mdp.discount * best[to], -1, initial=-np.inf, where=possible)
        at_worst = np.min(rewards + mdp.discount * sure[to], -1, initial=np.inf, where=possible)
        best, sure = at_best.max(-1), np.max(at_worst, -1, initial=-np.inf, where=allowed)
        losses.append(sure[:, None] - at_best)
        if mdp.stationary and len(losses) > 1 and np.array_equal(before, (best, sure)):
            return [losses[-1]] * step + losses[::-1]
    return losses[::-1]


def _reached(mdp: MDP, usable: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The states [H + 1, S] that these actions reach, and the actions [H, S, A] that can be taken on the way."""
    reached = np.zeros((mdp.horizon + 1, mdp.num_states), bool)
    taken = np.zeros((mdp.horizon, mdp.num_states, mdp.num_actions), bool)
    reached[0] = mdp.start > 0
    for step, now in enumerate(taken):
        now[:] = usable[step] & reached[step, :, None]
        if step and mdp.stationary and np.array_equal(now, taken[step - 1]):
            reached[step + 1] = reached[step]
        else:
            to, chance = (at_step_on_host(table, step)[now] for table in (mdp.next_state, mdp.probability))
            reached[step + 1, to[chance > 0]] = True
    return reached, taken


def _reward_range(mdp: MDP, reached: np.ndarray, taken: np.ndarray) -> tuple[float, float]:
    """The least and the greatest of 0 and the rewards that these states and actions pay."""
    pairs = np.asarray(taken.any(0, keepdims=True)) if mdp.stationary else taken
    paid = mdp.reward[pairs[..., None] & (mdp.probability > 0)]
    paid = paid if mdp.terminal_reward is None else np.append(paid, mdp.terminal_reward[reached[-1]])
    return float(paid.min(initial=0)), float(paid.max(initial=0))


def _kept(mdp: MDP, usable: list[np.ndarray], reached: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """[T, S, A], the actions to keep. One table serves every step unless a penalty is only a penalty at some."""
    barred = np.zeros_like(taken[0])
    for step, now in enumerate(usable):
        barred |= reached[step, :, None] & ~now
    if mdp.stationary and not (barred & taken.any(0)).any():
        return mdp.allowed & ~barred
    return np.array(usable)
