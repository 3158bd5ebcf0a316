"""Running the command line in other processes, on a sweep that is quick to compile and slow enough to interrupt."""

import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from click.testing import CliRunner

from rsjax.cli import main

CONFIG = """
episodes = 30_000
seeds = 256
risk = "cvar:0.9"
checkpoint_seconds = 0

[env]
source = "bandit.csv"
horizon = 1

[agents.greedy]
kind = "toys.py:Greedy"
"""
BANDIT = "state,action,next_state,probability,reward\n0,0,0,.6,0\n0,0,0,.4,1\n0,1,0,.3,0\n0,1,0,.7,1\n"


def write_sweep(folder, extra=""):
    shutil.copy(Path(__file__).with_name("toys.py"), folder)
    (folder / "bandit.csv").write_text(BANDIT)
    (folder / "sweep.toml").write_text(CONFIG + extra)
    return folder / "sweep.toml"


def run_here(folder, extra="", *options):
    return CliRunner().invoke(main, ["run", str(write_sweep(folder, extra)), "--out", str(folder / "out"), *options])


def start(*arguments, cache, **environment):
    variables = {**os.environ, "JAX_COMPILATION_CACHE_DIR": str(cache), **environment}
    command = [sys.executable, "-m", *map(str, arguments)]
    # A shell makes its background jobs ignore Ctrl-C, and children inherit that. A handler is not inherited.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    finally:
        signal.signal(signal.SIGINT, before)


def wait_for(condition, process=None):
    deadline = time.monotonic() + 300
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.005)


def saves(out):
    return len(list(out.glob("checkpoints/*/records-*.npz")))
