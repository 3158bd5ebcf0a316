"""What an agent that is built for one family of risk measures optimises when it is scored by another."""

import warnings

from rsjax.agents.protocol import Agent, Context
from rsjax.core import RsjaxWarning, Scalar
from rsjax.risk import CVaR, Entropic, Mean, RiskMeasure


def cvar_objective(agent: Agent, risk: RiskMeasure, tau: Scalar | None = None) -> RiskMeasure:
    """The `Agent.objective` of a CVaR learner: at `tau` if given, else `risk` if a CVaR, else the mean (tau = 1)."""
    if tau is None and not isinstance(risk, CVaR):
        warn_of_mean(agent, risk, "Set its tau to optimise a CVaR." * hasattr(agent, "tau"))
        tau = 1.0
    return risk if tau is None else CVaR(tau)


def entropic_objective(agent: Agent, risk: RiskMeasure, aversion: Scalar | None = None) -> RiskMeasure:
    """The `Agent.objective` of an entropic learner: at `aversion` if given, else `risk` if entropic, else the mean."""
    if aversion is None and not isinstance(risk, Entropic):
        warn_of_mean(agent, risk, "Set its aversion to optimise an entropic risk." * hasattr(agent, "aversion"))
        aversion = 0.0
    return risk if aversion is None else Entropic(aversion)


def warn_of_mean(agent: Agent, risk: RiskMeasure, advice: str) -> None:
    """Say that `agent` will optimise the mean in place of `risk`, unless that is the mean."""
    if not isinstance(risk, Mean):
        warnings.warn(
            f"{type(agent).__name__} cannot optimise {type(risk).__name__}: it optimises the mean, and is scored by "
            f"{type(risk).__name__}. {advice}".rstrip(),
            RsjaxWarning,
            stacklevel=3,
        )


def tau_of(context: Context) -> Scalar:
    """The tau of the CVaR that `cvar_objective` chose."""
    assert isinstance(context.risk, CVaR)
    return context.risk.tau


def aversion_of(context: Context) -> Scalar:
    """The aversion of the entropic risk that `entropic_objective` chose."""
    assert isinstance(context.risk, Entropic)
    return context.risk.aversion
