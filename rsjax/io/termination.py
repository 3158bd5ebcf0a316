"""How episodes end: outcomes that end them, turned into terminal states, and what a state pays at the horizon."""

import warnings
from typing import Any

import numpy as np

from rsjax.core import RsjaxWarning
from rsjax.mdp import Labels, Sense, Start, TerminalReward
from rsjax.mdp.inputs import start_law, terminal_amounts


def end_episodes(
    state: np.ndarray, next_state: np.ndarray, ends: np.ndarray, labels: Labels, start: Start, paid: TerminalReward
) -> tuple[np.ndarray, dict[str, Any]]:
    """The next states, and the options of `from_outcomes`, under which nothing follows an outcome that `ends`.

    A state in which episodes only ever end becomes terminal. If an episode can also start in it or pass through it,
    the outcomes that end there go to an added state instead: "terminated", or a copy that keeps its terminal reward.
    """
    law, amounts, ids = start_law(start, labels), terminal_amounts(paid, labels), list(labels.states)
    live = law > 0
    source, target = state[~ends], next_state[~ends]
    while ends.any() and (new := target[live[source] & ~live[target]]).size:
        live[new] = True
    terminal = [ids[index] for index in np.unique(next_state[ends]) if not live[index]]
    both, next_state = ends & live[next_state], next_state.copy()
    copied, added = np.unique(np.where(amounts[next_state[both]] != 0, next_state[both], -1), return_inverse=True)
    next_state[both], taken = len(ids) + added, set(ids)
    for index in copied:
        name = "terminated" if index < 0 else f"terminated in {ids[index]}"
        while name in taken:
            name += "_"
        ids.append(name)
    return next_state, {
        "states": ids,
        "terminal": terminal,
        "start": None if start is None else np.pad(law, (0, len(copied))),
        "terminal_reward": None if paid is None else np.append(amounts, np.where(copied < 0, 0, amounts[copied])),
    }


def terminal_sign(role: str, sense: Sense) -> int:
    """What turns a file's terminal_reward or terminal_cost into the problem's own sense."""
    if (role, sense) == ("terminal_reward", "cost"):
        message = "terminal_reward was read as a reward, which lowers the cost. If it is a cost, name it terminal_cost."
        warnings.warn(message, RsjaxWarning, stacklevel=2)
    return 1 if role == f"terminal_{sense}" else -1
