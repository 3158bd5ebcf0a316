# MOVED
# ruff: noqa
from rsjax.io.transitions import *
