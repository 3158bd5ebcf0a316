"""How much memory a run needs, from shapes alone, and the block that follows from it."""

import dataclasses
from typing import Self

import jax
import numpy as np

from rsjax.core.numerics.steps import MOST_UNROLLED_STEPS
from rsjax.core.xla.memory import tree_bytes, working_bytes
from rsjax.core.xla.target import for_cpu
from rsjax.sweep.episode import loop, program
from rsjax.sweep.episode.setup import PreparedProblem
from rsjax.sweep.episode.trial import check_storable_state
from rsjax.sweep.plan.device import Device

_CPU_BLOCK_BYTES, _MOST_CPU_RUNS = 4 * 10**6, 32
# A block takes up to a quarter of an accelerator's memory, which leaves room for an estimate that is half the truth.
_ACCELERATOR_SHARE, _MOST_ACCELERATOR_RUNS = 4, 2**16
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
    own: int = 0  # The part of `run` that is its copy of an instance, in a block of several.

    @classmethod
    def of(cls, shared: PreparedProblem, one_run: program.RunBatch, rollouts: int) -> Self:
        """Trace one run, without computing or allocating anything."""
        carry = jax.eval_shape(program.begin_one, shared, one_run)
        check_storable_state(one_run.parameters.agent, carry.state)
        common, run = (shared, np.int32(0)), (one_run, carry)
        steps = [program.for_one_run(loop.play_episode), program.for_one_run(loop.sampled_score, rollouts)]
        own = [False] * len(jax.tree.leaves(common)) + [True] * len(jax.tree.leaves(run))
        steps = steps if rollouts else steps[:1]
        peaks = [working_bytes(jax.make_jaxpr(step)(common, run), own, fused=not for_cpu()) for step in steps]
        names = tuple(program.variables(program.ProgramOptions(False, rollouts), carry))
        state, instance = tree_bytes(carry), tree_bytes(one_run.own)
        per_run = max(peak[True] for peak in peaks)
        if for_cpu():
            per_run += 4 * state + 16 * program.STOPS * len(names) + 2 * instance
        else:  # A call has the carry as an argument and as a result.
            per_run += 2 * state + tree_bytes(one_run)
        task = shared.task
        tiny = (
            for_cpu()
            and task.tabular
            and not task.true_rewards
            and shared.menu is None
            and task.horizon <= MOST_UNROLLED_STEPS
            and per_run <= _TINY_RUN_BYTES
            and max([task.lattice.size, *(max(leaf.shape, default=0) for leaf in jax.tree.leaves(carry))]) <= _TINY_AXIS
        )
        return cls(tree_bytes(shared) + max(peak[False] for peak in peaks), state, per_run, names, tiny, instance)

    def block_bytes(self, width: int) -> int:
        """The memory of a block of `width` runs, with the problem and one call's records."""
        return self.shared + width * (self.run + 8 * program.stops(width) * len(self.variables))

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
