"""A planner for each family of risk measures, one a file, and the table in which they are found."""

from rsjax.bellman.planners.base import Planner
from rsjax.bellman.planners.entropic import EntropicPlanner
from rsjax.bellman.planners.evar import EVaRPlanner
from rsjax.bellman.planners.gradient import GradientPlanner
from rsjax.bellman.planners.oce import OCEPlanner
from rsjax.bellman.planners.spectral import MixturePlanner, SpectralPlanner
from rsjax.bellman.planners.thresholds import CVaRPlanner, MeanCVaRPlanner, VaRPlanner
from rsjax.bellman.planners.utility import UtilityPlanner
from rsjax.core import InputError
from rsjax.risk import OCE, CVaR, Entropic, EVaR, ExpectedUtility, Mean, MeanCVaR, RiskMeasure, SpectralMeasure, VaR
from rsjax.risk.cvar import FiniteMixture
from rsjax.risk.forms import FORMS, family_of

PLANNERS: dict[type[RiskMeasure], Planner] = {
    Mean: EntropicPlanner(),
    Entropic: EntropicPlanner(),
    EVaR: EVaRPlanner(),
    CVaR: CVaRPlanner(),
    MeanCVaR: MeanCVaRPlanner(),
    VaR: VaRPlanner(),
    ExpectedUtility: UtilityPlanner(),
    OCE: OCEPlanner(),
    FiniteMixture: MixturePlanner(),
    SpectralMeasure: SpectralPlanner(),
    RiskMeasure: GradientPlanner(),
}
"""The `Planner` of each class of risk measure. A class that is not listed gets that of its nearest listed base class.

Add an entry to give your own measure its own planner.
"""


def planner_for(risk: RiskMeasure) -> Planner:
    """The planner of the nearest of the measure's classes that `PLANNERS` lists."""
    own = (base for base in type(risk).__mro__ if base in PLANNERS and base not in FORMS)
    family = next(own, family_of(risk))
    if not isinstance(planner := PLANNERS[family], Planner):
        raise InputError(f"PLANNERS[{family.__name__}] is {planner!r}; give an instance of a subclass of Planner.")
    return planner


def markov_planner(risk: RiskMeasure) -> EntropicPlanner | None:
    """The measure's planner, if it finds a Markov policy and so can work on the true rewards."""
    planner = planner_for(risk)
    return planner if isinstance(planner, EntropicPlanner) else None
