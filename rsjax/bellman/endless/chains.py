"""The Markov chain of a stationary rule, and policy iteration. A rule is [S] actions, where -1 ends the episode."""

from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from rsjax.core import Array
from rsjax.mdp import MDP

_MOST_DIRECT_STATES = 500


def matrix_of(mdp: MDP, rule: np.ndarray, weights: Array) -> scipy.sparse.csr_array:
    """The S × S matrix with the [S, O] `weights` of the rule's outcomes. A state that ends has an empty row."""
    states = np.arange(mdp.num_states)
    used = (mdp.probability[0, states, rule] > 0) & ((rule >= 0) & ~mdp.terminal)[:, None]
    places = np.nonzero(used)[0], mdp.next_state[0, states, rule][used]
    return scipy.sparse.csr_array((weights[used], places), shape=(mdp.num_states,) * 2)


def solve_chain(matrix: scipy.sparse.csr_array, rewards: Any) -> np.ndarray:
    """The v with v = rewards + matrix · v, each entry accurate beside its own terms. NaN if there is none.

    A large chain that mixes fast is solved by iteration, since its factors would be dense. Factors are taken without
    pivoting, which keeps a huge penalty in one state out of the digits of the others.
    """
    system = (scipy.sparse.eye_array(len(rewards)) - matrix).tocsc()
    with np.errstate(all="ignore"):
        if len(rewards) > _MOST_DIRECT_STATES:
            values = scipy.sparse.linalg.bicgstab(system, rewards, rtol=1e-15, maxiter=200)[0]
            if (np.abs(system @ values - rewards) <= 1e-13 * (abs(system) @ np.abs(values))).all():
                return values
        try:
            return scipy.sparse.linalg.splu(system, diag_pivot_thresh=0, options={"SymmetricMode": True}).solve(rewards)
        except RuntimeError:  # It is singular.
            return np.full(len(rewards), np.nan)


def total_of(mdp: MDP, rule: np.ndarray, rewards: np.ndarray, discount: float | None = None) -> np.ndarray:
    """The expected discounted sum of the [S, A] `rewards` from each state, until the episode ends."""
    taken = np.arange(mdp.num_states), rule
    matrix = matrix_of(mdp, rule, (discount or mdp.discount) * mdp.probability[0][taken])
    return solve_chain(matrix, np.where((rule >= 0) & ~mdp.terminal, rewards[taken], 0))


def improved(mdp: MDP, rule: np.ndarray, values: np.ndarray, usable: Array) -> np.ndarray:
    """The greedy rule among the [S, A] `usable` actions. An action gives way only to one that is clearly better."""
    later, probs, states = mdp.discount * values[mdp.next_state[0]], mdp.probability[0], np.arange(mdp.num_states)
    q = np.where(usable, (probs * (mdp.reward[0] + later)).sum(-1), -np.inf)
    best = q.argmax(1)
    noise = 1e-11 * ((probs * (np.abs(mdp.reward[0]) + np.abs(later)))[states, best].sum(-1) + np.abs(values))
    return np.where((q[states, best] > values + noise) & ~mdp.terminal, best, rule)


def mean_rewards(mdp: MDP) -> np.ndarray:
    """[S, A], the mean reward of one step."""
    return np.sum(mdp.probability[0] * mdp.reward[0], -1)
