# MOVED
# ruff: noqa
from rsjax.sweep.storage import *
