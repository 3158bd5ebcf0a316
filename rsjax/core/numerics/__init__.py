"""Numerical conventions, and the array operations and loops that the library shares."""

from rsjax.core.numerics.arrays import (
    add_up,
    cumulate,
    look_up,
    matmul,
    random_words,
    resize,
    running_total,
    take_rows,
    total,
)
from rsjax.core.numerics.precision import Sum, digest, float64_on_host, new_views, once_on_host, to_device, to_host
from rsjax.core.numerics.stacks import as_stack, map_in_batches, member
from rsjax.core.numerics.steps import at_step, at_step_on_host, backward, scan_stage, stages
from rsjax.core.numerics.ties import first_maximum, first_minimum, first_minimum_of, tie_tolerance
