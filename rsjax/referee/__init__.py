"""The referee, which holds a sweep's true problem: it finds the optimum, plays policies and scores them."""

from rsjax.mdp import MDP, Environment
from rsjax.mdp.unrounded import pays_true_rewards
from rsjax.referee.base import Optimum, Referee, Score
from rsjax.referee.on_lattice import LatticeReferee
from rsjax.referee.true_rewards import TrueRewardReferee


def referee_for(world: MDP | Environment) -> Referee:
    """The referee of a problem as `for_learners` gives it. With no table, nothing is scored exactly."""
    if not isinstance(world, MDP):
        return Referee(world)
    return TrueRewardReferee.of(world) if pays_true_rewards(world) else LatticeReferee.of(world)
