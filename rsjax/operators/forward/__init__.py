"""The forward push: from a model and a policy to the law of the return."""
