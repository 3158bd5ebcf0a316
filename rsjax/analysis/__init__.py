"""Summaries, paired comparisons, exponents, tables and export of a sweep's results, and the theorems' bounds."""

from rsjax.analysis.export import export_csv
from rsjax.analysis.selection import combine
from rsjax.analysis.statistics import compare, exponent, scaling, summary
from rsjax.analysis.tables import Table, table
from rsjax.analysis.theorems import RegretBound, RegretRate, regret_bound, regret_rate

__all__ = [
    "RegretBound", "RegretRate", "Table", "combine", "compare", "exponent", "export_csv", "regret_bound",
    "regret_rate", "scaling", "summary", "table",
]  # fmt: skip
