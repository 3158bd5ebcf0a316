"""What a referee does, and what it hands back."""

from typing import Any, NamedTuple, Self

import jax
import numpy as np

from rsjax.core import Array, Node, Scalar
from rsjax.core.numerics import map_in_batches
from rsjax.mdp import Policy, TablePolicy, Trajectory
from rsjax.risk import RiskMeasure

NOISE_PER_STEP = 4e-6  # About 32 roundings in float32, relative to the size of the values.


class Optimum(Node):
    """The value from which regret is measured, in reward units.

    The optimum lies from `below` under it to `above` over it. `above` is infinite if the planner gives no upper bound.
    """

    value: Scalar = np.nan
    below: Scalar = 0.0
    above: Scalar = np.nan
    target: Scalar = np.nan  # `value` less a constant of the referee's, subtracted before the precision is lowered.
    least_regret: Scalar = 0.0  # An episode's regret below this is a fault.
    spread: Scalar = 0.0  # That of the best policy's return, of which an episode's error may be a share.
    common_error: Scalar = np.nan  # What each episode adds to `regret_error`, beside the `error` of its score.


class Score(NamedTuple):
    """One policy's regret. It is NaN if the policy takes an action that does not exist."""

    probs: Array | None  # [N], the law of the sum of its shifts, if that was wanted.
    regret: Array
    error: Array | None = None  # The most by which the regret is off. None where no score has an error of its own.
    stride: Array | None = None  # Which of the referee's counters the policy reads.
    marks: Array | None = None  # The marks that were added to that counter for this policy.
    coarse: Array | None = None  # Whether the finest counter left the error larger than was wanted.
    next_stride: Array | None = None  # The one that is likely to suit a similar policy.


class Referee(Node):
    """The holder of the true problem. This base class serves an environment, which has no exact optimum or score."""

    world: Any

    def for_measure(self, risk: RiskMeasure, original: Any, memory: int) -> tuple[Self, Optimum]:
        """The referee that is ready to score by `risk`, and the optimum. `original` is the user's own world."""
        return self, Optimum()

    def for_audits(self) -> Self:
        """The referee whose scores have `probs`."""
        return self

    def score(self, risk: RiskMeasure, optimum: Optimum, policy: Policy, last: Score | None = None) -> Score:
        """The regret of `policy`. The score of the run's `last` policy can save work."""
        raise NotImplementedError

    def play(self, policy: Policy, score: Score, key: jax.Array, *, anew: bool = False) -> Trajectory:
        """One episode of a policy that has this score. `anew` says that it is scored in every episode."""
        raise NotImplementedError

    def flaw(self, policy: Policy) -> jax.Array:
        """The number of the first flaw that a user's policy can meet, or 0."""
        raise NotImplementedError

    def handed_over(self, policy: Policy) -> Policy:
        """`policy` in a form that acts outside the sweep as it did within it."""
        return policy

    def stored(self, policy: Policy, table: TablePolicy) -> Policy:
        """A policy of a class that no file can hold, in a form that one can. `table` is from `check_policy`."""
        return table

    @property
    def own_arrays(self) -> Any:
        """What `for_measure` has added. Runs share a block only if they share this."""
        return None

    @property
    def score_entries(self) -> int:
        """About how many numbers one score works on."""
        return self.world.num_states * self.world.num_actions * self.world.lattice.size

    def score_stack(self, risk: RiskMeasure, optimum: Optimum, policies: Policy) -> Score:
        """`score` for a stack of policies."""
        return _score_stack(self, risk, optimum, policies)


@jax.jit
def _score_stack(referee: Referee, risk: RiskMeasure, optimum: Optimum, policies: Policy) -> Score:
    return map_in_batches(lambda policy: referee.score(risk, optimum, policy), (policies,), referee.score_entries)
