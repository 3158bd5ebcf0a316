"""A sweep is the stored one if its users' code computes the same, wherever that code and its constants are kept."""

import functools
import json
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import rsjax
from rsjax import InputError, RsjaxWarning, agents, hypotheses, risk
from rsjax.mdp import Distribution
from rsjax.sweep.store import behaviour, manifest
from rsjax.sweep.store.fingerprint import describe
from rsjax.sweep.store.traces import Digest
from tests.sweep.toys import Greedy, bandit

pytestmark = pytest.mark.usefixtures("quick_compile")
LAW = Distribution([0, 1], [0.3, 0.7])

# Each defines u(x) = -exp(-kx) with k = 1, and then a statement that makes k 2 and leaves u the same object.
HIDING_PLACES = {
    "attribute": ("s = types.SimpleNamespace(k=1.0)\nu = lambda x: -jnp.exp(-s.k * x)", "s.k = 2.0"),
    "callable": ("class U:\n def __call__(s, x): return -jnp.exp(-s.k * x)\nu = U(); u.k = 1.0", "u.k = 2.0"),
    "owner": ("class O:\n def u(s, x): return -jnp.exp(-s.k * x)\no = O(); o.k = 1.0; u = o.u", "o.k = 2.0"),
    "slot": ("class O:\n __slots__ = 'k'\no = O(); o.k = 1.0\nu = lambda x: -jnp.exp(-o.k * x)", "o.k = 2.0"),
    "class attribute": ("class O: k = 1.0\nu = lambda x: -jnp.exp(-O.k * x)", "O.k = 2.0"),
    "global": ("k = 1\nu = lambda x: -jnp.exp(-k * x)", "k = 2"),
    "module": ("import mine\nmine.k = 1.0\nu = lambda x: -jnp.exp(-mine.k * x)", "mine.k = 2.0"),
    "late import": ("import mine as m\nm.k = 1.0\ndef u(x):\n from mine import k\n return -jnp.exp(-k * x)", "m.k = 2"),
    "helper": ("import mine\nmine.f = lambda x: x\nu = lambda x: -jnp.exp(-mine.f(x))", "mine.f = lambda x: x + x"),
    "keyword": ("def u(x, *, k=1.0): return -jnp.exp(-k * x)", "u.__kwdefaults__['k'] = 2.0"),
    "dict": ("d = {'a': [1.0]}\nu = lambda x: -jnp.exp(-d['a'][0] * x)", "d['a'][0] = 2.0"),
    "array": ("a = np.zeros(500); a[7] = 1\nu = lambda x: -jnp.exp(-jnp.sum(a) * x)", "a[300] = 1"),
    "series": ("import pandas\ns = pandas.Series([1.0])\nu = lambda x: -jnp.exp(-s[0] * x)", "s[0] = 2.0"),
    "odd neighbours": (
        "import weakref\nd = [1.0, np.ma.masked, weakref.proxy(set())]\nu = lambda x: -jnp.exp(-d[0] * x)",
        "d[0] = 2.0",
    ),
    "partial": ("d = [1.0]\nu = functools.partial(lambda d, x: -jnp.exp(-d[0] * x), d)", "d[0] = 2.0"),
    "jit": ("k = 1.0\nu = jax.jit(lambda x: -jnp.exp(-k * x))", "k = 2.0"),
}


def script(text):
    namespace = {"__name__": "__main__", "types": types, "functools": functools, "jax": jax, "jnp": jnp, "np": np}
    namespace |= {"rsjax": rsjax, "agents": agents, "Greedy": Greedy}
    exec(text, namespace)
    return namespace


@pytest.fixture(autouse=True)
def mine(monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", types.ModuleType("mine"))


def sweep(out, **changes):
    arguments = {"problems": bandit(), "agents": agents.Uniform(), "risks": "mean", "episodes": 4, "seeds": 1}
    return rsjax.run(**arguments | changes, out=out)


def upgrade(monkeypatch):
    """Stand in for another JAX, which traces every function in another way."""
    monkeypatch.setattr(behaviour, "_installed", lambda: b"newer")
    monkeypatch.setattr(Digest, "operations", "other")


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_changed_constant_is_seen_in_the_same_process_wherever_it_hides(place):
    definition, change = HIDING_PLACES[place]
    namespace = script(definition)
    measure = risk.ExpectedUtility(namespace["u"])

    def part():
        return behaviour.Part("float64", [(behaviour._measure, (measure, np.linspace(0, 1, 33)))])

    assert measure(LAW) == pytest.approx(-0.3 - 0.7 * np.exp(-1))
    described = part()._digest
    stored = {"toolchain": behaviour._toolchain(), "operations": described.operations}
    stored |= {"constants": described.constants.values, "sketches": described.sketches.values}
    assert part().change(stored, "u") is None
    exec(change, namespace)
    assert measure(LAW) == pytest.approx(-0.3 - 0.7 * np.exp(-2))
    assert part().change(stored, "u")


def test_a_changed_measure_is_refused_and_a_new_folder_gets_the_new_answer(tmp_path, monkeypatch):
    namespace = script(HIDING_PLACES["attribute"][0])
    measure = risk.ExpectedUtility(namespace["u"])
    before = sweep(tmp_path / "old", risks=measure)
    namespace["s"].k = 2.0
    with pytest.raises(InputError, match=r"a number in the code of risk\.utility:lambda was -1 and is now -2"):
        sweep(tmp_path / "old", risks=measure)
    # Uniform play wins with probability 0.55, and the best arm with 0.7.
    fresh = sweep(tmp_path / "new", risks=measure)
    assert fresh.cumulative_regret[..., -1].item() == pytest.approx(4 * 0.15 * (1 - np.exp(-2)), rel=1e-5)
    upgrade(monkeypatch)
    with pytest.raises(InputError, match="was -1 and is now -2"):
        sweep(tmp_path / "old", risks=measure)
    namespace["s"].k = 1.0
    xr.testing.assert_identical(sweep(tmp_path / "old", risks=measure), before)


def test_a_measure_that_captures_an_array_runs_and_resumes_whatever_was_traced_before(tmp_path):
    weights = np.array([0.1, 0.7])
    measure = risk.ExpectedUtility(lambda x: jnp.minimum(x[..., None] * weights, 0.3).sum(-1))
    sweep(tmp_path, risks=measure)
    jax.clear_caches()
    assert sweep(tmp_path, risks=measure, episodes=6).played_episodes == 2


def test_a_changed_spectrum_is_integrated_again():
    power = [1]
    measure = risk.Spectral(lambda u: (1 - u) ** power[0])
    assert measure(LAW) == pytest.approx(0.7**2)
    power[0] = 2
    assert measure(LAW) == pytest.approx(0.7**3)


AGENT = """
class Coin(rsjax.Policy):
    lead: jax.Array
    def action_probs(self, step, observation, so_far):
        return jax.nn.softmax(jnp.array([0.25, 1.0]) * self.lead)

class Mine(agents.Agent):
    WAIT = 5000
    def prepare(self, task, risk):
        return np.full(40, 1.5)
    def init(self, context, key):
        return context.prepared[0]
    def plan(self, context, state, key):
        lead = jnp.maximum(state, 2.0)
        return agents.Decision(Coin(jnp.where(context.episode < self.WAIT, state, lead)))
    def update(self, context, state, decision, trajectory, key):
        return state + trajectory.reward[0]
"""


def test_an_agent_is_known_by_what_it_computes(tmp_path, monkeypatch):
    def run(text, **changes):
        return sweep(tmp_path, agents=script(text)["Mine"](), **changes)

    run(AGENT)
    # The tests turn the warning into an error, so the changed agent is not played.
    for old, new in [("5000", "5001"), ("maximum", "minimum"), ("0.25", "0.26"), ("1.5)", "1.501)")]:
        with pytest.raises(RsjaxWarning, match=r"the code of agents\.Mine.*so Mine is played again"):
            run(AGENT.replace(old, new))
    moved = "__name__ = 'elsewhere'  # A comment.\n" + AGENT.replace("lead", "margin").replace("WAIT", "DELAY")
    assert run(moved, episodes=6).played_episodes == 2
    upgrade(monkeypatch)
    with pytest.raises(RsjaxWarning, match="now gives other values"):
        run(AGENT.replace("0.25", "0.3"))
    with pytest.raises(RsjaxWarning, match="was 5000 and is now 5001"):
        run(AGENT.replace("5000", "5001"))
    assert run(AGENT, episodes=9).played_episodes == 3


def test_an_environment_is_known_by_what_it_computes(tmp_path):
    text = """
class Walk(rsjax.Environment):
    horizon, num_actions, return_range, pay = 2, 2, (0.0, 9.0), 1.0
    def reset(self, key):
        return jnp.zeros(1), 0
    def step(self, key, state, action):
        return jnp.zeros(1), state, self.pay + 0 * action, False
"""
    world = script(text)["Walk"]
    assert sweep(tmp_path / "old", problems=world(), rollouts=10).monte_carlo_value[..., -1] == pytest.approx(2)
    world.pay = 3.0
    with pytest.raises(InputError, match=r"the code of problems\.problem was 1 and is now 3"):
        sweep(tmp_path / "old", problems=world(), rollouts=10)
    assert sweep(tmp_path / "new", problems=world(), rollouts=10).monte_carlo_value[..., -1] == pytest.approx(6)


def test_a_hypothesis_class_is_known_by_what_it_computes(tmp_path):
    class Mine(hypotheses.ModelClass):
        weight = 1.0

    class Weighed(Greedy):
        def init(self, context, key):
            return {"pulls": jnp.ones(2) * context.task.models.weight, "paid": jnp.zeros(2)}

    problem = rsjax.Problem(bandit(), models=Mine.of([bandit(), bandit(0.2)]))
    sweep(tmp_path, problems=problem, agents=Weighed())
    Mine.weight = 2.0
    with pytest.raises(RsjaxWarning, match=r"agents\.Weighed on problems\.problem was 1 and is now 2"):
        sweep(tmp_path, problems=problem, agents=Weighed())


def test_a_change_behind_a_callback_is_seen_at_the_probes():
    scale = [1.0]

    def call(x, key):
        return (jax.pure_callback(lambda x: x * np.float32(scale[0]), x, x),)

    def part():
        return behaviour.Part("float32", [(call, np.ones(3, np.float32))])

    stored = part().record()
    assert part().change(stored, "f") is None
    scale[0] = 1.1
    assert "other values" in part().change(stored, "f")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [3, 10_000])
def test_rounding_is_no_change_and_a_huge_entry_hides_none(size, dtype):
    def differs(first, second):
        old, new = Digest(), Digest()
        old.add(first), new.add(second)
        changes = new.constants.first_change(old.constants.values) or new.sketches.first_change(old.sketches.values)
        return old.operations != new.operations or changes is not None

    rng = np.random.default_rng(0)
    array = np.append(rng.uniform(1, 2, size), -1e30).astype(dtype)
    assert not differs(array, array * (1 + 2 * np.finfo(dtype).eps * rng.choice([-1, 1], size + 1)).astype(dtype))
    for index in rng.choice(size + 1, 3):
        assert differs(array, np.where(np.arange(size + 1) == index, array * dtype(1.01), array))
    assert differs(array, array[::-1])


def test_a_sweep_that_stored_only_the_source_goes_on_unless_its_optimum_has_moved(tmp_path):
    namespace = script(HIDING_PLACES["attribute"][0])
    measure = risk.ExpectedUtility(namespace["u"])

    sweep(tmp_path, risks=measure)
    agent = describe(agents.Uniform(), "agents.Uniform", source=True)
    inputs = {"the list of agents": "['Uniform']", "the list of problems": "['problem']", "risk": repr([measure.spec])}
    inputs |= agent | describe(measure, f"risk.{measure.spec}", source=True)
    released = {"format": "rsjax sweep", "version": 1, "episodes": 4, "inputs": inputs, "resolved": {"other": ""}}
    (tmp_path / "sweep.json").write_text(json.dumps(released))
    namespace["s"].k = 2.0
    with pytest.raises(InputError, match=r"the optimum of utility:lambda on problem was -0\.5575"):
        sweep(tmp_path, risks=measure)
    namespace["s"].k = 1.0
    assert sweep(tmp_path, risks=measure, episodes=6).played_episodes == 2
    assert manifest.read_manifest(tmp_path).members["risk"][0].computed
