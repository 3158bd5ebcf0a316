"""The paper's confidence-set algorithms: one meta-algorithm, with the estimator as a part."""

from rsjax.agents.confidence.estimator import ModelEstimator, ValueEstimator
from rsjax.agents.confidence.model_based import RSDisRLLowRank, RSDisRLM
from rsjax.agents.confidence.model_estimators import ModelLSR, ModelMLE
from rsjax.agents.confidence.value_based import RSDisRLV
from rsjax.agents.confidence.value_estimators import ValueLSR, ValueMLE

__all__ = [
    "ModelEstimator",
    "ModelLSR",
    "ModelMLE",
    "RSDisRLLowRank",
    "RSDisRLM",
    "RSDisRLV",
    "ValueEstimator",
    "ValueLSR",
    "ValueMLE",
]
