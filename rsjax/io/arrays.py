"""MDPs in arrays: .npz files, and the (A, S, S) layout of pymdptoolbox."""

import io
from typing import Any

import numpy as np
import scipy.sparse

from rsjax.core import InputError, finite_array, unknown
from rsjax.io.archive import HEADER, read_npz
from rsjax.mdp import MDP, Problem, from_arrays, from_outcomes

_SYNONYMS = {"p": "transitions", "t": "transitions", "r": "rewards", "reward": "rewards", "cost": "costs"}
_SCALARS = ("horizon", "discount", "layout")
_NAMES = ("transitions", "rewards", "costs", "reward_probs", "allowed", "start", "terminal", "states", "actions")
_LAYOUTS = ("state-first", "action-first")


def read_arrays(content: bytes, name: str) -> dict[str, np.ndarray]:
    """The arrays of a user's .npz file. Checking them takes copies, so they may fill a quarter of the memory budget."""
    if HEADER in (arrays := read_npz(io.BytesIO(content), name, share=1 / 4)):
        raise InputError(f"{name} is a stored policy or checkpoint, not a problem.")
    return arrays


def from_named_arrays(named: dict[str, np.ndarray], **options: Any) -> MDP | Problem:
    """The problem in the arrays of an .npz file. Options that are not None override the file's."""
    arrays: dict[str, Any] = {}
    for key, array in named.items():
        role = _SYNONYMS.get(key.lower(), key.lower())
        if role not in (*_NAMES, *_SCALARS, "features"):
            raise unknown("array", key, (*_NAMES, *_SCALARS, "features"))
        if role in arrays:
            raise InputError(f"two arrays give the {role}; keep one.")
        if role in _SCALARS and array.size != 1:
            raise InputError(f"{key} has shape {array.shape}; it must be a single value.")
        if array.dtype.kind not in "biufU":
            raise InputError(f"{key} has the type {array.dtype}; it must hold real numbers or text.")
        arrays[role] = array.item() if role in _SCALARS else array
    if "transitions" not in arrays or ("rewards" in arrays) == ("costs" in arrays):
        raise InputError(f"the arrays are {', '.join(named) or 'none'}; give transitions, and rewards or costs.")
    transitions, features = arrays.pop("transitions"), arrays.pop("features", None)
    sense = "cost" if "costs" in arrays else "reward"
    rewards, layout = arrays.pop(f"{sense}s"), _layout(transitions.shape, arrays.pop("layout", None))
    for key in arrays.keys() & {"terminal", "states", "actions"}:
        arrays[key] = np.atleast_1d(arrays[key]).ravel().tolist()
    _check_ids(arrays, transitions.shape, layout)
    settings = {**arrays, **{key: value for key, value in options.items() if value is not None}, "sense": sense}
    if transitions.ndim == 4:
        settings.setdefault("horizon", len(transitions))
    if "horizon" not in settings:
        raise InputError("there is no array named horizon; give a horizon (--horizon), the number of steps.")
    if layout == "state-first":
        mdp = from_arrays(transitions, rewards, **settings)
    elif extra := sorted(settings.keys() & {"reward_probs", "allowed"}):
        raise InputError(f"{extra[0]} needs transitions of shape (S, A, S); swap their first two axes.")
    else:
        mdp = from_toolbox(transitions, rewards, **settings)
    return mdp if features is None else Problem(mdp, features)


def _layout(shape: tuple[int, ...], stated: str | None) -> str:
    if stated is not None and stated not in _LAYOUTS:
        raise unknown("layout", stated, _LAYOUTS)
    if len(shape) not in (3, 4):
        raise InputError(f"transitions has shape {shape}; it must be (S, A, S), (A, S, S) or (H, S, A, S).")
    if stated is None and len(shape) == 3 and shape[0] == shape[1] == shape[2] > 1:
        raise InputError(
            f"transitions has shape {shape}, which may be (S, A, S) or (A, S, S). Say which, by saving "
            'layout="state-first" or layout="action-first" with the arrays.'
        )
    return stated or _LAYOUTS[len(shape) == 3 and shape[0] != shape[1] == shape[2]]


def _check_ids(arrays: dict[str, Any], shape: tuple[int, ...], layout: str) -> None:
    """Require one id for each state and action, and turn a mask of terminal states into their ids."""
    sizes = {"states": shape[-1], "actions": shape[-2] if layout == "state-first" else shape[0]}
    for key, size in sizes.items():
        if key in arrays and len(arrays[key]) != size:
            raise InputError(
                f"{key} lists {len(arrays[key])} ids, and transitions has {size} {key}; give one for each."
            )
    if (mask := arrays.get("terminal")) and isinstance(mask[0], bool):
        if len(mask) != shape[-1]:
            raise InputError(f"terminal has {len(mask)} booleans; give one for each of {shape[-1]} states, or ids.")
        ids = arrays.get("states", range(len(mask)))
        arrays["terminal"] = [state for state, ends in zip(ids, mask, strict=True) if ends]
    elif mask and len(set(mask)) != len(mask):
        raise InputError(f"terminal is {mask}, which repeats an id; give distinct ids, or a mask of type bool.")


def from_toolbox(transitions: Any, rewards: Any, **options: Any) -> MDP:
    """An MDP in pymdptoolbox's layout. Sparse matrices are never made dense.

    Args:
        transitions: One S × S matrix for each action, dense or sparse.
        rewards: [S], [S, A], or one S × S matrix for each action.
        **options: As in `from_outcomes`.
    """
    matrices = _matrices("transitions", transitions)
    states, actions = matrices[0].shape[0], len(matrices)
    if scipy.sparse.issparse(rewards):
        rewards = rewards.toarray()
    listed = isinstance(rewards, list | tuple) or (isinstance(rewards, np.ndarray) and rewards.ndim > 0)
    if listed and len(rewards) and (scipy.sparse.issparse(rewards[0]) or np.ndim(rewards[0]) == 2):
        rewards = _matrices("rewards", rewards)
        shape: tuple[int, ...] = (len(rewards), *rewards[0].shape)
    else:
        rewards = finite_array("rewards", rewards)
        shape = rewards.shape
    if shape not in [(states,), (states, actions), (actions, states, states)]:
        raise InputError(
            f"rewards has shape {shape}; it must be ({states},), ({states}, {actions}) or "
            f"({actions}, {states}, {states})."
        )
    parts = []
    for action, matrix in enumerate(matrices):
        entries = matrix.tocoo()
        # Each state is listed once more at probability 0, so that a row of zeros is reported.
        state, to = (np.append(index, np.arange(states)) for index in (entries.row, entries.col))
        if len(shape) == 3:
            reward = rewards[action][state, to]
        else:
            reward = rewards[state] if len(shape) == 1 else rewards[state, action]
        parts.append((state, np.full(len(state), action), to, np.append(entries.data, np.zeros(states)), reward))
    columns = (np.concatenate(column) for column in zip(*parts, strict=True))
    return from_outcomes(*columns, **{"states": range(states), "actions": range(actions), **options})


def _matrices(name: str, given: Any) -> list[scipy.sparse.csr_array]:
    advice = "give one S × S matrix for each action, or pass (S, A, S) arrays to rsjax.mdp.from_arrays"
    if scipy.sparse.issparse(given) or not np.iterable(given) or not (given := list(given)):
        raise InputError(f"{name} is not a sequence of matrices; {advice}.")
    matrices: list[Any] = []
    for action, matrix in enumerate(given):
        label = f"{name}[{action}]"
        matrix = matrix if scipy.sparse.issparse(matrix) else finite_array(label, matrix)
        expected = matrices[0].shape if matrices else matrix.shape[:1] * 2
        if matrix.shape != expected or 0 in (matrix.ndim, *matrix.shape):
            raise InputError(f"{label} has shape {matrix.shape}; {advice}.")
        matrices.append(scipy.sparse.csr_array(matrix, dtype=np.float64))
        finite_array(f"the entries of {label}", matrices[-1].data)
    return matrices
