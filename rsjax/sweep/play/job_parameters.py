"""What a user's parameters for submitit ask of Slurm, and what rsjax asks for where they are silent."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from rsjax.core import InputError, check_count, check_number
from rsjax.sweep.plan.resources import PROCESS_BYTES, Estimate

_MINUTES = 60  # A job that runs out of time is sent again, and short jobs fit most partitions and start sooner.
_GPU_PROCESS_BYTES = 4 * 10**9  # CUDA's libraries are loaded on the host too.
_GIB = 2**30


@dataclasses.dataclass(frozen=True)
class JobParameters:
    """submitit takes a setting under a general name, with the prefix "slurm_", or among the additional parameters."""

    given: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.given, Mapping) or not all(isinstance(name, str) for name in self.given):
            raise InputError(f"parameters is {self.given!r}; it must map submitit's names to values.")
        if (minutes := self._settings.get("timeout_min")) is not None:
            check_count("timeout_min", minutes, at_least=0)
        _ = self.cpus, self.limit  # Each checks what it reads.

    def value(self, *names: str) -> Any:
        """The value of the first of these settings that is given, or None."""
        settings = self._settings
        return next((settings[name] for name in names if settings.get(name, False) is not False), None)

    @property
    def _settings(self) -> dict[str, Any]:
        given = sorted(self.given.items(), key=lambda item: item[0].startswith("slurm_"))  # The prefix wins.
        settings = {name.removeprefix("slurm_"): value for name, value in given if value is not None}
        if not isinstance(additional := settings.get("additional_parameters", {}), Mapping):
            raise InputError(f"slurm_additional_parameters is {additional!r}; it must map sbatch's options to values.")
        settings |= {str(name).replace("-", "_"): value for name, value in additional.items()}
        return {name: value for name, value in settings.items() if name != "exclusive" or value is not False}

    @property
    def gpus(self) -> int:
        """The GPUs of one job."""
        count = self.value("gpus_per_task", "gpus_per_node", "num_gpus", "gpus", "gpus_per_socket")
        if count is None:
            count = next((part for part in str(self.value("gres")).split(",") if re.match(r"(gres.)?gpu\b", part)), 0)
        return int(last) if (last := str(count).rpartition(":")[2]).isdecimal() else 1

    @property
    def cpus(self) -> int | None:
        """The CPUs of one job, or None if they are left to Slurm."""
        for name, times in [("cpus_per_task", 1), ("cpus_per_gpu", max(self.gpus, 1))]:
            if (count := self.value(name)) is not None:
                return times * check_count(name, int(count) if str(count).isdecimal() else count)
        return None if {"cpus_per_task", "exclusive"} & self._settings.keys() else max(self.gpus, 1)

    @property
    def limit(self) -> int | None:
        """The bytes of memory that the user gives one job, or None."""
        for name, times in [("mem", 1), ("mem_per_cpu", self.cpus or 0), ("mem_per_gpu", self.gpus)]:
            if (size := self.value(name)) is not None:
                if not (match := re.fullmatch(r"(\d+)(?:([KMGT])B?)?", str(size).upper())):
                    raise InputError(f'{name} is {size!r}; give a whole number and a unit, such as "8G".')
                return times * int(match[1]) * 1024 ** " KMGT".index(match[2] or "M") or None  # 0 is the whole node's.
        if (size := self.value("mem_gb")) is not None:
            check_number("mem_gb", size, at_least=0)
        return int((size or 0) * _GIB) or None

    @property
    def leaves_memory_open(self) -> bool:
        """Whether it falls to rsjax to ask for memory."""
        return not {"mem_gb", "mem", "mem_per_cpu", "mem_per_gpu", "exclusive"} & self._settings.keys()

    def for_slurm(self, needs: Estimate | None) -> dict[str, Any]:
        """The parameters, with the time, the CPUs and the memory that they leave out. False leaves the last two out."""
        settings, added = self._settings.keys(), dict[str, Any]()
        if not {"timeout_min", "time"} & settings:
            added["timeout_min"] = _MINUTES
        if not {"cpus_per_task", "cpus_per_gpu", "exclusive"} & settings:
            added["cpus_per_task"] = self.cpus
        if self.leaves_memory_open:
            # A worker's budget is half of its limit.
            arrays, process = needs.memory if needs else 0, _GPU_PROCESS_BYTES if self.gpus else PROCESS_BYTES
            added["mem_gb"] = math.ceil(2 * (arrays + process) / _GIB)
        # submitit has a job warned 90 s before its limit, which would be at once for a short one.
        if isinstance(limit := self.value("time", "timeout_min"), int) and 0 < limit < 6:
            added |= {} if "signal_delay_s" in settings else {"slurm_signal_delay_s": 15 * limit}
        return added | self._passed

    def for_local(self) -> dict[str, Any]:
        """The parameters for processes on this machine, which submitit would end after two minutes."""
        return {"timeout_min": 24 * 60} | self._passed

    @property
    def _passed(self) -> dict[str, Any]:
        left_out = [name for name in ("cpus_per_task", "mem_gb") if self.given.get(name) is False]
        return {name: value for name, value in self.given.items() if name not in left_out}
