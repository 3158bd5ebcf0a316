"""What every risk measure offers."""

import contextlib
import re
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError, Node, Scalar, check_number, jit
from rsjax.core.numerics import float64_on_host
from rsjax.core.user_code import current_code
from rsjax.mdp import Distribution


class RiskMeasure(Node):
    """A static risk measure ρ (Section 4): a function of the return's distribution, to be maximised.

    A subclass gives `value`. Its numeric fields are leaves, so sweeps can batch them. `form_of` says what structure it
    has, and `rsjax.bellman.PLANNERS` how it is optimised: by default, by gradient ascent.
    """

    monetary: ClassVar[bool] = False
    """Whether it is monotone and ρ(Z + c) = ρ(Z) + c. Only then is the effect of rounding the rewards bounded."""

    _spec: ClassVar[str] = ""
    _parameter_axes: ClassVar[int] = 0  # A parameter with more axes than this is a batch.

    @float64_on_host
    def __call__(self, distribution: Distribution) -> Array:
        """The measure of a distribution, in its own units: a distribution of costs gives a cost."""
        if not isinstance(distribution, Distribution):
            raise InputError(f"a risk measure takes a Distribution(atoms, probs), not a {type(distribution).__name__}.")
        returns = distribution.in_sense("reward")
        with as_it_is_now(self):
            value = _value(self, returns.atoms, returns.probs)
        return value if distribution.sense == "reward" else 0.0 - value

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        """The measure of these [N] ascending returns and probabilities, some of which may be 0."""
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

    def _run_users_code(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        """The least computation that calls all of a user's code in the measure."""
        return self.value(atoms, probs)


@jit
def _value(risk: RiskMeasure, atoms: jax.Array, probs: jax.Array) -> jax.Array:
    return risk.value(atoms, probs)


def as_it_is_now(risk: RiskMeasure) -> contextlib.AbstractContextManager[object]:
    """A context in which a user's measure runs as it is now, even if a value that it captures has been changed."""
    return current_code(risk, type(risk)._run_users_code, risk, np.arange(3.0), np.full(3, 1 / 3))


def check_tau(tau: Scalar, name: str = "tau") -> None:
    """Require a lower-tail mass in (0, 1]."""
    check_number(name, tau, above=0, at_most=1, hint="It is the mass of the worst outcomes: 0.1 for 10%.", batch=True)


def percent(share: Scalar) -> str:
    """A share as text: "10%" for 0.1."""
    return f"{100 * float(share):.6g}%"


def support_range(atoms: jax.Array, probs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest atom that have positive probability."""
    return jnp.where(probs > 0, atoms, atoms[-1]).min(), jnp.where(probs > 0, atoms, atoms[0]).max()
