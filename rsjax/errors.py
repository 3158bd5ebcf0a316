"""The errors and warnings that users are meant to read. Importing this module does not import JAX."""

import difflib
from collections.abc import Iterable

OWN_CODE = "The error is in your own code"  # The start of the note on an error that a user's code raised.


class InputError(ValueError):
    """Bad input. The message names the field, the value and the fix."""


class TooLargeError(InputError):
    """A request that would not fit in memory, refused before anything is allocated."""


class ClusterError(RuntimeError):
    """Work that a cluster could not finish. What its checkpoints hold is kept."""


class RsjaxWarning(UserWarning):
    """The work goes on, but its numbers need care in reading."""


def unknown(what: str, name: object, choices: Iterable[object]) -> InputError:
    """The error for a name that is not among `choices`, with the nearest one suggested."""
    names = [str(choice) for choice in choices]
    nearest = difflib.get_close_matches(str(name), names[:2000], n=1, cutoff=0.5)  # A million would take minutes.
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return InputError(f"unknown {what} {name!r}.{hint} The choices are: {listed or 'none'}.")
