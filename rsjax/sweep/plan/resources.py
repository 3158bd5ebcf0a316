# MOVED
# ruff: noqa
from rsjax.sweep.resources import *
from rsjax.sweep.devices import *
from rsjax.sweep import resources as _new
def fit_to_workers(sweep, workers):
    r = sweep.request
    return _new.fit_to_workers(sweep.jobs, workers, seeds=len(r.seeds), episodes=r.episodes, points=r.num_points, block_size=r.block_size)
