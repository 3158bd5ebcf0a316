"""The best values that the user gives for problems with no table."""

from collections.abc import Mapping, Sequence

import numpy as np

from rsjax.core import InputError, check_number, unknown
from rsjax.mdp import MDP, Problem
from rsjax.risk import RiskMeasure, parse

Reference = float | bool | Mapping[str, float] | Mapping[str, Mapping[str, float]] | None


def given_optima(reference: Reference, problems: Mapping[str, Problem], risks: Sequence[RiskMeasure]) -> np.ndarray:
    """[problems, risks], the values in `reference`, and NaN where it has none."""
    labels, specs = list(problems), [risk.spec for risk in risks]
    optima = np.full((len(labels), len(specs)), np.nan)
    if reference is None or reference is False:
        return optima
    nested = isinstance(reference, Mapping) and any(
        str(key) in problems or isinstance(value, Mapping) for key, value in reference.items()
    )
    if not nested and len(labels) > 1:
        raise InputError("reference is for one problem, and the sweep has several; map each label to its own.")
    for label, values in reference.items() if nested and isinstance(reference, Mapping) else [(labels[0], reference)]:
        if (label := str(label)) not in problems:
            raise unknown("problem in reference", label, labels)
        if isinstance(problems[label].mdp, MDP):
            raise InputError(f"{label!r} has a table, so its optimum is planned exactly; leave it out of reference.")
        if not isinstance(values, Mapping) and len(specs) > 1:
            raise InputError(
                f"reference is {values!r}, and the sweep has {len(specs)} risk measures; map each SPEC, such as "
                f"{specs[0]!r}, to its best value."
            )
        for risk, value in values.items() if isinstance(values, Mapping) else [(risks[0], values)]:
            if (spec := risk if risk in specs else parse(risk).spec) not in specs:
                raise unknown("risk measure in reference", spec, specs)
            check_number("reference", value, hint="It is the best value that any policy reaches.")
            optima[labels.index(label), specs.index(spec)] = value
    return optima
