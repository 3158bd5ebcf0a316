"""The name of each agent in configuration files."""

KINDS = {
    "linear-cvar": "LinearCVaR",
    "lsvi-ucb": "LSVIUCB",
    "optimistic-mdp": "OptimisticMDP",
    "rs-disrl-m": "RSDisRLM",
    "rs-disrl-low-rank": "RSDisRLLowRank",
    "rs-disrl-v": "RSDisRLV",
    "ucbvi": "UCBVI",
    "cvar-ucbvi": "CVaRUCBVI",
    "rsvi2": "RSVI2",
    "rodi": "RODI",
    "posterior-sampling": "PosteriorSampling",
    "uniform": "Uniform",
    "neural-disrl": "NeuralDisRL",
}
"""The class in `rsjax.agents` of each kind."""
