"""Timing `rsjax run` and other programs from outside, as a user meets them."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import xarray as xr


class Rate(NamedTuple):
    """Episodes a second, by the clock and by the CPU time of all threads."""

    clock: float
    cpu: float

    @classmethod
    def of(cls, episodes, seconds, cpu_seconds):
        return cls(episodes / seconds, episodes / cpu_seconds)


class Process(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    output: str


class Sweep(NamedTuple):
    process: Process
    episodes: int
    playing: float
    compiling: float

    @property
    def rate(self):
        """Episodes a second, with checkpoints and without start-up and compilation."""
        return self.episodes / self.playing


def timed(function):
    """The seconds that a call takes, by the clock and by CPU time."""
    clock, cpu = time.perf_counter(), time.process_time()
    function()
    return time.perf_counter() - clock, time.process_time() - cpu


def call(*command, **environment):
    """Run a program to its end."""
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        child = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=os.environ | environment)
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode, seconds = status, time.perf_counter() - started
        output.seek(0)
        if status:
            raise RuntimeError(output.read())
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Process(seconds, usage.ru_utime + usage.ru_stime, peak, output.read())


def rsjax_run(cache, *, seeds, episodes, agent='kind = "linear-cvar", bonus = 0.1', env='source = "zero-mean"', top=""):
    """Time one sweep at tau 0.2 through the command line, with the compilation cache in the folder `cache`."""
    with tempfile.TemporaryDirectory() as folder:
        config, out = Path(folder, "sweep.toml"), Path(folder, "out")
        lines = [f"seeds = {seeds}", f"episodes = {episodes}", 'risk = "cvar:0.2"', top, f"env = {{{env}}}"]
        config.write_text("\n".join([*lines, f"agents.agent = {{{agent}}}"]))
        process = call(sys.executable, "-m", "rsjax", "run", config, "--out", out, JAX_COMPILATION_CACHE_DIR=str(cache))
        with xr.open_dataset(out / "results.nc") as results:
            compiling = results.compile_seconds
            return Sweep(process, results.played_episodes, results.wall_seconds - compiling, compiling)
