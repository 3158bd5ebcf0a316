"""What Theorems 6.5, 6.6, 7.5 and 7.6 say of a run before it has any data."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rsjax.agents import Agent, ValueEstimator
from rsjax.analysis.assumptions import Premises
from rsjax.core import Array, InputError
from rsjax.core.numerics import Sum, once_on_host
from rsjax.hypotheses import Bounds, LinearMixture, bellman_eluder_dimension, eluder_dimension, witness_rank
from rsjax.mdp import ProblemLike
from rsjax.operators.statistics.ellipsoid import MixtureFit
from rsjax.risk import RiskMeasure

WITH_CONSTANTS = ("6.5", "7.5")


@dataclasses.dataclass(frozen=True, eq=False)
class RegretBound:
    """The bound of Theorem 6.5 or 7.5. Each array has one entry for each count of episodes.

    Attributes:
        theorem: "6.5" or "7.5".
        episodes: The counts k.
        regret: The bound on the regret of the first k episodes. For RS-DisRL-V that is the regret within its policies.
        trivial: k times the most that one episode can lose, which is the range of returns for most measures.
        width: The bound on `cumulative_width`. It holds in every run.
        printed: `regret` with n = H, as the paper's appendix has it. It differs only for Theorem 7.5.
        probability: Each entry of `regret` holds with at least this probability, 1 − 2δ. It is None for a radius
            below the tight one, and the bound then says nothing of the runs that lose the truth.
        dimension: The eluder dimension at ε = 1/√K. The bound uses its upper end.
        radius: β or γ. For the tight radius of a linear mixture, the most that it can grow to in K episodes.
        lipschitz: The Lipschitz constant of the risk measure.
    """

    theorem: str
    episodes: np.ndarray
    regret: np.ndarray
    trivial: np.ndarray
    width: np.ndarray
    printed: np.ndarray
    probability: float | None
    dimension: Bounds
    radius: float
    lipschitz: float

    @property
    def vacuous(self) -> np.ndarray:
        """Where the bound is no better than the trivial one."""
        return self.regret >= self.trivial


@dataclasses.dataclass(frozen=True, eq=False)
class RegretRate:
    """The rate of Theorem 6.6 or 7.6. It is not a bound: the paper gives no constant for it.

    Attributes:
        theorem: "6.6" or "7.6".
        episodes: The counts k.
        rate: L√(dβk) at each count. The theorem multiplies it by unstated logarithms and a polynomial in H.
        trivial: As in `RegretBound`.
        dimension: The witness rank, or the Bellman eluder dimension at ε = 1/K. Its upper end is d.
        radius: β or γ. The tight radius of an infinite class depends on the data, so the theorem's stands for it.
        lipschitz: L, the Lipschitz constant of the risk measure.
    """

    theorem: str
    episodes: np.ndarray
    rate: np.ndarray
    trivial: np.ndarray
    dimension: Bounds
    radius: float
    lipschitz: float


def regret_bound(
    problem: ProblemLike, agent: Agent, risk: RiskMeasure | str, episodes: int | Sequence[int] | np.ndarray
) -> RegretBound:
    """The regret bound of an LSR agent with all its constants: Theorem 6.5 or 7.5, before any data.

    With L the Lipschitz constant, d the eluder dimension and β the radius, the regret of k episodes is at most

        L · (n √(k (1 + d + 4βd (1 + log k))) + H √(2k log(1/δ))).

    For RS-DisRL-M n is H. For RS-DisRL-V it is the sum over the steps of √(the step's number of regressions), which the
    paper takes to be H as well; docs/complexity.md says why. A run that breaks an assumption is refused with the cause.

    Args:
        problem: The truth and its classes.
        agent: ``RSDisRLM("lsr")`` or ``RSDisRLV("lsr")``, with any radius and delta.
        risk: A risk measure, or its SPEC.
        episodes: A count, or several. The largest is the length K of the run, which sets d and the "theory" radius.

    >>> import rsjax
    >>> found = regret_bound(rsjax.envs.hidden_arm(), rsjax.agents.RSDisRLM("lsr"), "mean", [100, 10_000])
    >>> found.dimension, found.vacuous.tolist()
    (Bounds(lower=1, upper=1), [True, False])
    """
    given = Premises.of(problem, agent, risk, episodes)
    if given.theorem not in WITH_CONSTANTS:
        raise InputError(f"Theorem {given.theorem} has no constant, so it gives no bound; call regret_rate.")
    return bound_of(given)


def regret_rate(
    problem: ProblemLike, agent: Agent, risk: RiskMeasure | str, episodes: int | Sequence[int] | np.ndarray
) -> RegretRate:
    """The rate of an MLE agent's regret, with its unknown constant set to 1: Theorem 6.6 or 7.6. It is not a bound.

    The arguments are those of `regret_bound`, with ``RSDisRLM("mle")`` or ``RSDisRLV("mle")`` as the agent.
    """
    given = Premises.of(problem, agent, risk, episodes)
    if given.theorem in WITH_CONSTANTS:
        raise InputError(f"Theorem {given.theorem} has all its constants; call regret_bound.")
    return rate_of(given)


def bound_of(given: Premises) -> RegretBound:
    """`regret_bound`, once the arguments have been checked."""
    task, k, delta = given.task, given.episodes.astype(float), float(given.agent.delta)
    horizon, radius, by_models = task.horizon, _largest_radius(given), given.theorem == "6.5"
    dimension = eluder_dimension(task.models if by_models else task.values, given.length**-0.5)
    squares = 1 + dimension.upper * (1 + 4 * radius * (1 + np.log(k)))  # Lemma C.2, for one regression
    if by_models and isinstance(task.models, LinearMixture):
        # The ellipsoid is not cut to the class, so its widths need the elliptical potential lemma. That is smaller
        # unless the bases are about ε apart.
        squares = np.maximum(squares, 2 * max(4 * radius, 1) * _largest_log_det(task.models, k))
    one_step = np.sqrt(k * squares)  # Cauchy and Schwarz
    # Lemma C.2 follows one regression through the episodes, and RS-DisRL-V reads another one whenever its plan changes.
    steps = horizon if by_models else sum(math.sqrt(rules * laws) for rules, laws, _ in ValueEstimator.shapes(task))
    noise = horizon * np.sqrt(2 * k * math.log(1 / delta))  # Azuma and Hoeffding
    return RegretBound(
        theorem=given.theorem,
        episodes=given.episodes,
        regret=given.lipschitz * (steps * one_step + noise),
        trivial=_trivial(given),
        width=steps * one_step,
        printed=given.lipschitz * (horizon * one_step + noise),
        probability=max(1 - 2 * delta, 0.0) if radius >= _largest_radius(given, "tight") else None,
        dimension=dimension,
        radius=radius,
        lipschitz=given.lipschitz,
    )


def rate_of(given: Premises) -> RegretRate:
    """`regret_rate`, once the arguments have been checked."""
    if given.theorem == "6.6":
        dimension = witness_rank(given.problem, given.risk)
    else:
        dimension = bellman_eluder_dimension(given.problem, 1 / given.length)
    radius = float(given.radius("theory") if isinstance(own := given.radius(), str) else own)
    rate = given.lipschitz * np.sqrt(dimension.upper * radius * given.episodes)
    return RegretRate(given.theorem, given.episodes, rate, _trivial(given), dimension, radius, given.lipschitz)


def _trivial(given: Premises) -> np.ndarray:
    low, high = given.task.return_range
    return given.episodes * min(given.lipschitz, high - low if given.risk.monetary else math.inf)


def _largest_radius(given: Premises, name: str | None = None) -> float:
    """`given.radius`, or the most that an ellipsoid's tight radius can be after K episodes."""
    if not isinstance(radius := given.radius(name), str):
        return float(radius)
    models = given.task.models
    log_det = _largest_log_det(models, np.float64(given.length * (given.task.horizon if models.shared else 1)))

    @once_on_host
    def tight(log_det: np.ndarray, delta: float) -> Array:
        return MixtureFit.empty(*models._shape).replace(log_det=Sum.of(log_det)).tight_radius(delta)

    return float(tight(log_det, float(given.agent.delta)))


def _largest_log_det(models: LinearMixture, samples: Any) -> Any:
    """The most that log det Λ can be. Each centred x̃ has a squared norm of at most d/4, and they span d − 1 axes."""
    bases = len(models.listed)
    return (bases - 1) * np.log1p(samples * bases / 4 / max(bases - 1, 1))
