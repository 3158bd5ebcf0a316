"""What an agent optimised, where that is not the measure that it is scored by, and the settings chosen for it."""

from collections.abc import Iterable

import numpy as np
import xarray as xr

_MEANS = {"mean", "cvar:1", "entropic:0", "entropic:-0", "evar:1", "power:1", "wang:0", "cvar-mix:1=1"}
UNKNOWN = "objective unknown"
EITHER = " or "  # It joins the objectives of an agent whose tuning chose different ones on different problems.


def mismatch(results: xr.Dataset, agent: str, risk: str) -> str:
    """Nothing if the agent optimised this measure, and else a few words such as "optimises the mean"."""
    if "optimised" not in results:
        return UNKNOWN
    (recorded,) = texts(results, "optimised", agent=[agent], risk=[risk]) or [""]
    specs = list(dict.fromkeys(_in_words(spec) for spec in recorded.split(EITHER)))
    if not recorded or specs == [_in_words(risk)]:  # There is no record where the agent did not run.
        return ""
    return UNKNOWN if "unknown" in specs else f"optimises {EITHER.join(specs)}"


def remark(agent: str, words: str) -> str:
    """An agent's name with its `mismatch`, as a clause."""
    return words and (f"the objective of {agent} is unknown" if words == UNKNOWN else f"{agent} {words}")


def settings_chosen(results: xr.Dataset, agent: str, problems: Iterable[str], risk: str) -> str:
    """What tuning chose for this agent on these problems."""
    found = list(filter(None, texts(results, "chosen", agent=[agent], problem=problems, risk=[risk])))
    return "varies by problem" if len(found) > 1 else "".join(found)


def texts(results: xr.Dataset, name: str, **place: Iterable[str]) -> list[str]:
    """The distinct texts of a variable at these labels, even if a selection has dropped their dimensions."""
    if name not in results.variables:
        return []
    values = results[name].sel({key: list(labels) for key, labels in place.items() if key in results[name].dims})
    return list(dict.fromkeys(text for text in np.ravel(values).tolist() if isinstance(text, str)))


def _in_words(spec: str) -> str:
    name, _, numbers = spec.partition(":")
    neutral = name == "mean-cvar" and (numbers.startswith("1,") or numbers.endswith(",0"))
    return "the mean" if neutral or spec in _MEANS else spec
