"""What a planner is, what it returns, and what planning needs in time and memory."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np

from rsjax.bellman.planners.penalties import Penalty, StateWindows, TileLayout, is_large
from rsjax.core import Node, Scalar, check_memory, jit
from rsjax.core.numerics import map_in_batches, member
from rsjax.core.numerics.loops import BATCH_ENTRIES
from rsjax.core.user_code import afresh
from rsjax.mdp import MDP, TablePolicy, action_dtype
from rsjax.mdp.lattice import round_up
from rsjax.mdp.policies.table import tabulate_whole
from rsjax.mdp.reach import levels_in_reach
from rsjax.operators.host_push import SLICE_COST
from rsjax.risk import RiskMeasure

_VECTORS = 16  # At most this many vectors over the returns are alive at once.


class Plan(Node):
    """A policy and bounds on the optimum, in reward units and on the MDP's lattice.

    Attributes:
        value: The risk measure of the policy's return.
        lower: A lower bound on the optimum. It equals `value`.
        upper: No optimum is above it. It equals `value` if the policy is optimal, and is infinite if no bound is known.
        policy: The policy.
    """

    value: Scalar
    lower: Scalar
    upper: Scalar
    policy: TablePolicy


class Planner(Node):
    """Finds the best policy for a family of risk measures. A subclass gives `plan`, and is listed in `PLANNERS`.

    It works in reward units, on the rewards as the MDP's lattice has them. `solve` allows for the rounding afterwards.

    Attributes:
        method: A class attribute: how the policy is found, in words. It is `Solution.method`.
        traceable: A class attribute: whether `plan` is pure JAX, so that the MDP and the measure may be traced. By
            default it is false, and `plan` gets NumPy arrays in float64.
    """

    method: ClassVar[str] = "a planner of your own"
    traceable: ClassVar[bool] = False
    _why_open: ClassVar[str] = "the planner's search ended before its bounds met"  # If its own bracket stays wide.
    _randomises: ClassVar[bool] = False  # Whether its tables hold probabilities. It then plans one model at a time.
    _most_work: ClassVar[float] = 2e11  # The most `pass_work` for which an exact lattice is kept.
    _aimed_work: ClassVar[float] = 1e10  # The `pass_work` at which a lattice of rounded rewards aims.

    def plan(self, mdp: MDP, risk: Any) -> Plan:
        """The best policy that it can find for `risk`, with bounds on the optimum."""
        raise NotImplementedError

    def memory(self, mdp: MDP, risk: RiskMeasure, policies: int = 1) -> int:
        """The bytes needed to plan and to keep this many policies. By default, those of `maximise_utility`."""
        return recursion_bytes(mdp, None, policies)

    def _until(self, deadline: float) -> "Planner":
        """The planner that settles for a wider bracket at this `time.monotonic`, if it can."""
        return self

    def _break_ties(self, mdp: MDP, risk: Any, found: Plan, probs: np.ndarray, weight: float) -> TablePolicy | None:
        """The policy that is best once the mean has this tiny weight, or None. `probs` is the return under `found`."""
        return None

    def _plan_stack(self, models: MDP, risk: RiskMeasure) -> Plan:
        """`plan` for every model of a stack."""
        if self.traceable:
            with afresh(self):  # A user's planner may read a value that has been changed since the last call.
                return self._plan_in_batches(models, risk)
        plans = []
        for mdp in (member(models, index) for index in range(len(models.start))):
            found = self.plan(mdp, risk)
            plans.append(found.replace(policy=tabulate_whole(mdp, found.policy)))  # Stacked tables need one shape.
        return jax.tree.map(lambda *leaves: np.stack(leaves), *plans)

    @jit
    def _plan_in_batches(self, models: MDP, risk: RiskMeasure) -> Plan:
        entries = BATCH_ENTRIES if self._randomises else batch_entries(models)
        return map_in_batches(lambda mdp: self.plan(mdp, risk), (models,), entries)


def batch_entries(models: MDP) -> int:
    """What one model's recursion counts for in a batch. At most 256 models share one."""
    return max(2 * models.num_states * models.num_actions * models.lattice.size, BATCH_ENTRIES // 256)


def batch_size(models: MDP) -> int:
    """How many recursions on the models of a stack to run at once."""
    return max(1, BATCH_ENTRIES // batch_entries(models))


def pass_work(mdp: MDP) -> float:
    """The multiply-adds of one recursion over every level, with the forward pass that follows it."""
    outcomes = np.count_nonzero(mdp.probability) / len(mdp.probability)
    return float(levels_in_reach(mdp)[:-1].sum() * (outcomes + 10 * mdp.num_states))


def model_bytes(mdp: MDP) -> int:
    """The memory of the MDP itself, and of the vectors over its returns."""
    return 8 * mdp.lattice.size * _VECTORS + 4 * mdp.shift.size + 40 * mdp.probability.size


def evaluation_bytes(mdp: MDP) -> int:
    """The memory needed to evaluate a Markov policy."""
    return model_bytes(mdp) + _push_bytes(mdp) + _action_bytes(mdp) * mdp.horizon * mdp.num_states


def recursion_bytes(mdp: MDP, penalty: Penalty | None, policies: int) -> int:
    """The memory needed to minimise `penalty`, or any penalty if it is None, and to keep this many policies."""
    size, states, entry = mdp.lattice.size, mdp.num_states, _action_bytes(mdp)
    if not is_large(mdp):
        tables = size * states * (32 * mdp.num_actions + policies * entry * mdp.horizon)
        return model_bytes(mdp) + _push_bytes(mdp) + tables
    widest = Penalty(np.broadcast_to(0.0, size))
    windows = StateWindows.of_model(mdp, penalty) if penalty else StateWindows.of_lattice(mdp.lattice, widest)
    windows = windows if penalty else windows.within_reach(mdp)
    layout = TileLayout.of(mdp, penalty or widest, windows)
    tables = policies * entry * states * sum(len(stage) * layout.columns.cover(stage)[1] for stage in layout.stages)
    return model_bytes(mdp) + 40 * layout.tiles.size + tables + max(_push_bytes(mdp), (16 + entry) * layout.capacity)


def check_fits(mdp: MDP, bytes_for: Callable[[MDP], int], memory: int) -> None:
    """Refuse a problem for which `bytes_for` exceeds `memory`, and name a resolution at which it would not."""
    if (needed := bytes_for(mdp)) <= memory:
        return
    fitting = fitting_resolution(mdp, bytes_for, memory)
    advice = f"Resolution {fitting:g} would fit: use that" if fitting else "No resolution would fit: use fewer steps"
    what = f"{mdp.num_states:,} states, {mdp.horizon:,} steps and {mdp.lattice.size:,} possible returns"
    check_memory(f"{what} (resolution {mdp.lattice.step:g})", needed, f"{advice}, or allow more memory.", budget=memory)


def fitting_resolution(mdp: MDP, bytes_for: Callable[[MDP], int], memory: int) -> float | None:
    """The finest round resolution that fits in `memory` and keeps a step's rewards apart, if there is one."""
    resolution, coarsest, needed = mdp.lattice.step, mdp.lattice.step * (mdp.lattice.span - 1), bytes_for(mdp)
    while (resolution := round_up(resolution * max(1.01, math.sqrt(needed / memory) / 2))) <= coarsest:
        if (needed := bytes_for(mdp.with_resolution(resolution))) <= memory:
            return resolution
    return None


def _push_bytes(mdp: MDP) -> int:
    levels = int(levels_in_reach(mdp).max())
    return mdp.num_states * (25 * levels + 40 * mdp.num_outcomes * min(levels, SLICE_COST))


def _action_bytes(mdp: MDP) -> int:
    return np.dtype(action_dtype(mdp.num_actions)).itemsize
