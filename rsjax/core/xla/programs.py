# MOVED
# ruff: noqa
from rsjax.core.xla.compiling import *
