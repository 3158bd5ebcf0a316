"""The confidence sets of Algorithms 1, 2 and 6, and the estimators that make them."""
