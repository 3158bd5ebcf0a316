# MOVED
# ruff: noqa
from rsjax.features.pairs import *
