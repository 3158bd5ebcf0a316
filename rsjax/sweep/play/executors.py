# MOVED
# ruff: noqa
from rsjax.sweep.executors import *
from rsjax.sweep import executors as _new
preview_workers = _new.workers_of
def workers_of(executor, memory, folder=None): return _new.workers_of(executor, memory)
def outline_of(executor, workers, sweep, needs): return _new.outline_of(executor, workers, sweep.jobs, needs)
