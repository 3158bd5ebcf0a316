"""The theorem for each cell of a sweep's results, which hold neither the problems nor the agents themselves."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import xarray as xr

from rsjax.analysis.assumptions import NotCoveredError, Premises
from rsjax.analysis.theorems import WITH_CONSTANTS, RegretBound, RegretRate, bound_of, rate_of
from rsjax.core import InputError, memory_budget
from rsjax.referee import referee_for
from rsjax.sweep.request.arguments import Agents, Problems, Request, Risks
from rsjax.sweep.results.outline import played_as

_CELL = "agent", "problem", "risk"


class SweepTheorems:
    """The arguments of `rsjax.run`, checked against the description of them that the results keep."""

    def __init__(self, results: xr.Dataset, problems: Problems, agents: Agents, risks: Risks | None) -> None:
        if "configuration" not in results.attrs:
            raise InputError("the results have lost their attributes; give what rsjax.run returned, or a selection.")
        self._stored = json.loads(results.attrs["configuration"])
        labels = list(self._stored["problems"])
        if not isinstance(problems, Mapping) and len(labels) > 1:
            raise InputError(f"the sweep had {len(labels)} problems; give them as a mapping from their labels.")
        specs = np.ravel(results.risk).tolist() if risks is None else risks
        request = Request.of(problems, agents, specs, self._stored["episodes"], seeds=1, name=labels[0])
        self._results, self._problems = results, request.problems
        self._originals = dict(zip(request.problems, request.originals, strict=True))
        self._compared: set[tuple[str, str]] = set()
        # An agent's name is its label with the settings that were swept. Either may have been given as the label.
        self._agents = {name: entry.agent for entry in request.entries for name in (entry.label, entry.name)}
        self._risks = {risk.spec: risk for risk in request.risks}

    def of(self, labels: Mapping[str, str], episodes: np.ndarray) -> RegretBound | RegretRate | str:
        """One cell's bound or rate at these episodes, and last at the end of the sweep. Or else why it has none."""
        problem = self._checked("problems", self._problems, labels["problem"])
        agent = self._checked("agents", self._agents, played_as(self._results, *(labels[name] for name in _CELL)))
        if labels["risk"] not in self._risks:
            raise InputError(f"risks lacks {labels['risk']!r}; give the measures that rsjax.run was given.")
        self._check_optimum(labels)
        try:
            given = Premises.of(problem, agent, self._risks[labels["risk"]], [*episodes, self._stored["episodes"]])
        except NotCoveredError as error:
            return error.reason
        return bound_of(given) if given.theorem in WITH_CONSTANTS else rate_of(given)

    def _checked(self, kind: str, given: Mapping[str, Any], label: str) -> Any:
        if label not in given:
            raise InputError(f"the {kind} lack {label!r}; give those that rsjax.run was given, with their labels.")
        if repr(given[label]) != (stored := self._stored[kind].get(label)):
            raise InputError(f"{label!r} is {given[label]!r}, but the sweep ran {stored}; give the same one.")
        return given[label]

    def _check_optimum(self, labels: Mapping[str, str]) -> None:
        """A description gives only a problem's sizes. Its optimum tells it from another seed or other parameters."""
        if (cell := (labels["problem"], labels["risk"])) in self._compared:
            return
        mdp = self._problems[cell[0]].mdp
        with jax.enable_x64(True):
            found = referee_for(mdp).for_measure(self._risks[cell[1]], self._originals[cell[0]].mdp, memory_budget())[1]
        ends, slack = self._results[["optimum_lower", "optimum_upper"]], 1e-6 * mdp.lattice.width
        low, high = ends.sel({name: labels[str(name)] for name in ends.dims}).to_array().values
        low, high = (-high, -low) if mdp.labels.sense == "cost" else (low, high)
        if found.value - found.below > high + slack or low > found.value + found.above + slack:
            raise InputError(
                f"{cell[0]!r} is not the problem that the sweep ran: its optimum under {cell[1]} is another one. Give "
                "the same problem, with the same seed and parameters."
            )
        self._compared.add(cell)
