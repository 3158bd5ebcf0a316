"""The working memory of a traced function, from shapes alone."""

import collections
import math
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from rsjax.core.xla.batch_last import ELEMENTWISE

_VIEWS = {"broadcast_in_dim", "iota", "reshape", "slice", "dynamic_slice", "squeeze", "transpose", "copy", "rev"}
_FUSED = {*ELEMENTWISE, *_VIEWS, "add_any", "concatenate", "gather", "is_finite", "pad", "pow", "stack", "tanh"}
_REDUCTIONS = {"argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_sum"}
_SORTED_COPIES = 2
_CALLS = {"jit", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}


def tree_bytes(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes."""
    return sum(_bytes(leaf) for leaf in jax.tree.leaves(tree))


def working_bytes(traced: Any, own: list[bool], *, fused: bool) -> dict[bool, int]:
    """The most bytes of intermediate arrays alive at once: of those that depend on an `own` input (True), and the rest.

    XLA fuses many of them away, so counting all errs on the safe side. `fused` leaves out those that it would.
    """
    jaxpr = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.jaxpr.outvars), instantiate=True)[0]
    return _peak(jaxpr, own, fused)


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * getattr(array.dtype, "itemsize", 8) if hasattr(array, "dtype") else 0


def _peak(jaxpr: Any, own: list[bool], fused: bool) -> dict[bool, int]:
    equations, readers = _earliest_first(jaxpr.eqns) if fused else jaxpr.eqns, collections.defaultdict(list)
    for index, used in enumerate([*(equation.invars for equation in equations), jaxpr.outvars]):
        for variable in {variable for variable in used if not isinstance(variable, core.Literal)}:
            readers[variable].append(index)
    owned = {variable for variable, flag in zip(jaxpr.invars, own, strict=True) if flag}
    live, peak = {True: 0, False: 0}, {True: 0, False: 0}
    expiring: dict[int, list[tuple[bool, int]]] = {}
    for index, equation in enumerate(equations):
        flags = [not isinstance(variable, core.Literal) and variable in owned for variable in equation.invars]
        mine = any(flags)
        inner = [
            _peak(body, flags if len(body.invars) == len(flags) else [mine] * len(body.invars), fused)
            for body in core.jaxprs_in_params(equation.params)
        ]
        for variable in equation.outvars:
            owned.update([variable] * mine)
            reading = [equations[at] for at in readers[variable] if at < len(equations)]
            size = _bytes(variable.aval) if not fused or _is_stored(equation, reading) else 0
            live[mine] += size
            expiring.setdefault(max(readers[variable], default=index), []).append((mine, size))
        inner += [{mine: _scratch(equation), not mine: 0}] * fused
        for kind in peak:
            peak[kind] = max(peak[kind], live[kind] + max((sizes[kind] for sizes in inner), default=0))
        for kind, size in expiring.pop(index, []):
            live[kind] -= size
    return peak


def _earliest_first(equations: list[Any]) -> list[Any]:
    """The equations by their depth. A GPU's schedule interleaves independent work, whose arrays then live at once."""
    made: dict[Any, int] = {}
    depths = []
    for equation in equations:
        inputs = (variable for variable in equation.invars if not isinstance(variable, core.Literal))
        depths.append(1 + max((made.get(variable, 0) for variable in inputs), default=0))
        made |= dict.fromkeys(equation.outvars, depths[-1])
    return [equations[index] for index in sorted(range(len(equations)), key=depths.__getitem__)]


def _is_stored(maker: Any, readers: list[Any]) -> bool:
    """Whether XLA would give a result memory of its own. That of the function is counted by its caller."""
    if not readers or maker.primitive.name.startswith(("scatter", "dynamic_update_slice")):  # These work in place.
        return False
    if not _fuses(maker) or not all(_fuses(reader) or reader.primitive.name in _REDUCTIONS for reader in readers):
        return True
    written_out_sum = len(readers) > 3 and all(reader.primitive.name == "slice" for reader in readers)
    return len(readers) > 1 and maker.primitive.name not in _VIEWS and not written_out_sum


def _scratch(equation: Any) -> int:
    """The memory that a GPU needs to add in a fixed order, for which it sorts the indices and the terms."""
    if equation.primitive.name != "scatter-add" or equation.params["unique_indices"]:
        return 0
    return _SORTED_COPIES * tree_bytes([variable.aval for variable in equation.invars[1:]])


def _fuses(equation: Any) -> bool:
    if equation.primitive.name in _CALLS:
        return all(_fuses(inner) for body in core.jaxprs_in_params(equation.params) for inner in body.eqns)
    return equation.primitive.name in _FUSED
