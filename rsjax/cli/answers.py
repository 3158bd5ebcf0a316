"""What `rsjax solve` finds for one risk measure, and how it is put in words and in JSON."""

import dataclasses
import math
import textwrap
from typing import Any

import numpy as np

from rsjax import bellman
from rsjax.bellman.planners import planner_for
from rsjax.mdp import MDP, Distribution, Policy
from rsjax.risk import Mean, RiskMeasure

_MOST_STARTS = 8
_LIMITS = {"time": "time (--seconds)", "memory": "memory (--memory)", "method": "a sharper method"}


@dataclasses.dataclass(frozen=True)
class Scored:
    """How the user's own policy does."""

    score: bellman.Score
    mean: float
    distribution: Distribution


@dataclasses.dataclass(frozen=True)
class Answer:
    """Everything that was asked about one risk measure. `spec` is as the user typed it."""

    spec: str
    solution: bellman.Solution
    frontier: bellman.Frontier | None
    rival: Scored | None


def answer(spec: str, mdp: MDP, risk: RiskMeasure, rival: Policy | None, *, frontier: bool, **accuracy: Any) -> Answer:
    """Solve `mdp`; if asked, score the policy `rival` and trace the frontier of a CVaR."""
    solution = bellman.solve(mdp, risk, **accuracy)
    scored = None
    if rival is not None:
        mean = bellman.score(mdp, rival, Mean()).value
        scored = Scored(bellman.score(mdp, rival, risk), mean, bellman.evaluate(mdp, rival))
    curve = bellman.frontier(solution.mdp, vars(risk)["tau"], **accuracy) if frontier else None
    return Answer(spec, solution, curve, scored)


def describe_problem(source: str, mdp: MDP) -> str:
    """The sizes, the start and every terminal state: a mistyped id looks like one."""
    discount = f", discount {mdp.discount:g}" if mdp.discount < 1 else ""
    horizon = "no horizon" if mdp.endless else f"horizon {mdp.horizon}"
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


def describe(found: Answer, rival_name: str) -> str:
    """An answer in words."""
    solution, lattice, sense = found.solution, found.solution.mdp.lattice, found.solution.sense
    limit = f"; wider than was asked, for lack of {_LIMITS[solution.limit]}" if solution.limit else ""
    lines = [
        f"{found.spec}: {solution.risk.describe()}",
        _line("value", _bounded(solution, "the optimum and this policy's true value lie") + limit),
        _line("mean", f"{solution.mean:.7g}"),
        _line("policy", "Markov" if solution.policy.is_markov else f"may depend on the {sense} so far"),
        _line("method", solution.method),
    ]
    if solution.unfinished is not None:
        lines.append(_line("horizon", f"it comes before a terminal state with probability {solution.unfinished:.4g}"))
    if solution.rounded:
        rounded = f"{'discounted ' * (solution.mdp.discount < 1)}{sense}s go to multiples of {lattice.step:g}"
        spared = "the mean above is" if planner_for(solution.risk)._uses_lattice else "the value and the mean are"
        lines.append(_line("rounding", f"{rounded} (--resolution); {spared} not rounded"))
    if found.rival is not None:
        value, mean = _bounded(found.rival.score, "its true value lies"), found.rival.mean
        lines.append(_line("scored", f"{rival_name} gets {value}, with mean {mean:.7g}"))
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
        "horizon": None if mdp.endless else mdp.horizon,
        "discount": mdp.discount,
        "resolution": mdp.lattice.step if solution.rounded or mdp.lattice.exact else None,
        "rounded": solution.rounded,
        "start": [{"state": state, "probability": chance} for state, chance in _starts(mdp)],
        "terminal": _terminal(mdp),
    }
    if found.rival is not None:
        data["scored"] = {**_bounds(found.rival.score), "mean": float(found.rival.mean)}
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


def _bounds(result: Any) -> dict[str, float | None]:
    values = {name: getattr(result, name) for name in ("value", "lower", "upper")}
    return {name: float(x) + 0.0 if x is not None and math.isfinite(x) else None for name, x in values.items()}


def _bounded(result: Any, subject: str) -> str:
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


def _starts(mdp: MDP) -> list[tuple[Any, float]]:
    return [(mdp.labels.states[index], float(mdp.start[index])) for index in np.flatnonzero(mdp.start)]


def _terminal(mdp: MDP) -> list[Any]:
    return [mdp.labels.states[index] for index in np.flatnonzero(mdp.terminal)]


def _id(item: Any) -> str:
    text = str(item)
    return text if text.isprintable() and "," not in text else repr(text)


def _line(name: str, text: str) -> str:
    first, rest = f"  {name}".ljust(12), " " * 12
    return textwrap.fill(
        text, 120, initial_indent=first, subsequent_indent=rest, break_long_words=False, break_on_hyphens=False
    )
