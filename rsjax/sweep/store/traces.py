"""A traced function in a form that can be stored: a hash of its operations, and its numbers apart.

Names, places in the source, the order of independent statements and unused results leave no mark. The numbers stay
out of the hash, since a constant that another machine works out may differ in its last digits.
"""

import dataclasses
import enum
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from rsjax import version

_MOST_LISTED = 16
_JAX, _RSJAX = (f"{Path(module.__file__ or '').parent}{os.sep}" for module in (jax, version))


@dataclasses.dataclass
class Numbers:
    """Numbers in order, each with how far rounding may move it."""

    values: list[float] = dataclasses.field(default_factory=list)
    tolerances: list[float] = dataclasses.field(default_factory=list)

    def add(self, values: Any, tolerances: Any) -> None:
        """Append finite numbers."""
        self.values += np.ravel(values).tolist()
        self.tolerances += np.broadcast_to(tolerances, np.shape(values)).ravel().tolist()

    def first_change(self, stored: list[float]) -> tuple[float, float] | None:
        """The first number that differs from the `stored` one, as old and new, or None. NaN if the counts differ."""
        if len(stored) != len(self.values):
            return np.nan, np.nan
        pairs = zip(stored, self.values, self.tolerances, strict=True)
        return next(((old, new) for old, new, tolerance in pairs if not abs(old - new) <= tolerance), None)


class Digest:
    """A running description of programs and arrays.

    Attributes:
        constants: The entries of small arrays of floats.
        sketches: A few weighted sums of each large one.
        own: The single numbers that users' code hands to JAX. These outlast a change of JAX or rsjax.
        opaque: Whether a program calls back into Python, where a trace cannot follow.
    """

    def __init__(self) -> None:
        self.constants, self.sketches, self.opaque = Numbers(), Numbers(), False
        self.own: list[float] = []
        self._hash = hashlib.sha256()

    @property
    def operations(self) -> str:
        """The hash of all but the floats."""
        return self._hash.hexdigest()[:16]

    def add(self, value: Any) -> None:
        """Describe a jaxpr, an array, an operation's parameter, or a list of them."""
        if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
            self._add_program(getattr(value, "jaxpr", value), getattr(value, "consts", ()))
        elif isinstance(value, tuple | list):
            self._note(len(value))
            for item in value:
                self.add(item)
        elif value is None or isinstance(value, int | str | np.dtype | enum.Enum):
            self._note(value)
        elif isinstance(value, float) or hasattr(value, "__array__"):
            self._add_array(value)

    def replaced_number(self, stored: list[float]) -> tuple[float, float] | None:
        """One of the `stored` own numbers that has gone and one that has come, if there are both.

        A number that only comes or goes, or is used more or less often, may be a library's doing.
        """
        gone, come = list(stored), []
        for number in self.own:
            if same := [old for old in gone if abs(old - number) <= 2e-6 * abs(number)]:
                gone.remove(same[0])
            else:
                come.append(number)
        return (gone[0], come[0]) if gone and come and (set(gone) - set(self.own) or set(come) - set(stored)) else None

    def _note(self, *facts: Any) -> None:
        self._hash.update(repr(facts).encode())

    def _add_array(self, value: Any) -> None:
        is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        self._note(array.shape, array.dtype.name)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            self._hash.update(array.tobytes() if array.dtype.kind in "biu" else b"")
            return
        tolerance = max(16 * float(jnp.finfo(array.dtype).eps), 1e-10)
        flat = np.ravel([array.real, array.imag] if array.dtype.kind == "c" else array).astype(np.float64)
        self._hash.update(np.where(np.isfinite(flat), 0, np.nan_to_num(flat, nan=2, posinf=1, neginf=-1)).tobytes())
        flat = np.where(np.isfinite(flat), flat, 0)
        # An entry is judged against itself or a typical one, so that a huge entry hides no change in the others.
        typical = np.quantile(abs(flat[flat != 0]), 0.5, method="lower") if flat.any() else 0.0
        if flat.size <= _MOST_LISTED:
            self.constants.add(flat, tolerance * np.maximum(abs(flat), typical))
            return
        scale = typical or 1.0
        sizes = np.sign(flat) * (np.log(abs(flat) / 2 + scale / 2) - np.log(scale / 2))
        weights = np.cos(np.arange(flat.size, dtype=np.float64) ** 2)  # Unlike for neighbours, so a swap shows.
        sums = np.bincount(np.arange(flat.size) % _MOST_LISTED, sizes * (weights + np.sign(weights)))
        self.sketches.add(sums, 4 * tolerance * np.sqrt(flat.size / _MOST_LISTED))
        self.sketches.add(typical, tolerance * typical)

    def _add_program(self, jaxpr: Any, consts: Any) -> None:
        """Walk back from the results, and number each variable when it is first met."""
        makers = {variable: equation for equation in jaxpr.eqns for variable in equation.outvars}
        captured = dict(zip(jaxpr.constvars, consts, strict=False))
        numbers = {variable: index for index, variable in enumerate(jaxpr.invars)}
        writes = [equation for equation in jaxpr.eqns if equation.primitive.name in ("swap", "addupdate")]
        waiting = [*jaxpr.outvars, *(variable for equation in writes for variable in equation.invars)]
        self._note(len(jaxpr.invars), len(waiting))
        while waiting:
            if isinstance(variable := waiting.pop(), core.Literal):
                self._add_array(np.asarray(variable.val, getattr(variable.aval, "dtype", None)))
            elif variable in numbers:
                self._note(numbers[variable])
            elif variable in makers:
                equation = makers[variable]
                numbers |= {made: len(numbers) + index for index, made in enumerate(equation.outvars)}
                self._note(equation.primitive.name, equation.outvars.index(variable))
                self.opaque |= "callback" in equation.primitive.name
                self.add([value for name, value in sorted(equation.params.items()) if name != "name"])
                self.own += _own_numbers(equation)
                waiting += equation.invars
            else:
                numbers[variable] = len(numbers)
                self.add(captured.get(variable))


def _own_numbers(equation: Any) -> list[float]:
    """The finite single numbers of an operation that users' code asked for. Those of a derivative are JAX's."""
    source, literals = equation.source_info, [item.val for item in equation.invars if isinstance(item, core.Literal)]
    if not literals or source.traceback is None or "jvp" in str(source.name_stack):
        return []
    files = (code.co_filename for code in source.traceback.raw_frames()[0])
    if next((file for file in files if not file.startswith(_JAX)), _RSJAX).startswith(_RSJAX):
        return []
    numbers = [np.asarray(literal) for literal in literals]
    return [float(item) for item in numbers if item.ndim == 0 and item.dtype.kind in "if" and np.isfinite(item)]
