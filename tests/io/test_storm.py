"""PRISM and JANI models, against outcomes worked out from their text and against Storm's own means."""

import gzip
import json
import math
import sys

import pytest

import rsjax
from rsjax import InputError, TooLargeError
from tests.io.models import ROAD
from tests.io.outcomes import outcomes, start, terminal

pytest.importorskip("stormpy")

ASKED = {"goal": "home", "cost": "minutes", "params": {"jam": 0.1}}
FIRST, JAM, HOME, LATE = "x=0 & late=false", "x=1 & late=true", "x=2 & late=false", "x=2 & late=true"
EXPECTED = {
    (FIRST, "fast", JAM, 10): 0.1,
    (FIRST, "fast", HOME, 10): 0.9,
    (FIRST, "slow", HOME, 16): 1,
    (JAM, "road.3", LATE, 30.5): 1,
}


def jani(first=2, second=2, kind="mdp"):
    """A coin that is tossed until it shows heads, and pays `first` or `second` on the way."""

    def destination(location, heads, paid):
        assignments = [{"ref": "heads", "value": heads}, {"ref": "paid", "value": paid}]
        return {"location": location, "probability": {"exp": 0.5}, "assignments": assignments}

    edges = [
        {
            "location": "up",
            "action": "toss",
            "destinations": [destination("up", False, first), destination("down", True, second)],
        },
        {"location": "up", "destinations": [destination("down", True, 9) | {"probability": {"exp": 1}}]},
    ]
    locations = [{"name": "up"}, {"name": "down", "transient-values": [{"ref": "done", "value": True}]}]
    variables = [
        {"name": "heads", "type": "bool", "initial-value": False},
        {"name": "done", "type": "bool", "initial-value": False, "transient": True},
        {"name": "paid", "type": "real", "initial-value": 0, "transient": True},
    ]
    automaton = {"name": "coin", "locations": locations, "initial-locations": ["up"], "edges": edges}
    system = {"elements": [{"automaton": "coin"}], "syncs": [{"synchronise": ["toss"], "result": "toss"}]}
    parts = {"actions": [{"name": "toss"}], "variables": variables, "automata": [automaton], "system": system}
    return json.dumps({"jani-version": 1, "name": "coin", "type": kind, **parts})


@pytest.fixture
def load(tmp_path, capfd):
    def load(text=ROAD, **options):
        (path := tmp_path / "road.txt").write_bytes(text if isinstance(text, bytes) else text.encode())
        return rsjax.load(path, **ASKED | options)

    yield load
    assert capfd.readouterr().out == "", "Storm's log would spoil the output of --json"


@pytest.mark.parametrize("goal", ["home", '"home"', "x=2", "x=far", "there", '"home" & !"never"'])
def test_states_and_actions_keep_their_names(load, goal):
    mdp = load(goal=goal)
    assert (outcomes(mdp), start(mdp), set(terminal(mdp))) == (EXPECTED, {FIRST: 1}, {HOME, LATE})
    assert (mdp.labels.sense, mdp.horizon) == ("cost", math.inf)


@pytest.mark.parametrize(
    "text",
    [
        gzip.compress(ROAD.encode()),
        ROAD.replace("\n", "\r\n").encode("utf-16"),
        ROAD.replace("\nmdp\n", "\n"),
        ROAD.replace("\nmdp\n", "\nnondeterministic\n"),
    ],
    ids=["gzip", "Windows", "no kind", "old keyword"],
)
def test_other_ways_of_saving(load, text):
    assert outcomes(load(text, params={"jam": "1/10"})) == EXPECTED


def test_a_reward_is_maximised_and_a_structure_with_no_name_has_its_number(load):
    mdp = load(cost=None, reward="2", goal=None, horizon=4, start="late=true&x = 1")
    assert (mdp.labels.sense, mdp.horizon, start(mdp)) == ("reward", 4, {JAM: 1})
    assert outcomes(mdp) == {(JAM, "road.3", LATE, 1): 1, (LATE, "road.4", "x=3 & late=true", 1): 1}


def test_two_commands_with_one_label_stay_two_actions(load):
    mdp = load(ROAD.replace("[slow] x=0", "[fast] x=0").replace("[slow] true : 16;", ""))
    assert mdp.labels.actions == ("fast (road.1)", "fast (road.2)", "road.3")


def test_a_markov_chain_draws_among_its_commands_and_keeps_their_costs_apart(load):
    expected = {(FIRST, JAM, 10): 0.05, (FIRST, HOME, 10): 0.45, (FIRST, HOME, 16): 0.5, (JAM, LATE, 30.5): 1}
    found = outcomes(load(ROAD.replace("\nmdp\n", "\ndtmc\n")))
    assert {(state, to, cost): chance for (state, _, to, cost), chance in found.items()} == expected


def test_a_dead_end_is_no_cheap_way_out(load):
    text = ROAD.replace("[] x=1 -> (x'=far);", "[] x=1 -> (x'=3);")
    assert outcomes(load(text)) == {(FIRST, "slow", HOME, 16): 1}
    assert (FIRST, "fast", JAM, 10) in outcomes(load(text, horizon=5))
    with pytest.raises(InputError, match=r"no policy .* is sure to reach the goal"):
        load(text.replace("[slow] x=0", "[slow] false"))
    with pytest.raises(InputError, match=r"no policy .* is sure to reach the goal"):
        load(text.replace("\nmdp\n", "\ndtmc\n"))


def test_jani(load):
    up, down = "coin=up & heads=false", "coin=down & heads=true"
    found = outcomes(load(jani(), goal="done", cost="paid", params={}))
    assert found == {(up, "toss", up, 2): 0.5, (up, "toss", down, 2): 0.5, (up, "coin.1", down, 9): 1}


REFUSED = {
    "no goal": (ROAD, {"goal": None}, "give a goal .* labels: home, never"),
    "unknown goal": (ROAD, {"goal": "hmoe"}, "Did you mean 'home'.*home, never.*condition"),
    "unknown label": (ROAD, {"goal": '"away" | x=1'}, "unknown label.*'away'.*home, never"),
    "a goal that is a number": (ROAD, {"goal": "x"}, "goal"),
    "a goal out of reach": (ROAD, {"goal": "never"}, "no state in which the goal never holds"),
    "a goal at the start": (ROAD, {"goal": "x=0"}, "starts in a state in which the goal"),
    "a start that is two": (ROAD, {"start": "x=2"}, "2 states with x=2; give one start"),
    "no structure": (ROAD, {"cost": None}, r"--cost.*--reward.*It has: minutes, 2\."),
    "two structures": (ROAD, {"reward": "2"}, "give one reward structure"),
    "unknown structure": (ROAD, {"cost": "minute"}, "Did you mean 'minutes'"),
    "no constant": (ROAD, {"params": {}}, "needs a value for jam, such as --param jam="),
    "unknown constant": (ROAD, {"params": {"jams": 0.1}}, "Did you mean 'jam'"),
    "fixed constant": (ROAD, {"params": {"jam": 0.1, "far": 3}}, "gives far a value of its own"),
    "text as a constant": (ROAD, {"params": {"jam": "often"}}, "jam .* 'often'; it must be a number"),
    "a fraction as a count": (ROAD.replace("far = 2", "far"), {"params": {"jam": 0.1, "far": 2.5}}, "a whole number"),
    "a probability over 1": (ROAD, {"params": {"jam": 1.5}}, "Storm cannot read.*[Pp]robabilit"),
    "a sum below 1": (ROAD.replace("1-jam", "0.5"), {}, "Storm cannot read.*sum"),
    "a variable out of range": (ROAD.replace("(x'=1)", "(x'=x+7)"), {}, "Storm cannot read.*out-of-bounds"),
    "syntax": (ROAD.replace("x=1 ->", "x=1 >-"), {}, "Storm cannot read .*road.txt: .*11:"),
    "cut short": (ROAD[:150], {}, "not a whole PRISM model"),
    "two starts": (ROAD.replace(" init 0", "").replace(" init false", "") + "init x=0 endinit", {}, "2 initial states"),
    **{
        kind: (ROAD.replace("\nmdp\n", f"\n{kind}\n"), {}, f"kind {kind.upper()}")
        for kind in ("ctmc", "pomdp", "pta", "smg")
    },
    "JANI of another kind": (jani(kind="ma"), {}, "kind MA"),
    "JANI, cut short": (jani()[:-9], {}, "not valid JANI"),
    "JANI with no automata": ('{"jani-version": 1, "type": "mdp"}', {}, "Storm cannot read"),
    "a cost that Storm would average": (jani(1, 3), {"cost": "paid"}, "different amounts of paid"),
}


@pytest.mark.parametrize(("text", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_input_is_refused_with_what_the_model_has(load, text, options, message):
    with pytest.raises(InputError, match=message):
        load(text, **options)


def test_a_model_too_large_for_memory_is_not_explored_to_its_end(load, monkeypatch):
    monkeypatch.setattr("rsjax.io.storm.memory_budget", lambda: 1_500_000)
    with pytest.raises(TooLargeError, match="over 1,000 states"):
        load(ROAD.replace("[0..3]", "[0..2000000000]").replace("x=far -> (x'=3)", "x>=far -> (x'=x+1)"), goal="x<0")


def test_without_stormpy_the_message_says_how_to_get_it(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "stormpy", None)
    with pytest.raises(InputError, match=r"GPL.*pip install 'stormpy"):
        load()


@pytest.mark.parametrize(
    ("name", "options", "mean"),
    [
        ("csma.2-2.prism", {"goal": "all_delivered"}, 66.99932286),
        ("csma.2-2.jani", {"goal": "all_delivered"}, 66.99932286),
        ("consensus.2.prism", {"goal": "finished", "cost": "steps", "params": {"K": 16}}, 3072),
        ("firewire.false.prism", {"goal": "done", "params": {"delay": 3, "deadline": 200}}, 138.25),
        ("wlan.2.prism", {"goal": "s1=12 & s2=12", "params": {"COL": 0}}, 1325),
    ],
)
def test_public_models_have_the_means_that_storm_gives(data, name, options, mean):
    mdp = rsjax.load(data / "checkers" / "sources" / name, **{"cost": "time", **options})
    assert rsjax.solve(mdp, "mean").value == pytest.approx(mean, abs=1e-6)
