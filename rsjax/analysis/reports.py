"""Statistics as the command line prints them, and the sentences that qualify them in any report."""

import math
from collections.abc import Iterator, Sequence

import pandas as pd
import xarray as xr

from rsjax.analysis import statistics
from rsjax.analysis.results import (
    REGRET,
    VALUE,
    at_most,
    check_whole,
    first_few,
    is_bracketed,
    quantity,
    reference_of,
    rounding,
    values_at,
)
from rsjax.analysis.samples import Runs
from rsjax.analysis.statistics import ADVICE, EXPONENT_ERROR, TRY
from rsjax.sweep.results_file import CHOSEN, GAP, REGRET_ERROR, ROUNDING_STEP

_FEW_SAMPLES = 8  # A 95% percentile interval misses a normal mean one time in 8 with 7 samples, and one in 5 with 4.


def describe(
    results: xr.Dataset,
    variable: str | None = None,
    over: str | None = None,
    compare: Sequence[str] | None = None,
    exponent: bool = False,
    quarters: bool = False,
    scaling: str | None = None,
) -> str:
    """The statistics that are asked for, or else the summary, with whatever a reader must know to read them rightly."""
    check_whole(results)
    runs, tables, notes = Runs.of(results, variable, over), list[str](), list[str]()
    final = f"{runs.name} after {runs.episodes[-1]:,} episodes"

    def add(subject: str, frame: pd.DataFrame, about: Runs = runs) -> None:
        tables.append(f"{subject} and its 95% interval over {spread(frame, about.unit)}\n{_text(frame)}")
        notes.extend(caveats(frame, about))

    if compare:
        frame = statistics.compare(results, *compare, variable=variable, over=over)
        add(f"{frame.pop('first')[0]} less {frame.pop('second')[0]}, in {final}: the mean paired difference", frame)
    if exponent:
        frame = statistics.exponent(results, over=over)
        add(f"{REGRET} in the episode: the exponent", frame, Runs.of(results, REGRET, over))
    if quarters:
        subject = f"regret in the first and the last quarter of {runs.episodes[-1]:,} episodes: the last's mean"
        add(subject, statistics.quarters(results, over=over), Runs.of(results, REGRET, over))
    if scaling:
        add(f"{final}: its exponent in {scaling}", statistics.scaling(results, scaling, variable=variable, over=over))
    if not tables:
        frame = statistics.summary(results, variable=variable, over=over)
        if runs.name in (VALUE, GAP) and any(found := [reference_of(results, row) for row in frame.to_dict("records")]):
            frame["optimum"] = ["{:.5g} ({})".format(*reference) if reference else "" for reference in found]
        add(f"{final}: the mean", frame)
        notes.extend(_advice(frame))
    return "\nnote: ".join(["\n\n".join(tables), *dict.fromkeys(notes)])


def _advice(frame: pd.DataFrame) -> Iterator[str]:
    """A sentence for each piece of advice in a summary. It names the agents, and their cells unless it is all."""
    for advice in filter(None, frame[ADVICE].unique() if ADVICE in frame else ()):
        agents = []
        for agent, own in frame[frame[ADVICE] == advice].groupby("agent", sort=False):
            cells = own[[name for name in ("problem", "risk") if frame[name].nunique() > 1]].apply(" ".join, axis=1)
            agents.append(f"{agent} ({first_few(list(cells), 3)})" if len(own) < sum(frame.agent == agent) else agent)
        verdict, tries = advice.split(TRY)
        yield f"{first_few(agents, 6)} did {verdict.replace('uniform', 'the uniform policy')}. Try {tries}."


def _text(frame: pd.DataFrame) -> str:
    """A frame without the columns that would say nothing, or that its heading or a note puts in words."""
    idle = [name for name in (CHOSEN, "note") if name in frame and not frame[name].any()]
    idle += [name for name in ("problem", "samples") if frame[name].nunique() == 1]
    shown = frame.drop(columns=[*idle, ROUNDING_STEP, ADVICE], errors="ignore")
    for name in shown.columns.intersection([REGRET_ERROR, EXPONENT_ERROR]):
        shown[name] = ["unknown" if math.isnan(error) else at_most(error) for error in frame[name]]
    text = shown.to_string(index=False, float_format=lambda x: f"{x:.0f}" if 1e4 <= abs(x) < 1e9 else f"{x:.5g}")
    return "\n".join(map(str.rstrip, text.splitlines()))


def spread(frame: pd.DataFrame, unit: str) -> str:
    """What the intervals of a frame are over."""
    least, most = frame.samples.min(), frame.samples.max()
    if most == 1:
        return f"the rollouts of one {unit}" if frame.low.notna().any() else f"one {unit}"
    return f"{'up to ' if least < most else ''}{most:,} {unit}s"


def caveats(frame: pd.DataFrame, runs: Runs) -> Iterator[str]:
    """The sentences that qualify a frame of `statistics` about these runs."""
    results = runs.results
    if preset := results.attrs.get("preset"):
        yield f'the sweep has the preset "{preset}": rare plans and, where they apply, pooled steps and a known range.'
    if frame.samples.between(2, _FEW_SAMPLES - 1).any():
        yield f"with fewer than {_FEW_SAMPLES} samples, a bootstrap interval is too narrow."
    if REGRET_ERROR in frame:
        yield (
            "the regret error is a proved bound on how far a figure is from its exact value for these runs. It is no "
            "part of the 95% interval, and more seeds do not shrink it."
        )
    if EXPONENT_ERROR in frame:
        yield (
            "exponent_error is the most by which the regret error can move the exponent, and is no part of the 95% "
            "interval. It is unknown if a mean regret could be 0."
        )
    if "exponent" in frame and (frame.exponent.isna() | (frame.low.isna() & (frame.samples > 1))).any():
        needs = "two positive values of the coordinate, and " if "points" in frame else ""
        yield f"an exponent needs {needs}a positive mean at each point. Its interval needs that in every resample."
    if runs.name == GAP:
        yield (
            "the gap is the optimum less the Monte Carlo value of the policy at that episode. It is not cumulative "
            "regret, and the errors of both terms can take it below 0."
        )
    bracketed = is_bracketed(results)
    if loose := [risk for risk in values_at(results.risk) if any(values_at(bracketed, risk=risk))]:
        yield f"the optimum of {', '.join(loose)} is only bracketed, and the regret error includes that."
    error = float(results.rounding_error.max()) if "rounding_error" in results else 0
    if words := rounding(results, values_at(runs.data.problem)):
        subject = "the regret is that" if runs.name == REGRET else "these figures are those"
        moved = f" Rounding moves a return by at most {error:.3g}." if error else ""
        yield f"{subject} of the problem with {words}.{moved}"
    elif error:
        yield f"these figures are for rounded rewards, which move a return by at most {error:.3g}."
    if "mean" in frame and frame["mean"].isna().any():
        cause = f"the runs do not record the {quantity(runs.name)}, or that one of them failed"
        if runs.name == REGRET:
            no_table = ", or that the problem has no table" if results.optimum_lower.isnull().any() else ""
            cause = f"an agent's policy held NaN, or took an action that its state does not have{no_table}"
        yield f"NaN means that {cause}."
