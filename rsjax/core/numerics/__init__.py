"""Numerical conventions, and the array operations and loops that the library shares."""

from rsjax.core.numerics.arrays import (
    add_up,
    cumulate,
    first_maximum,
    first_minimum,
    first_minimum_of,
    look_up,
    matmul,
    random_words,
    resize,
    running_total,
    take_rows,
    tie_tolerance,
    total,
)
from rsjax.core.numerics.loops import (
    as_stack,
    at_step,
    at_step_on_host,
    backward,
    map_in_batches,
    member,
    scan_stage,
    stages,
)
from rsjax.core.numerics.precision import Sum, digest, float64_on_host, new_views, once_on_host, to_device, to_host
