"""The referee of a problem whose rewards lie on its lattice. Its scores are exact, and free of errors that pile up."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax import bellman
from rsjax.bellman.planners import planner_for
from rsjax.bellman.planners.entropic import hinges_on_underflow
from rsjax.core import Scalar, is_traced
from rsjax.core.numerics import total
from rsjax.core.xla.branches import replace_if
from rsjax.mdp import MDP, Lattice, Policy, TablePolicy, Trajectory, rollout, tabulate
from rsjax.mdp.policies.validity import reached_flaw
from rsjax.operators import forward_push, prepare_push
from rsjax.referee.base import NOISE_PER_STEP, Optimum, Referee, Score
from rsjax.risk import Entropic, EVaR, RiskMeasure, VaR

_PLANNING_NOISE = 1e-10
_PROBES = 9


class LatticeReferee(Referee):
    """It scores a policy by the law of its return, from `forward_push`."""

    push: Any = None  # The answer of `prepare_push`.

    @classmethod
    def of(cls, mdp: MDP) -> Self:
        """The referee of `mdp`."""
        return cls(mdp, prepare_push(mdp))

    def for_measure(self, risk: RiskMeasure, original: MDP, memory: int) -> tuple[Self, Optimum]:
        plan, lattice = bellman.plan(self.world, risk), self.world.lattice
        above, target = plan.upper - plan.value, plan.value - _reference_return(lattice, risk)
        least = _least_regret(lattice, risk, plan.value, plan.upper)
        return self, Optimum(plan.value, 0.0, above, target, least, common_error=above)

    def score(self, risk: RiskMeasure, optimum: Optimum, policy: Policy, last: Score | None = None) -> Score:
        mdp, target = self.world, optimum.target
        table, reference = tabulate(mdp, policy), _reference_return(mdp.lattice, risk)
        probs, atoms = forward_push(mdp, table, self.push), jnp.asarray(mdp.lattice.atoms - reference)
        probs = probs / (mass := total(probs))
        value, size = risk.value(atoms, probs), jnp.abs(target) + total(jnp.abs(atoms) * probs)
        if type(risk) is VaR:
            # The planner has settled in float64 that no return above the optimum is admitted, however near the tie.
            value = risk._at_most(atoms, probs, target + mdp.lattice.step / 2)
        elif type(risk) in (Entropic, EVaR):

            def in_log_space() -> tuple[jax.Array, jax.Array]:
                planner: Any = planner_for(risk)
                value = planner.score(mdp, table, risk, rounded=True)
                return value - reference, size + (1 + mdp.horizon / 16) * jnp.abs(value)

            value, size = replace_if(hinges_on_underflow(mdp, table, risk, atoms, probs), in_log_space, (value, size))
        gap = target - value
        return Score(probs, jnp.where(is_whole(mdp, mass), jnp.where(jnp.abs(gap) <= noise_of(size), 0, gap), jnp.nan))

    def score_stack(self, risk: RiskMeasure, optimum: Optimum, policies: Policy) -> Score:
        """This runs once, so it takes the sparse form of the push, which compiles faster."""
        return Referee.score_stack(self.replace(push=None), risk, optimum, policies)

    def play(self, policy: Policy, score: Score, key: jax.Array, *, anew: bool = False) -> Trajectory:
        # Scoring tabulates the policy anyway, and a table is faster to play.
        return rollout(
            self.world, tabulate(self.world, policy) if anew or isinstance(policy, TablePolicy) else policy, key
        )

    def flaw(self, policy: Policy) -> jax.Array:
        return reached_flaw(self.world, policy)


def noise_of(size: jax.Array) -> jax.Array:
    """The regret that counts as 0, where values have this size: that of 8 roundings."""
    return max(8 * float(jnp.finfo(size.dtype).eps), 1e-13) * size


def is_whole(mdp: MDP, mass: jax.Array) -> jax.Array:
    """Whether a law has lost no more mass than rounding explains. An action that does not exist loses its mass."""
    return jnp.abs(mass - 1) <= 8 * np.finfo(np.float32).eps * (mdp.horizon + 4)


def _reference_return(lattice: Lattice, risk: RiskMeasure) -> float:
    """The return from which values are measured: the nearest to 0, so that a large constant costs no precision."""
    return min(max(0.0, lattice.lowest), lattice.highest) if risk.monetary else 0.0


def _least_regret(lattice: Lattice, risk: RiskMeasure, optimum: Scalar, upper: Scalar) -> Scalar:
    """The least regret that float noise, and the gap between the reference and the upper bound, can explain."""
    scale: Any = lattice.width
    if not risk.monetary:  # Its values have units of their own, and positive and negative terms may cancel.
        sure = jax.nn.one_hot(np.linspace(0, lattice.size - 1, _PROBES).round().astype(int), lattice.size)
        values = jnp.nan_to_num(jax.vmap(risk.value, (None, 0))(jnp.asarray(lattice.atoms), sure))
        scale = jnp.abs(optimum) + 2 * jnp.minimum(values.max(), -values.min()).clip(0, 1e30)
    # The optimum is rounded too, in the precision of its planner, relative to the largest sum of rewards.
    xp: Any = jnp if is_traced(optimum, upper) else np
    planned = max(NOISE_PER_STEP * (xp.result_type(optimum) == np.float32), _PLANNING_NOISE)
    largest = lattice.step * np.maximum(np.abs(lattice.low), np.abs(lattice.high)).sum(dtype=float) * risk.monetary
    noise = (len(lattice.low) + 4) * (NOISE_PER_STEP * scale + planned * largest)
    return -noise - lattice.largest_error - xp.where(xp.isfinite(upper), upper - optimum, 0)
