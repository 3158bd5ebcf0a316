# MOVED
# ruff: noqa
from rsjax.sweep.checkpoints import take_lock as take, wait_for_lock as wait_for
