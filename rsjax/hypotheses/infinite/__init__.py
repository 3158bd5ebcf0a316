"""Model classes with a continuum of members."""

from rsjax.hypotheses.infinite.base import InfiniteModels
from rsjax.hypotheses.infinite.mixture import LinearMixture, linear_mixture
from rsjax.hypotheses.infinite.parametric import ParametricModels, parametric_models
