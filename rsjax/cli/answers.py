"""What `rsjax solve` finds for one risk measure, and how it is put in words, in JSON and in files."""

import itertools
import json
import math
import os
import re
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from rsjax import bellman, io
from rsjax.bellman.planners import markov_planner
from rsjax.core import InputError, RsjaxWarning, TooLargeError
from rsjax.core.numerics import digest
from rsjax.io.files import write_csv
from rsjax.io.policy_rules import tidy
from rsjax.mdp import MDP, Distribution, Id, Policy
from rsjax.plot import solution as pictures
from rsjax.risk import Mean, RiskMeasure, form_of

_MOST_STARTS = 8
_LIMITS = {"time": "time (--seconds)", "memory": "memory (--memory)", "method": "a sharper method"}
# The files that --out writes once, and those that it writes for each risk measure.
_SHARED = ("summary.csv", "summary.json", "comparison.png")
_EACH = ("policy.npz", *map(".".join, itertools.product(["policy", "distribution", "frontier"], ["csv", "png"])))


class Rival(NamedTuple):
    """One of the user's own policies, and how it does."""

    distribution: Distribution
    score: bellman.Score
    mean: float


class Answer(NamedTuple):
    """Everything that was asked about one risk measure."""

    spec: str  # As the user typed it.
    solution: bellman.Solution
    frontier: bellman.Frontier | None
    rivals: dict[str, Rival]  # By the names of their files.


def answer(
    spec: str, mdp: MDP, risk: RiskMeasure, rivals: Mapping[str, Policy], *, frontier: bool, **accuracy: Any
) -> Answer:
    """Solve `mdp` and score the `rivals`. With `frontier`, trace that too if `risk` is a CVaR."""
    solution, form = bellman.solve(mdp, risk, **accuracy), form_of(risk)
    scored = {
        name: Rival(bellman.evaluate(mdp, own), bellman.score(mdp, own, risk), bellman.score(mdp, own, Mean()).value)
        for name, own in rivals.items()
    }
    curve = (
        bellman.frontier(solution.mdp, float(np.asarray(form.tau)), **accuracy) if frontier and form.is_cvar else None
    )
    return Answer(spec, solution, curve, scored)


def describe_problem(source: str, mdp: MDP) -> str:
    """The sizes, the start and every terminal state: a mistyped id looks like one."""
    discount = f", discount {mdp.discount:g}" if mdp.discount < 1 else ""
    horizon = "no horizon" if mdp.infinite_horizon else f"horizon {mdp.horizon}"
    costs = mdp.labels.sense == "cost"
    sense = "costs are minimised, and the worst are the costliest" if costs else "rewards are maximised"
    counts, starts = {"state": mdp.num_states, "action": mdp.num_actions}, _starts(mdp)
    sizes = ", ".join(f"{count:,} {name}{'s' * (count > 1)}" for name, count in counts.items())
    named = [_id(state) + (f" ({chance:.3g})" if len(starts) > 1 else "") for state, chance in starts[:_MOST_STARTS]]
    more = f", and {len(starts) - _MOST_STARTS:,} more" if len(starts) > _MOST_STARTS else ""
    return "\n".join(
        [
            f"{source}: {sizes}, {horizon}{discount}; {sense}",
            _line("start", ", ".join(named) + more),
            _line("terminal", ", ".join(map(_id, _terminal(mdp))) or "none"),
        ]
    )


def describe(found: Answer) -> str:
    """An answer in words."""
    solution, lattice, sense = found.solution, found.solution.mdp.lattice, found.solution.sense
    limit = f"; wider than was asked, for lack of {_LIMITS[solution.limit]}" if solution.limit else ""
    markov = solution.policy.is_markov  # type: ignore[attr-defined]  # Every policy that `solve` gives has it.
    lines = [
        f"{found.spec}: {solution.risk.describe()}",
        _line("value", _bounded(solution, "the optimum and this policy's true value lie") + limit),
        _line("mean", f"{solution.mean:.7g}"),
        _line("policy", "Markov" if markov else f"may depend on the {sense} so far"),
        _line("method", solution.method),
    ]
    if solution.unfinished is not None:
        lines.append(_line("horizon", f"it comes before a terminal state with probability {solution.unfinished:.4g}"))
    if solution.rounded:
        rounded = f"{'discounted ' * (solution.mdp.discount < 1)}{sense}s go to multiples of {lattice.step:g}"
        spared = "the value and the mean are" if markov_planner(solution.risk) else "the mean above is"
        lines.append(_line("rounding", f"{rounded} (--resolution); {spared} not rounded"))
    for name, (_, score, mean) in found.rivals.items():
        lines.append(_line("scored", f"{name} gets {_bounded(score, 'its true value lies')}, with mean {mean:.7g}"))
    if found.frontier is not None:
        lines += _describe_frontier(found.frontier)
    return "\n".join(lines)


def as_json(found: Answer) -> dict[str, Any]:
    """An answer as plain data. A bound that is not known is None."""
    solution, mdp = found.solution, found.solution.mdp
    data: dict[str, Any] = {
        "risk": found.spec,
        "description": solution.risk.describe(),
        **_bounds(solution),
        "mean": float(solution.mean),
        "sense": solution.sense,
        "exact": bool(solution.exact),
        "method": solution.method,
        "limit": solution.limit,
        "unfinished": solution.unfinished,
        "horizon": None if mdp.infinite_horizon else mdp.horizon,
        "discount": mdp.discount,
        "resolution": mdp.lattice.step if solution.rounded or mdp.lattice.exact else None,
        "rounded": solution.rounded,
        "start": [{"state": state, "probability": chance} for state, chance in _starts(mdp)],
        "terminal": _terminal(mdp),
    }
    if scores := {name: {**_bounds(score), "mean": float(mean)} for name, (_, score, mean) in found.rivals.items()}:
        data |= {"scored": next(iter(scores.values())), "scores": scores}
    if found.frontier is not None:
        data["frontier"] = frontier_rows(found.frontier)
    return data


def frontier_rows(frontier: bellman.Frontier) -> list[dict[str, Any]]:
    """Each policy of a frontier, from the best mean to the best CVaR, with the SPEC that solves for it."""
    best = float(frontier.mean[0])
    return [
        {
            "mean": float(mean),
            "cvar": float(cvar),
            "mean_given_up": abs(best - float(mean)),
            "risk": f"mean-cvar:{float(frontier.tau):.12g},{float(weight):.12g}",
        }
        for mean, cvar, weight in zip(frontier.mean, frontier.cvar, frontier.weight, strict=True)
    ]


def _describe_frontier(frontier: bellman.Frontier) -> list[str]:
    rows = frontier_rows(frontier)
    if len(rows) == 1:
        return [_line("frontier", "safety costs nothing: one policy has both the best mean and the best CVaR")]
    gain = abs(rows[-1]["cvar"] - rows[0]["cvar"])
    return [
        _line("frontier", f"the best CVaR costs {rows[-1]['mean_given_up']:.5g} of the mean, and gains {gain:.5g}"),
        f"{'mean':>24}{'CVaR':>14}{'mean given up':>16}  --risk",
        *(f"{row['mean']:24.7g}{row['cvar']:14.7g}{row['mean_given_up']:16.5g}  {row['risk']}" for row in rows),
    ]


def _bounds(result: bellman.Solution | bellman.Score) -> dict[str, float | None]:
    values = {name: getattr(result, name) for name in ("value", "lower", "upper")}
    return {name: float(x) + 0.0 if x is not None and math.isfinite(x) else None for name, x in values.items()}


def _bounded(result: bellman.Solution | bellman.Score, subject: str) -> str:
    value, lower, upper = _bounds(result).values()
    if lower == upper == value:
        return f"{value:.7g} (exact)"
    if lower is None and upper is None:
        return f"{value:.7g} (no bound is known)"
    if lower is None or upper is None:
        side = f"at or above {lower:.7g}" if upper is None else f"at or below {upper:.7g}"
        return f"{value:.7g} ({subject} {side}; no other bound is known)"
    if f"{lower:.7g}" == f"{upper:.7g}":
        return f"{value:.7g} ({subject} within {upper - lower:.1g} of this)"
    return f"{value:.7g} ({subject} between {lower:.7g} and {upper:.7g})"


def _starts(mdp: MDP) -> list[tuple[Id, float]]:
    return [(mdp.labels.states[index], float(mdp.start[index])) for index in np.flatnonzero(mdp.start)]


def _terminal(mdp: MDP) -> list[Id]:
    return [mdp.labels.states[index] for index in np.flatnonzero(mdp.terminal)]


def _id(item: Id) -> str:
    text = str(item)
    return text if text.isprintable() and "," not in text else repr(text)


def _line(name: str, text: str) -> str:
    first = f"  {name}".ljust(12)
    return textwrap.fill(first + text, 120, subsequent_indent=" " * 12, break_long_words=False, break_on_hyphens=False)


def reserve(out: Path, measures: Sequence[RiskMeasure], *, overwrite: bool) -> None:
    """Make sure, before any work is done, that the files can be written and that none would be lost."""
    taken = [name for name in _names(measures) if os.path.lexists(out / name)]
    if taken and not overwrite:
        raise InputError(f"{out / taken[0]} exists; choose another --out, or add --overwrite to replace it.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise InputError(f"--out is {out}, which cannot be written as a folder: {error.strerror}.") from None


def write(out: Path, found: Sequence[Answer]) -> list[str]:
    """Write every file, and return their names. Earlier files are replaced only once all the new ones are made."""
    try:
        with tempfile.TemporaryDirectory(dir=out, prefix=".partial-") as scratch:
            folder = Path(scratch)
            _write_summary(folder, found)
            for item in {item.solution.risk.spec: item for item in found}.values():
                _write_one(folder, item)
            names = _names([item.solution.risk for item in found])
            written = [name for name in names if (folder / name).exists()]
            for name in names:
                if name in written:
                    (folder / name).replace(out / name)
                else:  # One left by an earlier run would pass for part of this one.
                    (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"the results cannot be written to {out}: {error.strerror}.") from None
    return written


def _names(measures: Sequence[RiskMeasure]) -> list[str]:
    return [*_SHARED, *dict.fromkeys(f"{_stem(measure)}.{name}" for measure in measures for name in _EACH)]


def _stem(measure: RiskMeasure) -> str:
    """The measure's SPEC as a file name that every system allows."""
    stem = re.sub(r"[^\w.-]", "_", measure.spec)
    return stem if len(stem) <= 80 else f"{stem[:70]}_{digest(stem.encode())[:8]}"


def _write_summary(folder: Path, found: Sequence[Answer]) -> None:
    data = [as_json(item) for item in found]
    (folder / "summary.json").write_text(json.dumps(data, indent=2) + "\n")
    columns = [pd.DataFrame(data)[["risk", "sense", "value", "lower", "upper", "mean"]]]
    for number, name in enumerate(found[0].rivals, 1):
        prefix = "scored_" if number == 1 else f"scored{number}_"
        columns.append(pd.DataFrame([entry["scores"][name] for entry in data]).add_prefix(prefix))
    write_csv(folder / "summary.csv", pd.concat(columns, axis=1))
    distributions = {f"best for {item.spec}": item.solution.distribution for item in found}
    distributions |= {name: rival.distribution for name, rival in found[0].rivals.items()}
    if len(distributions) > 1:
        _picture(folder / "comparison.png", pictures.distribution, distributions)


def _write_one(folder: Path, item: Answer) -> None:
    solution, mdp, returns = item.solution, item.solution.mdp, item.solution.distribution

    def path(name: str) -> Path:
        return folder / f"{_stem(solution.risk)}.{name}"

    io.save_policy(path("policy.npz"), solution.policy, mdp)
    try:
        table = io.policy_table(mdp, solution.policy)
    except TooLargeError as error:
        warnings.warn(f"no table or picture was made for {item.spec}: {error}", RsjaxWarning, stacklevel=1)
    else:
        write_csv(path("policy.csv"), table)
        _picture(path("policy.png"), pictures.draw_policy_table, mdp, table)
    total = "return" if solution.sense == "reward" else "total_cost"
    seen = returns.probs > 0
    columns = {total: tidy(returns.atoms[seen]), "probability": returns.probs[seen], "cumulative": returns.cdf()[seen]}
    write_csv(path("distribution.csv"), pd.DataFrame(columns))
    _picture(path("distribution.png"), pictures.distribution, solution)
    if item.frontier is not None:
        write_csv(path("frontier.csv"), pd.DataFrame(frontier_rows(item.frontier)))
        _picture(path("frontier.png"), pictures.frontier, item.frontier)


def _picture(path: Path, draw: Callable[..., object], *shown: object) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    draw(*shown, ax=figure.subplots())
    figure.savefig(path, dpi=130)
