"""What the infinite model classes share: one list of outcomes, whose probabilities vary with a parameter."""

from collections.abc import Iterator
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError
from rsjax.core.numerics import member, once_on_host
from rsjax.hypotheses.base import Models
from rsjax.hypotheses.model_class import ModelClass, probabilities_at
from rsjax.mdp import MDP, Lattice
from rsjax.mdp.reach import lattice_rewards
from rsjax.operators import OutcomeWeights
from rsjax.operators.statistics.likelihood import Likelihood

_TRUE_VISITS = 1e6  # The truth is fitted as if each state and action had been tried this often.


class InfiniteModels(Models):
    """A model for each point of the unit cube.

    Attributes:
        listed: A few members, which between them allow every outcome that any member does.
        codes: ``listed.outcomes``, or its one row [T, U] if every state and action has the same outcomes.
    """

    listed: ModelClass
    codes: Array

    @property
    def dimension(self) -> int:
        """The dimension of the cube."""
        raise NotImplementedError

    def probabilities(self, point: Array) -> jax.Array:
        """[T, S, A, U]: the probability of each of ``listed.outcomes`` at a point of the cube. It can be traced."""
        raise NotImplementedError

    def log_bracketing(self, epsilon: float) -> float:
        """The logarithm of a number of brackets, each at most `epsilon` wide in ℓ₁, that cover the class."""
        raise NotImplementedError

    @property
    def lattice(self) -> Lattice:
        """The lattice of every model."""
        return self.listed.lattice

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        return len(self.mdps)

    @property
    def mdps(self) -> NoReturn:
        """Refuse whatever asks for the list of members, which only a `ModelClass` has."""
        raise InputError(
            f'this needs a finite class of models, and a {type(self).__name__} is infinite. RSDisRLM("lsr") or '
            'RSDisRLM("mle") takes it; for anything else, list some members with mixture_models or grid_models.'
        )

    def _weights(self, probabilities: Array) -> OutcomeWeights:
        """Probabilities [T, ..., S, A, U] as a model for the operators."""
        return OutcomeWeights(probabilities, self.codes, self.lattice.span)

    def _mdp(self, point: Array) -> MDP:
        """The member at a point of the cube, with its rewards on the lattice."""
        state, shift = jnp.divmod(jnp.maximum(self.listed.outcomes, 0), self.lattice.span)
        reward = jnp.moveaxis(lattice_rewards(self.lattice, slice(len(shift)), jnp.moveaxis(shift, 0, -1)), -1, 0)
        probability = self.probabilities(point)
        tables = {"next_state": state, "shift": shift, "reward": reward}
        tables = {name: jnp.broadcast_to(table, probability.shape) for name, table in tables.items()}
        return member(self.listed.mdps, 0)._with(probability=probability, **tables)

    @once_on_host
    @jax.jit
    def _likeliest(self, mdp: MDP) -> tuple[jax.Array, jax.Array]:
        """The probabilities of the member that makes `mdp`'s outcomes likeliest, and their distance from its own."""
        true = probabilities_at(self.listed.outcomes, mdp)
        points = jax.random.uniform(jax.random.key(0), (128, self.dimension))
        shape = jnp.broadcast_shapes(true.shape, jax.eval_shape(self.probabilities, points[0]).shape)
        counts = jnp.broadcast_to(_TRUE_VISITS * true, shape)
        likelihood = Likelihood(lambda point: jnp.broadcast_to(self.probabilities(point), shape), counts)
        best = points[jnp.argsort(-jax.lax.map(likelihood, points))[:4]]
        probs = self.probabilities(likelihood.maximise(best, least_gain=1e-9)[0])
        return probs, jnp.maximum(probs - true, 0).sum(-1).max()

    def _misfit(self, mdp: MDP) -> float:
        return float(self._likeliest(mdp)[1])

    def _of_listed(self, listed: ModelClass) -> Self:
        """The same class, with its listed members on another lattice."""
        raise NotImplementedError

    @property
    def _sizes(self) -> tuple[int, int, int]:
        return self.listed._sizes

    def _on_lattice(self, lattice: Lattice) -> Self:
        return self if self._fits(lattice) else self._of_listed(self.listed._on_lattice(lattice))

    def _possible_rewards(self) -> Iterator[np.ndarray]:
        return self.listed._possible_rewards()

    def _check(self, mdp: MDP) -> None:
        self.listed._check(mdp)


def codes_of(listed: ModelClass) -> np.ndarray:
    """The `codes` of a class. With one row for all states and actions, an expectation is a matrix product."""
    outcomes = np.asarray(listed.outcomes)
    return outcomes[:, 0, 0] if (outcomes == outcomes[:, :1, :1]).all() else outcomes
