# MOVED
# ruff: noqa
from rsjax.sweep.cells import *
