# MOVED
# ruff: noqa
from rsjax.sweep.benchmark import *
