# MOVED
from rsjax.mdp.policies.table import *
