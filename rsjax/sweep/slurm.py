"""What a job asks of Slurm, and which jobs have ended.

submitit asks `sacct`, which a cluster need not have, and takes any state that it does not know for an end. Here a job
has ended when it has written its result, or `squeue` gives one of the final states or no longer lists it.
"""

import dataclasses
import math
import os
import re
import subprocess
import time
import warnings
from collections.abc import Collection, Mapping
from typing import Any

from rsjax.core import InputError, RsjaxWarning, check_count, check_number
from rsjax.sweep.devices import PROCESS_BYTES
from rsjax.sweep.resources import Estimate

_MINUTES = 60  # A job that runs out of time is sent again, and short jobs fit most partitions and start sooner.
_GPU_PROCESS_BYTES = 4 * 10**9  # CUDA's libraries are loaded on the host too.
_GIB = 2**30
_FINAL = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
_UNDER_WAY = {"RUNNING", "CONFIGURING", "COMPLETING"}
_USUAL_REASONS = {"None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit"}
# The controller serves the whole cluster, so it is asked ever more rarely.
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 30.0
_PATIENT_SECONDS = 60.0  # An ordinary wait in the queue goes unmentioned for this long.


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


class LocalQueue:
    """Processes on this machine."""

    def ended(self, jobs: Collection[Any]) -> dict[str, str]:
        """The last state of each of these jobs that has ended, by its id."""
        return {job.job_id: "ended" for job in jobs if job.done()}

    def cancel(self, jobs: Collection[Any]) -> None:
        """Tell these jobs to stop."""
        for job in jobs:
            job.cancel(check=False)


class SlurmQueue(LocalQueue):
    """Slurm's queue, or that of the named cluster of several."""

    def __init__(self, cluster: str | None) -> None:
        cluster = cluster or os.environ.get("SBATCH_CLUSTERS")
        self._where = [f"--clusters={cluster}"] if cluster else []
        self._started = self._asked = time.monotonic()
        self._said: set[str] = set()

    def ended(self, jobs: Collection[Any]) -> dict[str, str]:
        ended, now = dict[str, str](), time.monotonic()
        if now - self._asked >= min(max((now - self._started) / 20, _LEAST_SECONDS), _MOST_SECONDS):
            ended, self._asked = self._ask(jobs), time.monotonic()
        for folder in {job.paths.folder for job in jobs}:
            written = set(folder.iterdir())  # Unlike `stat`, a listing makes NFS look again.
            ended |= {job.job_id: "ended" for job in jobs if job.paths.result_pickle in written}
        return ended

    def cancel(self, jobs: Collection[Any]) -> None:
        if jobs:
            self._call("scancel", *(job.job_id for job in jobs))

    def _ask(self, jobs: Collection[Any]) -> dict[str, str]:
        """The jobs that the controller has done with, of which there are none if it does not answer."""
        options = "--noheader", "--all", "--array", "--states=all", f"--user={os.getuid()}", "--format=%i|%T|%r"
        if (text := self._call("squeue", *options)) is None:
            return {}
        rows = [line.strip().split("|", 2) for line in text.splitlines() if line.count("|") >= 2]
        listed, ended = {name: (state, reason) for name, state, reason in rows}, {}
        for job in jobs:
            state, reason = listed.get(job.job_id, ("", ""))
            why = state if reason == "None" else f"{state} ({reason})"
            usual = state == "PENDING" and reason in _USUAL_REASONS
            if not state or state in _FINAL:
                ended[job.job_id] = state or "gone from the queue"
            elif state not in _UNDER_WAY and (not usual or time.monotonic() - self._started >= _PATIENT_SECONDS):
                self._say(state if usual else why, f"waiting for job {job.job_id}, which is {why}.")
        return ended

    def _call(self, command: str, *arguments: str) -> str | None:
        # A user's defaults for these commands would hide jobs from them.
        environment = {name: text for name, text in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
        try:
            return subprocess.run(
                [command, *self._where, *arguments], env=environment, capture_output=True, text=True, check=True
            ).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            then = "The sweep waits, and asks again." if command == "squeue" else "The jobs will stop by themselves."
            self._say(command, f"{command} failed: {str(getattr(error, 'stderr', '') or error).strip()}. {then}")
            return None

    def _say(self, subject: str, text: str) -> None:
        if subject not in self._said:
            self._said.add(subject)
            warnings.warn(text, RsjaxWarning, stacklevel=2)
