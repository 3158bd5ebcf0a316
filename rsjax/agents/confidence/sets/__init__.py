"""The confidence sets of Algorithm 1: a mask over a finite class, an ellipsoid, or a likelihood region."""

from rsjax.agents.confidence.sets.base import InfiniteSet, ModelSet
from rsjax.agents.confidence.sets.ellipsoid import Ellipsoid
from rsjax.agents.confidence.sets.listed import ListedSet
from rsjax.agents.confidence.sets.region import LikelihoodRegion
