"""How much memory a run needs, from shapes alone, and the block that follows from it."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np
from jax.extend import core
from jax.interpreters import partial_eval

from rsjax.core.numerics.steps import MOST_UNROLLED_STEPS
from rsjax.sweep.episode import loop, program
from rsjax.sweep.episode.setup import PreparedProblem
from rsjax.sweep.episode.trial import check_storable_state
from rsjax.sweep.plan.device import Device

_CPU_BLOCK_BYTES, _MOST_CPU_RUNS = 4 * 10**6, 32
_ACCELERATOR_BLOCK_BYTES, _MOST_ACCELERATOR_RUNS = 10**9, 4096
# Runs this small are computed with the run axis last, in blocks of this many.
_TINY_RUN_BYTES, _TINY_AXIS, _TINY_RUNS = 200_000, 48, 64


@dataclasses.dataclass(frozen=True)
class RunResources:
    """The sizes of one kind of run, in bytes."""

    shared: int  # The problem and what was prepared for it.
    state: int  # One run's carry.
    run: int  # One run at its peak: copies of the carry, and the working arrays of an episode.
    variables: tuple[str, ...]  # The names that are recorded.
    tiny: bool  # Whether the run's arrays are too short to vectorise by themselves.

    @classmethod
    def of(cls, shared: PreparedProblem, one_run: program.RunBatch, rollouts: int) -> Self:
        """Trace one run, without computing or allocating anything."""
        carry = jax.eval_shape(program.begin_one, shared, one_run)
        check_storable_state(one_run.parameters.agent, carry.state)
        common, run = (shared, np.int32(0)), (one_run, carry)
        steps = [program.for_one_run(loop.play_episode), program.for_one_run(loop.sampled_score, rollouts)]
        own = [False] * len(jax.tree.leaves(common)) + [True] * len(jax.tree.leaves(run))
        steps = steps if rollouts else steps[:1]
        peaks = [_peak(_without_dead_code(jax.make_jaxpr(step)(common, run).jaxpr), own) for step in steps]
        names = tuple(program.variables(program.ProgramOptions(False, rollouts), carry))
        state = tree_bytes(carry)
        per_run = 4 * state + max(peak[True] for peak in peaks) + 16 * program.STOPS * len(names)
        task = shared.task
        tiny = (
            task.tabular
            and shared.menu_probs is None
            and task.horizon <= MOST_UNROLLED_STEPS
            and per_run <= _TINY_RUN_BYTES
            and max([task.lattice.size, *(max(leaf.shape, default=0) for leaf in jax.tree.leaves(carry))]) <= _TINY_AXIS
        )
        return cls(tree_bytes(shared) + max(peak[False] for peak in peaks), state, per_run, names, tiny)

    def block_size(self, device: Device, preferred: int | None) -> int:
        """The runs in one block: a power of two, unless the agent prefers a size."""
        if device.platform != "cpu":
            return _power_of_two(min(_ACCELERATOR_BLOCK_BYTES // self.run, _MOST_ACCELERATOR_RUNS))
        if preferred is not None:
            return preferred
        return _TINY_RUNS if self.tiny else _power_of_two(min(_CPU_BLOCK_BYTES // self.run, _MOST_CPU_RUNS))


def tree_bytes(tree: Any) -> int:
    """The size of a pytree of arrays, or of their shapes."""
    return sum(_bytes(leaf) for leaf in jax.tree.leaves(tree))


def _bytes(array: Any) -> int:
    return math.prod(array.shape) * getattr(array.dtype, "itemsize", 8) if hasattr(array, "dtype") else 0


def _power_of_two(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _without_dead_code(jaxpr: Any) -> Any:
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def _peak(jaxpr: Any, own: list[bool]) -> dict[bool, int]:
    """The most bytes of intermediate arrays alive at once: of those that are a run's own (True), and of the rest.

    XLA fuses many of them away, so this errs on the safe side.
    """
    last_use = {
        variable: index
        for index, used in enumerate([*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars])
        for variable in used
        if not isinstance(variable, core.Literal)
    }
    owned = {variable for variable, flag in zip(jaxpr.invars, own, strict=True) if flag}
    live, peak = {True: 0, False: 0}, {True: 0, False: 0}
    expiring: dict[int, list[tuple[bool, int]]] = {}
    for index, equation in enumerate(jaxpr.eqns):
        flags = [not isinstance(variable, core.Literal) and variable in owned for variable in equation.invars]
        mine = any(flags)
        inner = [
            _peak(body, flags if len(body.invars) == len(flags) else [mine] * len(body.invars))
            for body in core.jaxprs_in_params(equation.params)
        ]
        for variable in equation.outvars:
            owned.update([variable] * mine)
            live[mine] += _bytes(variable.aval)
            expiring.setdefault(last_use.get(variable, index), []).append((mine, _bytes(variable.aval)))
        for kind in peak:
            peak[kind] = max(peak[kind], live[kind] + max((sizes[kind] for sizes in inner), default=0))
        for kind, size in expiring.pop(index, []):
            live[kind] -= size
    return peak
