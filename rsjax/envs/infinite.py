"""Problems that bring an infinite model class which contains their truth."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, check_count, check_number, is_traced
from rsjax.core.checks import seeded_generator
from rsjax.envs.sampling import check_sizes, random_laws
from rsjax.hypotheses import linear_mixture, parametric_models
from rsjax.hypotheses.base import check_size
from rsjax.mdp import MDP, Problem, Start, from_arrays, from_outcomes
from rsjax.mdp.horizon import check_horizon


def random_mixture(
    *,
    seed: int = 0,
    bases: int = 6,
    states: int = 12,
    actions: int = 3,
    horizon: int = 5,
    rewards: int = 3,
    start: Start = None,
    discount: float = 1.0,
    resolution: float | None = None,
) -> Problem:
    """The class of every mixture of some random MDPs. The truth's weights are drawn uniformly from the simplex.

    The rewards are the whole numbers below `rewards`. The bases differ in their transitions and in their reward laws.
    """
    check_sizes(states, actions, rewards, horizon)
    check_number("discount", discount, above=0, at_most=1)
    each = 200 * states**2 * actions * rewards * (check_count("horizon", horizon) if discount < 1 else 1)
    check_size("bases", check_count("bases", bases), each, "Use fewer bases or states.")
    generator, shape = seeded_generator(seed), (bases, states, actions)
    options: dict[str, Any] = {"horizon": horizon, "start": start, "discount": discount, "resolution": resolution}
    laws = zip(random_laws(generator, shape, states), random_laws(generator, shape, rewards), strict=True)
    models = linear_mixture([from_arrays(to, np.arange(rewards), reward_probs=pays, **options) for to, pays in laws])
    return Problem(models.model(generator.dirichlet(np.ones(bases))), models=models)


def queue(
    *,
    capacity: int = 6,
    horizon: int = 12,
    arrival: float = 0.55,
    slow: float = 0.35,
    fast: float = 0.7,
    start: Start = None,
    discount: float = 1.0,
    resolution: float | None = None,
) -> Problem:
    """A queue with a slow and a fast server, and the class of the same queue at any three rates from 0 to 1.

    The state is the number of jobs, which starts at half the `capacity`. At each step the chosen server finishes a
    job with probability `slow` or `fast`, and then one arrives with probability `arrival`. The fast server costs 1 a
    step, and a job that finds the queue full is lost and costs 5.
    """
    check_count("capacity", capacity, at_most=100_000)
    check_count("horizon", check_horizon(horizon))
    rates = {"arrival": arrival, "slow": slow, "fast": fast}
    for name, rate in rates.items():
        check_number(name, rate, at_least=0, at_most=1)
    family = _Queue(capacity, horizon, discount, resolution, capacity // 2 if start is None else start)
    return Problem(family(np.array(list(rates.values()))), models=parametric_models(family, [(0, 1)] * 3))


@dataclasses.dataclass(frozen=True, eq=False)
class _Queue:
    """The family of `queue`."""

    capacity: int
    horizon: int
    discount: float
    resolution: float | None
    start: Start

    def __call__(self, theta: Array) -> MDP:
        where: Any = jnp.where if is_traced(theta) else np.where
        jobs, server, served, arrives = np.indices((self.capacity + 1, 2, 2, 2)).reshape(4, -1)
        service, after = theta[1 + server], np.maximum(jobs - served, 0) + arrives
        chance = where(served, service, 1 - service) * where(arrives, theta[0], 1 - theta[0])
        options = {"discount": self.discount, "resolution": self.resolution, "start": self.start, "sense": "cost"}
        outcomes = jobs, server, np.minimum(after, self.capacity), chance, server + 5 * (after > self.capacity)
        return from_outcomes(*outcomes, horizon=self.horizon, actions=["slow", "fast"], **options)  # type: ignore[arg-type]
