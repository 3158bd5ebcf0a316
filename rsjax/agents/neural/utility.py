"""Each objective as the expected utility of (return − threshold).

An optimised certainty equivalent is max over b of b + E[u(Z − b)] by definition. A spectral measure with spectrum φ is
at least a constant plus E[u(Z)] for the u with slope φ(F(t)), whatever the CDF F, and equals that when F is Z's own. So
the learner alternates between the policy and F, while it searches over every shift b of u. It judges each shift by the
measure itself: the bound is loose far from F, and would hold the learner in a local optimum. Even so, the u of a wide F
is too flat for any shift to lead to a careful policy. So half of the ensemble keeps the u of a sure return, which has
the sharpest kink, and the two halves compete.
"""

import warnings

import jax
import jax.numpy as jnp

from rsjax.agents.neural.support import Support
from rsjax.core import Array, RsjaxWarning, is_traced
from rsjax.core.numerics import cumulate
from rsjax.risk import OCE, CVaR, Entropic, EVaR, Mean, MeanCVaR, RiskMeasure, SpectralMeasure, VaR

_LARGEST_UTILITY = 1e30  # An exponential utility overflows float32.
_LEAST_MASS = 1e-4  # A spectrum may be unbounded at 0, where the networks' tails mean nothing.
_REFIT_RATE = 0.02  # Slow, so that the networks learn under the first utility before it is gone.


def nearest_objective(risk: RiskMeasure) -> RiskMeasure:
    """`risk` if the agent can optimise it. Otherwise, with a warning, the CVaR at its tau, or else the mean."""
    if isinstance(risk, OCE | Entropic | SpectralMeasure):
        return risk
    substitute: RiskMeasure = Mean()
    if isinstance(risk, VaR | EVaR):
        substitute = CVaR(risk.tau if is_traced(risk) or risk.tau > 0 else _LEAST_MASS)
    asked, used = (type(measure).__name__ if is_traced(measure) else measure.spec for measure in (risk, substitute))
    warnings.warn(
        f"NeuralDisRL cannot optimise {asked}, so it optimises {used} and is scored by {asked}. It takes the mean, "
        "CVaR, entropic risk, any OCE and spectral measures.",
        RsjaxWarning,
        stacklevel=3,
    )
    return substitute


def markov_aversion(risk: RiskMeasure) -> jax.Array | None:
    """The aversion of a measure whose best policy ignores the reward so far, else None."""
    if isinstance(risk, Mean | Entropic):
        return jnp.asarray(getattr(risk, "aversion", 0), jnp.float32)
    return None


def refitted(risk: RiskMeasure) -> SpectralMeasure | None:
    """`risk` if it is a spectral measure with no fixed utility, else None."""
    return risk if isinstance(risk, SpectralMeasure) and not isinstance(risk, Mean | CVaR | MeanCVaR) else None


def initial_utilities(risk: RiskMeasure, support: Support, members: int) -> jax.Array | None:
    """[teams, surpluses]: u for each team of members, or None where there is an aversion.

    Member i is in team i modulo the number of teams. Only a refitted measure has two.
    """
    if isinstance(risk, CVaR | MeanCVaR | OCE):
        utility = jnp.clip(risk.utility(support.surpluses), -_LARGEST_UTILITY, _LARGEST_UTILITY)
        return utility.astype(jnp.float32)[None]
    if (spectral := refitted(risk)) is not None:
        sure = spectral_utility(spectral, support, jnp.asarray(support.atoms == 0, jnp.float32))
        return jnp.stack([sure] * min(members, 2))
    return None


def shortest_table(risk: RiskMeasure, utility: Array | None) -> Array | None:
    """`utility`, or only its three entries around 0 if it is straight on each side. Those need no look-up."""
    if utility is None or not isinstance(risk, CVaR | MeanCVaR):
        return utility
    return utility[len(utility) // 2 - 1 : len(utility) // 2 + 2]


def refit_utilities(
    risk: RiskMeasure, support: Support, utilities: jax.Array | None, laws: jax.Array
) -> jax.Array | None:
    """A spectral measure's first utility, moved towards that of its team's mean law. `laws` has a row a member."""
    if utilities is None or (spectral := refitted(risk)) is None:
        return utilities
    aim = spectral_utility(spectral, support, laws[:: len(utilities)].mean(0))
    return utilities.at[0].add(_REFIT_RATE * (aim - utilities[0]))


def spectral_utility(risk: SpectralMeasure, support: Support, law: jax.Array) -> jax.Array:
    """The u with u(0) = 0 and slope φ(F(c + t)) at t, where F is the CDF of `law` and c is the risk of `law`."""
    surpluses, atoms = support.surpluses, jnp.asarray(support.atoms)
    middles = risk.value(atoms, law) + (surpluses[1:] + surpluses[:-1]) / 2
    below = jnp.clip(jnp.floor(middles / support.spacing) - support.first + 1, 0, support.size).astype(jnp.int32)
    slopes = risk.density(jnp.clip(jnp.pad(cumulate(law), (1, 0)), _LEAST_MASS, 1))[below]
    # Each side is summed outwards from 0, so that a steep lower tail does not cost the rest its precision.
    left, right = jnp.split(slopes * (surpluses[1] - surpluses[0]), 2)
    return jnp.concatenate([-jax.lax.cumsum(left, reverse=True), jnp.zeros(1), jnp.cumsum(right)]).astype(jnp.float32)
