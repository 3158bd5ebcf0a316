"""What planning needs in memory and time, and the resolution that fits."""

import math
from collections.abc import Callable

import numpy as np

from rsjax.bellman.penalties.tiles import TileLayout, is_large
from rsjax.bellman.penalties.windows import Penalty, StateWindows
from rsjax.core import check_memory
from rsjax.mdp import MDP, action_dtype
from rsjax.mdp.reach import levels_in_reach
from rsjax.mdp.resolution import round_up
from rsjax.operators.forward.host import SLICE_COST

_VECTORS = 16  # At most this many vectors over the returns are alive at once.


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


def check_fits(mdp: MDP, bytes_for: Callable[[MDP], int], budget: int) -> None:
    """Refuse a problem for which `bytes_for` exceeds `budget`, and name a resolution at which it would not."""
    if (needed := bytes_for(mdp)) <= budget:
        return
    fitting = coarsen_to_fit(mdp, bytes_for, budget)
    advice = "No resolution would fit: use fewer steps"
    if fitting is not None:
        advice = f"Resolution {fitting.lattice.resolution:g} would fit: use that"
    what = f"{mdp.num_states:,} states, {mdp.horizon:,} steps and {mdp.lattice.size:,} possible returns"
    check_memory(f"{what} (resolution {mdp.lattice.step:g})", needed, f"{advice}, or allow more memory.", budget=budget)


def coarsen_to_fit(mdp: MDP, bytes_for: Callable[[MDP], int], budget: int) -> MDP | None:
    """The MDP at the finest round resolution that fits, or None. A step's rewards must stay apart."""
    resolution, coarsest, needed = mdp.lattice.step, mdp.lattice.step * (mdp.lattice.span - 1), bytes_for(mdp)
    while (resolution := round_up(resolution * max(1.01, math.sqrt(needed / budget) / 2))) <= coarsest:
        if (needed := bytes_for(coarser := mdp.with_resolution(resolution))) <= budget:
            return coarser
    return None


def coarsen_to_afford(mdp: MDP, allowed: float, aim: float) -> MDP:
    """The MDP at a resolution at which a pass takes about `aim` multiply-adds. An exact lattice may take `allowed`."""
    if (work := pass_work(mdp)) <= (allowed if mdp.lattice.exact else aim):
        return mdp
    resolution = mdp.lattice.step * min(work / aim, mdp.lattice.span / 16)
    return mdp.with_resolution(round_up(resolution)) if resolution > mdp.lattice.step else mdp


def _push_bytes(mdp: MDP) -> int:
    levels = int(levels_in_reach(mdp).max())
    return mdp.num_states * (25 * levels + 40 * mdp.num_outcomes * min(levels, SLICE_COST))


def _action_bytes(mdp: MDP) -> int:
    return np.dtype(action_dtype(mdp.num_actions)).itemsize
