"""The results without the runs' own variables: their coordinates, the optima, and what describes the sweep."""

import importlib.metadata
import json
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from rsjax.agents import Agent, Uniform
from rsjax.agents.replan import learner_of
from rsjax.mdp import MDP, Environment
from rsjax.mdp.reach import largest_rounding_error
from rsjax.sweep.names import (
    CHOSEN,
    GAP,
    NOTHING,
    OPTIMUM,
    OPTIMUM_SOURCE,
    ROUNDING_STEP,
    RUN_DIMENSIONS,
    UNKNOWN,
    VARIANT,
)
from rsjax.sweep.plan.jobs import PreparedSweep
from rsjax.sweep.request.arguments import Request
from rsjax.sweep.request.grid import show_settings
from rsjax.version import __version__

VERSION = 1


def outline(sweep: PreparedSweep) -> xr.Dataset:
    """The results without the runs' own variables."""
    request, entries, problems = sweep.request, sweep.request.reported, sweep.request.originals
    rounding, resolution = np.transpose([_rounding(problem.mdp) for problem in problems])
    senses = [problem.mdp.labels.sense if isinstance(problem.mdp, MDP) else "reward" for problem in problems]
    costs = np.array([sense == "cost" for sense in senses])[:, None, None]
    optimum = np.where(costs, 0.0 - sweep.optimum[..., ::-1], sweep.optimum)
    ranges = {cell[1]: job.shared.task.return_range for job in sweep.problem_jobs for cell in job.cells}
    by_range = {ends: [risk.lipschitz(*ends) for risk in request.risks] for ends in set(ranges.values())}
    lipschitz = [by_range[ranges[index]] for index in range(len(problems))]
    optimised = [[_optimised(sweep, rows, risk) for risk, rows in enumerate(agent.T)] for agent in request.rows]
    dataset = xr.Dataset(
        {
            "optimum_lower": (("problem", "risk"), optimum[..., 0]),
            "optimum_upper": (("problem", "risk"), optimum[..., 1]),
            "lipschitz": (("problem", "risk"), np.array(lipschitz, float)),
            "rounding_error": ("problem", rounding),
            ROUNDING_STEP: ("problem", resolution),
            "sense": ("problem", senses),
            "optimised": (("agent", "risk"), optimised),
        },
        {
            "agent": [entry.name for entry in entries],
            "problem": list(request.problems),
            "risk": [risk.spec for risk in request.risks],
            "seed": request.seeds,
            "episode": request.points,
            "label": ("agent", [entry.label for entry in entries]),
        },
        {
            "format_version": VERSION,
            "rsjax_version": __version__,
            **{f"{name}_version": importlib.metadata.version(name) for name in ("jax", "jaxlib", "numpy")},
            "dtype": request.dtype,
            "instances": request.instances,
            "configuration": json.dumps(_configuration(request)),
            "places": json.dumps(_places(sweep)),
        },
    )
    optima, sources = sweep.references
    if np.isfinite(optima).any():
        dataset.coords.update({OPTIMUM: (("problem", "risk"), optima), OPTIMUM_SOURCE: (("problem", "risk"), sources)})
    if request.choices is not None:
        dataset[CHOSEN] = RUN_DIMENSIONS[:3], np.array(_chosen_settings(request))[request.rows]
        dataset.update(request.choices.record)
    if any(request.variants):
        dataset.coords[VARIANT] = "problem", [show_settings(variant) for variant in request.variants]
    diagnostics = {GAP, *(name for job in sweep.jobs for name in job.resources.variables)}
    _add_coordinates(dataset, "problem", request.variants, diagnostics)
    _add_coordinates(dataset, "agent", [entry.swept for entry in entries], diagnostics)
    return dataset


def _rounding(world: MDP | Environment) -> tuple[float, float]:
    """The most by which the user's resolution moves a return, and that resolution if it moves any."""
    error = largest_rounding_error(world) if isinstance(world, MDP) and not world.lattice.automatic else 0.0
    return (error, world.lattice.resolution or np.nan) if error and isinstance(world, MDP) else (0.0, np.nan)


def _optimised(sweep: PreparedSweep, rows: np.ndarray, risk: int) -> str:
    """What an agent optimised under one measure, where `rows` are its settings on each problem."""
    learner = learner_of(sweep.request.entries[rows[0]].agent)
    if type(learner).objective is Agent.objective:
        return NOTHING if type(learner) is Uniform else UNKNOWN
    specs = (
        sweep.parameters[row, problem, risk].objective.spec for row, problem in zip(*np.unique(rows, True), strict=True)
    )
    return " or ".join(dict.fromkeys(specs))


def _chosen_settings(request: Request) -> list[str]:
    """For each entry, the settings that its agent's name in the results does not show."""
    shown = (request.reported[agent].swept for agent in request.reported_as)
    return [
        show_settings({name: value for name, value in entry.swept.items() if name not in known})
        for entry, known in zip(request.entries, shown, strict=True)
    ]


def _add_coordinates(
    dataset: xr.Dataset, dimension: str, settings: Sequence[Mapping[str, Any]], diagnostics: Collection[str]
) -> None:
    """Add each swept parameter, as numbers if all its values are. A name that is taken gets a prefix."""
    for name in dict.fromkeys(name for own in settings for name in own):
        values = [own.get(name) for own in settings]
        if all(value is None or isinstance(value, numbers.Real) for value in values):
            array = np.array(values, float)
        else:
            array = np.array(["" if value is None else str(value) for value in values])
        taken = name in dataset.variables or name in diagnostics
        dataset.coords[f"{dimension}_{name}" if taken else name] = dimension, array


def _configuration(request: Request) -> dict[str, Any]:
    configuration = {
        "agents": {entry.name: repr(entry.agent) for entry in request.entries},
        "problems": {label: repr(problem) for label, problem in request.problems.items()},
        "risk": [risk.spec for risk in request.risks],
        **{name: getattr(request, name) for name in ("episodes", "seeds", "record", "dtype", "rollouts", "block_size")},
    }
    if request.choices is not None:
        played = np.array([entry.name for entry in request.entries])[request.rows].tolist()
        configuration[CHOSEN] = {entry.name: names for entry, names in zip(request.reported, played, strict=True)}
    return configuration


def configuration_of(results: xr.Dataset) -> dict[str, Any]:
    """The description of the sweep that these results carry. It is empty if they have lost it."""
    return json.loads(results.attrs.get("configuration", "{}"))


def played_as(results: xr.Dataset, agent: str, problem: str, risk: str) -> str:
    """The name of the setting that played one cell. Unless it was tuned, that is the agent's own name."""
    configuration = configuration_of(results)
    if agent not in configuration.get(CHOSEN, ()):
        return agent
    by_problem = dict(zip(configuration["problems"], configuration[CHOSEN][agent], strict=True))
    return by_problem[problem][configuration["risk"].index(risk)]


def _places(sweep: PreparedSweep) -> dict[str, dict[str, int]]:
    request, places = sweep.request, sweep.places
    return {
        "agent": {request.entries[row].name: places.agents[row] for row in np.unique(request.rows).tolist()},
        "problem": dict(zip(request.problems, places.problems, strict=True)),
        "risk": {risk.spec: place for risk, place in zip(request.risks, places.risks, strict=True)},
    }


def places_in(results: xr.Dataset) -> dict[str, dict[str, int]]:
    """Where the sweep's folder keeps the runs of each setting, problem and measure. At first that was their order."""
    if "places" in results.attrs:
        return json.loads(results.attrs["places"])
    return {kind: {name: place for place, name in enumerate(results[kind].values)} for kind in RUN_DIMENSIONS[:3]}
