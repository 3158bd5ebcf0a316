import json
import os
import signal

import psutil
import xarray as xr

import rsjax
from tests.sweep.commands import saves, start, wait_for, write_sweep


def finish(process, out, unbroken):
    message = process.communicate()[1]
    assert process.returncode == 0, message
    xr.testing.assert_equal(rsjax.open_results(out), unbroken)


def test_submitit_gives_the_one_process_result_though_a_job_is_killed(tmp_path, unbroken, cache):
    config, out = write_sweep(tmp_path, '[executor]\nkind = "submitit"\ncluster = "local"\nunits = 2'), tmp_path / "out"
    driver = start("rsjax", "run", config, "--out", out, cache=cache)
    wait_for(lambda: saves(out) >= 2, driver)
    tasks = [
        child
        for child in psutil.Process(driver.pid).children(recursive=True)
        if "submitit.core._submit" in child.cmdline()
    ]
    os.kill(tasks[-1].pid, signal.SIGKILL)
    finish(driver, out, unbroken)
    assert not list(out.rglob("*.pkl"))


def test_dask_gives_the_one_process_result_though_a_worker_is_killed(tmp_path, unbroken, cache):
    contact, out, started = tmp_path / "scheduler.json", tmp_path / "out", []
    private = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    try:
        started.append(
            start("distributed.cli.dask_scheduler", *private, "--port", 0, "--scheduler-file", contact, cache=cache)
        )
        wait_for(lambda: contact.exists() and contact.read_text().endswith("}"), started[0])
        address = json.loads(contact.read_text())["address"]
        for _ in range(2):
            options = ["--nthreads", 1, "--no-nanny", "--local-directory", tmp_path]
            started.append(start("distributed.cli.dask_worker", address, *private, *options, cache=cache))
        config = write_sweep(tmp_path, f'[executor]\nkind = "dask"\naddress = "{address}"')
        started.append(start("rsjax", "run", config, "--out", out, cache=cache))
        # Kill a worker while it holds a block.
        victim = psutil.Process(started[1].pid)
        wait_for(
            lambda: (
                saves(out) >= 2
                and any(file.path.endswith("/lock") and "checkpoints" in file.path for file in victim.open_files())
            ),
            started[-1],
        )
        victim.kill()
        finish(started[-1], out, unbroken)
    finally:
        for process in started:
            with process:
                process.kill()
