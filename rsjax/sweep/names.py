"""The name of the results file, and the fixed names in it."""

RESULTS = "results.nc"
RUN_DIMENSIONS = ("agent", "problem", "risk", "seed", "episode")
OUTLINE_VARIABLES = ("optimum_lower", "optimum_upper", "lipschitz", "rounding_error", "sense", "optimised")
"""The variables that do not belong to single runs."""
