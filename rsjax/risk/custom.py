"""Risk measures made from a user's function. The function is static: a new function compiles afresh."""

import contextlib
import math
import numbers
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError, Scalar, check_number, static
from rsjax.core.user_code import attributed, call_on_copies, check_arguments, is_array, outline, unkeyed
from rsjax.risk.base import RiskMeasure, support_range
from rsjax.risk.spectral import SpectralMeasure

_SPECTRUM_CELLS = 4000


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    """A context in which a user's function runs at once and in float64, and no earlier trace of it is used."""
    with jax.core.eval_context(), jax.enable_x64(True), jax.disable_jit(), unkeyed():
        yield


class _FromFunction(RiskMeasure):
    """A measure that holds a function, and is named after it unless it is given a `name`."""

    kind: ClassVar[str]
    meaning: ClassVar[str]

    function: Callable[..., Any] = static()
    name: str = static(default="", kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise InputError(f"{type(self).__name__} takes a function, not {self.function!r}.")
        if not isinstance(self.function, Hashable):
            raise InputError(f"{self.function!r} cannot be hashed, which compiling needs; wrap it in a lambda.")
        if not self.name:
            vars(self).update(name=self._name_of_function())

    def replace(self, **changes: object) -> Self:
        """A copy with some fields changed. A name that came from the function follows the function."""
        return super().replace(**{"name": "" if self.name == self._name_of_function() else self.name, **changes})

    def _name_of_function(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__).strip("<>")

    def _check_traceable(self, signature: str, arguments: list[str], shape: tuple[int, ...]) -> None:
        advice = f"Write {signature} with jax.numpy, using jnp.where in place of `if` and of a mask."
        check_arguments(f"the function {self.name}", self.function, arguments)
        with attributed(f"{type(self).__name__}({self.name})"):
            try:
                result = jax.eval_shape(
                    lambda *given: self.function(*given), *[np.zeros(3, np.float32)] * len(arguments)
                )
            except (TypeError, jax.errors.JAXIndexError) as error:
                raise InputError(f"JAX cannot trace {self.name}: {str(error).splitlines()[0]} {advice}") from error
        if getattr(result, "shape", None) != shape:
            raise InputError(f"for vectors of 3, {self.name} gives {result} and must give shape {shape}. {advice}")

    @property
    def spec(self) -> str:
        return f"{self.kind}:{self.name}"

    def describe(self) -> str:
        return f"{self.meaning} {self.name}"


class _FromUtility(_FromFunction):
    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_traceable("an elementwise utility(x)", ["x"], (3,))

    def utility(self, x: Scalar) -> jax.Array:
        """The utility of each return."""
        return jnp.asarray(call_on_copies(self.function, jnp.asarray(x, float)), float)

    def _run_users_code(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        return self.utility(atoms)

    def _utility_on_host(self, x: np.ndarray) -> np.ndarray:
        with _eagerly():
            return np.asarray(self.utility(x))


class ExpectedUtility(_FromUtility):
    """E[u(Z)] for an elementwise `function` u. Its values are utilities, not returns.

    >>> from rsjax.mdp import Distribution
    >>> float(ExpectedUtility(jnp.sqrt)(Distribution([1, 9], [0.5, 0.5])))
    2.0
    """

    kind: ClassVar[str] = "utility"
    meaning: ClassVar[str] = "the expected value of the utility"

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        return (probs * jnp.where(probs > 0, self.utility(atoms), 0)).sum()

    def lipschitz(self, low: float, high: float) -> float | None:
        """The total variation of u on a grid of 10,001 points, which is exact for a monotone u."""
        utilities = self._utility_on_host(np.linspace(low, high, 10_001))
        return float(np.abs(np.diff(utilities)).sum()) if np.isfinite(utilities).all() else None


class OCE(_FromUtility):
    """The optimised certainty equivalent, max over b of b + E[u(Z − b)].

    The elementwise `function` u must be concave and non-decreasing, with u(0) = 0 and u(x) ≤ x. That is checked at
    points from ±1e-6 to ±1e6.

    >>> from rsjax.mdp import Distribution
    >>> round(float(OCE(lambda x: 2 * jnp.minimum(x, 0))(Distribution([1, 2, 3, 4], [0.25] * 4))), 9)
    1.5
    """

    monetary: ClassVar[bool] = True
    kind: ClassVar[str] = "oce"
    meaning: ClassVar[str] = "the optimised certainty equivalent of the utility"

    def __post_init__(self) -> None:
        super().__post_init__()
        side = np.geomspace(1e-6, 1e6, 241)
        x = np.concatenate([-side[::-1], [0], side])
        u = self._utility_on_host(x)
        with np.errstate(invalid="ignore", over="ignore"):  # An exponential utility overflows to -inf.
            slopes = np.diff(u) / np.diff(x)
            faults = {
                "is NaN": np.isnan(u),
                "is not 0": (x == 0) & (np.abs(u) > 1e-12),
                "exceeds x": u > x + 1e-9 * np.abs(x) + 1e-12,
                "decreases": slopes < -1e-6,
                "is not concave": np.diff(slopes) > 1e-6 * (1 + np.abs(slopes[1:])),
            }
        for fault, where in faults.items():
            if where.any():
                raise InputError(
                    f"the utility {self.name} {fault} near x = {x[where.argmax()]:.3g}. An OCE needs a concave, "
                    "non-decreasing u with u(0) = 0 and u(x) ≤ x; ExpectedUtility takes any function."
                )

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        def objective(threshold: jax.Array, probs: jax.Array) -> jax.Array:
            return threshold + (probs * self.utility(jnp.where(probs > 0, atoms - threshold, 0))).sum()

        def narrow(_: jax.Array, ends: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            # Off centre, so as to miss the atoms: at a kink of u, autodiff need not give a valid slope.
            middle = ends[0] + (ends[1] - ends[0]) * (math.pi / 6.25)
            rising = jax.grad(objective)(middle, jax.lax.stop_gradient(probs)) > 0
            return jnp.where(rising, middle, ends[0]), jnp.where(rising, ends[1], middle)

        ends = jax.lax.fori_loop(0, jnp.finfo(probs.dtype).nmant + 1, narrow, support_range(atoms * 1.0, probs))
        return jnp.maximum(*(objective(jax.lax.stop_gradient(end), probs) for end in ends))

    def lipschitz(self, low: float, high: float) -> float:
        return 0.0 - float(self._utility_on_host(np.array([low - high]))[0])


class Spectral(_FromFunction, SpectralMeasure):
    """The spectral measure of a non-negative, non-increasing `function` on (0, 1), scaled to integrate to 1.

    The spectrum is replaced by its averages over cells of width 1/4000, which are finer near 0.

    >>> from rsjax.mdp import Distribution
    >>> round(float(Spectral(lambda u: 1 - u)(Distribution([0, 1], [0.5, 0.5]))), 9)
    0.25
    """

    kind: ClassVar[str] = "spectral"
    meaning: ClassVar[str] = "the mean of the quantiles under the spectrum"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_arguments(f"the spectrum {self.name}", self.function, ["u"])
        with attributed(f"Spectral({self.name})"):
            _integrate(self.function, self.name)

    def distortion(self, u: Scalar) -> jax.Array:
        return jnp.interp(u, *_integrate(self.function, self.name))

    def _run_users_code(self, atoms: jax.Array, probs: jax.Array) -> Array:
        return _integrate(self.function, self.name)[1]

    def lipschitz(self, low: float, high: float) -> float | None:
        knots, weights = _integrate(self.function, self.name)
        first, second = np.diff(weights[:3]) / np.diff(knots[:3])
        return (high - low) * float(first) if first <= second * (1 + 1e-6) else None


def _integrate(spectrum: Callable[..., Any], name: str) -> tuple[np.ndarray, np.ndarray]:
    """Knots from 0 to 1, and the distortion at each."""
    knots = np.concatenate([[0], np.geomspace(1e-15, 1 / _SPECTRUM_CELLS, 400)[:-1], np.arange(1, _SPECTRUM_CELLS + 1)])
    knots[-_SPECTRUM_CELLS:] /= _SPECTRUM_CELLS
    nodes, weights = np.polynomial.legendre.leggauss(4)
    u = (knots[:-1, None] + np.diff(knots)[:, None] * (nodes + 1) / 2).ravel()
    with _eagerly():
        try:
            heights = np.broadcast_to(np.asarray(spectrum(u), np.float64), u.shape)
        except (TypeError, ValueError):  # It takes one number at a time.
            values = [spectrum(point) for point in u.tolist()]
            for value in (value for value in values if not isinstance(value, numbers.Number)):
                if not is_array(value) or np.ndim(value):
                    raise InputError(f"the spectrum {name} gives {outline(value)}; it must give one number.") from None
            heights = np.array(values, np.float64)
    if (wrong := ~np.isfinite(heights) | (heights < 0)).any() or not heights.any():
        raise InputError(
            f"the spectrum {name} is {heights[wrong.argmax()]:g} at {u[wrong.argmax()]:.3g}; on (0, 1) it must be "
            "finite, at least 0, and somewhere positive."
        )
    if (rising := np.diff(heights) > 1e-9 * heights[1:]).any():
        raise InputError(
            f"the spectrum {name} rises near {u[rising.argmax()]:.3g}; it must not increase, since 0 is the worst "
            "outcome. For a spectrum over losses, pass lambda u: spectrum(1 - u)."
        )
    integral = np.append(0, (heights.reshape(-1, len(nodes)) @ weights * np.diff(knots)).cumsum())
    return knots, integral / integral[-1]


class Functional(_FromFunction):
    """Any function of the distribution: `function(atoms, probs)`, written with `jax.numpy`, for ascending returns.

    Some probabilities may be 0. The planner needs the function to be differentiable in `probs`, and gives no upper
    bound. `constant` is the Lipschitz constant, if you know one.

    >>> from rsjax.mdp import Distribution
    >>> def mean_variance(atoms, probs):
    ...     return probs @ atoms - probs @ (atoms - probs @ atoms) ** 2
    >>> float(Functional(mean_variance)(Distribution([0, 1], [0.5, 0.5])))
    0.25
    """

    kind: ClassVar[str] = "function"
    meaning: ClassVar[str] = "the function"
    _sees_all_atoms: ClassVar[bool] = True

    constant: float | None = static(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_traceable("function(atoms, probs) -> number", ["atoms", "probs"], ())
        if self.constant is not None:
            check_number("constant", self.constant, at_least=0)

    def value(self, atoms: jax.Array, probs: jax.Array) -> jax.Array:
        return jnp.asarray(call_on_copies(self.function, atoms, probs), float)

    def lipschitz(self, low: float, high: float) -> float | None:
        return self.constant
