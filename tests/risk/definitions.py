"""Each risk measure from its definition, in NumPy. A row is a distribution: unsorted returns and probabilities."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from rsjax import risk


def mean(z, p):
    return (z * p).sum(-1)


def cvar(z, p, tau):
    """Rockafellar and Uryasev's form, whose maximum is at an atom."""
    return np.max([b - mean(np.maximum(b[:, None] - z, 0), p) / tau for b in z.T], 0)


def var(z, p, tau):
    return np.max(
        [
            np.where((mean(z < t[:, None], p) <= tau + 1e-12) & (q > 0), t, -np.inf)
            for t, q in zip(z.T, p.T, strict=True)
        ],
        0,
    )


def distorted(z, p, distortion):
    order = np.argsort(z)
    cdf = np.take_along_axis(p, order, -1).cumsum(-1)
    return mean(np.take_along_axis(z, order, -1), np.diff(distortion(cdf / cdf[:, -1:]), prepend=0))


def entropic(z, p, aversion):
    exponent = np.where(p > 0, -np.reshape(aversion, (-1, 1)) * z, -np.inf)
    top = exponent.max(-1)
    return -(top + np.log(mean(np.exp(exponent - top[:, None]), p))) / aversion


def concave_maximum(function, low, high):
    """Golden section, where `best` lies between `low` and `high`, nearer to `low`."""
    ratio = (np.sqrt(5) - 1) / 2
    best = high - ratio * (high - low)
    state = np.array([low, high, best, function(best)])
    for _ in range(56):
        low, high, best, value = state
        found = function(trial := low + ratio * (high - low))
        state = np.where(found > value, [best, high, trial, found], [trial, low, best, value])
    return state[3]


def evar(z, p, tau):
    return concave_maximum(
        lambda t: entropic(z, p, 1 / t) + t * np.log(tau), np.zeros(len(z)), 3 * np.ptp(z, axis=-1) + 1
    )


def oce(z, p, utility):
    return concave_maximum(lambda b: b + mean(utility(z - b[:, None], np), p), z.min(-1), z.max(-1))


def quadratic(x, xp=jnp):
    return xp.minimum(x, 2) - xp.minimum(x, 2) ** 2 / 4


def kinked(x, xp=jnp):
    """Its kink at -0.7 puts the best threshold off any lattice in these tests."""
    return 0.3 * xp.maximum(x, 0) + 1.2 * xp.minimum(x, 0) + 3 * xp.minimum(x + 0.7, 0)


def s_shaped(x, xp=jnp):
    return xp.tanh(x - 1)


def mixture(taus, weights):
    return risk.CVaRMixture(taus, weights), lambda z, p: sum(
        w * cvar(z, p, t) for t, w in zip(taus, weights, strict=True)
    )


WITHOUT_CONSTANT = ("var", "evar", "evar-small", "wang")
MEASURES = {
    "mean": (risk.Mean(), mean),
    "cvar": (risk.CVaR(0.3), lambda z, p: cvar(z, p, 0.3)),
    "cvar-tiny": (risk.CVaR(1e-3), lambda z, p: cvar(z, p, 1e-3)),
    "cvar-whole": (risk.CVaR(1.0), mean),
    "mean-cvar": (risk.MeanCVaR(0.2, 0.4), lambda z, p: 0.4 * cvar(z, p, 0.2) + 0.6 * mean(z, p)),
    "var": (risk.VaR(0.25), lambda z, p: var(z, p, 0.25)),
    "averse": (risk.Entropic(0.8), lambda z, p: entropic(z, p, 0.8)),
    "seeking": (risk.Entropic(-0.8), lambda z, p: entropic(z, p, -0.8)),
    "neutral": (risk.Entropic(0.0), mean),
    "utility": (risk.ExpectedUtility(s_shaped), lambda z, p: mean(s_shaped(z, np), p)),
    "two-cvars": mixture([0.6, 0.1, 1.0], [0.4, 0.4, 0.2]),
    "three-cvars": mixture([0.05, 0.3, 0.8], [0.2, 0.3, 0.5]),
    "evar": (risk.EVaR(0.4), lambda z, p: evar(z, p, 0.4)),
    "evar-small": (risk.EVaR(0.01), lambda z, p: evar(z, p, 0.01)),
    "evar-whole": (risk.EVaR(1.0), mean),
    "oce-smooth": (risk.OCE(quadratic), lambda z, p: oce(z, p, quadratic)),
    "oce-kinked": (risk.OCE(kinked), lambda z, p: oce(z, p, kinked)),
    "power": (risk.PowerSpectral(2.5), lambda z, p: distorted(z, p, lambda u: 1 - (1 - u) ** 2.5)),
    "exponential": (
        risk.ExponentialSpectral(3.0),
        lambda z, p: distorted(z, p, lambda u: np.expm1(-3 * u) / np.expm1(-3)),
    ),
    "wang": (risk.Wang(0.7), lambda z, p: distorted(z, p, lambda u: ndtr(ndtri(u) + 0.7))),
    "spectrum": (risk.Spectral(lambda u: 3 if u < 0.25 else 1), lambda z, p: (cvar(z, p, 0.25) + 2 * mean(z, p)) / 3),
}


def only_quick(quick, cases):
    """The cases of a test, with all but the `quick` ones marked as slow."""
    return [pytest.param(case, marks=() if case in quick else pytest.mark.slow) for case in cases]
