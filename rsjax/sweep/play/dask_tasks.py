# MOVED
# ruff: noqa
from rsjax.sweep.dask_tasks import *
