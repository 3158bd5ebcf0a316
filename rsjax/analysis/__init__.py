"""Tables from a sweep's results: summaries, paired comparisons, regret exponents and export."""

from rsjax.analysis.export import export_csv
from rsjax.analysis.statistics import compare, exponent, summary

__all__ = ["compare", "exponent", "export_csv", "summary"]
