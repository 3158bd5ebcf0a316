"""What a learner may know of a problem. There is one type of task for each kind of problem."""

import math
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from rsjax.core import Array, Node, is_traced, static
from rsjax.features.pairs import PairFeatures
from rsjax.mdp.lattice import Lattice
from rsjax.mdp.model import MDP
from rsjax.mdp.problem import Problem, known_range, observation_of, resolution_of, return_range_of, reward_range_of
from rsjax.mdp.unrounded import pays_true_rewards, reward_bounds

T = TypeVar("T")


class _TableOnly(Generic[T]):
    """An attribute that only some tasks with a table have. Reading it from another raises a helpful error."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, task: object, owner: type) -> T:
        raise AttributeError(f"this problem's task has no {self.name}; test task.tabular or task.true_rewards first.")


class Task(Node, kw_only=True):
    """All that a learner knows of a problem. It never holds the true transitions or rewards.

    This class serves an environment. An MDP gets a subclass, which adds the attributes of a table.

    Attributes:
        horizon: H.
        num_actions: A.
        return_range: Bounds on the return, in reward units. With a table they are the sums of each step's least and
            greatest reward, unless the problem states a narrower range.
        features: φ, [S, A, d], or None for one-hot features. With no table, an object for `Ridge`, or None.
        observation_shape: () in an MDP, whose observation is the state's index.
        models: The problem's model class, if it has one; likewise `values` and `policies`.
        resolution: For an environment with features, the spacing of the grid on which a learner keeps the reward so
            far. Otherwise None.
        reward_range: For such an environment, bounds on one reward. They may be infinite.
        discount: Step h's reward counts ``discount ** h`` times. It is 1 unless `true_rewards` is true.
        tabular: Whether the problem has a table. Only then does the task have the attributes from `num_states` on.
        true_rewards: Whether it has a table whose rewards are paid as they are, and not as points of the lattice.
        num_states: S.
        num_outcomes: O, a bound on the outcomes of one (step, state, action).
        num_distinct_outcomes: A bound on the (next state, reward) pairs of one step.
        stationary: Whether every step has the same outcomes, so that a learner may pool its counts.
        lattice: The return lattice. On true rewards it is only a coarse memory, for learners that want one.
        allowed: [T, S, A], the actions that exist.
        start: [S], the distribution of the first state.
        step_range: Bounds, [H] each, on the discounted reward of each step.
        return_levels: The indices of the ends of `return_range` among the lattice's returns.
        reward_bounds: On true rewards, bounds on each step's reward before the discount, or one pair for all the steps.
    """

    horizon: int = static()
    num_actions: int = static()
    return_range: tuple[float, float] = static()
    features: Any = None
    observation_shape: tuple[int, ...] = static(default=())
    models: Any = None
    values: Any = None
    policies: Any = None
    resolution: float | None = static(default=None)
    reward_range: tuple[float, float] = static(default=(-math.inf, math.inf))
    discount: float = static(default=1.0)

    tabular: ClassVar[bool] = False
    true_rewards: ClassVar[bool] = False
    num_states, num_outcomes, num_distinct_outcomes = _TableOnly[int](), _TableOnly[int](), _TableOnly[int]()
    stationary, lattice = _TableOnly[bool](), _TableOnly[Lattice]()
    allowed, start = _TableOnly[Array](), _TableOnly[Array]()
    step_range, return_levels = _TableOnly[tuple[np.ndarray, np.ndarray]](), _TableOnly[tuple[int, int]]()
    reward_bounds = _TableOnly[tuple[tuple[float, float], ...]]()

    @staticmethod
    def of(problem: Problem) -> "Task":
        """What a learner may know of `problem`."""
        kind = Task if problem.table is None else TrueRewardTask if pays_true_rewards(problem.table) else TableTask
        return kind._of(problem)

    @classmethod
    def _of(cls, problem: Problem) -> Self:
        env, bounds = problem.mdp, return_range_of(problem.mdp, problem.return_range)
        seen = observation_of(env)
        task = cls(horizon=env.horizon, num_actions=env.num_actions, return_range=bounds, observation_shape=seen.shape)
        if problem.features is None:
            return task
        features = PairFeatures.of(problem.features, env.num_actions, seen)
        return task.replace(features=features, reward_range=reward_range_of(env), resolution=resolution_of(env, bounds))

    @property
    def num_features(self) -> int:
        """d, which is SA for one-hot features."""
        return self.features.num_features

    @property
    def reward_width(self) -> float:
        """The range of one reward. With no table it holds the 0 that follows an end, and is at most the return's."""
        return min(max(high, 0) - min(low, 0) for low, high in (self.reward_range, self.return_range))

    @property
    def reward_span(self) -> int:
        """M, the number of values that one reward can have on the lattice or the grid."""
        assert self.resolution is not None, "only a task with features has a grid"
        return round(self.reward_width / self.resolution) + 1

    @property
    def to_go(self) -> tuple[np.ndarray, np.ndarray]:
        """Bounds, [H + 1] each, on the sum of the rewards from each step on, in reward units."""
        steps = np.arange(self.horizon, 0, -1)  # The episode may end at any step, which leaves nothing to go.
        least = np.maximum(steps * min(self.reward_range[0], 0), min(self.return_range[0], 0))
        most = np.minimum(steps * max(self.reward_range[1], 0), max(self.return_range[1], 0))
        return np.append(least, 0.0), np.append(most, 0.0)

    @property
    def range_to_go(self) -> np.ndarray:
        """The width of `to_go` at each step, as [H, 1, 1]. It is the usual scale of a bonus on [T, S, A]."""
        low, high = self.to_go
        return (high - low)[:-1, None, None]

    @property
    def worth(self) -> np.ndarray:
        """[H]: how much each step's reward counts, ``discount ** step``."""
        return self.discount ** np.arange(self.horizon, dtype=np.float64)

    def discounted(self, amounts: T) -> T | Array:
        """[T, S, A] `amounts`, such as bonuses, with those of each step discounted like its rewards."""
        return amounts if self.discount == 1 else amounts * self.worth[:, None, None]


class TableTask(Task, kw_only=True):
    """The task of an MDP whose lattice stands for its rewards."""

    num_states: int = static()
    num_outcomes: int = static()
    num_distinct_outcomes: int = static()
    stationary: bool = static()
    lattice: Lattice = static()
    allowed: Array
    start: Array

    tabular = True

    @classmethod
    def _of(cls, problem: Problem) -> Self:
        mdp, lattice = problem.mdp, problem.mdp.lattice
        bounds = lattice.lowest, lattice.highest
        if problem.return_range is not None:  # The lattice's first and last return that it leaves possible.
            low, high = np.subtract(known_range(problem.rounded()), bounds[0]) / lattice.step
            low, high = np.clip((low, high), 0, lattice.size - 1)
            low, high = math.ceil(low - 1e-3), math.floor(high + 1e-3)
            bounds = lattice.step * (lattice.base[-1] + low), lattice.step * (lattice.base[-1] + high)
        distinct = _distinct_outcomes(mdp, mdp.shift, mdp.num_states * lattice.span)
        return cls._of_table(
            problem, return_range=bounds, num_distinct_outcomes=distinct, stationary=len(mdp.shift) == 1
        )

    @classmethod
    def _of_table(cls, problem: Problem, **fields: Any) -> Self:
        for name in ("horizon", "num_actions", "num_states", "num_outcomes", "lattice", "allowed", "start"):
            fields[name] = getattr(problem.mdp, name)
        classes = {"models": problem.models, "values": problem.values, "policies": problem.policies}
        return cls(features=problem.features, **classes, **fields)

    @property
    def num_features(self) -> int:
        return self.num_states * self.num_actions if self.features is None else self.features.shape[-1]

    @property
    def step_range(self) -> tuple[np.ndarray, np.ndarray]:  # type: ignore[override]
        low, high = self.lattice.step * np.array([self.lattice.low, self.lattice.high], np.float64)
        return low, high

    @property
    def reward_width(self) -> float:
        return self.lattice.step * (self.lattice.span - 1)

    @property
    def reward_span(self) -> int:
        return self.lattice.span

    @property
    def return_levels(self) -> tuple[int, int]:  # type: ignore[override]
        low, high = (round((bound - self.lattice.lowest) / self.lattice.step) for bound in self.return_range)
        return low, high

    @property
    def to_go(self) -> tuple[np.ndarray, np.ndarray]:
        lattice, (low, high) = self.lattice, self.return_levels
        levels = np.array(lattice.levels)
        least = lattice.base[-1] - np.array(lattice.base, np.float64)
        # The return is within its bounds, whichever level the reward so far has.
        above = np.maximum(low - (levels - 1), 0), np.minimum(lattice.size - levels, high)
        return lattice.step * (least + above[0]), lattice.step * (least + above[1])


class TrueRewardTask(TableTask, kw_only=True):
    """The task of an MDP that pays its true rewards."""

    reward_bounds: tuple[tuple[float, float], ...] = static()

    true_rewards = True

    @classmethod
    def _of(cls, problem: Problem) -> Self:
        mdp, each = problem.mdp, reward_bounds(problem.mdp)
        widest = np.sum(mdp.discount ** np.arange(mdp.horizon, dtype=np.float64) * each.T, 1)
        low, high = widest if problem.return_range is None else np.clip(known_range(problem), *widest)
        return cls._of_table(
            problem,
            return_range=(float(low), float(high)),
            num_distinct_outcomes=_distinct_outcomes(mdp, mdp.reward, mdp.probability[0].size),
            stationary=len(each) == 1,
            reward_bounds=tuple(map(tuple, each.tolist())),
            discount=mdp.discount,
        )

    @property
    def step_range(self) -> tuple[np.ndarray, np.ndarray]:  # type: ignore[override]
        low, high = self.worth * np.transpose(self.reward_bounds)
        return low, high

    @property
    def reward_width(self) -> float:
        return float(np.ptp(self.step_range, axis=0).max())

    @property
    def to_go(self) -> tuple[np.ndarray, np.ndarray]:
        least, most = np.pad(np.cumsum(self.step_range, 1), [(0, 0), (1, 0)])  # Of the reward so far.
        lowest, highest = self.return_range
        return np.maximum(least[-1] - least, lowest - most), np.minimum(most[-1] - most, highest - least)


def _distinct_outcomes(mdp: MDP, rewards: Array, most: int) -> int:
    """A bound on the (next state, reward) pairs of one step. Similar problems get the same power of 2."""
    if is_traced(mdp.next_state, mdp.reward, mdp.shift):
        return most
    seen = len(np.unique(np.asarray(mdp.next_state) + 1j * np.asarray(rewards)))
    return min(most, 1 << (seen - 1).bit_length())
