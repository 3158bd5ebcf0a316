"""The graph of an infinite-horizon MDP: what can be reached, where it can circle, and which episodes surely end.

A rule is [S] indices of `Rows`, where -1 ends the episode, and a mask of usable actions is [R]. With no discount, only
the policies that end with probability 1 count.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import scipy

from rsjax.core import Array, InputError
from rsjax.mdp import MDP, Policy
from rsjax.mdp.rows import Rows, offsets, ranges

_MOST_NAMED = 8


def graph_of(rows: Rows, used: np.ndarray) -> "scipy.sparse.csr_array":
    """The S × S graph of the [N] `used` outcomes."""
    first = offsets(used)[rows.first[rows.first_row]]
    graph = scipy.sparse.csr_array((np.ones(first[-1]), rows.to[used], first), (rows.num_states,) * 2)
    graph.sum_duplicates()
    return graph


def search(graph: "scipy.sparse.sparray", sources: Array) -> np.ndarray:
    """The states that can be reached from the [S] `sources`, the nearest first."""
    graph, count = graph.tocsr(), len(sources)
    to = np.append(graph.indices, np.flatnonzero(sources)).astype(np.int32)
    first = np.append(graph.indptr, len(to)).astype(np.int32)
    rooted = scipy.sparse.csr_array((np.ones(len(to)), to, first), (count + 1,) * 2)
    return scipy.sparse.csgraph.breadth_first_order(rooted, count, return_predecessors=False)[1:]


def reachable(rows: Rows, usable: np.ndarray, sources: Array, *, backwards: bool = False) -> np.ndarray:
    """[S]: the states that usable actions can lead to from the `sources`, or else from which they can lead to one."""
    graph = graph_of(rows, rows.spread(usable))
    return mask_of(search(graph.T if backwards else graph, sources), len(sources))


def mask_of(indices: np.ndarray, count: int) -> np.ndarray:
    """The booleans that are true at these indices. An index of -1 stands for none."""
    mask = np.zeros(count + 1, bool)
    mask[indices] = True
    return mask[:-1]


def components(graph: "scipy.sparse.sparray") -> np.ndarray:
    """The label of each state's strongly connected component. No edge leads to a higher label."""
    return scipy.sparse.csgraph.connected_components(graph, connection="strong")[1]


def end_components(rows: Rows, usable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest sets that usable actions can stay in and cross for ever: each state's set, and those actions.

    A set is known by its last state.
    """
    while True:
        label = components(graph_of(rows, rows.spread(usable)))
        inside = usable & rows.all(label[rows.to] == label[rows.source])
        if inside.sum() == usable.sum():
            np.maximum.at(last := np.zeros_like(label), label, np.arange(len(label), dtype=label.dtype))
            return last[label], inside
        usable = _without_dead_ends(rows, inside)


def _without_dead_ends(rows: Rows, usable: np.ndarray) -> np.ndarray:
    """The usable actions after which some usable action is always left."""
    left, usable = np.bincount(rows.state[usable], minlength=rows.num_states), usable.copy()
    dead, into = np.flatnonzero(left == 0), rows.matrix.tocsc()
    while len(dead) and len(lost := into.indices[ranges(into.indptr[dead], into.indptr[dead + 1] - into.indptr[dead])]):
        usable[lost := np.unique(lost[usable[lost]])] = False
        np.subtract.at(left, states := rows.state[lost], 1)
        dead = states[left[states] == 0]
    return usable


def surely_ending(mdp: MDP, refuse_cycles: Callable[[MDP], None]) -> MDP:
    """`mdp` with only the actions after which the episode can surely end, or a refusal if its total is not finite.

    A state counts as terminal if it cannot be reached, or if nothing can be paid from it on.
    """
    rows = mdp._rows
    rows = _stopped(rows, ended := _ended(mdp, rows))
    usable = every = np.ones(len(rows.state), bool)
    while not (ends := reachable(rows, usable, ended, backwards=True))[rows.state[usable]].all():
        usable = _without_dead_ends(rows, usable & ends[rows.state])
    refuse_cycles(mdp._with_rows(rows))
    if (mdp.start[~ends] > 0).any():
        raise InputError(
            f"with no horizon and no discount, some policy must surely end the episode, and none does: no terminal "
            f"state can be reached from {named(mdp, ~reachable(rows, every, ended, backwards=True))}. Give a horizon "
            "or a discount."
        )
    return mdp._with_rows(_stopped(rows, ended | ~ends, usable), terminal=ended | ~ends)


def _stopped(rows: Rows, terminal: np.ndarray, usable: np.ndarray | bool = True) -> Rows:
    """The usable rows. A terminal state keeps only its first, which stays there and pays 0."""
    kept = np.where(terminal[rows.state], np.diff(rows.state, prepend=-1) > 0, usable)
    rows = rows if kept.all() else rows.take(np.flatnonzero(kept))
    stays = terminal[rows.source]
    return dataclasses.replace(rows, to=np.where(stays, rows.source, rows.to), reward=np.where(stays, 0.0, rows.reward))


def until_the_end(mdp: MDP, policy: Policy) -> MDP:
    """`mdp` with the states terminal in which nothing more is paid. A stationary policy must surely get to one."""
    if not mdp.infinite_horizon or mdp.discount < 1:
        return mdp
    rows = mdp._rows
    if (rules := policy._markov_rules()) is None or len(rules) > 1:
        return mdp._with(terminal=_ended(mdp, rows))
    taken = rows.chances(rules[0]) > 0
    lacking = ~mask_of(rows.state[taken], rows.num_states)  # The push names such a state, if it gets there.
    terminal = _ended(mdp, rows, taken | lacking[rows.state])
    if (stuck := ~reachable(rows, taken, terminal | lacking, backwards=True)).any():
        raise InputError(
            f"with no horizon and no discount, the policy's total is not finite: it never ends from "
            f"{named(mdp, stuck)}."
        )
    return mdp._with(terminal=terminal)


def _ended(mdp: MDP, rows: Rows, usable: np.ndarray | bool = True) -> np.ndarray:
    """The states that usable actions do not reach, or from which they can pay nothing."""
    usable = np.broadcast_to(usable, len(rows.state))
    pays = mask_of(rows.state[usable & ~rows.all(rows.reward == 0)], rows.num_states)
    return ~reachable(rows, usable, mdp.start > 0) | ~reachable(rows, usable, pays, backwards=True)


def towards_the_end(rows: Rows, usable: np.ndarray, terminal: Array) -> np.ndarray:
    """A rule that surely ends, where usable actions allow that. Of those that can get nearer, it takes the quickest."""
    graph, ends = graph_of(rows, rows.spread(usable)).T.tocsr(), np.flatnonzero(terminal)
    distance = scipy.sparse.csgraph.dijkstra(graph, indices=ends, unweighted=True, min_only=True)
    nearer = usable & ~rows.all(distance[rows.to] >= distance[rows.source])
    rule = rows.best(np.where(nearer, -(rows.matrix @ np.minimum(distance, 2.0 * len(terminal))), -np.inf))
    return np.where(nearer[rule], rule, -1)


def without_surprise(rows: Rows, discount: float, values: np.ndarray) -> np.ndarray:
    """[R]: whether an action surely pays just what the `values` of its state and its next state differ by."""
    later, now = discount * values[rows.to], values[rows.source]
    noise = np.minimum(
        1e-13 * (np.abs(later) + np.abs(now)), 1e-3 * np.abs(rows.reward) + np.abs(now) * (rows.reward == 0)
    )
    return rows.all(np.abs(rows.reward + (later - now)) <= noise)


def free_components(mdp: MDP, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sets in which an episode can circle and gain nothing: each state's set, and the [R] actions inside.

    `values` are the best means. Counted from those, the states of a set are all worth the same.
    """
    free = without_surprise(rows := mdp._rows, 1.0, values) & ~mdp.terminal[rows.state]
    return end_components(rows, free & (mdp.discount == 1))


def is_certain(mdp: MDP, values: np.ndarray, actions: np.ndarray) -> bool:
    """Whether [S] actions get their mean `values` with no risk at all, however rare."""
    taken = (rows := mdp._rows).chances(actions) > 0
    sure = without_surprise(rows, mdp.discount, values)[taken & reachable(rows, taken, mdp.start > 0)[rows.state]].all()
    return bool(sure and np.ptp(values[mdp.start > 0]) <= 1e-13 * abs(mdp.start @ values))


def named(mdp: MDP, states: np.ndarray) -> str:
    """Some states, in words."""
    names, count = [repr(mdp.labels.states[state]) for state in np.flatnonzero(states)[:_MOST_NAMED]], states.sum()
    more = f" and {count - _MOST_NAMED:,} more" if count > _MOST_NAMED else ""
    return f"the state{'s' * int(count > 1)} {', '.join(names)}{more}"
