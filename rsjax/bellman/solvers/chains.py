"""The graph and the Markov chains of an infinite-horizon MDP: which episodes surely end, and policy iteration.

A rule is [S] actions, where -1 ends the episode. With no discount, only the policies that end with probability 1 count.
"""

import numpy as np
import scipy

from rsjax.core import Array, InputError
from rsjax.mdp import MDP, Policy

_MOST_DIRECT_STATES = 500
_MOST_NAMED = 8


def matrix_of(mdp: MDP, rule: np.ndarray, weights: Array) -> "scipy.sparse.csr_array":
    """The S × S matrix with the [S, O] `weights` of the rule's outcomes. A state that ends has an empty row."""
    states = np.arange(mdp.num_states)
    used = (mdp.probability[0, states, rule] > 0) & ((rule >= 0) & ~mdp.terminal)[:, None]
    entries = np.nonzero(used)[0], mdp.next_state[0, states, rule][used]
    return scipy.sparse.csr_array((weights[used], entries), shape=(mdp.num_states,) * 2)


def solve_chain(matrix: "scipy.sparse.csr_array", rewards: Array) -> np.ndarray:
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


def surely_ending(mdp: MDP) -> MDP:
    """`mdp` with only the actions after which the episode can surely end, or a refusal if its total is not finite.

    A state counts as terminal if it cannot be reached, or if nothing can be paid from it on.
    """
    if not mdp.infinite_horizon or mdp.discount < 1:
        return mdp
    allowed = mdp.allowed[0]
    mdp = mdp._with(terminal=_ended(mdp, allowed))
    _refuse_paying_cycles(mdp, allowed & ~mdp.terminal[:, None])
    usable = allowed
    while True:
        ends = np.isfinite(_distances(_graph(mdp, usable).T, mdp.terminal))
        if (safer := usable & _stays(mdp, ends[mdp.next_state[0]])).sum() == usable.sum():
            break
        usable = safer
    if (mdp.start[~ends] > 0).any():
        stuck = np.isinf(_distances(_graph(mdp, allowed).T, mdp.terminal))
        raise InputError(
            f"with no horizon and no discount, some policy must surely end the episode, and none does: no terminal "
            f"state can be reached from {_named(mdp, stuck)}. Give a horizon or a discount."
        )
    terminal = mdp.terminal | ~ends
    first = np.arange(mdp.num_actions) == allowed.argmax(1)[:, None]
    stay = np.where(terminal[:, None, None], np.arange(mdp.num_states)[:, None, None], mdp.next_state)
    kept = np.where(terminal[:, None], first, usable)[None]
    return mdp._with(allowed=kept, terminal=terminal, next_state=stay, reward=mdp.reward * ~terminal[:, None, None])


def until_the_end(mdp: MDP, policy: Policy) -> MDP:
    """`mdp` with the states terminal in which nothing more is paid. A stationary policy must surely get to one."""
    if not mdp.infinite_horizon or mdp.discount < 1:
        return mdp
    if (rules := policy._markov_rules()) is None or len(rules) > 1:
        return mdp._with(terminal=_ended(mdp, mdp.allowed[0]))
    taken = (rules[0] > 0 if rules.ndim == 3 else rules[0][:, None] == np.arange(mdp.num_actions)) & mdp.allowed[0]
    lacking = ~taken.any(1)  # The push names such a state, if it gets there.
    terminal = _ended(mdp, taken | (lacking[:, None] & mdp.allowed[0]))
    if (stuck := np.isinf(_distances(_graph(mdp, taken).T, terminal | lacking))).any():
        raise InputError(
            f"with no horizon and no discount, the policy's total is not finite: it never ends from "
            f"{_named(mdp, stuck)}."
        )
    return mdp._with(terminal=terminal)


def _ended(mdp: MDP, usable: Array) -> np.ndarray:
    """The states that usable actions do not reach, or from which they can pay nothing."""
    pays = (usable & ~_stays(mdp, mdp.reward[0] == 0)).any(1)
    return ~reachable(mdp, usable) | np.isinf(_distances(_graph(mdp, usable).T, pays))


def reachable(mdp: MDP, usable: Array) -> np.ndarray:
    """The states that the [S, A] `usable` actions can lead to from the start."""
    return np.isfinite(_distances(_graph(mdp, usable), mdp.start > 0))


def towards_the_end(mdp: MDP, usable: Array) -> np.ndarray:
    """The rule that is likeliest to get nearer to a terminal state by usable actions, and -1 where none does."""
    distance = _distances(_graph(mdp, usable).T, mdp.terminal)
    nearer = (mdp.probability[0] * (distance[mdp.next_state[0]] < distance[:, None, None])).sum(-1)
    return np.where(np.isfinite(distance), np.where(usable, nearer, -1).argmax(1), -1)


def without_surprise(mdp: MDP, values: np.ndarray) -> np.ndarray:
    """[S, A]: whether an action surely pays just what the `values` of its state and its next state differ by."""
    later, now = mdp.discount * values[mdp.next_state[0]], values[:, None, None]
    return _stays(mdp, np.abs(mdp.reward[0] + later - now) <= 1e-13 * (np.abs(later) + np.abs(now)))


def free_components(mdp: MDP, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sets in which an episode can circle and gain nothing: each state's label, and the actions inside.

    `values` are the best means. Counted from those, the states of a set are all worth the same.
    """
    free = mdp.allowed[0] & without_surprise(mdp, values) & ~mdp.terminal[:, None] & (mdp.discount == 1)
    return _end_components(mdp, free)


def _end_components(mdp: MDP, usable: Array) -> tuple[np.ndarray, np.ndarray]:
    """The largest sets that usable actions can stay in and cross for ever: each state's label, and those actions."""
    while True:
        label = scipy.sparse.csgraph.connected_components(_graph(mdp, usable), connection="strong")[1]
        inside = usable & _stays(mdp, label[mdp.next_state[0]] == label[:, None, None])
        if inside.sum() == usable.sum():
            return label, np.asarray(inside)
        usable = inside


def _refuse_paying_cycles(mdp: MDP, usable: Array) -> None:
    """Let every state stop at will. Policy iteration then gives up stopping only for a cycle with a positive mean."""
    inside, rule, rewards = _end_components(mdp, usable)[1], np.full(mdp.num_states, -1), mean_rewards(mdp)
    while ((better := improved(mdp, rule, total_of(mdp, rule, rewards), inside)) != rule).any():
        rule = better
        if (circling := _end_components(mdp, rule[:, None] == np.arange(mdp.num_actions))[1].any(axis=1)).any():
            what = "pays" if mdp.labels.sense == "reward" else "has a negative cost"
            raise InputError(
                f"with no horizon and no discount the total is unbounded: a cycle through {_named(mdp, circling)} "
                f"{what}. Give a horizon or a discount."
            )


def _stays(mdp: MDP, fits: Array) -> np.ndarray:
    """[S, A]: whether every outcome that can occur fits."""
    return np.asarray(np.all(fits | (mdp.probability[0] == 0), -1))


def _graph(mdp: MDP, usable: Array) -> "scipy.sparse.csr_array":
    used = usable[..., None] & (mdp.probability[0] > 0)
    entries = np.nonzero(used)[0], mdp.next_state[0][used]
    return scipy.sparse.csr_array((np.ones(len(entries[0])), entries), shape=(mdp.num_states,) * 2)


def _distances(graph: "scipy.sparse.sparray", sources: Array) -> np.ndarray:
    """The fewest steps from any of the `sources` to each state."""
    if not sources.any():
        return np.full(len(sources), np.inf)
    edges = scipy.sparse.csr_array(graph)
    edges.indices, edges.indptr = edges.indices.astype(np.int32), edges.indptr.astype(np.int32)
    return scipy.sparse.csgraph.dijkstra(edges, indices=np.flatnonzero(sources), unweighted=True, min_only=True)


def _named(mdp: MDP, states: Array | np.bool_) -> str:
    names = [repr(mdp.labels.states[state]) for state in np.flatnonzero(states)]
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"the state{'s' * (len(names) > 1)} {', '.join(names[:_MOST_NAMED])}{more}"


def iterate_policies(mdp: MDP) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best mean from each state, the rule that has it, and the variance of that rule's return.

    With no discount it starts from a rule that surely ends, and every later one does too.
    """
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
    return values, rule, total_of(mdp, rule, squares, mdp.discount**2)


def is_certain(mdp: MDP, values: np.ndarray, rule: np.ndarray) -> bool:
    """Whether a rule gets its mean `values` with no risk at all, however rare."""
    taken = rule[:, None] == np.arange(mdp.num_actions)
    sure = without_surprise(mdp, values)[taken & reachable(mdp, taken)[:, None]].all()
    return bool(sure and np.ptp(values[mdp.start > 0]) <= 1e-13 * abs(mdp.start @ values))
