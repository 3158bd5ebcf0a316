# MOVED
# ruff: noqa
from rsjax.sweep.playing import *
