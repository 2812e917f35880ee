"""AlphaZero (Silver et al., 2018): MuZero's search and training, with the true simulator."""

import dataclasses
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from plywise.agents.tree_search.action_sampling import EnumeratedActions
from plywise.agents.tree_search.agent import SelfPlayActorState, SelfPlayAgent, UnrollOutput
from plywise.agents.tree_search.networks import MuZeroNetwork
from plywise.agents.tree_search.options import SelfPlayOptions
from plywise.agents.tree_search.targets import SearchResult, UnrollTargets
from plywise.core.agent import AgentRequirements, Schedule, SimulatorContext
from plywise.core.agent_protocols import RawTreeTrace
from plywise.core.errors import UsageError
from plywise.core.options import option, override_default
from plywise.core.spec import Spec
from plywise.networks.observation_encoder import EncoderStatistics
from plywise.search import Root
from plywise.search.uct_search import SimulatorNodeState, make_simulator_step


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlphaZero(SelfPlayOptions):
    """Tree search in the environment's simulator, for discrete actions and one or two players."""

    run_defaults: ClassVar[dict[str, object]] = {
        "steps": 2_000_000,
        "num_envs": 32,
        "eval_every": 100_000,
        "log_every": 20_000,
    }
    requirements: ClassVar[AgentRequirements] = AgentRequirements(simulator_access="in_act")

    warmup_steps: int = override_default(SelfPlayOptions, "warmup_steps", 10_000)
    updates_per_step: float | Literal["auto"] = option(  # type: ignore[assignment]
        "auto",
        "gradient updates per simulator call; auto is one update per 16 actions",
        above=0,
        high=1000,
    )

    def build(self, spec: Spec) -> AlphaZeroAgent:
        if not spec.actions.is_index:
            raise UsageError(
                f"AlphaZero requires a Discrete action space, got {spec.action_space}; use muzero"
            )
        return AlphaZeroAgent(self, spec)


class AlphaZeroAgent(SelfPlayAgent):
    options: AlphaZero

    def __init__(self, options: AlphaZero, spec: Spec):
        self.steps_per_action = options.simulations + 1
        super().__init__(
            options, spec, options.make_encoder(spec), EnumeratedActions(spec.actions), None
        )

    def schedule(self, num_envs: int) -> Schedule:
        schedule = super().schedule(num_envs)._replace(steps_per_move=self.steps_per_action)
        if self.options.updates_per_step == "auto":
            return schedule._replace(updates_per_step=1 / (16 * self.steps_per_action))
        return schedule

    def plan_action(
        self,
        policy: SelfPlayActorState,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        temperature: Array | None,
        simulator_context: SimulatorContext | None,
        record_trace: bool = False,
    ) -> tuple[Array, SearchResult, RawTreeTrace | None]:
        """Searches the simulator, or takes the greedy action if `simulator_context` is None."""
        network, scale = (
            self.layout.unflatten_parameters(policy.parameters),
            self.get_reward_scale(policy),
        )

        def evaluate_observations(observations: Array) -> tuple[Array, Array]:
            return self.predict_policy_value(
                network,
                network.apply_representation(policy.statistics, observations),
            )

        (logits, value), offsets = evaluate_observations(observation), self.get_offsets(policy)
        if simulator_context is None:
            prior = jax.nn.softmax(logits, where=action_mask)
            action = jnp.where(action_mask, logits, -jnp.inf).argmax(-1)
            value = value / scale + offsets.value_offset
            return action, SearchResult(prior, value, jnp.zeros(len(value), bool)), None
        step_function = make_simulator_step(
            simulator_context,
            lambda _, time_step, key: evaluate_observations(time_step.observation),
            self.discount,
            scale,
            offsets.shift_rewards if self.has_offsets else None,
        )
        root = Root(logits, value, SimulatorNodeState.from_context(simulator_context), action_mask)
        search_output, trace = self.run_search(root, step_function, key, temperature, record_trace)
        search_result = self.make_search_result(policy, search_output, action_mask)
        return search_output.action, search_result, trace

    def predict_search_prior(
        self, policy: SelfPlayActorState, observation: Array
    ) -> dict[str, Array]:
        return self.predict_export_outputs(policy, self.compute_latent(policy, observation))

    def unroll_model(
        self,
        network: MuZeroNetwork,
        statistics: EncoderStatistics,
        observations: Array,
        targets: UnrollTargets,
    ) -> UnrollOutput:
        return UnrollOutput(network.apply_representation(statistics, observations[:, 0]), {})
