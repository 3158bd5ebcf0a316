import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rsjax import Distribution, InputError, risk
from tests.risk import definitions
from tests.risk.definitions import MEASURES, WITHOUT_CONSTANT, only_quick

pytestmark = pytest.mark.usefixtures("quick_compile")


def uniform(atoms):
    return Distribution(atoms, np.full(len(atoms), 1 / len(atoms)))


MIXED = Distribution([4, 5, 1, 2, -1, -2], [0.1, 0.2, 0.3, 0.1, 0.3, 0])
THREE = Distribution([1, 2, 3], [0.2, 0.3, 0.5])


@pytest.mark.parametrize(
    ("distribution", "spec", "expected", "tolerance"),
    [
        # Published in the tests and docstrings of RiskMeasures.jl.
        *[(MIXED, f"cvar:{tau}", value, 1e-12) for tau, value in {0.01: -1, 0.5: -0.2, 0.6: 0, 1: 1.6}.items()],
        *[(MIXED, f"var:{tau}", value, 0) for tau, value in {0.01: -1, 0.4: 1, 0.5: 1, 0.701: 4}.items()],
        (uniform([0, 1]), "var:0.3", 0, 0),
        (uniform([0, 1]), "var:0.5", 1, 0),
        (uniform([1, 2, 3, 4, 5]), "cvar:0.4", 1.5, 1e-12),
        (uniform([1, 2, 3, 4, 5]), "evar:0.4", 1.2942, 1e-4),
        (THREE, "entropic:0", 2.3, 1e-12),
        (THREE, "entropic:1", 1.9728, 1e-4),
        # Mistakes that other tools have made.
        (uniform([0, -1, -2, -3, -4]), "cvar:0.25", -3.8, 1e-12),
        (uniform(range(1, 11)), risk.CVaR(1 - 0.9), 1, 1e-12),
        (uniform(range(1, 11)), risk.VaR(1 - 0.9), 2, 0),
        (uniform([-100, -101, -102, -103]), "entropic:1", -102.0538953, 1e-7),
        (Distribution([1000, 0], [1, 0]), "entropic:1", 1000, 0),
        (THREE, "entropic:1e-12", 2.3, 1e-11),
        (THREE, "entropic:-1e6", 3, 1e-6),
        (Distribution([0, 1], [1e-20, 1]), "cvar:1e-19", 0.9, 1e-12),
    ],
)
def test_known_values_in_both_precisions(distribution, spec, expected, tolerance):
    measure = risk.parse(spec)
    assert measure(distribution) == pytest.approx(expected, abs=tolerance)
    single = jax.jit(type(measure).value)(measure, np.float32(distribution.atoms), np.float32(distribution.probs))
    assert single.dtype == np.float32
    assert single == pytest.approx(expected, abs=tolerance + 1e-6, rel=1e-6)


def random_distributions(count=40, size=20):
    """Distributions on one set of atoms, with many zeros; the first few are point masses."""
    random = np.random.default_rng(0)
    probs = random.dirichlet(np.full(size, 0.5), count) * (random.random((count, size)) < 0.6)
    probs[:3] = np.eye(size)[[0, 7, -1]]
    return np.sort(random.uniform(-3, 4, size)), probs / probs.sum(1, keepdims=True)


@pytest.mark.parametrize("name", only_quick(MEASURES.keys() - {"oce-kinked", "spectrum"}, MEASURES))
def test_measure_matches_its_definition_and_its_lipschitz_constant(name):
    measure, definition = MEASURES[name]
    atoms, probs = random_distributions()
    expected = definition(np.broadcast_to(atoms, probs.shape), probs)
    np.testing.assert_allclose([measure(Distribution(atoms, row)) for row in probs], expected, atol=1e-9)
    np.testing.assert_allclose(BATCHED(measure, np.float32(atoms), np.float32(probs)), expected, atol=2e-5)

    constant = measure.lipschitz(atoms[0], atoms[-1])
    assert (constant is None) == (name in WITHOUT_CONSTANT)
    if constant is not None:
        distances = np.abs((probs[:, None] - probs).cumsum(-1)).max(-1)
        assert (np.abs(expected[:, None] - expected) <= constant * distances + 1e-9).all()


BATCHED = jax.jit(jax.vmap(lambda measure, atoms, probs: measure.value(atoms, probs), (None, None, 0)))


def test_lipschitz_constants_are_the_papers():
    assert risk.Mean().lipschitz(-1, 3) == 4
    assert risk.CVaR(0.25).lipschitz(-1, 3) == 16
    assert risk.Entropic(-0.5).lipschitz(-1, 3) == pytest.approx(np.expm1(2) / 0.5)
    assert risk.OCE(risk.Entropic(0.5).utility).lipschitz(-1, 3) == pytest.approx(np.expm1(2) / 0.5)
    assert risk.Spectral(lambda u: 1 - u).lipschitz(-1, 3) == pytest.approx(8)
    assert risk.Spectral(lambda u: u**-0.5).lipschitz(-1, 3) is None
    assert risk.Functional(jnp.vdot).lipschitz(-1, 3) is None


def test_a_distribution_of_costs_gives_a_cost_and_its_worst_outcomes_are_the_largest():
    costs = Distribution([1, 2, 3, 4], [0.25] * 4, "cost")
    assert risk.CVaR(0.5)(costs) == 3.5
    assert risk.VaR(0.25)(costs) == 3


@pytest.mark.parametrize("measure", [risk.CVaR(0.3), risk.MeanCVaR(0.2, 0.4), risk.Entropic(0.8), risk.Mean()], ids=str)
def test_the_utility_gives_the_measure_as_an_oce(measure):
    assert risk.OCE(measure.utility)(MIXED) == pytest.approx(measure(MIXED), abs=1e-9)


def test_an_oce_is_right_when_autodiff_gives_no_valid_slope_at_the_kink():
    measure = risk.OCE(lambda x: 0.5 * jax.nn.relu(x) - 2 * jax.nn.relu(-x))
    distribution = Distribution([0, 1, 2], [0.36, 0.54, 0.1])
    assert measure(distribution) == pytest.approx(0.5 * distribution.atoms @ distribution.probs)


def test_a_spectrum_has_a_density():
    np.testing.assert_allclose(risk.PowerSpectral(3.0).density(jnp.array([0, 0.5, 1])), [3, 0.75, 0], atol=1e-5)


def test_a_users_spectrum_may_be_unbounded():
    atoms, probs = random_distributions()
    expected = definitions.distorted(atoms[None], probs[5:6], np.sqrt)
    assert risk.Spectral(lambda u: u**-0.5)(Distribution(atoms, probs[5])) == pytest.approx(expected[0], abs=1e-4)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: risk.CVaR(0), r"tau is 0; .*\(0, 1\]"),
        (lambda: risk.EVaR(float("nan")), "tau is nan"),
        (lambda: risk.VaR(1), "VaR is infinite"),
        (lambda: risk.MeanCVaR(0.1, 2), "weight is 2"),
        (lambda: risk.CVaRMixture([0.1, 0.5], [0.5, 0.6]), "sum 1.1"),
        (lambda: risk.CVaRMixture([0.1, 0.5], [1]), "one weight per tau"),
        (lambda: risk.PowerSpectral(0.5), "exponent is 0.5"),
        (lambda: risk.Spectral(lambda u: u), "rises near"),
        (lambda: risk.Spectral(lambda u: 0.5 - u), "at least 0"),
        (lambda: risk.OCE(lambda x: x + 1), "is not 0"),
        (lambda: risk.OCE(lambda x: 2 * x), "exceeds x"),
        (lambda: risk.OCE(lambda x: x - x**2), "decreases"),
        (lambda: risk.OCE(lambda x: x - jnp.minimum(jnp.abs(x), 1) / 2), "is not concave"),
        (lambda: risk.OCE(0.1), "takes a function"),
        (lambda: risk.ExpectedUtility(np.sqrt), "jax.numpy"),
        (lambda: risk.Functional(lambda atoms, probs: atoms * probs), r"must give shape \(\)"),
        (lambda: risk.Mean()([1, 2]), "takes a Distribution"),
    ],
)
def test_bad_parameters_are_refused(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize("spec", ["cvar:0.5", "var:0.3", "mean-cvar:0.5,0.5", "power:2", "evar:0.5", "entropic:1"])
def test_atoms_in_any_order_give_the_same_value_under_jit(spec):
    measure, atoms = risk.parse(spec), np.array([3.0, 1, 2, 0])
    traced = jax.jit(lambda x: measure(Distribution(x, jnp.ones(4) / 4)))(atoms)
    assert traced == pytest.approx(0.5 if spec == "cvar:0.5" else measure(uniform([0, 1, 2, 3])), abs=1e-5)


@pytest.mark.parametrize("spec", ["cvar:0.3", "mean-cvar:0.3,0.5", "var:0.3"])
def test_a_form_with_a_threshold_gives_the_measure_even_when_traced(spec):
    @jax.jit
    def best(measure):
        form, atoms = risk.form_of(measure), jnp.asarray(MIXED.atoms)
        return jax.vmap(lambda b: form.at_threshold(b, MIXED.probs.astype("f") @ form.payoff(atoms, b)))(atoms).max()

    assert best(risk.parse(spec)) == pytest.approx(risk.parse(spec)(MIXED), abs=1e-5)


def test_a_subclass_keeps_its_form_unless_it_overrides_the_value():
    class Named(risk.CVaR):
        def describe(self):
            return "mine"

    class Changed(Named):
        def value(self, atoms, probs):
            return atoms @ probs

    assert risk.form_of(Named(0.1)).tail == (0.1, 1)
    assert type(risk.form_of(Changed(0.1))) is risk.Form


def test_a_users_measure_is_compiled_once_and_again_when_what_it_captures_changes():
    weights, traces = np.ones(5), []

    class Weighted(risk.RiskMeasure):
        def value(self, atoms, probs):
            traces.append(len(atoms))
            return jax.jit(lambda x: x @ weights)(atoms * probs)  # It takes only five atoms.

    returns = uniform([1, 2, 3, 4, 5])
    assert [Weighted()(returns) for _ in range(3)] == pytest.approx([3, 3, 3])
    assert len(traces) == 3 + 1  # Each call looks at the code, and only the first compiles it.
    weights[4] = 2
    assert Weighted()(returns) == pytest.approx(4)


@pytest.mark.parametrize(
    "utility",
    [
        lambda k, x: x * k[0],
        lambda k, x: jax.lax.cond(x[0] > 0, lambda: x * k[0], lambda: x),
        lambda k, x: x * jax.pure_callback(functools.partial(np.array, k[0], x.dtype), x[0]),
    ],
    ids=["number", "branch", "callback"],
)
def test_a_change_in_the_last_digits_is_seen_however_numpy_prints(utility):
    k = [1.0]
    measure = risk.ExpectedUtility(lambda x: utility(k, x))
    with np.printoptions(precision=2):
        assert measure(uniform([1])) == 1
        k[0] += 1e-12
        assert measure(uniform([1])) == k[0]


def test_a_utility_may_capture_a_random_key():
    keys = [jax.random.key(0)]
    measure = risk.ExpectedUtility(lambda x: x + jax.random.key_data(keys[0])[1])
    assert measure(uniform([1])) == 1
    keys[0] = jax.random.key(2)
    assert measure(uniform([1])) == 3
