"""The estimators of the confidence-set algorithms, and the settings and diagnostics that those share."""

from rsjax.agents.confidence.agent import Candidates, Comparison, ConfidenceAgent
from rsjax.agents.confidence.estimator import ModelEstimator, ValueEstimator
from rsjax.agents.confidence.model_lsr import ModelLSR
from rsjax.agents.confidence.model_mle import ModelMLE
from rsjax.agents.confidence.value_lsr import ValueLSR
from rsjax.agents.confidence.value_mle import ValueMLE
