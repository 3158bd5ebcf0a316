"""Risk measures: pytrees that map a return distribution to a number."""

from rsjax.risk.base import RiskMeasure
from rsjax.risk.cvar import CVaR, Mean

__all__ = ["CVaR", "Mean", "RiskMeasure"]
