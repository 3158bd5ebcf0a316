# MOVED
# ruff: noqa
from rsjax.sweep.footprint import *
