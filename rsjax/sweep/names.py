"""The fixed names in a results file."""

RUN_DIMENSIONS = ("agent", "problem", "risk", "seed", "episode")
OUTLINE_VARIABLES = ("optimum_lower", "optimum_upper", "lipschitz", "rounding_error", "sense", "optimised")
"""The variables that do not belong to single runs."""
