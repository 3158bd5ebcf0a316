# OLD: use solvers.bracket_optimum
# ruff: noqa
objective_of = lambda risk: None
