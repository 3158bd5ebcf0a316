"""Both engines with real processes, one of which is killed while it holds a block."""

import contextlib
import threading

import distributed
import psutil
import pytest
import submitit  # noqa: F401  See test_slurm.py.
import xarray as xr

import rsjax
from tests.sweep.commands import run_here, saves, start, wait_for

pytestmark = pytest.mark.usefixtures("workers_cache", "full_compile")


def survives_a_kill(folder, executor, is_worker, unbroken):
    out, killed, over = folder / "out", [], threading.Event()

    def kill_one():
        for child in psutil.Process().children(recursive=True) if saves(out) >= 2 else ():
            with contextlib.suppress(psutil.NoSuchProcess):
                held = [file.path for file in child.open_files()] if is_worker(child) else []
                if any(path.startswith(str(out / "checkpoints")) and path.endswith("/lock") for path in held):
                    child.kill()
                    killed.append(child)
                    break
        return killed or over.is_set()

    killer = threading.Thread(target=wait_for, args=[kill_one])
    killer.start()
    try:
        outcome = run_here(folder, f"[executor]\n{executor}")
    finally:
        over.set()
        killer.join()
    assert outcome.exit_code == 0, outcome.output
    assert killed
    xr.testing.assert_equal(rsjax.open_results(out), unbroken)


@pytest.mark.slow
def test_submitit_gives_the_one_process_result_though_a_job_is_killed(tmp_path, unbroken):
    executor = 'kind = "submitit"\ncluster = "local"\nunits = 2'
    survives_a_kill(tmp_path, executor, lambda child: "submitit.core._submit" in child.cmdline(), unbroken)
    assert not list((tmp_path / "out").rglob("*.pkl"))


@pytest.mark.slow
def test_dask_gives_the_one_process_result_though_a_worker_is_killed(tmp_path, unbroken, cache):
    private = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    options = (
        "--host",
        "127.0.0.1",
        "--no-dashboard",
        "--dashboard-address",
        "127.0.0.1:0",
        "--no-nanny",
        "--nthreads",
        1,
    )
    with distributed.LocalCluster(n_workers=0, **private) as cluster, contextlib.ExitStack() as stack:
        address, workers = cluster.scheduler_address, []
        for _ in range(2):
            worker = start(
                "distributed.cli.dask_worker",
                address,
                *options,
                "--memory-limit",
                "4GB",
                "--local-directory",
                tmp_path,
                cache=cache,
            )
            stack.callback(stack.enter_context(worker).kill)
            workers.append(worker.pid)
        wait_for(lambda: len(cluster.scheduler.workers) == 2)
        survives_a_kill(tmp_path, f'kind = "dask"\naddress = "{address}"', lambda child: child.pid in workers, unbroken)
