"""Built-in problems. `rsjax.load` knows each by its name with hyphens, such as "zero-mean"."""

from rsjax.envs.classic import (
    betting_game,
    gamblers_ruin,
    history_matters,
    inventory,
    liang_luo,
    machine_replacement,
    random_tabular,
    riverswim,
)
from rsjax.envs.gymnax_adapter import GymnaxEnvironment, from_gymnax
from rsjax.envs.infinite import queue, random_mixture
from rsjax.envs.linear import random_linear, zero_mean
from rsjax.envs.maze import GuardedMaze, guarded_maze
from rsjax.envs.put import AmericanPut, american_put
from rsjax.envs.reversion import MeanReversion, mean_reversion
from rsjax.envs.trading import Trading, trading
from rsjax.envs.with_classes import hidden_arm, random_low_rank, random_models, random_values

__all__ = [
    "AmericanPut", "GuardedMaze", "GymnaxEnvironment", "MeanReversion", "Trading", "american_put", "betting_game",
    "from_gymnax", "gamblers_ruin", "guarded_maze", "hidden_arm", "history_matters", "inventory", "liang_luo",
    "machine_replacement", "mean_reversion", "queue", "random_linear", "random_low_rank", "random_mixture",
    "random_models", "random_tabular", "random_values", "riverswim", "trading", "zero_mean",
]  # fmt: skip
