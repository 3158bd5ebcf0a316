"""The problem in a set of named arrays: what each one is, and in which order the axes come."""

import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy.sparse

from rsjax.core import InputError, unknown
from rsjax.core.checks import check_choice
from rsjax.io.archive import HEADER, read_npz
from rsjax.io.arrays.matrices import count_axes, from_pairs, from_toolbox
from rsjax.io.termination import terminal_sign
from rsjax.mdp import MDP, Problem, Sense, from_arrays

_SYNONYMS = {
    **dict.fromkeys(["p", "t", "q"], "transitions"),
    **{"r": "rewards", "reward": "rewards", "cost": "costs", "beta": "discount"},
    **{"terminal_rewards": "terminal_reward", "terminal_costs": "terminal_cost"},
}
_SCALARS = ("horizon", "discount", "layout")
_TERMINAL = ("terminal_reward", "terminal_cost")
_PAIRS = ("s_indices", "a_indices")
ROLES = (
    "transitions", "rewards", "costs", "reward_probs", "allowed", "start", "terminal", "states", "actions", "features",
    *_PAIRS, *_SCALARS, *_TERMINAL,
)  # fmt: skip
# For each layout, its shape and the axis of the actions. The other two are the state and then the next state.
_LAYOUTS = {"state-first": ("(S, A, S)", 1), "action-first": ("(A, S, S)", 0), "action-last": ("(S, S, A)", 2)}
_SPARSE_PARTS = ("data", "indices", "indptr", "shape")


@dataclasses.dataclass(frozen=True)
class NamedArrays:
    """A source's arrays by the user's names."""

    arrays: Mapping[str, Any]
    first_id: int = 0  # The number of the first state and of the first action.


def read_arrays(content: bytes, name: str) -> dict[str, np.ndarray]:
    """The arrays of a user's .npz file. Checking them takes copies, so they may fill a quarter of the memory budget."""
    if HEADER in (arrays := read_npz(io.BytesIO(content), name, share=1 / 4)):
        raise InputError(f"{name} is a stored policy or checkpoint, not a problem.")
    return arrays


def role_of(name: str) -> str:
    """What an array of this name is, if it is among `ROLES`."""
    return _SYNONYMS.get(name.lower(), name.lower())


def from_named_arrays(source: NamedArrays, **options: Any) -> MDP | Problem:
    """The problem in these arrays. Options that are not None override those among the arrays."""
    settings = _by_role(named := _join_sparse(dict(source.arrays)))
    if "transitions" not in settings or ("rewards" in settings) == ("costs" in settings):
        raise InputError(f"the arrays are {', '.join(named) or 'none'}; give transitions, and rewards or costs.")
    sense: Sense = "cost" if "costs" in settings else "reward"
    transitions, rewards, features = (settings.pop(key, None) for key in ("transitions", f"{sense}s", "features"))
    paid = _terminal_amounts(settings, sense)
    settings |= {"sense": sense, "terminal_reward": paid}
    settings |= {key: value for key, value in options.items() if value is not None}
    if (layout := settings.pop("layout", None)) is not None:
        check_choice("layout", layout, _LAYOUTS)
    if pairs := [settings.pop(key) for key in _PAIRS if key in settings]:
        if len(pairs) == 1 or layout is not None:
            raise InputError("state-action pairs need both s_indices and a_indices, and take no layout.")
        settings |= {"s_indices": pairs[0], "a_indices": pairs[1]}
    else:
        transitions, rewards, layout = _arrange(transitions, rewards, layout, quantecon="Q" in named)
        for key, size in _sizes(transitions, layout).items():
            if (count := len(settings.setdefault(key, range(source.first_id, source.first_id + size)))) != size:
                raise InputError(f"{key} lists {count} ids, and transitions has {size} {key}; give one for each.")
    if layout == "state-first" and transitions.ndim == 4:
        settings.setdefault("horizon", len(transitions))
    if "horizon" not in settings:
        raise InputError("the arrays do not say how long an episode is; give a horizon (--horizon), its steps or inf.")
    if layout != "state-first" and (extra := sorted(settings.keys() & {"reward_probs", "allowed"})):
        raise InputError(f"{extra[0]} needs transitions of shape (S, A, S); put their axes in that order.")
    build: Any = from_pairs if pairs else from_arrays if layout == "state-first" else from_toolbox
    mdp = build(transitions, rewards, **settings)
    return mdp if features is None else Problem(mdp, features)


def _join_sparse(named: dict[str, Any]) -> dict[str, Any]:
    """The arrays, with the parts of a sparse Q put together: Q_data and so on, or as `save_npz` names them."""
    for prefix in ("Q_", ""):
        if not all(prefix + part in named for part in _SPARSE_PARTS):
            continue
        *parts, shape = (named.pop(prefix + part) for part in _SPARSE_PARTS)
        named.pop("_is_array", None)
        try:
            if np.asarray(named.pop(f"{prefix}format", "csr")).astype(str) != "csr":
                raise ValueError("it is in another format")
            named["Q"] = scipy.sparse.csr_array(tuple(parts), tuple(shape))
            named["Q"].check_format()
        except (TypeError, ValueError) as error:
            raise InputError(f"the sparse Q cannot be read: {error}. Save the parts of Q.tocsr().") from None
    return named


def _by_role(named: Mapping[str, Any]) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for key, array in named.items():
        if (role := role_of(key)) not in ROLES:
            raise unknown("array", key, ROLES)
        if array is None:
            continue
        if role in arrays:
            raise InputError(f"two arrays give the {role}; keep one.")
        if getattr(array, "dtype", np.dtype(float)).kind not in "biufUO":
            raise InputError(f"{key} has the type {array.dtype}; it must hold real numbers or text.")
        if role in (*_SCALARS, "terminal", "states", "actions"):
            array = _entries(key, array)
        if role in _SCALARS and len(array) != 1:
            raise InputError(f"{key} has {len(array)} entries; it must be a single value.")
        arrays[role] = array[0] if role in _SCALARS else array
    if (ids := arrays.get("terminal")) and not isinstance(ids[0], bool) and len(set(ids)) != len(ids):
        raise InputError(f"terminal is {ids}, which repeats an id; give distinct ids, or a mask of type bool.")
    if isinstance(horizon := arrays.get("horizon"), float) and horizon.is_integer():
        arrays["horizon"] = int(horizon)
    return arrays


def _entries(name: str, array: Any) -> list[Any]:
    """The numbers or names in an array, or in a list or a single one."""
    entries = list(array) if isinstance(array, list | tuple | range | set) else np.ravel(array).tolist()
    entries = [item.item() if isinstance(item, np.generic) else item for item in entries]
    for item in (item for item in entries if not isinstance(item, int | float | str)):
        raise InputError(f"{name} holds a {type(item).__name__}; it must hold numbers or names.")
    return entries


def _terminal_amounts(settings: dict[str, Any], sense: Sense) -> Any:
    """The terminal rewards or costs, taken out of `settings`, in the problem's own sense."""
    if not (given := {role: settings.pop(role) for role in _TERMINAL if role in settings}):
        return None
    if len(given) > 1:
        raise InputError("the arrays hold both terminal_reward and terminal_cost; keep one.")
    ((role, amounts),) = given.items()
    if hasattr(amounts, "items"):
        values = terminal_sign(role, sense) * _dense(role, [value for _, value in amounts.items()])
        return dict(zip(amounts.keys(), values, strict=True))
    return terminal_sign(role, sense) * _dense(role, amounts)


def _arrange(transitions: Any, rewards: Any, layout: str | None, *, quantecon: bool) -> tuple[Any, Any, str]:
    """The arrays and their layout, which is now state-first or action-first."""
    listed = count_axes(transitions) == 3 and any(map(scipy.sparse.issparse, transitions))
    if listed and layout not in (None, "action-first"):
        raise InputError(f"layout is {layout!r}, but transitions has a sparse matrix for each action; leave it out.")
    if listed or layout == "action-first":
        return transitions, rewards, "action-first"
    transitions = transitions if scipy.sparse.issparse(transitions) else _dense("transitions", transitions)
    if len(shape := transitions.shape) == 2 and shape[0] == shape[1] and not quantecon:  # A Markov chain.
        rewards = rewards if scipy.sparse.issparse(rewards) else _dense("rewards", rewards)
        return [transitions], [rewards] if rewards.shape == shape else rewards, "action-first"
    if (layout := _layout(shape, layout, quantecon=quantecon)) == "state-first":
        return transitions, rewards.toarray() if scipy.sparse.issparse(rewards) else rewards, layout
    axis = _LAYOUTS[layout][1]
    if axis and count_axes(rewards) == 3:
        rewards = np.moveaxis(_dense("rewards", rewards), axis, 0)
    return np.moveaxis(transitions, axis, 0), rewards, "action-first"


def _dense(name: str, given: Any) -> np.ndarray:
    try:
        return np.asarray(given, np.float32 if getattr(given, "dtype", None) == np.float32 else np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a rectangular array of numbers: {error}") from None


def _layout(shape: tuple[int, ...], stated: str | None, *, quantecon: bool) -> str:
    """The order of the axes: from the user, else from the shape if it can tell. QuantEcon's Q has only one."""
    fits = [name for name, (_, axis) in _LAYOUTS.items() if len(shape) == 3 and len(set(np.delete(shape, axis))) == 1]
    if not (fits := ["state-first"] if len(shape) == 4 else fits):
        raise InputError(
            f"transitions has shape {shape}; it must be (S, A, S), (A, S, S), (S, S, A) or (H, S, A, S), or (L, S) "
            "with s_indices and a_indices."
        )
    if stated is not None and stated not in fits:
        raise InputError(f"layout is {stated!r}, which is {_LAYOUTS[stated][0]}, but transitions has shape {shape}.")
    if stated or len(fits) == 1 or shape == (1, 1, 1) or quantecon:
        return stated or fits[0]
    choices = ", ".join(f"{name} for {axes}" for name, (axes, _) in _LAYOUTS.items())
    raise InputError(
        f"transitions has shape {shape}, so any axis may be the action's. Say which, with --layout or layout=: "
        f"{choices}."
    )


def _sizes(transitions: Any, layout: str) -> dict[str, int]:
    """The numbers of states and actions, unless `transitions` is malformed, which its reader will report."""
    if layout == "state-first":
        return {"states": transitions.shape[-1], "actions": transitions.shape[-2]}
    if count_axes(transitions) != 3 or not len(transitions):
        return {}
    first = transitions[0]
    return {"states": first.shape[0] if hasattr(first, "shape") else len(first), "actions": len(transitions)}
