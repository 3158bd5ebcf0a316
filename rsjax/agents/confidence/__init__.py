"""The estimators of the confidence-set algorithms, and the settings and diagnostics that those share."""
