"""The answer of every complexity measure."""

from collections.abc import Iterable
from typing import NamedTuple

TIE = 1e-9  # Two distances that differ by less than this share count as equal, so that rounding decides nothing.
NOISE = 1e-12  # A difference of probabilities below this is rounding error.


class Bounds(NamedTuple):
    """A lower and an upper bound on a whole number.

    Attributes:
        lower: The number is at least this.
        upper: The number is at most this.
    """

    lower: int
    upper: int

    @property
    def exact(self) -> bool:
        """Whether the two bounds meet."""
        return self.lower == self.upper


def largest(parts: Iterable[Bounds]) -> Bounds:
    """Bounds on the largest of several numbers."""
    lowers, uppers = zip(*parts, strict=True)
    return Bounds(max(lowers), max(uppers))
