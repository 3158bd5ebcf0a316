"""Built-in problems. `rsjax.load` knows each by its name with hyphens, such as "zero-mean"."""

from collections.abc import Callable

from rsjax.envs.classic import (
    betting_game,
    gamblers_ruin,
    history_matters,
    inventory,
    liang_luo,
    machine_replacement,
    riverswim,
    zero_mean,
)
from rsjax.envs.generated import (
    hidden_arm,
    queue,
    random_linear,
    random_low_rank,
    random_mixture,
    random_models,
    random_tabular,
    random_values,
)
from rsjax.envs.gymnax_adapter import GymnaxEnvironment, from_gymnax
from rsjax.envs.markets import AmericanPut, MeanReversion, Trading, american_put, mean_reversion, trading
from rsjax.envs.maze import GuardedMaze, guarded_maze
from rsjax.mdp import ProblemLike

__all__ = [
    "AmericanPut", "GuardedMaze", "GymnaxEnvironment", "MeanReversion", "Trading", "american_put", "betting_game",
    "from_gymnax", "gamblers_ruin", "guarded_maze", "hidden_arm", "history_matters", "inventory", "liang_luo",
    "machine_replacement", "mean_reversion", "queue", "random_linear", "random_low_rank", "random_mixture",
    "random_models", "random_tabular", "random_values", "riverswim", "trading", "zero_mean",
]  # fmt: skip

PROBLEMS: dict[str, Callable[..., ProblemLike]] = {
    name.replace("_", "-"): globals()[name] for name in __all__ if name.islower() and name != "from_gymnax"
}
"""Every built-in problem by its name. Each takes keywords only, and one that takes `seed` generates instances."""
