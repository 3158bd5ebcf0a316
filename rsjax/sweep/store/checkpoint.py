# MOVED
# ruff: noqa
from rsjax.sweep.checkpoints import *
