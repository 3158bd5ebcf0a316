"""The name of the results file, and the fixed names in it."""

RESULTS = "results.nc"
RUN_DIMENSIONS = ("agent", "problem", "risk", "seed", "episode")
OUTLINE_VARIABLES = ("optimum_lower", "optimum_upper", "lipschitz", "rounding_error", "sense", "optimised")
"""The variables that do not belong to single runs."""
GAP, OPTIMUM, OPTIMUM_SOURCE = REFERENCE_NAMES = ("monte_carlo_gap", "optimum", "optimum_source")
"""The variable and the two coordinates that results have only where a problem with no table has a reference."""
