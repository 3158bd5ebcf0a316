# MOVED
# ruff: noqa
from rsjax.io.sheet import *
