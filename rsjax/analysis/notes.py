"""What a reader must be told beside a summary."""

import numpy as np
import pandas as pd
import xarray as xr

from rsjax.analysis.accuracy import rounding
from rsjax.analysis.samples import is_bracketed
from rsjax.sweep.names import GAP, REGRET_ERROR

FEW_SAMPLES = 8  # A 95% percentile interval misses a normal mean one time in 8 with 7 samples, and one in 5 with 4.


def quantity(variable: str) -> str:
    """A variable's name in words."""
    return variable.replace("_", " ").replace("monte carlo", "Monte Carlo")


def spread(frame: pd.DataFrame, unit: str) -> str:
    """What the intervals of a summary are over."""
    least, most = frame.samples.min(), frame.samples.max()
    if most == 1:
        return f"the rollouts of one {unit}" if frame.low.notna().any() else f"one {unit}"
    return f"{'up to ' * int(least < most)}{most:,} {unit}s"


def few_samples(frame: pd.DataFrame) -> list[str]:
    """A sentence, if some interval of this frame is from too few samples to be trusted."""
    few = frame.samples.between(2, FEW_SAMPLES - 1).any()
    return [f"with fewer than {FEW_SAMPLES} samples, a bootstrap interval is too narrow."] if few else []


def regret_error(frame: pd.DataFrame) -> list[str]:
    """A sentence, if this frame has a `regret_error`."""
    sentence = (
        "the regret error is a proved bound on how far a figure is from its exact value for these runs. It is no part "
        "of the 95% interval, and more seeds do not shrink it."
    )
    return [sentence] * (REGRET_ERROR in frame)


def rounded(results: xr.Dataset, variable: str) -> list[str]:
    """A sentence, if the rewards of some problem were rounded."""
    words = rounding(results, np.ravel(results.problem).tolist()) if "problem" in results.coords else ""
    error = float(results.rounding_error.max()) if "rounding_error" in results else 0
    if not words:
        return [f"these figures are for rounded rewards, which move a return by at most {error:.3g}."] * bool(error)
    subject = "the regret is that" if variable == "cumulative_regret" else "these figures are those"
    moved = f" Rounding moves a return by at most {error:.3g}." * bool(error)
    return [f"{subject} of the problem with {words}.{moved}"]


def caveats(results: xr.Dataset, frame: pd.DataFrame, variable: str) -> list[str]:
    """Sentences that qualify the summary `frame` of this variable."""
    notes = few_samples(frame) + regret_error(frame)
    if variable == GAP:
        notes.append(
            "the gap is the optimum less the Monte Carlo value of the policy at that episode. It is not cumulative "
            "regret, and the errors of both terms can take it below 0."
        )
    bracketed = is_bracketed(results)
    bracketed = bracketed.any("problem") if "problem" in bracketed.dims else bracketed
    if loose := bracketed.risk.values.ravel()[bracketed.values.ravel()].tolist():
        notes.append(f"the optimum of {', '.join(loose)} is only bracketed, and the regret error includes that.")
    notes += rounded(results, variable)
    if frame["mean"].isna().any():
        notes.append(
            "NaN means that an agent's policy held NaN, or took an action that its state does not have"
            + ", or that the problem has no table" * bool(results.optimum_lower.isnull().any())
            + "."
            if variable == "cumulative_regret"
            else f"NaN means that the runs do not record the {quantity(variable)}, or that one of them failed."
        )
    return notes
