"""The features of (observation, action), and the algebra of a ridge regression on them.

A policy file holds no code, so `to_plain` keeps only a few values of a user's own features, to recognise them by.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError, Node, Scalar, TooLargeError, static
from rsjax.core.numerics import new_views
from rsjax.core.user_code import call_on_copies, check_arguments, check_methods, is_array, outline
from rsjax.core.xla.tuning import for_each_matrix
from rsjax.features.basis import KINDS, Basis, symmetric_square

MOST_DENSE_FEATURES = 4096
_NUMBER_TYPES = {"f": float, "i": jnp.int32, "b": bool}
_SCALES = (*np.ones(16), *np.logspace(-2, 4, 48))  # Of the observations at which features are recorded.


class FeatureFunction(Node):
    """A user's ``phi(observation)``, which gives [A, d], as part of a pytree."""

    function: Callable[[Array], Array] = static()

    def __call__(self, observation: Array) -> jax.Array:
        return call_on_copies(self.function, observation)

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)


def as_features(given: object) -> Basis | FeatureFunction:
    """What a user has given as the features of a problem with no table."""
    if isinstance(given, Basis | FeatureFunction):
        return given
    if not callable(given) or isinstance(given, type):
        raise InputError(
            f"features is {outline(given)}, and the problem has no table. Give a function from an observation to an "
            "array [A, d], or ready features such as rsjax.features.Tiles(low, high)."
        )
    check_arguments("features", given, ["observation"])
    return FeatureFunction(given if type(given).__hash__ is not None else functools.partial(given))


class PairFeatures(Node):
    """ψ(s, a) for a problem with no table: φ, or φ ⊗ φ if `squared`.

    There are G regressions on D features: one for each action with a `Basis`, and one for them all with a function.
    Each keeps a `root`, [G, D, D] with Λ⁻¹ = root rootᵀ, or its diagonal [G, D] for one-hot features. Weights
    [G, D, N] are for the whitened features ψᵀroot, so rounding is not multiplied by the condition number of Λ.

    A *point* is as much of an observation as the features need: the index of one-hot features, or else all of it.
    """

    source: Any  # A `Basis` or a `FeatureFunction`.
    num_actions: int = static()
    observation_shape: tuple[int, ...] = static()
    number_type: str = static()  # Of an observation: a key of `_NUMBER_TYPES`.
    size: int = static()  # The length of the source's vectors.
    by_action: bool = static()  # Whether the source is a `Basis`, so that each action has a regression of its own.
    one_hot: bool = static()
    squared: bool = static(default=False)

    @classmethod
    def of(cls, source: Basis | FeatureFunction, num_actions: int, observation: Array | jax.ShapeDtypeStruct) -> Self:
        """The features for observations of this shape and type, if they can be traced and have the right shape."""
        kind = np.dtype(observation.dtype).kind.replace("u", "i").replace("V", "f")  # bfloat16 has the kind V.
        blank = jax.ShapeDtypeStruct(observation.shape, jnp.result_type(_NUMBER_TYPES[kind]))
        index = None
        if isinstance(source, Basis):
            check_methods(source, Basis, ["__call__"], ["index"])
            index = _traced(type(source).index, source, blank)
            if index is not None and (not is_array(index) or index.shape or index.dtype.kind not in "iu"):
                raise InputError(f"{type(source).__name__}.index gives {outline(index)}; it must be a whole number.")
        answer = _traced(
            lambda given, seen: given(seen) if isinstance(given, Basis) else given.function(seen), source, blank
        )
        wanted = () if isinstance(source, Basis) else (num_actions,)
        if not is_array(answer) or not answer.ndim or answer.shape[:-1] != wanted or not answer.size:
            advice = (
                f"[{num_actions}, d], a row for each action. For one vector that each action weighs for itself, "
                "subclass rsjax.features.Basis"
            )
            raise InputError(
                f"the features of an observation are {outline(answer)}; they must be an array "
                f"{advice if wanted else 'with one axis'}."
            )
        if answer.dtype.kind == "c":
            raise InputError("the features are complex; give their real and imaginary parts side by side.")
        return cls(source, num_actions, observation.shape, kind, answer.shape[-1], not wanted, index is not None)

    @property
    def num_features(self) -> int:
        """d, the length of φ."""
        return self.size * (self.num_actions if self.by_action else 1)

    @property
    def shape(self) -> tuple[int, int]:
        """(G, D), which is refused if a dense regression would be too large."""
        size, most = self.size, MOST_DENSE_FEATURES
        if not self.one_hot and size <= most:
            size = jax.eval_shape(self._vectors, self.blank()).shape[-1]
        if not self.one_hot and size > most:
            squared = f", and φ ⊗ φ has {size:,}" * (size != self.size)
            raise TooLargeError(
                f"there are {self.size:,} features{squared}. The limit of a dense regression is {most:,}. Use fewer, "
                "or one-hot features such as one tiling of rsjax.features.Tiles."
            )
        return self.num_actions if self.by_action else 1, size

    def blank(self) -> jax.Array:
        """An observation of zeros."""
        return jnp.zeros(self.observation_shape, _NUMBER_TYPES[self.number_type])

    def point(self, observation: Array) -> jax.Array:
        """The point of an observation. An index that does not exist, or that is of NaN, is −1."""
        seen = jnp.asarray(observation).astype(_NUMBER_TYPES[self.number_type])
        if not self.one_hot:
            return seen
        index = jnp.asarray(self.source.index(seen), jnp.int32)
        return jnp.where((index >= 0) & (index < self.size) & ~jnp.isnan(seen).any(), index, -1)

    def empty_factor(self, regulariser: Scalar) -> jax.Array:
        """The R with Λ = RᵀR, or the diagonal of Λ, before any data. `grown` adds to it, and `inverse` gives a root."""
        groups, size = self.shape
        if self.one_hot:
            return jnp.full((groups, size), regulariser, float)
        return jnp.broadcast_to(jnp.sqrt(regulariser) * jnp.eye(size), (groups, size, size))

    def grown(self, factor: jax.Array, points: jax.Array, actions: jax.Array, counts: jax.Array) -> jax.Array:
        """`factor` with more samples. A QR decomposition cannot fail where Cholesky's would, for a small λ."""
        if self.one_hot:
            return factor.at[actions, points].add(counts)
        rows = self._rows(points, actions, counts) * jnp.sqrt(counts)[:, None]
        return for_each_matrix(lambda one: jnp.linalg.qr(one, mode="r"), jnp.concatenate([factor, rows], 1))

    def inverse(self, factor: jax.Array) -> jax.Array:
        """The root."""
        if self.one_hot:
            return 1 / jnp.sqrt(factor)
        return for_each_matrix(lambda one: jax.scipy.linalg.solve_triangular(one, jnp.eye(len(one))), factor)

    def fitted(
        self, weight: jax.Array, root: Array, points: jax.Array, actions: jax.Array, counts: jax.Array, targets: Array
    ) -> jax.Array:
        """`weight` plus Σᵢ countᵢ rootᵀψᵢ targetᵢ, for targets [samples, N]."""
        targets = jnp.where(counts[:, None] > 0, counts[:, None] * targets, 0)
        if self.one_hot:
            return weight.at[actions, points].add(root[actions, points][:, None] * targets)
        return weight + jnp.einsum("gid,in->gdn", self._rows(points, actions, counts) @ root, targets)

    def predict(self, weight: Array, root: Array, point: jax.Array) -> tuple[jax.Array, jax.Array]:
        """ψᵀw as [A, N], and ‖ψ‖ in the Λ⁻¹ norm as [A, 1], at one point."""
        if self.one_hot:
            norm = jnp.where(point < 0, jnp.nan, jnp.asarray(root)[:, point, None])
            return norm * jnp.asarray(weight)[:, point], norm
        whitened = self._vectors(point) @ root  # [G, A / G, D]
        norm = jnp.sqrt((whitened**2).sum(-1))
        return (whitened @ weight).reshape(self.num_actions, -1), norm.reshape(-1, 1)

    def _vectors(self, point: jax.Array) -> jax.Array:
        """ψ: [1, D] for a basis, and [A, D] for a function."""
        if self.by_action:
            return jnp.asarray(self.source._square(point) if self.squared else self.source(point), float)[None]
        features = jnp.asarray(self.source(point), float)
        return symmetric_square(features) if self.squared else features

    def _rows(self, points: jax.Array, actions: jax.Array, counts: jax.Array) -> jax.Array:
        """Each sample's ψ in its own regression, and zeros in the others: [G, samples, D]."""
        vectors, used = jax.vmap(self._vectors)(points), counts > 0
        if self.by_action:
            return jnp.where((used & (actions == jnp.arange(self.num_actions)[:, None]))[..., None], vectors[:, 0], 0)
        return jnp.where(used[:, None], vectors[jnp.arange(len(actions)), actions], 0)[None]


def _traced(function: Callable[..., object], source: Node, observation: jax.ShapeDtypeStruct) -> Any:
    """The shape of a function's answer."""
    try:
        return jax.eval_shape(lambda *given: function(*given), new_views(source), observation)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise InputError(
            f"the features cannot be traced: {str(error).splitlines()[0].rstrip('.')}. Write them with jax.numpy, use "
            "jnp.where in place of if, and wrap a table in jnp.asarray before you index it. Declare a field that sets "
            "a shape with rsjax.static()."
        ) from error


def check_values(features: PairFeatures, observations: Array) -> None:
    """Refuse features that are not finite, or not one-hot as they say, at any of a stack of observations."""

    def assess(observation: jax.Array) -> tuple[jax.Array, jax.Array]:
        vector = jnp.asarray(features.source(observation.astype(features.blank().dtype)), float)
        point = features.point(observation)
        consistent = not features.one_hot or (point >= 0) & (vector == (jnp.arange(features.size) == point)).all()
        return jnp.abs(vector).max(), jnp.asarray(consistent)

    batch = max(1, min(len(observations), 10**6 // features.num_features))
    largest, consistent = jax.device_get(
        jax.jit(lambda seen: jax.lax.map(assess, seen, batch_size=batch))(observations)
    )
    for wrong, fault in (
        (~np.isfinite(largest), "are not all finite; mend the function there"),
        (~consistent, "are not the one-hot vector that their index names"),
    ):
        if wrong.any():
            seen = np.array2string(np.asarray(observations)[wrong.argmax()], threshold=12, precision=4)
            raise InputError(f"the features of the observation {seen} {fault}.")
    if not largest.any():
        raise InputError(f"the features are 0 at all of {largest.size:,} observations; check their scale.")


class AbsentFeatures(Node):
    """What stands for a user's features in a policy that has been read: their values at a few observations."""

    name: str = static()
    observations: Array
    values: Array

    def __call__(self, observation: Array) -> NoReturn:
        raise InputError(
            f"this policy acts on your features {self.name}, and a file holds no code. Pass the problem with those "
            "features when you load it, or call policy.with_features(features)."
        )

    index = _square = __call__


def to_plain(features: PairFeatures) -> dict[str, object]:
    """The features as numbers, text and arrays."""
    source = features.source
    kind = next((kind for kind, cls in KINDS.items() if type(source) is cls), "own")
    if kind == "own" and not isinstance(source, AbsentFeatures):
        draws = np.random.default_rng(0).uniform(-1, 1, (*features.observation_shape, len(_SCALES)))
        draws = np.moveaxis(draws * _SCALES, -1, 0)
        observations = draws if features.number_type == "f" else (4 * abs(draws)).astype(np.int32)
        name = type(source).__name__ if features.by_action else repr(source)
        source = AbsentFeatures(name, observations, _values(features, observations))
    return _fields(features) | {"kind": kind, "source": _fields(source)}


def from_plain(kind: str, source: dict[str, Any], **fields: Any) -> PairFeatures:
    """The features that `to_plain` gave."""
    return PairFeatures((KINDS | {"own": AbsentFeatures})[kind](**source), **fields)


def restored(features: PairFeatures, given: object) -> PairFeatures:
    """`features` with the user's own in place of their record, if those give the recorded values."""
    record = features.source
    if not isinstance(record, AbsentFeatures):
        return features
    whole = PairFeatures.of(as_features(given), features.num_actions, features.blank())
    values, stored = _values(whole, record.observations), np.asarray(record.values)
    noise = 1e-4 * np.abs(np.nan_to_num(stored, posinf=0, neginf=0)).max(1, keepdims=True) * (not features.one_hot)
    alike = (whole.size, whole.by_action, whole.one_hot) == (features.size, features.by_action, features.one_hot)
    if not alike or not np.allclose(values, stored, 0, noise, equal_nan=True):
        raise InputError(f"these features are not the {record.name} on which the policy was trained; give those.")
    return whole.replace(squared=features.squared)


def _values(features: PairFeatures, observations: Array) -> np.ndarray:
    """A row for each observation: its features, or the index of one-hot ones."""
    with jax.enable_x64(True):
        features = new_views(features)
        describe = features.point if features.one_hot else features.source
        values = jax.vmap(describe)(jnp.asarray(observations).astype(features.blank().dtype))
        return np.asarray(values, np.float64).reshape(len(values), -1)


def _fields(node: Node) -> dict[str, object]:
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
