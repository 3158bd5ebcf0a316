# MOVED
# ruff: noqa
from rsjax.sweep.worker import *
