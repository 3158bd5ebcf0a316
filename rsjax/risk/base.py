"""What every risk measure offers."""

import re
from typing import ClassVar

import jax
import jax.numpy as jnp

from rsjax.core import Array, InputError, Node, Scalar, check_number
from rsjax.core.captured import forget_stale_traces
from rsjax.core.numerics import float64_on_host
from rsjax.mdp import Distribution


class RiskMeasure(Node):
    """A static risk measure ρ (Section 4): a function of the law of the return, to be maximised.

    A subclass gives `value`. Its numeric fields are leaves, so sweeps can batch them. `rsjax.bellman.PLANNERS` says how
    it is optimised, and by default that is gradient ascent.
    """

    monetary: ClassVar[bool] = False
    """Whether it is monotone and ρ(Z + c) = ρ(Z) + c. Only then is the effect of rounding the rewards bounded."""

    _spec: ClassVar[str] = ""

    @float64_on_host
    def __call__(self, law: Distribution) -> Array:
        """The measure of `law`, in the law's own units: a law of costs gives a cost."""
        if not isinstance(law, Distribution):
            raise InputError(f"a risk measure takes a Distribution(atoms, probs), not a {type(law).__name__}.")
        forget_stale_traces(self)
        returns = law.in_sense("reward")
        value = _value(self, returns.atoms, returns.probs)
        return value if law.sense == "reward" else 0.0 - value

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        """The measure of the law with these [N] ascending returns and probabilities, some of which may be 0."""
        raise NotImplementedError

    def lipschitz(self, low: float, high: float) -> float | None:
        """L with |ρ(X) − ρ(Y)| ≤ L‖F_X − F_Y‖∞ for returns in [low, high], or None if there is none."""
        return None

    @property
    def spec(self) -> str:
        """The name in commands, configuration files and results, such as "cvar:0.1"."""
        numbers = {name: f"{float(getattr(self, name)):.12g}" for name in re.findall(r"{(\w+)}", self._spec)}
        return self._spec.format(**numbers) or repr(self)

    def describe(self) -> str:
        """The measure in words, such as "the mean of the worst 10%"."""
        return self.spec


@jax.jit
def _value(risk: RiskMeasure, atoms: jax.Array, probs: jax.Array) -> jax.Array:
    return risk.value(atoms, probs)


def check_tau(tau: Scalar, name: str = "tau") -> None:
    """Require a lower-tail mass in (0, 1]."""
    check_number(name, tau, above=0, at_most=1, hint="It is the mass of the worst outcomes: 0.1 for 10%.", batch=True)


def percent(share: Scalar) -> str:
    """A share as text: "10%" for 0.1."""
    return f"{100 * float(share):.6g}%"


def support_range(atoms: jax.Array, probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest atom that have positive probability."""
    return jnp.where(probs > 0, atoms, atoms[-1]).min(), jnp.where(probs > 0, atoms, atoms[0]).max()
