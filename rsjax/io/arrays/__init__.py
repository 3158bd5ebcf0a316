"""MDPs in arrays, as NumPy, the MDP toolboxes and QuantEcon hold them."""

from rsjax.io.arrays.matlab import is_matlab, read_matlab
from rsjax.io.arrays.named_arrays import NamedArrays, from_named_arrays, read_arrays
from rsjax.io.arrays.objects import name_arrays
