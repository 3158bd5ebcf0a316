"""Whether the paper's theorems cover an agent on a problem, and the settings that they read."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from rsjax.agents import Agent, ModelLSR, ModelMLE, Replan, RSDisRLLowRank, RSDisRLM, RSDisRLV, ValueLSR, ValueMLE
from rsjax.agents.confidence.sets import Ellipsoid, InfiniteSet, LikelihoodRegion
from rsjax.bellman.planning import single_risk
from rsjax.core import InputError, check_count, is_traced
from rsjax.core.checks import short_list
from rsjax.hypotheses import LinearMixture, ModelClass, completeness_error
from rsjax.hypotheses.base import SAME
from rsjax.mdp import Problem, ProblemLike, Task, as_mdp, as_problem
from rsjax.mdp.model import require_horizon
from rsjax.mdp.unrounded import problem_on_its_lattice
from rsjax.risk import RiskMeasure, parse

_THEOREMS = {
    ModelLSR: "6.5",
    Ellipsoid: "6.5",
    ModelMLE: "6.6",
    LikelihoodRegion: "6.6",
    ValueLSR: "7.5",
    ValueMLE: "7.6",
}
_MOST_EPISODES, _MOST_COUNTS = 10**12, 10**6


class NotCoveredError(InputError):
    """The arguments are well formed, but an assumption of the theorem fails. `reason` is short enough for a figure."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(f"no theorem applies: {reason}. {advice}".strip())
        self.reason = reason


@dataclasses.dataclass(frozen=True)
class Premises:
    """A run that meets the assumptions of one of Theorems 6.5, 6.6, 7.5 and 7.6."""

    theorem: str
    problem: Problem  # With its rewards on the lattice, as a run plays it.
    task: Task
    agent: RSDisRLM | RSDisRLV  # As it was given.
    risk: RiskMeasure
    episodes: np.ndarray  # The counts at which the theorem is wanted.
    lipschitz: float

    @classmethod
    def of(cls, problem: ProblemLike, agent: Agent, risk: RiskMeasure | str, episodes: Any) -> Self:
        """Check the arguments, and then the assumptions."""
        problem, risk, counts = as_problem(problem), parse(risk), _counts(episodes)
        if is_traced(problem, agent, risk):
            raise InputError("a theorem is evaluated on the host; call it outside jax.jit, vmap and grad.")
        require_horizon(as_mdp(problem))
        problem, agent, risk = problem_on_its_lattice(problem), _learner(agent), single_risk(risk)
        task = Task.of(problem)
        if isinstance(agent, RSDisRLV) and problem.values is not None and problem.policies is None:
            raise NotCoveredError("the problem has no class of policies", "Give Problem(mdp, policies=...).")
        estimator = agent.resolve(task, risk, int(counts.max())).estimator
        if type(estimator) not in _THEOREMS:
            raise NotCoveredError(f"{type(estimator).__name__} is not one of the paper's estimators")
        if isinstance(estimator, InfiniteSet):
            estimator.prepare(task, risk)  # It refuses a class or a measure that a run would refuse.
        # A candidate's returns may be anywhere on the lattice, whatever the learner knows of the true ones.
        lipschitz = risk.lipschitz(task.lattice.lowest, task.lattice.highest)
        if lipschitz is None or not math.isfinite(lipschitz):
            raise NotCoveredError("the risk measure has no finite Lipschitz constant")
        _check_class(problem, agent)
        return cls(_THEOREMS[type(estimator)], problem, task, agent, risk, counts, float(lipschitz))

    @property
    def length(self) -> int:
        """K, the episodes of the whole run."""
        return int(self.episodes.max())

    def radius(self, name: str | None = None) -> Any:
        """The agent's radius in this run, or the one that has this name. One that grows with the data stays a name."""
        agent = self.agent if name is None else self.agent.replace(radius=name)
        return agent.resolve(self.task, self.risk, self.length).radius


def _counts(episodes: Any) -> np.ndarray:
    several = np.iterable(episodes) and not isinstance(episodes, str)
    given = short_list("episodes", episodes, _MOST_COUNTS, "Give fewer counts.") if several else [episodes]
    if not given:
        raise InputError("episodes is empty; give a number of episodes, or several.")
    counts = [count.item() if getattr(count, "ndim", None) == 0 else count for count in given]
    return np.array([check_count("episodes", count, at_most=_MOST_EPISODES) for count in counts], np.int64)


def _learner(agent: Any) -> RSDisRLM | RSDisRLV:
    if not isinstance(agent, Agent):
        raise InputError(f'agent is {agent!r}; give an agent such as agents.RSDisRLM("lsr").')
    if isinstance(agent, Replan):
        if agent.rule != "growth" or agent.growth > 1:
            raise NotCoveredError("Replan keeps old plans", "The theorems are for the agent alone.")
        agent = agent.agent
    if not isinstance(agent, RSDisRLM | RSDisRLV) or isinstance(agent, RSDisRLLowRank):
        raise NotCoveredError(f"{type(agent).__name__} is not Algorithm 1 or 2", "Give RSDisRLM or RSDisRLV.")
    if np.ndim(agent.radius) or np.ndim(agent.delta):
        raise InputError("the agent holds several values of radius or delta; give one of each.")
    return agent


def _check_class(problem: Problem, agent: RSDisRLM | RSDisRLV) -> None:
    """Assumption 6.1 or 7.1."""
    if isinstance(agent, RSDisRLV):
        if (error := completeness_error(problem)) > SAME:
            raise NotCoveredError("the value class is not Bellman complete", f"Its completeness error is {error:.3g}.")
    elif (error := _distance(problem)) > SAME:
        raise NotCoveredError("the model class lacks the truth", f"Its nearest model is {error:.3g} away.")


def _distance(problem: Problem) -> float:
    """The total variation from the truth to the nearest model, as the run's diagnostics find it."""
    models, mdp = problem.models, problem.mdp
    if isinstance(models, ModelClass):
        return float(models.distance(mdp).min())
    return float((models._nearest(mdp) if isinstance(models, LinearMixture) else models._likeliest(mdp))[1])
