"""The referee, which holds a run's true problem: it finds the optimum, plays the agent's decisions and scores them.

To add a kind of problem, write a subclass of `Referee` and list it in `REFEREES`.
"""

from rsjax.mdp.problem import World
from rsjax.referee.base import EpisodeScore, Optimum, Referee, RunParameters
from rsjax.referee.exact import LatticeReferee
from rsjax.referee.monte_carlo import MonteCarloReferee
from rsjax.referee.true_rewards import TrueRewardReferee

__all__ = ["EpisodeScore", "Optimum", "Referee", "RunParameters", "referee_for"]

REFEREES: tuple[type[Referee], ...] = (MonteCarloReferee, TrueRewardReferee, LatticeReferee)


def referee_for(world: World) -> Referee:
    """The first referee that accepts a problem, as `for_learners` gives it."""
    return next(kind for kind in REFEREES if kind.accepts(world)).of(world)
