# MOVED
# ruff: noqa
from rsjax.sweep.slurm import *
