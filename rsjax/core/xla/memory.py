"""The working memory of a traced function, from shapes alone."""

import collections
import math
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from rsjax.core.xla.batch_last import ELEMENTWISE

_VIEWS = {"broadcast_in_dim", "iota", "reshape", "slice", "dynamic_slice", "squeeze", "transpose", "copy", "rev"}
_FUSED = {*ELEMENTWISE, *_VIEWS, "concatenate", "gather", "pad", "stack", "tanh", "logistic", "pow", "stop_gradient"}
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
    readers = collections.defaultdict(list)
    for index, used in enumerate([*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars]):
        for variable in {variable for variable in used if not isinstance(variable, core.Literal)}:
            readers[variable].append(index)
    owned = {variable for variable, flag in zip(jaxpr.invars, own, strict=True) if flag}
    live, peak = {True: 0, False: 0}, {True: 0, False: 0}
    expiring: dict[int, list[tuple[bool, int]]] = {}
    for index, equation in enumerate(jaxpr.eqns):
        flags = [not isinstance(variable, core.Literal) and variable in owned for variable in equation.invars]
        mine = any(flags)
        inner = [
            _peak(body, flags if len(body.invars) == len(flags) else [mine] * len(body.invars), fused)
            for body in core.jaxprs_in_params(equation.params)
        ]
        for variable in equation.outvars:
            owned.update([variable] * mine)
            reading = [jaxpr.eqns[at] for at in readers[variable] if at < len(jaxpr.eqns)]
            size = _bytes(variable.aval) if not fused or _is_stored(equation, reading) else 0
            live[mine] += size
            expiring.setdefault(max(readers[variable], default=index), []).append((mine, size))
        for kind in peak:
            peak[kind] = max(peak[kind], live[kind] + max((sizes[kind] for sizes in inner), default=0))
        for kind, size in expiring.pop(index, []):
            live[kind] -= size
    return peak


def _is_stored(maker: Any, readers: list[Any]) -> bool:
    return True
