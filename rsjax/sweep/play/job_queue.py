"""Which of submitit's jobs have ended.

submitit asks `sacct`, which a cluster need not have, and takes any state that it does not know for an end. Here a job
has ended when it has written its result, or `squeue` gives one of the final states or no longer lists it.
"""

import os
import subprocess
import time
import warnings
from collections.abc import Collection
from typing import Any

from rsjax.core import RsjaxWarning

_FINAL = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT",
}  # fmt: skip
_UNDER_WAY = {"RUNNING", "CONFIGURING", "COMPLETING"}
_USUAL_REASONS = {"None", "Priority", "Resources", "BeginTime", "JobArrayTaskLimit"}
# The controller serves the whole cluster, so it is asked ever more rarely.
_LEAST_SECONDS, _MOST_SECONDS = 1.0, 30.0
_PATIENT_SECONDS = 60.0  # An ordinary wait in the queue goes unmentioned for this long.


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
