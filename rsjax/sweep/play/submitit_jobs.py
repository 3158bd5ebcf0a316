# MOVED
# ruff: noqa
from rsjax.sweep.submitit_jobs import *
