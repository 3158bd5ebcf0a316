"""Features as a policy file holds them. A file holds no code, so of a user's function it keeps only some values."""

import dataclasses
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from rsjax.core import Array, InputError, Node, static
from rsjax.core.numerics import new_views
from rsjax.features.boxes import KINDS
from rsjax.features.pairs import PairFeatures, as_features

_SCALES = np.append(np.ones(16), np.logspace(-2, 4, 48))  # Of the observations at which features are recorded.


class AbsentFeatures(Node):
    """What stands for a user's features in a policy that has been read: their values at a few observations."""

    name: str = static()
    observations: Array
    values: Array

    def __call__(self, observation: Array) -> NoReturn:
        raise InputError(
            f"this policy acts on your features {self.name}, and a file holds no code. Pass the problem with those "
            "features when you load it, or call policy.with_features(features)."
        )

    index = _square = __call__


def to_plain(features: PairFeatures) -> dict[str, Any]:
    """The features as numbers, text and arrays."""
    source = features.source
    kind = next((kind for kind, cls in KINDS.items() if type(source) is cls), "own")
    if kind == "own" and not isinstance(source, AbsentFeatures):
        draws = np.random.default_rng(0).uniform(-1, 1, (*features.observation_shape, len(_SCALES)))
        draws = np.moveaxis(draws * _SCALES, -1, 0)
        observations = draws if features.number_type == "f" else (4 * abs(draws)).astype(np.int32)
        name = type(source).__name__ if features.by_action else repr(source)
        source = AbsentFeatures(name, observations, _values(features, observations))
    return _fields(features) | {"kind": kind, "source": _fields(source)}


def from_plain(kind: str, source: dict[str, Any], **fields: Any) -> PairFeatures:
    """The features that `to_plain` gave."""
    return PairFeatures((KINDS | {"own": AbsentFeatures})[kind](**source), **fields)


def restored(features: PairFeatures, given: Any) -> PairFeatures:
    """`features` with the user's own in place of their record, if those give the recorded values."""
    record = features.source
    if not isinstance(record, AbsentFeatures):
        return features
    whole = PairFeatures.of(as_features(given), features.num_actions, features.blank())
    values, stored = _values(whole, record.observations), np.asarray(record.values)
    noise = 1e-4 * np.abs(np.nan_to_num(stored, posinf=0, neginf=0)).max(1, keepdims=True) * (not features.one_hot)
    alike = (whole.size, whole.by_action, whole.one_hot) == (features.size, features.by_action, features.one_hot)
    if not alike or not np.allclose(values, stored, 0, noise, equal_nan=True):
        raise InputError(f"these features are not the {record.name} on which the policy was trained; give those.")
    return whole.replace(squared=features.squared)


def _values(features: PairFeatures, observations: Array) -> np.ndarray:
    """A row for each observation: its features, or the index of one-hot ones."""
    with jax.enable_x64(True):
        features = new_views(features)
        describe = features.point if features.one_hot else features.source
        values = jax.vmap(describe)(jnp.asarray(observations).astype(features.blank().dtype))
        return np.asarray(values, np.float64).reshape(len(values), -1)


def _fields(node: Any) -> dict[str, Any]:
    return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
