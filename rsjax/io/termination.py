"""Outcomes that end the episode, turned into terminal states."""

from collections.abc import Sequence

import numpy as np

from rsjax.mdp import Id


def end_episodes(
    state: np.ndarray, next_state: np.ndarray, ends: np.ndarray, start: np.ndarray, ids: Sequence[Id]
) -> tuple[np.ndarray, np.ndarray, list[Id], list[Id]]:
    """The next states, start law, ids and terminal ids under which nothing follows an outcome that `ends`.

    A state in which episodes only ever end becomes terminal. If an episode can also start in it or pass through it,
    the outcomes that end there go to one added state, "terminated", instead.
    """
    live = start > 0
    source, target = state[~ends], next_state[~ends]
    while (new := target[live[source] & ~live[target]]).size:
        live[new] = True
    terminal = [ids[index] for index in np.unique(next_state[ends]) if not live[index]]
    if not (both := ends & live[next_state]).any():
        return next_state, start, list(ids), terminal
    added = "terminated"
    while added in ids:
        added += "_"
    return np.where(both, len(ids), next_state), np.append(start, 0), [*ids, added], terminal
