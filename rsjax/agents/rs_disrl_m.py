"""RS-DisRL-M: Algorithm 1."""

from typing import Any, ClassVar

import jax

from rsjax.agents.confidence import ConfidenceAgent, ModelEstimator, ModelLSR, ModelMLE
from rsjax.agents.confidence.sets import Ellipsoid, InfiniteSet, LikelihoodRegion, ListedSet, ModelSet
from rsjax.agents.protocol import Audit, Context, Decision, Task, Truth, resolved
from rsjax.core import InputError
from rsjax.hypotheses.infinite import InfiniteModels
from rsjax.mdp import Trajectory
from rsjax.risk import RiskMeasure

_ON_INFINITE_CLASSES = {ModelLSR: Ellipsoid, ModelMLE: LikelihoodRegion}


class RSDisRLM(ConfidenceAgent):
    """RS-DisRL-M (Algorithm 1): play the optimal policy of the most optimistic model in the confidence set.

    The problem must carry `models`, the class Θ. Episode k has three steps:

        line 4:  (π^k, θ_k) = the argmax of ρ(Z_θ^π), over all policies π and the models θ in the set Θ̂_k;
        line 5:  execute π^k, and add its trajectory to the history;
        line 6:  Θ̂_{k+1} = M-Est(Θ, history, β).

    In a finite class the set is a list, and if it is empty the agent acts on the models that violate it least. In an
    infinite class it is an `Ellipsoid` under "lsr", and a `LikelihoodRegion` under "mle".

    Attributes:
        estimator: M-Est: "mle" (Algorithm 5), "lsr" (Algorithm 4), a `ModelEstimator` or a `LikelihoodRegion`.
        radius: β: "tight", "theory" or a number.
        delta: The probability with which a named radius may lose the truth.

    >>> import rsjax
    >>> problem, key = rsjax.envs.hidden_arm(gap=0.4), jax.random.key(0)
    >>> run = rsjax.simulate(problem, RSDisRLM(), rsjax.risk.CVaR(0.5), key, episodes=99)
    >>> int(run.diagnostics["set_size"][0]), int(run.diagnostics["set_size"][-1])
    (2, 1)
    """

    _estimators: ClassVar = {"mle": ModelMLE, "lsr": ModelLSR}
    _estimator_base: ClassVar = ModelEstimator
    _other_estimators: ClassVar[tuple[type, ...]] = (InfiniteSet,)
    _classes: ClassVar = ("models",)

    def prepare(self, task: Task, risk: RiskMeasure) -> Any:
        return self._set.prepare(task, risk)

    def init(self, context: Context, key: jax.Array) -> Any:
        """Line 2: before any data, the set is the whole class."""
        return self._set.init(context)

    def plan(self, context: Context, state: Any, key: jax.Array) -> Decision:
        """Line 4: choose the most optimistic model of the set. The runner then executes its policy, which is line 5."""
        members = self._set.members(context, state, key, radius=self.radius, delta=self.delta)  # Θ̂_k
        return self._set.most_optimistic(context, members, key)  # (π^k, θ_k)

    def update(self, context: Context, state: Any, decision: Decision, trajectory: Trajectory, key: jax.Array) -> Any:
        """Line 6: add the episode to the estimator's statistics, from which `plan` reads the next set."""
        return self._set.update(context, state, decision, trajectory, key)

    def prepare_audit(self, context: Context, truth: Truth) -> Any:
        return self._set.prepare_audit(context, truth)

    def audit(self, context: Context, state: Any, decision: Decision, truth: Truth) -> Audit:
        """The size of the set, and the quantities of Conditions 6.2 and 6.3."""
        return self._set.audit(context, state, decision, truth)

    @property
    def _set(self) -> ModelSet:
        own = isinstance(self.estimator, InfiniteSet)
        return self.estimator if own else ListedSet(self.estimator, resolved(self.radius))

    def _estimator_for(self, task: Task) -> Any:
        estimator, infinite = super()._estimator_for(task), isinstance(task.models, InfiniteModels)
        if infinite and self._other_estimators and type(estimator) in _ON_INFINITE_CLASSES:
            return _ON_INFINITE_CLASSES[type(estimator)]()
        if infinite != isinstance(estimator, InfiniteSet):
            wanted = "a finite" if infinite else "an infinite"
            raise InputError(
                f"{type(self).__name__} with {type(estimator).__name__} needs {wanted} class, and the problem has "
                f'{task.models!r}. RSDisRLM("mle") takes a class of either kind.'
            )
        return estimator
