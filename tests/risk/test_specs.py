import re

import pytest

from rsjax import InputError, risk


@pytest.mark.parametrize("form", risk.SPECS)
def test_every_listed_form_has_an_example_that_round_trips(form):
    example = re.search(r"\((\S+)\)$", risk.SPECS[form])[1] if ":" in form else form
    measure = risk.parse(example)
    assert measure.spec == example
    assert measure.describe() != example


def test_case_and_spaces_do_not_matter():
    assert risk.parse(" CVaR-Mix: 0.1 = 0.7, 1 = 0.3 ").spec == "cvar-mix:0.1=0.7,1=0.3"
    assert risk.parse("cvar:.1").describe() == "the mean of the worst 10%"


def test_a_measure_from_a_function_is_named_after_it():
    assert risk.ExpectedUtility(abs).spec == "utility:abs"
    assert risk.Spectral(lambda u: 1 - u, name="gini").spec == "spectral:gini"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("cvr:0.1", "Did you mean 'cvar'"),
        ("cvar", "write cvar:TAU, such as cvar:0.1"),
        ("cvar:0,1", "write cvar:TAU"),
        ("cvar:ten", "write cvar:TAU"),
        ("cvar:10", r"in risk 'cvar:10', tau is 10.*0.1 for 10%"),
        ("mean:1", "write mean alone"),
        ("entropic:inf", "aversion is inf"),
        ("cvar-mix:", "write cvar-mix:TAU=WEIGHT"),
        ("cvar-mix:0.1,0.5", "write cvar-mix:TAU=WEIGHT"),
        ("cvar-mix:0.1=1,0.5", "write cvar-mix:TAU=WEIGHT"),
        ("oce:mine", r"risk.OCE\(function\)"),
        (0.1, "give a measure"),
    ],
)
def test_a_bad_spec_says_what_to_write(spec, message):
    with pytest.raises(InputError, match=message):
        risk.parse(spec)
