"""Behaviour cloning (Pomerleau, 1988): maximises the likelihood of the logged actions."""

import dataclasses

import jax
import optax
from jaxtyping import PRNGKeyArray

from plywise.agents.offline.agent import OfflineActorState, OfflineAgent
from plywise.agents.offline.options import OfflineOptions
from plywise.core.agent import Agent, AgentState, Learned
from plywise.core.options import option
from plywise.core.spec import Spec
from plywise.replay.windows import Windows


@dataclasses.dataclass(frozen=True, kw_only=True)
class BC(
    OfflineOptions,
    fixed={"reward_scale": "auto", "n_step": 1, "target_rate": 1.0, "target_period": 1},
):
    """Offline imitation of the logged actions, for any space. It ignores the rewards."""

    discount: float = option(
        0.99, "discount factor (gamma) of the logged and the estimated return", low=0, high=1
    )

    def build(self, spec: Spec) -> Agent:
        return BCAgent(self, spec)


class BCAgent(OfflineAgent[optax.OptState]):
    def __init__(self, options: BC, spec: Spec):
        super().__init__(options, spec)
        self._optimizer = options.make_optimizer()

    def init_learner(self, policy: OfflineActorState, key: PRNGKeyArray) -> optax.OptState:
        return self._optimizer.init(policy.actor)

    def learn(self, state: AgentState, batch: Windows, key: PRNGKeyArray) -> Learned:
        policy, optimizer_state = state
        gradient, metrics = jax.grad(self.compute_cloning_loss, has_aux=True)(
            policy.actor, policy.statistics, batch, 1.0
        )
        step_output = self._optimizer.step(policy.actor, gradient, optimizer_state)
        metrics |= self._optimizer.get_metrics(optimizer_state)
        return Learned(
            AgentState(policy._replace(actor=step_output.parameters), step_output.state),
            metrics | {"loss/total": metrics["loss/actor"]},
        )
