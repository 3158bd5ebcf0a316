# MOVED
# ruff: noqa
from rsjax.io.cells import *
