"""The final scores of the tuning runs, as tuned results carry them: under names with a prefix."""

import xarray as xr

from rsjax.core import InputError
from rsjax.sweep.names import CHOSEN, TUNING

_SCORES = "cumulative_regret", "regret_error", "monte_carlo_value", "optimised"
_OWN_DIMENSIONS = frozenset(["agent", "seed", "episode"])


def tuning_record(trials: xr.Dataset) -> xr.Dataset:
    """The last episode of a tuning sweep. All that does not belong to the problem or the risk alone is renamed."""
    last = trials[[name for name in _SCORES if name in trials]].isel(episode=[-1])
    if "regret_error" in last and not (last.regret_error > 0).any():  # Stored records of exact regrets stay valid.
        last = last.drop_vars("regret_error")
    own = [name for name, part in last.variables.items() if _OWN_DIMENSIONS.intersection(part.dims)]
    record = last.drop_vars(set(last.variables) - set(own)).rename({name: f"{TUNING}{name}" for name in own})
    return record.drop_encoding().drop_attrs().load()


def is_tuned(results: xr.Dataset) -> bool:
    """Whether these results name chosen settings. In others, `chosen` may be a diagnostic of the user's."""
    return CHOSEN in results and results[CHOSEN].dtype.kind in "OUT"


def tuning_runs(results: xr.Dataset) -> xr.Dataset:
    """The last episode of the runs on which `rsjax.tune` chose its settings, as ordinary results.

    It has every setting of the agents that `results` holds. The whole curves are in the folder `tuning`.
    """
    if not is_tuned(results) or f"{TUNING}agent" not in results.dims:
        raise InputError("these results hold no tuning runs; give those of rsjax.tune, or of a file with [tune].")
    reported = [name for name, part in results.variables.items() if _OWN_DIMENSIONS.intersection(part.dims)]
    record = results.isel({f"{TUNING}agent": results[f"{TUNING}label"].isin(results.label.values).values})
    # After a selection of one agent, its name and settings are left with no dimension.
    record = record.drop_vars({*reported, CHOSEN, "optimised", "label", *_OWN_DIMENSIONS}, errors="ignore")
    names = {name: str(name).removeprefix(TUNING) for name in record.variables if str(name).startswith(TUNING)}
    return record.drop_vars(list(names.values()), errors="ignore").rename(names)
