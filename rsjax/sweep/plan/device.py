# MOVED
# ruff: noqa
from rsjax.sweep.devices import *
