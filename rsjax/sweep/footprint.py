"""An upper estimate of a run's memory, from shapes alone, and the width of a block that follows from it.

It serves before anything is compiled, and for devices that this machine lacks. Whether a block fits is decided by the
compiler's own figure, in `rsjax.sweep.worker`.
"""

import collections
import dataclasses
from typing import Self

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from rsjax.core.memory import tree_bytes
from rsjax.core.numerics.loops import MOST_UNROLLED_STEPS
from rsjax.core.xla.tuning import for_cpu
from rsjax.sweep import loop, program
from rsjax.sweep.devices import Device
from rsjax.sweep.loop import PreparedProblem
from rsjax.sweep.trial import check_storable_state

_CPU_BLOCK_BYTES, _MOST_CPU_RUNS = 4 * 10**6, 32
_ACCELERATOR_SHARE, _MOST_ACCELERATOR_RUNS = 2, 2**16  # By the estimate, a block takes up to half of the memory.
_UNKNOWN_ACCELERATOR_BYTES = 8 * 10**9
# On a CPU, runs this small are computed with the run axis last, in blocks of this many.
_TINY_RUN_BYTES, _TINY_AXIS, _TINY_RUNS = 200_000, 48, 64


@dataclasses.dataclass(frozen=True)
class RunResources:
    """The sizes of one kind of run, in bytes, on the platform for which it was traced."""

    shared: int  # The problem and what was prepared for it.
    state: int  # One run's carry.
    run: int  # One run at its peak: copies of the carry, and the working arrays of an episode.
    variables: tuple[str, ...]  # The names that are recorded.
    tiny: bool  # Whether the run's arrays are too short to vectorise by themselves.
    straight: bool  # Whether its episode has no loop.
    own: int  # The part of `run` that is its copy of an instance, in a block of several.

    @classmethod
    def of(cls, shared: PreparedProblem, one_run: program.RunBatch, rollouts: int) -> Self:
        """Trace one run, without computing or allocating anything."""
        carry = jax.eval_shape(program.begin_one, shared, one_run)
        check_storable_state(one_run.parameters.agent, carry.state)
        common, run = (shared, np.int32(0)), (one_run, carry)
        steps = [program.for_one_run(loop.play_episode), program.for_one_run(loop.sampled_score, rollouts)]
        own = [False] * len(jax.tree.leaves(common)) + [True] * len(jax.tree.leaves(run))
        steps = steps if rollouts else steps[:1]
        traces = [_needed(jax.make_jaxpr(step)(common, run).jaxpr) for step in steps]
        peaks = [_working_bytes(trace, own) for trace in traces]
        names = tuple(program.variables(program.ProgramOptions(False, rollouts), carry))
        state, instance = tree_bytes(carry), tree_bytes(one_run.own)
        per_run = max(peak[True] for peak in peaks) + 4 * state + 16 * program.STOPS * len(names) + 2 * instance
        task = shared.task
        tiny = (
            for_cpu()
            and shared.referee.unrolls
            and task.horizon <= MOST_UNROLLED_STEPS
            and per_run <= _TINY_RUN_BYTES
            and max([task.lattice.size, *(max(leaf.shape, default=0) for leaf in jax.tree.leaves(carry))]) <= _TINY_AXIS
        )
        common_bytes = tree_bytes(shared) + max(peak[False] for peak in peaks)
        return cls(common_bytes, state, per_run, names, tiny, not _has_loop(traces[0]), instance)

    def block_bytes(self, width: int) -> int:
        """The memory of a block of `width` runs, with the problem."""
        return self.shared + width * self.run

    def block_size(self, device: Device, preferred: int | None) -> int:
        """The runs in one block: a power of two, unless the agent prefers a size."""
        if device.platform != "cpu":
            room = ((device.memory or _UNKNOWN_ACCELERATOR_BYTES) - self.shared) // _ACCELERATOR_SHARE
            return _power_of_two(min(room // self.run, _MOST_ACCELERATOR_RUNS))
        if preferred is not None:
            return preferred
        return _TINY_RUNS if self.tiny else _power_of_two(min(_CPU_BLOCK_BYTES // self.run, _MOST_CPU_RUNS))


def _power_of_two(limit: int) -> int:
    return 1 << (max(limit, 1).bit_length() - 1)


def _needed(jaxpr: core.Jaxpr) -> core.Jaxpr:
    return dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def _has_loop(jaxpr: core.Jaxpr) -> bool:
    bodies = (body for equation in jaxpr.eqns for body in core.jaxprs_in_params(equation.params))
    return any(equation.primitive.name in ("while", "scan") for equation in jaxpr.eqns) or any(map(_has_loop, bodies))


def _working_bytes(jaxpr: core.Jaxpr, own: list[bool]) -> collections.Counter[bool]:
    """The most bytes of intermediate arrays alive at once: of those that depend on an `own` input, and of the rest.

    XLA fuses many of them away, so counting all errs on the safe side.
    """
    uses = enumerate([*(equation.invars for equation in jaxpr.eqns), jaxpr.outvars])
    last_use = {id(variable): index for index, used in uses for variable in used}
    owned = {id(variable) for variable, flag in zip(jaxpr.invars, own, strict=True) if flag}
    live, peak = collections.Counter[bool](), collections.Counter[bool]()
    expiring = collections.defaultdict[int, collections.Counter[bool]](collections.Counter)
    for index, equation in enumerate(jaxpr.eqns):
        mine = any(flags := [id(variable) in owned for variable in equation.invars])
        for variable in equation.outvars:
            owned.update([id(variable)] * mine)
            live[mine] += (size := tree_bytes(variable.aval))
            expiring[last_use.get(id(variable), index)][mine] += size
        peak |= live
        for body in core.jaxprs_in_params(equation.params):
            peak |= live + _working_bytes(body, flags if len(body.invars) == len(flags) else [mine] * len(body.invars))
        live -= expiring.pop(index, collections.Counter())
    return peak
