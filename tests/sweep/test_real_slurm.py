"""Sweeps under a real Slurm. They take minutes, and run only under `.ci/with-slurm`."""

import contextlib
import os
import signal
import subprocess
import threading
import time

import psutil
import pytest
import xarray as xr

import rsjax
from tests.sweep.commands import CONFIG, saves, start, wait_for, write_sweep

pytestmark = pytest.mark.skipif("RSJAX_SLURM" not in os.environ, reason="it needs the Slurm of .ci/with-slurm")

EXECUTOR = '[executor]\nkind = "submitit"\nunits = 3\nretries = 0\nparameters = {{timeout_min = {}}}'


def configure(folder, episodes, executor=""):
    text = CONFIG.replace("30_000", f"{episodes}\nrecord = 10_000\nblock_size = 64").replace("256", "192")
    (config := write_sweep(folder)).write_text(text.replace("seconds = 0", "seconds = 3") + executor)
    return config


def call(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def queue(states):
    time.sleep(0.2)
    return call("squeue", "--noheader", "--array", f"--states={states}", "--format=%i").split()


def test_slurm_listens_on_loopback_only():
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    listening = [one for one in psutil.net_connections("inet") if one.status == psutil.CONN_LISTEN]
    found = {(psutil.Process(one.pid).name(), one.laddr.ip) for one in listening}
    assert found == {("slurmctld", "127.0.0.1"), ("slurmd", "127.0.0.1")}


def test_a_sweep_outlasts_its_time_limit_a_cancellation_and_a_suspension(tmp_path, cache):
    alone, out, episodes, seconds = tmp_path / "alone", tmp_path / "out", 100_000, 0.0
    while seconds < 60:  # On any machine, the sweep is made too long for jobs of one minute.
        episodes += episodes // 20_000 * 10_000
        process = start("rsjax", "run", configure(tmp_path, episodes), "--out", alone, "--no-progress", cache=cache)
        assert (process.communicate()[1], process.returncode) == ("", 0)
        seconds += rsjax.open_results(alone).wall_seconds

    earlier, began, said = set(queue("all")), time.monotonic(), []
    driver = start(
        "rsjax", "run", configure(tmp_path, episodes, EXECUTOR.format(1)), "--out", out, "--no-progress", cache=cache
    )
    reader = threading.Thread(target=lambda: [said.append(line) for line in driver.stderr])
    reader.start()
    logs = {}
    try:
        wait_for(lambda: len(list(out.glob("checkpoints/*/state.npz"))) == 3, driver)
        cancelled, suspended, untouched = sorted(queue("RUNNING"))
        call("scancel", cancelled)
        call("scontrol", "suspend", suspended)
        wait_for(lambda: said and len(set(queue("all")) - earlier) > 3, driver)
        time.sleep(10)
        assert queue("SUSPENDED") == [suspended]
        assert cancelled in queue("CANCELLED")
        call("scontrol", "resume", suspended)
        while driver.poll() is None:  # The logs go when the sweep succeeds.
            for log in out.glob("submitit/*.err"):
                with contextlib.suppress(FileNotFoundError):
                    logs[log.name.removesuffix("_0_log.err")] = log.read_text()
            time.sleep(0.2)
    finally:
        driver.kill()
        reader.join()
        driver.communicate()
    print(f"\n{episodes:,} episodes took {seconds:.0f} s alone, and {time.monotonic() - began:.0f} s under Slurm")
    print(
        call("squeue", "--array", "--states=all", "--sort=V", "--format=%6i %10T %5M %5l %4C %m"),
        *logs.items(),
        sep="\n",
    )
    assert (driver.returncode, said) == (0, [f"warning: waiting for job {suspended}, which is SUSPENDED.\n"])
    assert "told to stop" in logs[cancelled]
    assert "time is nearly up" in logs[untouched]
    assert not any("waiting for another process" in log for log in logs.values())  # No unit had two jobs at once.
    xr.testing.assert_equal(rsjax.open_results(out), rsjax.open_results(alone))


def test_a_job_over_the_partitions_limit_is_refused_clearly(tmp_path, cache):
    driver = start("rsjax", "run", configure(tmp_path, 10, EXECUTOR.format(61)), "--out", tmp_path / "out", cache=cache)
    (line,) = driver.communicate()[1].splitlines()
    assert line.startswith("error: Slurm refused a job")
    assert ("time limit is invalid" in line, driver.returncode) == (True, 2)


def test_ctrl_c_ends_the_jobs(tmp_path, cache):
    out = tmp_path / "out"
    driver = start("rsjax", "run", configure(tmp_path, 10**8, EXECUTOR.format(60)), "--out", out, cache=cache)
    wait_for(lambda: saves(out), driver)
    jobs = queue("RUNNING")
    driver.send_signal(signal.SIGINT)
    assert "Run the same command" in driver.communicate()[1]
    while queue("COMPLETING"):
        pass
    assert (driver.returncode, queue("RUNNING,PENDING")) == (130, [])
    assert set(queue("CANCELLED")) >= set(jobs) != set()
