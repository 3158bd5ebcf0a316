# MOVED
# ruff: noqa
from rsjax.risk.spectral import *
