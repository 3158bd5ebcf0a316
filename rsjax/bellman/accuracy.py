"""What a user asks of an answer, and what a solver hands back."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
from tqdm.auto import tqdm

from rsjax.core import InputError, check_number, memory_budget
from rsjax.mdp import MDP, Distribution
from rsjax.operators.forward.particles import TrueLaw
from rsjax.risk import RiskMeasure

DEFAULT_SHARE, DEFAULT_SECONDS = 0.02, 120.0
CLOSED = 1e-9  # A bracket this narrow, beside its value, is rounding noise, and the answer is exact.


class Found(NamedTuple):
    """A policy and its certificate, in reward units. A bound that is not known is infinite."""

    mdp: MDP
    policy: Any
    law: TrueLaw
    mean: float
    value: float
    lower: float
    upper: float
    method: str
    limit: str | None = None  # "time", "memory" or "method", if that kept the bracket wider than was asked.


@dataclasses.dataclass(frozen=True)
class Accuracy:
    """How narrow a bracket is wanted, and the time and memory that may be spent on it."""

    absolute: float
    share: float
    deadline: float
    memory: int
    progress: bool | None
    first_returns: float = np.inf  # The most returns on the first lattice that is tried, unless that is exact.

    @classmethod
    def of(
        cls,
        tolerance: float | str | None = None,
        seconds: float = DEFAULT_SECONDS,
        memory: int | str | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Check the arguments of `rsjax.solve`, and start the clock."""
        check_number("seconds", seconds, above=0)
        relative = tolerance is None or (isinstance(tolerance, str) and tolerance.strip().endswith("%"))
        try:
            number = 100 * DEFAULT_SHARE if tolerance is None else float(str(tolerance).strip().removesuffix("%"))
        except ValueError:
            number = np.nan
        if not 0 < number < np.inf:
            raise InputError(f'tolerance is {tolerance!r}; give a positive width, such as 5, or a share, such as "1%".')
        widths = (0.0, number / 100) if relative else (number, 0.0)
        return cls(*widths, time.monotonic() + seconds, memory_budget(memory), progress)

    def width(self, value: float, law: TrueLaw) -> float:
        """The widest bracket that will do."""
        return self.absolute + self.share * scale_of(value, law)

    def limit(self, seconds: float, size: float) -> str | None:
        """What rules out work that takes this many seconds and bytes, if anything does."""
        return "memory" if size > self.memory else "time" if time.monotonic() + seconds > self.deadline else None

    def steps(self, steps: Iterable[int], what: str) -> Iterable[int]:
        """`steps`, with a progress bar if they take long. By default it shows in a terminal or a notebook."""
        hidden = None if self.progress is None else not self.progress
        return tqdm(steps, what, leave=False, unit="step", delay=0 if self.progress else 1, disable=hidden)


def value_of(risk: RiskMeasure, law: TrueLaw) -> float:
    """The measure of a law, in reward units."""
    padding = -len(law.atoms) % (1 << max(len(law.atoms).bit_length() - 1, 8))  # Few lengths, so few compilations.
    origin = np.clip(0, *law.atoms[law.probs > 0][[0, -1]]) * risk.monetary  # A large constant then costs no digits.
    atoms, probs = np.pad(law.atoms - origin, (0, padding), "edge"), np.pad(law.probs, (0, padding))
    return float(origin + risk(Distribution(atoms, probs)))


def noise_of(value: float, law: TrueLaw, share: float = CLOSED) -> float:
    """The difference from `value` that is only rounding. A constant that is added to every return hardly widens it."""
    return share * min(abs(value), float(np.ptp(law.atoms[law.probs > 0]))) + 1e-14 * abs(value)


def scale_of(value: float, law: TrueLaw) -> float:
    """The size of the value or, if larger, the return's spread."""
    return max(abs(value), spread_of(value, law))


def spread_of(value: float, law: TrueLaw) -> float:
    """The range from the return's 5% to its 95% quantile.

    A huge prize does not excuse a wide bracket, so the spread counts for at most 20 times its lower half.
    """
    low, middle, high = (quantile(law, share) for share in (0.05, 0.5, 0.95))
    return min(high - low, 20 * max(abs(value), middle - low) or np.inf)


def quantile(law: TrueLaw, share: float) -> float:
    """The least return at or below which this share of the mass lies."""
    return float(law.atoms[min(int(np.searchsorted(law.probs.cumsum(), share)), len(law.atoms) - 1)])
