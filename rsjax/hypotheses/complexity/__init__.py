"""The complexity measures of the paper's theorems. They work on the host in float64, and each gives `Bounds`."""

from rsjax.hypotheses.complexity.bellman_eluder import bellman_eluder_dimension
from rsjax.hypotheses.complexity.bounds import Bounds
from rsjax.hypotheses.complexity.covering import bracketing_number, covering_number
from rsjax.hypotheses.complexity.eluder import eluder_dimension
from rsjax.hypotheses.complexity.witness import witness_rank
