"""Arrays as Python programs pass them round: in a mapping, a tuple or QuantEcon's DiscreteDP."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rsjax.core import RsjaxWarning
from rsjax.io.arrays.matlab import from_variables
from rsjax.io.arrays.matrices import count_axes
from rsjax.io.arrays.named_arrays import NamedArrays

_QUANTECON = {
    2: ("R", "Q"),
    3: ("R", "Q", "beta"),
    4: ("R", "Q", "s_indices", "a_indices"),
    5: ("R", "Q", "beta", "s_indices", "a_indices"),
}


def name_arrays(source: Any, layout: str | None) -> NamedArrays | None:
    """The arrays of `source` by name, or None if it holds none. `layout` is the one that the user stated."""
    if isinstance(source, Mapping):
        named = {str(key): value for key, value in source.items()}
        return from_variables(named, "the mapping") if "__header__" in named else NamedArrays(named)
    if all(hasattr(source, name) for name in _QUANTECON[3]):
        return NamedArrays({name: getattr(source, name, None) for name in _QUANTECON[5]})
    if not isinstance(source, tuple | list) or len(source) not in _QUANTECON:
        return None
    if len(source) > 2 or [count_axes(part) for part in source] == [2, 3]:
        return NamedArrays(dict(zip(_QUANTECON[len(source)], source, strict=True)))
    transitions, rewards = source
    cube = len(shape := getattr(transitions, "shape", ())) == 3 and len(set(shape)) == 1
    if cube and layout is None and (transitions != np.swapaxes(transitions, 0, 1)).any():
        warnings.warn(
            f"P has shape {shape}, and was read as (A, S, S), as pymdptoolbox has it. Is it (S, A, S)? Then pass "
            'layout="state-first"; layout="action-first" confirms this reading.',
            RsjaxWarning,
            stacklevel=3,
        )
    return NamedArrays({"P": transitions, "R": rewards, "layout": "action-first"})
