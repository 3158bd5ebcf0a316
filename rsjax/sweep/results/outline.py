# MOVED
# ruff: noqa
from rsjax.sweep.results_file import *
