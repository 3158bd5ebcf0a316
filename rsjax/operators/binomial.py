"""Binomial and multinomial draws that stay exact for 10¹⁵ trials, and for the least probabilities.

`jax.random.binomial` subtracts logarithms of size n log n, and so loses the tails long before that. Here each uniform
number is Threefry's hash of where it is used: a row, a boundary within that row, and an attempt. So the native kernel,
which skips the rows that are empty, makes the very same draws.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p

from rsjax.core import Array, Index, InputError, PyTree, Scalar, jit
from rsjax.core.numerics import resize
from rsjax.core.xla.tuning import in_any_run

Words = tuple[jax.Array, jax.Array]  # A key of Threefry, as two 32-bit words.

MOST_CATEGORIES = 2**24  # A boundary shares one word with the attempt.
_LEAST_REJECTED_MEAN, _MOST_ATTEMPTS = 10, 127
_STIRLING = [math.lgamma(k + 1) - (k + 0.5) * math.log(k + 1) + k + 1 - math.log(math.tau) / 2 for k in range(10)]


@jit
def multinomial(key: jax.Array, n: Scalar, probs: Array) -> jax.Array:
    """How often each of K categories occurs in `n` [...] independent trials with these `probs` [..., K], as floats.

    The counts are whole numbers up to 2⁵³ in float64, and up to 2²⁴ in float32. `probs` need not sum to 1.

    >>> float(multinomial(jax.random.key(0), 1000, jnp.array([0.2, 0.0, 0.8])).sum())
    1000.0
    """
    shape, size = jnp.broadcast_shapes(jnp.shape(n), probs.shape[:-1]), probs.shape[-1]
    n, probs = jnp.broadcast_to(n, shape).ravel(), jnp.broadcast_to(probs, (*shape, size)).reshape(-1, size)
    counts = split(words_of(key), jnp.arange(len(n)), n.astype(float), probs.astype(float))
    return counts.reshape(*shape, size)


def binomial(key: jax.Array, n: Scalar, p: Scalar) -> jax.Array:
    """The successes in `n` independent trials of probability `p`, as in `multinomial`."""
    return multinomial(key, n, jnp.stack([p, 1 - p], -1))[..., 0]


def words_of(key: jax.Array) -> Words:
    """Two words from a key of any kind."""
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    return first, second


def hashed(words: Words, first: Index, second: Index) -> Words:
    """Threefry's hash of two numbers."""
    high, low = threefry2x32_p.bind(*jnp.broadcast_arrays(*words, jnp.uint32(first), jnp.uint32(second)))
    return high, low


def split(words: Words, row: jax.Array, n: jax.Array, probs: jax.Array) -> jax.Array:
    """`multinomial` for n [R] and `probs` [R, K], where `row` [R] numbers the rows.

    Each round halves the ranges of categories by one binomial draw. It uses only sums of probabilities, and no
    differences, so a tiny one keeps all its digits.
    """
    if (size := probs.shape[-1]) > MOST_CATEGORIES:
        raise InputError(f"a multinomial draw has {size:,} categories, and the limit is {MOST_CATEGORIES:,}.")
    if not (rounds := (size - 1).bit_length()):
        return n[:, None] * (probs > 0)
    masses = [resize(probs, 1 << rounds)]  # Of the 1, 2, 4, … categories from each on.
    for width in 2 ** np.arange(rounds - 1):
        masses.append(masses[-1] + jnp.roll(masses[-1], -width, -1))

    def halve(counts: jax.Array, of_round: PyTree) -> tuple[jax.Array, None]:
        width, mass = of_round
        boundary, upper = jnp.arange(1 << rounds) + width, jnp.roll(mass, -width, -1)
        kept = share(words, row[:, None], boundary, counts, mass, upper)
        return kept + jnp.roll(counts - kept, width, -1), None

    counts = resize((n * (probs.sum(-1) > 0))[:, None], 1 << rounds)
    return jax.lax.scan(halve, counts, (2 ** np.arange(rounds), jnp.stack(masses)), reverse=True)[0][:, :size]


@jit  # The loops around it are traced several times under `jax.vmap`, and this only once.
def share(words: Words, row: Array, boundary: Array, n: jax.Array, own: jax.Array, other: jax.Array) -> jax.Array:
    """How many of `n` trials fall to the probability `own`, and not to `other`."""
    p = jnp.where(own + other > 0, jnp.minimum(own, other) / (own + other), 0)

    def uniform(index: Index) -> jax.Array:
        high, low = hashed(words, row, jnp.uint32(boundary) << 8 | jnp.uint32(index))
        if n.dtype != jnp.float64:
            return ((high >> 9) + 0.5) * 2.0**-23
        return (high.astype(float) * 2.0**20 + (low >> 12) + 0.5) * 2.0**-52

    def attempt(progress: PyTree) -> PyTree:
        turn, k = progress
        return turn + 1, jnp.where(k < 0, _by_rejection(n, p, uniform(2 * turn), uniform(2 * turn + 1)), k)

    few = n * p < _LEAST_REJECTED_MEAN
    k = jnp.where(few, _by_inversion(n * few, p, uniform(0)), -1)
    _, k = jax.lax.while_loop(lambda now: in_any_run((now[1] < 0).any()) & (now[0] < _MOST_ATTEMPTS), attempt, (0, k))
    return jnp.where(own <= other, k, n - k)


def _by_inversion(n: jax.Array, p: jax.Array, u: jax.Array) -> jax.Array:
    """The least k whose CDF reaches `u`, for a small mean."""

    def short(progress: PyTree) -> jax.Array:
        k, chance, left = progress
        return (left > chance) & (k < n) & (chance > 1e-20)

    def count_on(progress: PyTree) -> PyTree:
        k, chance, left = progress
        more = k + 1, chance * ((n - k) / (k + 1) * (p / (1 - p))), left - chance
        return jax.tree.map(lambda new, old: jnp.where(short(progress), new, old), more, progress)

    first = jnp.zeros_like(u), jnp.exp(n * jnp.log1p(-p)), u
    return jax.lax.while_loop(lambda progress: in_any_run(short(progress).any()), count_on, first)[0]


def _by_rejection(n: jax.Array, p: jax.Array, v: jax.Array, other: jax.Array) -> jax.Array:
    """One attempt of Hörmann's (1993) method BTRD, for p ≤ 1/2 and a mean of 10 or more. It gives -1 if it fails.

    A point (u, v) under a transformed hat is accepted at once in a central box, where one uniform number serves.
    """
    deviation = jnp.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * deviation
    a, sure, mode = -0.0873 + 0.0248 * b + 0.01 * p, 0.92 - 4.2 / b, jnp.floor((n + 1) * p)
    central, edge = v <= 0.86 * sure, v / sure - 0.93
    u = jnp.select([central, v >= sure], [v / sure - 0.43, other - 0.5], jnp.copysign(0.5, edge) - edge)
    v, margin = jnp.where(v >= sure, v, other * sure), 0.5 - jnp.abs(u)
    # The distance d from the mode is rounded by itself, since the mean may leave few digits for a fraction.
    d = jnp.floor((2 * a / margin + b) * u + (n * p - mode + 0.5))
    k = mode + d
    log_ratio = (  # log P(k) / P(mode), in terms no larger than d.
        (n - mode + 0.5) * jnp.log1p(d / (n - k + 1))
        - (mode + 0.5) * jnp.log1p(d / (mode + 1))
        + d * jnp.log(p / (1 - p) * (n - k + 1) / (k + 1))
        + (_stirling(mode) + _stirling(n - mode) - _stirling(k) - _stirling(n - k))
    )
    under = jnp.log(v * (2.83 + 5.1 / b) * deviation / (a / margin**2 + b)) <= log_ratio
    return jnp.where((k >= 0) & (k <= n) & (central | under), k, -1)


@jit
def _stirling(k: jax.Array) -> jax.Array:
    """log k! − (k + ½) log(k + 1) + (k + 1) − ½ log 2π, from a table where its series is not yet exact."""
    x = 1 / (k + 1)
    series = x * (1 / 12 - x * x * (1 / 360 - x * x * (1 / 1260 - x * x / 1680)))
    return jnp.where(k < len(_STIRLING), jnp.asarray(_STIRLING)[k.clip(0, len(_STIRLING) - 1).astype(int)], series)
