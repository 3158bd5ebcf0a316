"""Removing penalties: huge costs that only serve to forbid an action, and would make any lattice too coarse."""

import numpy as np

from rsjax.core.numerics import at_step_on_host
from rsjax.mdp.model import MDP

_LEAST_MARGIN = 50  # A penalty loses more than this many of the largest reward that matters, and more than H of them.


def without_penalties(mdp: MDP) -> MDP:
    """`mdp` without the actions that are far worse than another whatever follows, on a lattice for what is left.

    An action is dominated if the best that can follow it is below what another action guarantees. No monotone measure
    then needs it. The rewards of states that can no longer be reached are clipped. If there is nothing to remove, the
    result is `mdp` itself.
    """
    sizes = np.abs(
        np.append(mdp.reward[mdp.probability > 0], 0 if mdp.terminal_reward is None else mdp.terminal_reward)
    )
    if mdp.endless or sizes.max() / _LEAST_MARGIN <= (smallest := sizes.min(initial=np.inf, where=sizes > 0)):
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
