"""What every risk measure offers."""

import jax
import jax.numpy as jnp

from rsjax.core.errors import InputError
from rsjax.core.node import Leaf, Node
from rsjax.core.numerics import float64_on_host
from rsjax.mdp import Distribution


class RiskMeasure(Node):
    """A law-invariant function of the return, to be maximised. Its numbers are leaves, so sweeps can batch them."""

    @float64_on_host
    def __call__(self, law: Distribution) -> Leaf:
        """The measure of `law`, in the law's own units: a law of costs gives a cost."""
        if not isinstance(law, Distribution):
            raise InputError(f"a risk measure takes a Distribution(atoms, probs), not a {type(law).__name__}.")
        returns = law.in_sense("reward")
        value = self.value(jnp.asarray(returns.atoms), jnp.asarray(returns.probs))
        return value if law.sense == "reward" else -value

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        """The measure of the law with these [N] ascending returns and probabilities, some of which may be 0."""
        raise NotImplementedError

    def lipschitz(self, low: float, high: float) -> float | None:
        """L with |ρ(X) − ρ(Y)| ≤ L‖F_X − F_Y‖∞ for returns in [low, high], or None if there is none."""
        return None

    @property
    def spec(self) -> str:
        """The name in commands, configuration files and results, such as "cvar:0.1"."""
        return repr(self)

    def describe(self) -> str:
        """The measure in words, such as "the mean of the worst 10%"."""
        return self.spec
