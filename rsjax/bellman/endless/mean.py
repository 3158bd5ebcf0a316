"""The best mean with no horizon, by policy iteration."""

import numpy as np

from rsjax.bellman.endless.chains import improved, mean_rewards, total_of
from rsjax.bellman.endless.structure import reachable, towards_the_end, without_surprise
from rsjax.bellman.neutral import Neutral
from rsjax.core import InputError
from rsjax.mdp import MDP


def plan_endless_mean(mdp: MDP) -> Neutral:
    """The best stationary rule. With no discount it starts from one that surely ends, and every later one does too."""
    allowed, rewards = mdp.allowed[0], mean_rewards(mdp)
    rule = np.where(allowed, rewards, -np.inf).argmax(1) if mdp.discount < 1 else towards_the_end(mdp, allowed)
    while True:
        values = total_of(mdp, rule, rewards)
        if not np.isfinite(values).all():
            raise InputError("episodes last too long for their total to be computed; give a horizon or a discount.")
        if ((better := improved(mdp, rule, values, allowed)) == rule).all():
            break
        rule = better
    with np.errstate(over="ignore", invalid="ignore"):
        surprise = mdp.reward[0] + mdp.discount * values[mdp.next_state[0]] - values[:, None, None]
        squares = np.sum(mdp.probability[0] * surprise**2, -1, where=mdp.probability[0] > 0)
    return Neutral(values[None], rule[None], total_of(mdp, rule, squares, mdp.discount**2)[None])


def is_certain(mdp: MDP, neutral: Neutral) -> bool:
    """Whether the best mean can be had with no risk at all, however rare."""
    values, taken = neutral.value[0], neutral.action[0][:, None] == np.arange(mdp.num_actions)
    sure = without_surprise(mdp, values)[taken & reachable(mdp, taken)[:, None]].all()
    return bool(sure and np.ptp(values[mdp.start > 0]) <= 1e-13 * abs(neutral.mean(mdp)))
