"""The protocol that every learner follows, and what it may see."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np

from rsjax.core.checks import is_traced
from rsjax.core.errors import InputError
from rsjax.core.node import Leaf, Node, static
from rsjax.mdp import MDP, Lattice, Policy, Problem, Trajectory
from rsjax.risk import RiskMeasure


class Task(Node):
    """All that a learner knows of a problem. It never holds the true transitions or rewards.

    Attributes:
        horizon: H.
        num_actions: A.
        return_range: The least and greatest return.
        num_states: S. This and the fields up to `features` are None for a problem with no table.
        num_outcomes: O, a bound on the outcomes of one (step, state, action).
        num_distinct_outcomes: A bound on the (next state, reward) pairs of one step.
        stationary: Whether every step has the same outcomes, so that a learner may pool its counts.
        lattice: The return lattice.
        allowed: [T, S, A], the actions that exist.
        start: [S], the law of the first state.
        features: φ, [S, A, d], or None for one-hot features.
        observation_shape: () in an MDP, whose observation is the state's index.
        models: The problem's model class, if it has one; likewise `values` and `policies`.
    """

    horizon: int = static()
    num_actions: int = static()
    return_range: tuple[float, float] = static()
    num_states: int = static(default=None)
    num_outcomes: int = static(default=None)
    num_distinct_outcomes: int = static(default=None)
    stationary: bool = static(default=None)
    lattice: Lattice = static(default=None)
    allowed: Leaf = None
    start: Leaf = None
    features: Leaf = None
    observation_shape: tuple[int, ...] = static(default=())
    models: Any = None
    values: Any = None
    policies: Any = None

    @property
    def tabular(self) -> bool:
        """Whether the problem has a table."""
        return self.lattice is not None

    @property
    def num_features(self) -> int:
        """d, which is SA for one-hot features."""
        return self.num_states * self.num_actions if self.features is None else self.features.shape[-1]

    @classmethod
    def of(cls, problem: Problem) -> Self:
        """What a learner may know of `problem`."""
        world = problem.mdp
        classes = {"models": problem.models, "values": problem.values, "policies": problem.policies}
        if not isinstance(world, MDP):
            bounds: Any = getattr(world, "return_range", None)
            if np.shape(bounds) != (2,) or not bounds[0] < bounds[1]:
                raise InputError(f"{type(world).__name__}.return_range is {bounds}; give (lowest, highest) returns.")
            shape = jax.eval_shape(world.reset, jax.random.key(0))[0].shape
            return cls(world.horizon, world.num_actions, tuple(world.return_range), observation_shape=shape, **classes)
        lattice = world.lattice
        distinct = world.num_states * lattice.span
        if not is_traced(world.next_state, world.shift):
            seen = len(np.unique(np.asarray(world.next_state, np.int64) * lattice.span + np.asarray(world.shift)))
            distinct = min(distinct, 1 << (seen - 1).bit_length())
        return cls(
            horizon=world.horizon,
            num_actions=world.num_actions,
            return_range=(lattice.lowest, lattice.highest),
            num_states=world.num_states,
            num_outcomes=world.num_outcomes,
            num_distinct_outcomes=distinct,
            stationary=len(world.shift) == 1,
            lattice=lattice,
            allowed=world.allowed,
            start=world.start,
            features=problem.features,
            **classes,
        )


class Context(Node):
    """What an agent is given at every call.

    Attributes:
        task: What it knows of the problem.
        risk: The measure that it optimises: the answer of `Agent.objective`.
        prepared: The answer of `Agent.prepare`.
        episode: The number of finished episodes. It is the same for every run of a batch, so a `jax.lax.cond` on it
            runs one branch only.
    """

    task: Task
    risk: RiskMeasure
    prepared: Any = None
    episode: Leaf = 0


class Decision(Node):
    """An agent's plan for one episode.

    Attributes:
        policy: The policy that is scored.
        executed: The policies to play, stacked on a leading axis. By default `policy` is played once.
        choice: For an agent with a `menu`, the index there of `policy`.
        note: Whatever `update` and `audit` need to know.
    """

    policy: Policy
    executed: Policy | None = None
    choice: Leaf = None
    note: Any = None


class Truth(Node):
    """What an audit may see. Values are in reward units, under the measure that the run is scored by.

    Attributes:
        mdp: The true model.
        risk: The measure that the run is scored by.
        optimum: The reference for regret.
        menu_probs: [P, N], the true return law of each policy of the agent's `menu`, or None.
        menu_values: [P], their true values, or None.
        prepared: The answer of `Agent.prepare_audit`.
        probs: [N], the true return law of this episode's policy. None in `prepare_audit`.
        value: Its true value. None in `prepare_audit`.
    """

    mdp: MDP
    risk: RiskMeasure
    optimum: Leaf
    menu_probs: Leaf = None
    menu_values: Leaf = None
    prepared: Any = None
    probs: Leaf = None
    value: Leaf = None


class Audit(Node):
    """One episode's diagnostics: scalars by name, grouped by how the results accumulate them.

    Attributes:
        latest: Recorded as they are.
        summed: Recorded as their sum over the episodes so far.
        least: Recorded as their minimum over the episodes so far.
    """

    latest: Mapping[str, Leaf] | None = None
    summed: Mapping[str, Leaf] | None = None
    least: Mapping[str, Leaf] | None = None


class Agent(Node):
    """A learner: a frozen pytree of settings, with pure methods written for one run.

    A subclass gives `init`, `plan` and `update`. Its numeric fields are leaves, which a sweep batches; sizes are
    declared with `rsjax.static`. The other methods are optional. `objective`, `resolve`, `prepare`, `menu` and
    `prepare_audit` run once, before the first episode: on the host in `rsjax.run`, and under the caller's
    transformations in `rsjax.simulate`.
    """

    needs_table: ClassVar[bool] = True
    """Whether the agent is limited to MDPs."""
    block_size: ClassVar[int | None] = None
    """How many of its runs a CPU batches together. By default, as many as fit in the processor's cache."""

    def objective(self, risk: RiskMeasure) -> RiskMeasure:
        """The measure that the agent optimises when it is scored by `risk`. Results record any difference."""
        return risk

    def resolve(self, task: Task, risk: RiskMeasure, episodes: int) -> Self:
        """The agent with names such as "theory", and defaults that depend on the problem, turned into numbers.

        This is the only place that sees the number of episodes. A sweep can be extended if the answer stays the same.
        """
        return self

    def prepare(self, task: Task, risk: RiskMeasure) -> Any:
        """The work that no seed changes: a pytree of arrays, which comes back as ``context.prepared``."""
        return None

    def menu(self, context: Context) -> Policy | None:
        """Every policy that `plan` can choose, stacked, if there are finitely many. Each is then scored only once."""
        return None

    def init(self, context: Context, key: jax.Array) -> Any:
        """The carried state: a pytree of arrays whose shapes and types never change."""
        raise NotImplementedError

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        """The decision for the next episode."""
        raise NotImplementedError

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        """The state after an episode. With ``decision.executed``, the trajectory has the same leading axis."""
        raise NotImplementedError

    def final_policy(self, context: Context, state: Any, key: jax.Array) -> Policy:
        """The policy to take away: by default the next one planned. Monte Carlo scores are of this policy."""
        return self.plan(context, state, key).policy

    def prepare_audit(self, context: Context, truth: Truth) -> Any:
        """The part of `audit` that no seed changes. It comes back as ``truth.prepared``."""
        return None

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        """Diagnostics of the state that made `decision`. They see the truth and cannot change the state."""
        return Audit()
