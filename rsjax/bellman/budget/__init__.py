"""CVaR on the true rewards: the shortfall recursion on a grid of budgets, with bounds that hold between its points."""
