"""What a planner needs in memory and time, and the resolution that fits."""

import math

import numpy as np

from rsjax.bellman.forward import SLICE_COST
from rsjax.bellman.markov import MarkovMeasure
from rsjax.bellman.thresholds import ThresholdMeasure, threshold_penalty
from rsjax.bellman.tiles import Layout, is_large
from rsjax.bellman.windows import Penalty, Windows
from rsjax.core.errors import TooLargeError
from rsjax.core.memory import format_bytes
from rsjax.core.steps import stages
from rsjax.mdp import MDP
from rsjax.mdp.lattice import round_up
from rsjax.mdp.policy import action_dtype
from rsjax.risk import OCE, ExpectedUtility, RiskMeasure, SpectralMeasure

_SEARCH_WORK, _FEWEST_RESPONSES, _MOST_RESPONSES = 6e10, 24, 4000
_STEP_WORK, _UNTILED_SLOWDOWN = 1e6, 4
_VECTORS, _SEARCH_VECTORS = 16, 32
"""At most this many vectors over the returns are alive at once, and this many more in a search."""

# The multiply-adds of one pass that are allowed on an exact lattice, and those aimed at when rewards are rounded.
_UTILITY_PASS, _SEARCH_PASS, _GRADIENT_PASS = (2e11, 1e10), (3e9, 3e8), (2e7, 1e6)


def by_gradient(risk: RiskMeasure) -> bool:
    """Whether nothing better than gradient ascent is known for `risk`."""
    return not isinstance(risk, MarkovMeasure | ThresholdMeasure | SpectralMeasure | OCE | ExpectedUtility)


def by_search(risk: RiskMeasure) -> bool:
    """Whether `risk` needs a search over thresholds."""
    return isinstance(risk, SpectralMeasure | OCE) and not isinstance(risk, MarkovMeasure | ThresholdMeasure)


def pass_work(mdp: MDP) -> float:
    """The multiply-adds of one recursion over every level, with the forward pass that follows it."""
    outcomes = np.count_nonzero(mdp.probability) / len(mdp.probability)
    return float(sum(mdp.lattice.levels[:-1]) * (outcomes + 10 * mdp.num_states))


def search_budget(mdp: MDP) -> int:
    """How many recursions a search may ask for. It counts work, not time, so results are reproducible."""
    work = _STEP_WORK * mdp.horizon + pass_work(mdp) * (1 if is_large(mdp) else _UNTILED_SLOWDOWN)
    return int(np.clip(_SEARCH_WORK / work, _FEWEST_RESPONSES, _MOST_RESPONSES))


def needed_bytes(mdp: MDP, risk: RiskMeasure | None, policies: int = 1) -> int:
    """The memory that planning for `risk`, and evaluating and keeping `policies`, need. With None, evaluating alone."""
    lattice, states, pairs = mdp.lattice, mdp.num_states, mdp.num_states * mdp.num_actions
    entry = np.dtype(action_dtype(mdp.num_actions)).itemsize
    model = 8 * lattice.size * _VECTORS + 4 * mdp.shift.size + 40 * mdp.probability.size
    forward = states * (25 * lattice.size + 40 * mdp.num_outcomes * min(lattice.size, SLICE_COST))
    if risk is None or isinstance(risk, MarkovMeasure):
        return model + forward + entry * mdp.horizon * states
    if by_gradient(risk):
        table = pairs * sum(len(stage) * lattice.levels[stage[-1]] for stage in stages(mdp.horizon))
        return model + 8 * table * (16 + 4 * mdp.num_outcomes)
    if by_search(risk):
        model, policies = model + 8 * lattice.size * _SEARCH_VECTORS, policies + 1
    if not is_large(mdp):
        return model + forward + lattice.size * (32 * pairs + policies * entry * mdp.horizon * states)
    if isinstance(risk, ThresholdMeasure):
        penalty = threshold_penalty(mdp, risk)
        windows = Windows.of_model(mdp, penalty)
    else:
        penalty = Penalty(np.broadcast_to(0.0, lattice.size))
        windows = Windows.of_lattice(lattice, penalty)
    layout = Layout.of(mdp, penalty, windows)
    tables = policies * entry * states * sum(len(stage) * layout.columns.cover(stage)[1] for stage in layout.stages)
    return model + 40 * layout.tiles.size + tables + max(forward, (16 + entry) * layout.capacity)


def check_size(mdp: MDP, risk: RiskMeasure | None, budget: int, policies: int = 1) -> None:
    """Refuse a problem that would not fit in `budget` bytes, naming a resolution that would."""
    if (needed := needed_bytes(mdp, risk, policies)) <= budget:
        return
    fitting = _coarsen_to_fit(mdp, risk, budget, policies)
    advice = f"Resolution {fitting[0]:g} would fit: use that" if fitting else "No resolution would fit: use fewer steps"
    raise TooLargeError(
        f"{mdp.num_states:,} states, {mdp.horizon:,} steps and {mdp.lattice.size:,} possible returns (resolution "
        f"{mdp.lattice.step:g}) need {format_bytes(needed)}, and the limit is {format_bytes(budget)}. {advice}, "
        "or allow more memory."
    )


def _coarsen_to_fit(mdp: MDP, risk: RiskMeasure | None, budget: int, policies: int) -> tuple[float, MDP] | None:
    """The finest round resolution that fits, and the MDP on it. A step's rewards must stay apart."""
    resolution, coarsest = mdp.lattice.step, mdp.lattice.step * (mdp.lattice.span - 1)
    needed = needed_bytes(mdp, risk, policies)
    while (resolution := round_up(resolution * max(1.01, math.sqrt(needed / budget) / 2))) <= coarsest:
        if (needed := needed_bytes(coarser := mdp.with_resolution(resolution), risk, policies)) <= budget:
            return resolution, coarser
    return None


def fit_to(mdp: MDP, risk: RiskMeasure, budget: int, policies: int = 1) -> MDP:
    """`mdp`, with an automatic lattice made coarser where this planner's time or the memory calls for that.

    A resolution that the user chose is kept. So is an exact lattice, unless planning on it would take too long.
    """
    if not mdp.lattice.automatic:
        return mdp
    if not isinstance(risk, MarkovMeasure | ThresholdMeasure):
        allowed, aim = _SEARCH_PASS if by_search(risk) else _GRADIENT_PASS if by_gradient(risk) else _UTILITY_PASS
        if (work := pass_work(mdp)) > (allowed if mdp.lattice.exact else aim):
            coarsest = mdp.lattice.step * mdp.lattice.span / 16
            if (resolution := min(mdp.lattice.step * work / aim, coarsest)) > mdp.lattice.step:
                mdp = mdp.with_resolution(round_up(resolution))
    if mdp.lattice.exact or needed_bytes(mdp, risk, policies) <= budget:
        return mdp
    fitting = _coarsen_to_fit(mdp, risk, budget, policies)
    return mdp if fitting is None else fitting[1]
