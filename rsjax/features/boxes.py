# MOVED
# ruff: noqa
from rsjax.features.basis import *
