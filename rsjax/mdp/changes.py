"""What `MDP.replace` does: check the changed fields, and derive again all that follows from them."""

from collections.abc import Collection
from typing import Any

import numpy as np

from rsjax.core import InputError, check_number, finite_array, is_traced
from rsjax.mdp.horizon import check_horizon

PROBABILITY_TOLERANCE = 1e-4  # Probabilities whose sum is this near 1 are accepted; others are refused.

_REWARD_FIELDS = {"reward", "terminal_reward", "discount", "horizon"}
_TABLE_FIELDS = {"next_state", "probability", "allowed", "terminal"}


def rederived(old: Any, new: Any, changed: Collection[str]) -> Any:
    """The MDP `new`, which is `old` with these fields changed, with its other fields made to agree."""
    if "shift" in changed:  # The caller has derived the lattice's rewards.
        return new
    if "lattice" in changed and new.lattice != old.lattice:
        raise InputError("the lattice follows from the rewards; to change it, call with_resolution.")
    paid = sorted(_REWARD_FIELDS.intersection(changed))
    if is_traced(new) or np.ndim(old.start) != 1:
        opened = not is_traced(new) and ((np.asarray(new.probability) > 0) & (np.asarray(old.probability) == 0)).any()
        if paid or opened:
            raise InputError(
                f"{[*paid, 'probability'][0]} decides the lattice, so it cannot be replaced in an MDP that is traced "
                "or stacked. Replace it in each MDP beforehand, and join them with rsjax.mdp.stack."
            )
        return new
    if "start" in changed:
        start = _shaped("start", new.start, np.shape(old.start))
        if (start < 0).any() or abs(start.sum() - 1) > PROBABILITY_TOLERANCE:
            raise InputError(f"start sums to {start.sum():.6g}; give probabilities that sum to 1.")
        new = new._with(start=start)
    if not paid and not _TABLE_FIELDS.intersection(changed):
        return new
    new = _with_checked_settings(_with_checked_tables(new, changed))
    same_outcomes = new.probability.shape == old.probability.shape and not new.probability[old.probability == 0].any()
    if same_outcomes and not paid and (new.terminal_reward is None or "next_state" not in changed):
        return new
    return new.with_resolution(old.lattice.resolution)


def _shaped(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    if (array := finite_array(name, value)).shape != shape:
        raise InputError(f"{name} has shape {array.shape}; it must be {shape}.")
    return array


def _with_checked_settings(mdp: Any) -> Any:
    check_number("discount", mdp.discount, above=0, at_most=1)
    horizon, last = check_horizon(mdp.horizon), mdp.terminal_reward
    if len(mdp.probability) not in (1, horizon):
        raise InputError(f"horizon is {horizon}, but the MDP has a table for each of {len(mdp.probability)} steps.")
    last = None if last is None else _shaped("terminal_reward", last, (mdp.num_states,))
    return mdp._with(horizon=horizon, discount=float(mdp.discount), terminal_reward=last)


def _with_checked_tables(mdp: Any, changed: Collection[str]) -> Any:
    """An action exists where it has outcomes, and a state stays terminal while it only stays and pays 0."""
    states, actions = len(mdp.labels.states), len(mdp.labels.actions)
    probability = finite_array("probability", mdp.probability)
    probability = np.where(probability >= -1e-9, np.maximum(probability, 0), probability)
    if probability.ndim != 4 or probability.shape[1:3] != (states, actions):
        raise InputError(f"probability has shape {probability.shape}; it must be (T, {states}, {actions}, O).")
    reward, to = (_shaped(name, getattr(mdp, name), probability.shape) for name in ("reward", "next_state"))
    if ((to != np.round(to)) | (to < 0) | (to >= states)).any():
        raise InputError(f"next_state must hold indices from 0 to {states - 1}.")
    if "allowed" in changed:
        wanted = np.asarray(mdp.allowed, bool)
        if wanted.shape[-2:] != (states, actions) or wanted.shape[:-2] not in [(), (1,), (mdp.horizon,)]:
            raise InputError(f"allowed has shape {wanted.shape}; it must be (T, {states}, {actions}).")
        if (wanted & ~probability.any(-1)).any():
            raise InputError("allowed has an action with no outcomes; replace probability and next_state with it.")
        probability = probability * wanted[..., None]
        reward, to = np.broadcast_to(reward, probability.shape), np.broadcast_to(to, probability.shape)
    sums = probability.sum(-1)
    wrong = (probability < 0).any(-1) | ((sums != 0) & (np.abs(sums - 1) > PROBABILITY_TOLERANCE))
    if (wrong := wrong.any(-1) | ~sums.any(-1)).any():
        raise InputError(
            f"state {mdp.labels.states[np.argwhere(wrong)[0, 1]]!r} needs at least one action, and the probabilities "
            "of each must be at least 0 and sum to 1."
        )
    idle = ((probability == 0) | ((reward == 0) & (to == np.arange(states)[:, None, None]))).all((0, 2, 3))
    terminal = _shaped("terminal", mdp.terminal, (states,)) != 0
    if "terminal" in changed and (terminal & ~idle).any():
        raise InputError("a terminal state must stay where it is and pay 0; build the MDP with terminal=[its id].")
    tables = {"next_state": to.astype(np.int32), "probability": probability, "reward": reward}
    return mdp._with(**tables, allowed=sums > 0, terminal=terminal & idle)
