"""Playing a policy in a real environment, one step at a time."""

import math
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import InputError
from rsjax.core.checks import seeded_generator
from rsjax.core.numerics import at_step_on_host, to_host
from rsjax.io.policy.file import PolicyContext, context_of, read_policy
from rsjax.io.policy.rules import id_finder
from rsjax.mdp import (
    MDP,
    BudgetPolicy,
    EndlessPolicy,
    GridPolicy,
    Labels,
    Policy,
    ProblemLike,
    TablePolicy,
    as_problem,
    column_of,
    step_tables,
)
from rsjax.mdp.policies.validity import check_answer, check_form, flaw_error, flaws_of

_TABULAR = TablePolicy | BudgetPolicy | EndlessPolicy | GridPolicy


class Actor:
    """Steps a policy through episodes, keeping the step and the reward so far as the planner counted them.

    Call `reset`, then `act` and `observe` in turn until the episode ends or the actor is `done`. States, actions and
    rewards (or costs) are in the problem's own ids and units.

    Args:
        policy: A policy, or the path of one.
        problem: The problem that it is for. A file that was saved with its problem needs none.
        seed: For a policy that randomises.

    >>> from rsjax import envs, solve
    >>> mdp = envs.history_matters()
    >>> actor = Actor(solve(mdp, "cvar:0.1").policy, mdp)
    >>> actor.act("start"), actor.observe(-5000), actor.act("choice")
    ('hold', None, 'gamble')
    """

    def __init__(
        self, policy: Policy | str | os.PathLike[str], problem: ProblemLike | None = None, *, seed: int | None = None
    ) -> None:
        if isinstance(policy, str | os.PathLike):
            policy, context = read_policy(policy, problem)
        else:
            context = None if problem is None else context_of(problem, policy)
        world = None if problem is None else as_problem(problem).mdp
        if world is not None and isinstance(policy, TablePolicy):
            check_form(world, policy)
        self._num_actions = None if world is None else world.num_actions
        self._allowed = world.allowed if isinstance(world, MDP) else None
        self._context = context or _bare_context(policy)
        self._policy = to_host(policy) if isinstance(policy, _TABULAR) else policy
        self._resolution, self._labels = self._context.resolution, self._context.labels
        self._find = None if self._labels is None else id_finder("state", self._labels.states)
        self._generator = np.random.default_rng() if seed is None else seeded_generator(seed)
        if isinstance(policy, TablePolicy):
            self._rules = step_tables(policy)
            self._offset = np.asarray(policy.offset, np.int64)
            if policy.lattice is not None:
                self._resolution, self._offset = policy.lattice.step, self._offset - policy.lattice.base[:-1]
        self.reset()

    def __repr__(self) -> str:
        return f"Actor(step {self.step} of {self._context.horizon}, {self.so_far:g} so far)"

    @property
    def step(self) -> int:
        """The number of steps that have been observed in this episode."""
        return self._step

    @property
    def so_far(self) -> float:
        """The sum of the observed rewards (or costs), each discounted, and rounded if the policy has a resolution."""
        return self._sign * self._units * (self._resolution or 1.0)

    @property
    def done(self) -> bool:
        """Whether the horizon has been reached. With no horizon it never is."""
        return self._step >= self._context.horizon

    @property
    def _sign(self) -> int:
        return -1 if self._labels is not None and self._labels.sense == "cost" else 1

    def reset(self) -> None:
        """Begin an episode."""
        self._step, self._waiting = 0, False
        self._units: float = 0

    def act(self, observation: Any) -> Any:
        """The action to take on this observation: in a tabular problem, a state's id."""
        if self._waiting:
            raise InputError("act was called twice in a row; pass each step's reward to observe, or call reset.")
        if self.done:
            raise InputError(f"the policy's {self._step} steps are over; stop when actor.done, and then call reset.")
        seen = np.asarray(observation) if self._find is None else self._find(observation)
        if isinstance(self._policy, TablePolicy):
            row = self._rules[self._step][seen]
            choice = row[column_of(np.int64(self._units), int(self._offset[self._step]), len(row))]
        elif isinstance(self._policy, BudgetPolicy | GridPolicy):
            choice = np.asarray(self._policy._choose(self._step, int(seen), self._units))
        elif isinstance(self._policy, EndlessPolicy):
            choice = np.asarray(self._policy.rules[min(self._step, len(self._policy.rules) - 1), seen])
        else:
            choice = np.asarray(self._policy.action_probs(self._step, jnp.asarray(seen), self._sign * self.so_far))
        actions = None if self._labels is None else self._labels.actions
        count = self._num_actions or (choice.size if actions is None else len(actions))
        if not isinstance(self._policy, _TABULAR):
            check_answer(self._policy, choice, count)
        allowed = np.ones(count, bool)
        if self._allowed is not None:
            allowed = at_step_on_host(self._allowed, self._step)[seen]
        plainly_sound = not choice.ndim and 0 <= int(choice) < count and allowed[int(choice)]
        if not plainly_sound and (flaw := int(flaws_of(choice, allowed, np))):
            raise flaw_error(flaw, self._step, observation, choice, actions)
        if choice.ndim:
            weights = choice.astype(np.float64).clip(0) * allowed
            choice = self._generator.choice(len(weights), p=weights / weights.sum())
        self._waiting = True
        return int(choice) if self._labels is None else self._labels.actions[choice]

    def observe(self, reward: float) -> None:
        """Record what the last action paid (or cost), not discounted."""
        if not self._waiting:
            raise InputError("observe was called without an action; call act first.")
        if not isinstance(reward, int | float | np.number | np.ndarray | jax.Array) or not math.isfinite(reward):
            raise InputError(f"reward is {reward!r}; it must be a finite number.")
        discounted = self._context.discount**self._step * (self._sign * float(reward))
        self._units += discounted if self._resolution is None else round(discounted / self._resolution)
        self._step, self._waiting = self._step + 1, False


def _bare_context(policy: Any) -> PolicyContext:
    """The context of a policy with no problem: ids are indices, and rewards are not discounted."""
    if not isinstance(policy, Policy):
        raise InputError(f"the policy is a {type(policy).__name__}; give a Policy, such as solution.policy, or a path.")
    lattice = policy.lattice if isinstance(policy, TablePolicy) and not policy.is_markov else None
    # Steps with different ranges may be the work of a discount, and a wrong one would go unnoticed.
    varying = lattice is not None and (not lattice.exact or len(set(zip(lattice.low, lattice.high, strict=True))) > 1)
    if varying or (horizon := getattr(policy, "horizon", None)) is None:
        raise InputError("this policy needs its problem's horizon and discount; pass the problem, or save it with one.")
    if not isinstance(policy, _TABULAR):
        return PolicyContext(horizon)
    labels = Labels(tuple(range(policy.num_states)), tuple(range(policy.num_actions)))
    return PolicyContext(horizon, getattr(policy, "discount", 1.0), labels=labels)
