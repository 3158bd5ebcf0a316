"""Summaries, paired comparisons, regret exponents and export of a sweep's results, and the theorems' bounds."""

from rsjax.analysis.export import export_csv
from rsjax.analysis.statistics import compare, exponent, summary
from rsjax.analysis.theorems import RegretBound, RegretRate, regret_bound, regret_rate

__all__ = ["RegretBound", "RegretRate", "compare", "exponent", "export_csv", "regret_bound", "regret_rate", "summary"]
