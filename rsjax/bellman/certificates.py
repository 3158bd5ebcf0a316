# OLD: use Found.check and solvers.base.name_of
# ruff: noqa
from rsjax.bellman.solvers.base import Found, name_of

check_consistent = Found.check
