"""What a learner may know of a problem."""

import math
from typing import Any, Self

import jax
import numpy as np

from rsjax.core import Array, Node, is_traced, static
from rsjax.core.node import NO_TABLE
from rsjax.features.pairs import PairFeatures
from rsjax.mdp.environment import resolution_of, return_range_of, reward_range_of
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.model import MDP
from rsjax.mdp.problem import Problem, stated_range
from rsjax.mdp.reach import reachable_returns
from rsjax.mdp.unrounded import pays_true_rewards, reward_bounds


class Task(Node):
    """All that a learner knows of a problem. It never holds the true transitions or rewards.

    Attributes:
        horizon: H.
        num_actions: A.
        return_range: Bounds on the return, in reward units. With a table they are the sums of each step's least and
            greatest reward, unless the problem states a narrower range.
        num_states: S. This and the fields up to `start` are None for a problem with no table.
        num_outcomes: O, a bound on the outcomes of one (step, state, action).
        num_distinct_outcomes: A bound on the (next state, reward) pairs of one step.
        stationary: Whether every step has the same outcomes, so that a learner may pool its counts.
        lattice: The return lattice. With `reward_bounds` it is only a coarse memory, for learners that want one.
        allowed: [T, S, A], the actions that exist.
        start: [S], the law of the first state.
        features: φ, [S, A, d], or None for one-hot features. With no table, an object for `Ridge`, or None.
        observation_shape: () in an MDP, whose observation is the state's index.
        models: The problem's model class, if it has one; likewise `values` and `policies`.
        reward_range: Bounds on one reward of an environment with features. They may be infinite.
        resolution: The spacing of the grid on which a learner with such features keeps the reward so far.
        reward_bounds: Bounds on each step's reward before the discount, or one pair for all the steps, where a table's
            true rewards are paid. None where the lattice stands for the rewards.
        discount: Step h's reward counts ``discount ** h`` times. It is 1 without `reward_bounds`.
    """

    horizon: int = static()
    num_actions: int = static()
    return_range: tuple[float, float] = static()
    num_states: int = static(default=None)
    num_outcomes: int = static(default=None)
    num_distinct_outcomes: int = static(default=None)
    stationary: bool = static(default=None)
    lattice: Lattice = static(default=None)
    allowed: Array = NO_TABLE
    start: Array = NO_TABLE
    features: Any = None
    observation_shape: tuple[int, ...] = static(default=())
    models: Any = None
    values: Any = None
    policies: Any = None
    reward_range: tuple[float, float] = static(default=None)
    resolution: float = static(default=None)
    reward_bounds: tuple[tuple[float, float], ...] | None = static(default=None)
    discount: float = static(default=1.0)

    @property
    def tabular(self) -> bool:
        """Whether the problem has a table."""
        return self.lattice is not None

    @property
    def true_rewards(self) -> bool:
        """Whether the problem has a table whose rewards are paid as they are, and not as points of the lattice."""
        return self.reward_bounds is not None

    @property
    def worth(self) -> np.ndarray:
        """[H]: how much each step's reward counts, ``discount ** step``."""
        return self.discount ** np.arange(self.horizon, dtype=np.float64)

    def discounted(self, amounts: Any) -> Any:
        """[T, S, A] `amounts`, such as bonuses, with those of each step discounted like its rewards."""
        return amounts if self.discount == 1 else amounts * self.worth[:, None, None]

    @property
    def step_range(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds, [H] each, on the discounted reward of each step of a problem with a table."""
        if self.reward_bounds is None:
            low, high = self.lattice.step * np.array([self.lattice.low, self.lattice.high], np.float64)
        else:
            low, high = self.worth * np.transpose(self.reward_bounds)
        return low, high

    @property
    def num_features(self) -> int:
        """d, which is SA for one-hot features."""
        if isinstance(self.features, PairFeatures):
            return self.features.num_features
        return self.num_states * self.num_actions if self.features is None else self.features.shape[-1]

    @property
    def reward_width(self) -> float:
        """The range of one reward. With no table it holds the 0 that follows an end, and is at most the return's."""
        if self.true_rewards:
            return float(np.ptp(self.step_range, axis=0).max())
        if self.tabular:
            return self.lattice.step * (self.lattice.span - 1)
        return min(max(high, 0) - min(low, 0) for low, high in (self.reward_range, self.return_range))

    @property
    def reward_span(self) -> int:
        """M, the number of values that one reward can have on the lattice or the grid."""
        return self.lattice.span if self.tabular else round(self.reward_width / self.resolution) + 1

    @property
    def return_levels(self) -> tuple[int, int]:
        """The indices of the ends of `return_range` among the lattice's returns."""
        low, high = (round((bound - self.lattice.lowest) / self.lattice.step) for bound in self.return_range)
        return low, high

    @property
    def to_go(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds, [H + 1] each, on the sum of the rewards from each step on, in reward units."""
        if not self.tabular:  # The episode may end at any step, which leaves nothing to go.
            steps = np.arange(self.horizon, 0, -1)
            least = np.maximum(steps * min(self.reward_range[0], 0), min(self.return_range[0], 0))
            most = np.minimum(steps * max(self.reward_range[1], 0), max(self.return_range[1], 0))
            return np.append(least, 0.0), np.append(most, 0.0)
        if self.true_rewards:
            least, most = np.pad(np.cumsum(self.step_range, 1), [(0, 0), (1, 0)])  # Of the reward so far.
            lowest, highest = self.return_range
            return np.maximum(least[-1] - least, lowest - most), np.minimum(most[-1] - most, highest - least)
        lattice, (low, high) = self.lattice, self.return_levels
        levels = np.array(lattice.levels)
        least = lattice.base[-1] - np.array(lattice.base, np.float64)
        # The return is within its bounds, whichever level the reward so far has.
        above = np.maximum(low - (levels - 1), 0), np.minimum(lattice.size - levels, high)
        return lattice.step * (least + above[0]), lattice.step * (least + above[1])

    @property
    def range_to_go(self) -> np.ndarray:
        """The width of `to_go` at each step, as [H, 1, 1]. It is the usual scale of a bonus on [T, S, A]."""
        low, high = self.to_go
        return (high - low)[:-1, None, None]

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """What a learner may know of `problem`."""
        world = problem.mdp
        classes = {"models": problem.models, "values": problem.values, "policies": problem.policies}
        if not isinstance(world, MDP):
            bounds, seen = (
                return_range_of(world, problem.return_range),
                jax.eval_shape(world.reset, jax.random.key(0))[0],
            )
            task = cls(world.horizon, world.num_actions, bounds, observation_shape=seen.shape, **classes)
            if problem.features is None:
                return task
            features = PairFeatures.of(problem.features, world.num_actions, seen)
            return task.replace(
                features=features, reward_range=reward_range_of(world), resolution=resolution_of(world, bounds)
            )
        lattice, true_rewards = world.lattice, pays_true_rewards(world)
        task = cls(
            horizon=world.horizon,
            num_actions=world.num_actions,
            return_range=(lattice.lowest, lattice.highest) if true_rewards else _known_range(problem),
            num_states=world.num_states,
            num_outcomes=world.num_outcomes,
            num_distinct_outcomes=_distinct_outcomes(world),
            stationary=len(world.shift) == 1,
            lattice=lattice,
            allowed=world.allowed,
            start=world.start,
            features=problem.features,
            **classes,
        )
        if not true_rewards:
            return task
        each = tuple(map(tuple, reward_bounds(world).tolist()))
        task = task.replace(reward_bounds=each, discount=world.discount, stationary=len(each) == 1)
        widest = np.sum(task.step_range, 1)
        low, high = widest if problem.return_range is None else np.clip(_stated_or_reachable(problem), *widest)
        return task.replace(return_range=(float(low), float(high)))


def _distinct_outcomes(mdp: MDP) -> int:
    """A bound on the (next state, reward) pairs of one step. Similar problems get the same power of 2."""
    true_rewards = pays_true_rewards(mdp)
    most = mdp.probability[0].size if true_rewards else mdp.num_states * mdp.lattice.span
    if is_traced(mdp.next_state, mdp.reward, mdp.shift):
        return most
    seen = len(np.unique(mdp.next_state + 1j * np.asarray(mdp.reward if true_rewards else mdp.shift)))
    return min(most, 1 << (seen - 1).bit_length())


def _stated_or_reachable(problem: Problem) -> tuple[float, float]:
    return reachable_returns(problem.mdp) if problem.return_range == "reachable" else stated_range(problem)


def _known_range(problem: Problem) -> tuple[float, float]:
    """The first and the last of the lattice's returns that the problem's `return_range` leaves possible."""
    lattice = problem.mdp.lattice
    if problem.return_range is None:
        return lattice.lowest, lattice.highest
    bounds = _stated_or_reachable(problem.rounded())
    low, high = np.clip((np.array(bounds) - lattice.lowest) / lattice.step, 0, lattice.size - 1)
    levels = math.ceil(low - 1e-3), math.floor(high + 1e-3)
    return lattice.step * (lattice.base[-1] + levels[0]), lattice.step * (lattice.base[-1] + levels[1])
