"""The name of the results file, and the fixed names in it."""

RESULTS = "results.nc"
RUN_DIMENSIONS = ("agent", "problem", "risk", "seed", "episode")
REGRET_ERROR, ROUNDING_STEP = "regret_error", "rounding_step"
"""The bound on the error of the cumulative regret, and the step to which a problem's rewards were rounded."""

CHOSEN, TUNING, TUNING_FOLDER = "chosen", "tuning_", "tuning"
"""In tuned results: the settings that were chosen, the prefix of the tuning runs' names, and their folder."""
VARIANT = "variant"
"""The coordinate that holds a problem's swept parameters as text. Instances of one problem share it."""
OUTLINE_VARIABLES = ("optimum_lower", "optimum_upper", "lipschitz", "rounding_error", "sense", "optimised", CHOSEN)
"""The variables that do not belong to single runs."""
GAP, OPTIMUM, OPTIMUM_SOURCE = REFERENCE_NAMES = ("monte_carlo_gap", "optimum", "optimum_source")
"""The variable and the two coordinates that results have only where a problem with no table has a reference."""
AGENT_ORDER, AGENT_CODE = "agent_order", "agent_code"
"""Attributes of stored results: the order in which the agents joined the folder, and hashes of users' agents."""
UNKNOWN, NOTHING = "unknown", "nothing"
"""What `optimised` holds for an agent that does not state its objective, and for one that has none."""


def reserved_by_tuning(name: str) -> bool:
    """Whether tuned results need this name. Other results leave it to the agents' diagnostics."""
    return name == CHOSEN or name.startswith(TUNING)
