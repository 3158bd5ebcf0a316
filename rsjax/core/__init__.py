"""What every layer shares: pytrees, checks and numerical conventions. It is private."""

from rsjax.core.checks import check_choice, check_count, check_flag, check_number, check_shapes, finite_array, is_traced
from rsjax.core.memory import check_memory, format_bytes, memory_budget
from rsjax.core.node import Array, Index, Node, PyTree, Scalar, static
from rsjax.core.xla.compiling import BRIEF_WORK, has_few_bytes, jit
from rsjax.errors import InputError, RsjaxWarning, TooLargeError, unknown
