"""Transition tables."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rsjax.core.errors import InputError
from rsjax.mdp import MDP, from_outcomes


def read_models(path: Path, model: Any = None, **options: Any) -> list[MDP]:
    frame = pd.read_csv(path)
    states = np.union1d(frame.idstatefrom, frame.idstateto)
    actions = np.unique(frame.idaction)
    parts = dict(list(frame.groupby("idoutcome"))) if "idoutcome" in frame else {0: frame}
    if model is not None and int(model) not in parts:
        raise InputError(f"there is no model {model}")
    return [
        from_outcomes(
            np.searchsorted(states, part.idstatefrom),
            np.searchsorted(actions, part.idaction),
            np.searchsorted(states, part.idstateto),
            part.probability,
            part.reward,
            states=list(states),
            actions=list(actions),
            **options,
        )
        for part in (parts.values() if model is None else [parts[int(model)]])
    ]
