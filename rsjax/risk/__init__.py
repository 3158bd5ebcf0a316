"""Risk measures: pytrees that map a return distribution to a number."""

from rsjax.risk.base import RiskMeasure
from rsjax.risk.cvar import CVaR, Mean
from rsjax.risk.entropic import Entropic
from rsjax.risk.specs import SPECS, parse

__all__ = ["SPECS", "CVaR", "Entropic", "Mean", "RiskMeasure", "parse"]
