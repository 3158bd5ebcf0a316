"""Units as Slurm jobs, or as processes on this machine, through submitit."""

import contextlib
import dataclasses
import functools
import io
import json
import math
import shutil
import signal
import sys
import time
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rsjax.core import InputError, RsjaxWarning, check_choice, check_count, memory_budget
from rsjax.errors import ClusterError
from rsjax.sweep.devices import UNLIMITED, Device, Share, Workers, budget_within, own_cores
from rsjax.sweep.executors import Engine, Units, library, within
from rsjax.sweep.resources import Estimate
from rsjax.sweep.slurm import JobParameters, LocalQueue, SlurmQueue

if TYPE_CHECKING:
    from submitit import AutoExecutor, Job

_CARD_BYTES = 12 * 10**9  # JAX may use three quarters of a card of 16 GB.
_SECONDS_AFTER_A_REFUSAL = 30.0


@dataclasses.dataclass(frozen=True)
class Submitit(Engine):
    """One Slurm job for each unit, through submitit.

    Attributes:
        cluster: "slurm", or "local" for processes on this machine.
        units: The most jobs.
        retries: How often in a row a job is sent again after it failed, or was stopped before it had saved any work.
            One that was stopped after saving some, as by its time limit, is always sent again.
        parameters: For submitit's ``update_parameters``, such as `timeout_min`, `cpus_per_task` or `slurm_partition`.
            By default a job asks for an hour, one CPU and the memory that its blocks need.
    """

    cluster: str = "slurm"
    units: int = 16
    retries: int = 2
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        check_choice("cluster", self.cluster, ["slurm", "local"])
        check_count("units", self.units)
        check_count("retries", self.retries, at_least=0)
        JobParameters(self.parameters)

    def _asks(self, needs: Estimate | None) -> dict[str, Any]:
        given = JobParameters(self.parameters)
        return given.for_slurm(needs) if self.cluster == "slurm" else given.for_local()

    def _describe(self, needs: Estimate) -> str:
        if self.cluster == "local":
            return f"{needs.units} on this machine, which divide its cores and the budget between them"
        asks = ", ".join(f"{name} = {json.dumps(value, default=str)}" for name, value in self._asks(needs).items())
        return f"{needs.units} for Slurm, each with {asks}"

    def _workers(self, memory: int | str | None) -> Workers:
        given, local = JobParameters(self.parameters), self.cluster == "local"
        if gpus := given.gpus if not local or "gpus_per_node" in self.parameters else 0:
            device, slots = Device("gpu", "GPU", memory_budget(memory or _CARD_BYTES)), gpus
            assumed = (
                "" if memory else "each GPU has 16 GB. For larger blocks, set memory to three quarters of a card's."
            )
        else:
            device, slots = Device(), own_cores() if local else given.cpus or 1
            assumed = "the jobs have no GPU, since the parameters ask for none."
            if not local and given.cpus is None:
                assumed += " Blocks are cut for one CPU in each, and cpus_per_task would say how many there are."
        if local:  # submitit gives every process the same GPUs, so one process takes them all.
            return Workers(device, slots, memory_budget(memory), 1, 1 if gpus else self.units, True, assumed)
        if given.limit is not None:
            budget = budget_within(given.limit, memory)
        else:  # A job that asks for what its blocks need is not held to the memory of the login node.
            budget = UNLIMITED if memory is None and given.leaves_memory_open else memory_budget(memory)
        return Workers(device, slots, budget, self.units, self.units, False, assumed)

    def map(
        self, function: Callable[[bytes], object], units: Sequence[bytes], folder: Path
    ) -> Generator[int, None, None]:
        """Submit the units as one job array. Its logs are kept only if it fails."""
        units = Units.of(units)
        asks = self._asks(units.needs)
        logs, asked = folder / "submitit", JobParameters(asks)
        engine = self._engine(logs, asks)
        if self.cluster == "slurm":
            queue: LocalQueue = SlurmQueue(asked.value("clusters"))
            share = Share(asked.cpus, asked.limit)
        else:
            queue, share = LocalQueue(), Share(of_machine=len(units), of_allocation=len(units))
        call = functools.partial(_in_a_job, share, function)
        jobs = dict(enumerate(_submit(engine, call, units, asks)))
        failures, due = dict.fromkeys(jobs, 0), dict[int, float]()
        try:
            while jobs or due:
                time.sleep(0.1)
                ended = queue.ended(jobs.values())
                for index in [index for index, job in jobs.items() if job.job_id in ended]:
                    job = jobs.pop(index)
                    # A job that is stopped leaves no result. One that raises does, and would raise again.
                    if (returned := job.paths.result_pickle.exists()) and job.task(0).exception() is None:
                        yield index
                        continue
                    failures[index] = 0 if units.advanced(index) and not returned else failures[index] + 1
                    if failures[index] > self.retries:
                        raise ClusterError(_obituary(job, ended[job.job_id], returned, failures[index], logs))
                    due[index] = time.monotonic()
                for index in [index for index, moment in due.items() if moment <= time.monotonic()]:
                    try:
                        (jobs[index],) = _submit(engine, call, [units[index]], asks)
                        del due[index]
                    except InputError as refusal:  # The same job was accepted before, so this may pass.
                        failures[index] += 1
                        due[index] = time.monotonic() + _SECONDS_AFTER_A_REFUSAL * failures[index]
                        if failures[index] > self.retries:
                            raise ClusterError(str(refusal)) from None
                        warnings.warn(f"{refusal} It will be sent again.", RsjaxWarning, stacklevel=2)
        finally:
            queue.cancel(jobs.values())
        shutil.rmtree(logs, ignore_errors=True)

    def _engine(self, logs: Path, asks: dict[str, Any]) -> "AutoExecutor":
        unlimited = {f"{self.cluster}_max_pickle_size_gb": math.inf}
        try:
            engine = library("submitit", "slurm").AutoExecutor(logs, cluster=self.cluster, **unlimited)
            engine.update_parameters(**asks)
        except InputError:
            raise
        except (RuntimeError, NameError, ValueError, AssertionError, TypeError) as error:
            raise InputError(f"submitit cannot use cluster {self.cluster!r} as configured: {error}") from None
        return engine


def _submit(
    engine: "AutoExecutor", call: Callable[[bytes], object], units: Sequence[bytes], asks: dict[str, Any]
) -> list[Any]:
    errors = library("submitit.core.utils", "slurm")
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # submitit prints a refusal as well as raising it.
            return list(engine.map_array(call, units))
    except (errors.FailedJobError, errors.FailedSubmissionError) as error:
        raise InputError(
            f"Slurm refused a job with the executor's parameters {asks}: {' '.join(str(error).split()).rstrip('.')}."
        ) from None


def _obituary(job: "Job[None]", state: str, raised: bool, times: int, logs: Path) -> str:
    """Why a job will not be sent again."""
    what = "failed" if raised else f"stopped ({state}) before it had saved any work"
    advice = "" if raised else " If it lacks time or memory, raise timeout_min or mem_gb."
    last_lines = (job.stderr() or job.stdout() or "").strip().splitlines()[-8:]
    ending = "".join(f"\n  {line}" for line in last_lines)
    tries = "its only try" if times == 1 else f"the last of {times} tries"
    return (
        f"job {job.job_id} {what}, on {tries}.{advice} Its logs are in {logs}{', and end:' if ending else '.'}{ending}"
    )


def _in_a_job(share: Share, function: Callable[[bytes], object], unit: bytes) -> None:
    """Run a unit so that it saves and exits when it is cancelled or its time is nearly up.

    submitit would ignore the first, and take the second for an error.
    """
    warning = signal.Signals[f"SIG{library('submitit', 'slurm').JobEnvironment.USR_SIG}"]
    signal.signal(warning, lambda *_: sys.exit("The job was told that its time is nearly up."))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("The job was told to stop."))
    within(share, function, unit)
