# MOVED
# ruff: noqa
from rsjax.core.xla.tuning import *
