"""PETS (Chua et al., 2018): model-predictive control with a learned probabilistic ensemble."""

import dataclasses
from functools import partial
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from plywise.agents.model_based.agent import ModelBasedAgent, ModelBasedCarry, ModelBasedPolicyState
from plywise.agents.model_based.dynamics_model import ModelState
from plywise.agents.model_based.options import ModelBasedOptions
from plywise.core.agent import Decision, SimulatorContext
from plywise.core.agent_protocols import NetworkProgram, PlanTrace
from plywise.core.errors import OptionError
from plywise.core.option_conditions import has_value
from plywise.core.options import MissingFunction, option
from plywise.core.prng import DUMMY_KEY, split_key, wrap_key
from plywise.core.spec import Spec
from plywise.maths.distributions import MultiCategorical

ActionSequence = Float[Array, "horizon features"]
"""Per step, in [-1, 1]: a score for each discrete action value, then the continuous actions."""
INITIAL_VARIANCE = 0.25


@dataclasses.dataclass(frozen=True, kw_only=True)
class PETS(ModelBasedOptions):
    """Model-predictive control in a learned ensemble. It is sample-efficient, but slow to act."""

    run_defaults: ClassVar[dict[str, object]] = ModelBasedOptions.run_defaults | {
        "steps": 4000,
        "eval_episodes": 5,
    }

    planner: Literal["cem", "shooting"] = option(
        "cem", "planning algorithm: the cross-entropy method (CEM) or uniform random shooting"
    )
    horizon: int = option(20, "planning horizon, in steps", low=1, high=10_000)
    candidates: int = option(
        100, "population size: action sequences evaluated in each planner iteration", low=2
    )
    particles: int = option(
        1, "particles (rollouts) per action sequence and ensemble member", low=1
    )
    iterations: int = option(
        3, "CEM iterations per action", low=1, active_when=has_value("planner", "cem")
    )
    elites: int = option(
        10,
        "number of elite sequences to which CEM refits its mean and variance",
        low=1,
        active_when=has_value("planner", "cem"),
    )
    blend: float = option(
        0.9,
        "weight of the elites in CEM's smoothed update of the mean and variance",
        above=0,
        high=1,
        active_when=has_value("planner", "cem"),
    )
    termination_cutoff: float = option(
        1.0,
        "rewards are ignored after a step whose termination probability exceeds this",
        previous_default=0.5,
        low=0,
        high=1,
    )

    def validate_combination(self) -> None:
        if self.planner == "cem" and self.elites > self.candidates:
            raise OptionError(
                "elites", f"elites must be at most candidates={self.candidates}, got {self.elites}"
            )

    def build(self, spec: Spec) -> PETSAgent:
        model_options = self.model_options
        for function in (
            model_options.transition_function,
            model_options.reward_function,
            model_options.termination_function,
        ):
            if isinstance(function, MissingFunction):
                function()
        return PETSAgent(self, spec)


class PETSAgent(ModelBasedAgent):
    options: PETS

    def __init__(self, options: PETS, spec: Spec):
        super().__init__(options, spec)
        self.update_phase_steps = min(
            map(options.get_fit_interval, options.model_options.learned_components), default=1
        )
        self.updates_per_step = (
            bool(options.model_options.learned_components) / self.update_phase_steps
        )
        self._score_count = sum(spec.actions.sizes)

    def init_actor_carry(self, num_envs: int) -> Float[Array, "envs horizon features"]:
        horizon = self.options.horizon if self.options.planner == "cem" else 0
        return jnp.zeros((num_envs, horizon, self.spec.actions.feature_size))

    def _decode_actions(self, features: Float[Array, "rows features"], action_mask: Array) -> Array:
        codec, scores = self.spec.actions, features[:, : self._score_count]
        indices = MultiCategorical.from_logits(
            scores, jnp.broadcast_to(action_mask, scores.shape), codec.sizes
        ).compute_mode()
        return codec.join_components(indices, features[:, self._score_count :])

    def roll_out_plans(
        self,
        model: ModelState,
        observation: Float[Array, " observation_size"],
        action_mask: Array,
        plans: Float[Array, "horizon candidates features"],
        key: PRNGKeyArray,
    ) -> tuple[Float[Array, " candidates"], Array]:
        """Returns each candidate's mean return over its particles, and particle 0's actions.

        `action_mask` applies to the first step. After it, each particle takes the highest-scoring
        action that its predicted mask allows.
        """
        horizon, candidate_count, _ = plans.shape
        particle_count = self.model.group_count * self.options.particles

        def step_model(carry: tuple, inputs: tuple) -> tuple[tuple, Array]:
            (observation, action_mask, weight, total_return), (features, key) = carry, inputs
            action = self._decode_actions(jnp.concatenate([features] * particle_count), action_mask)
            prediction = self.model.step(model, observation, action, key)
            continuation = jnp.where(
                prediction.termination_probability > self.options.termination_cutoff,
                0,
                1 - prediction.termination_probability,
            )
            next_weight, total_return = (
                continuation * self.options.discount * weight,
                total_return + weight * prediction.reward,
            )
            carry = (
                prediction.next_observation,
                prediction.next_action_mask,
                next_weight,
                total_return,
            )
            return carry, action[:candidate_count]

        ones = jnp.ones(particle_count * candidate_count)
        action_masks = jnp.broadcast_to(action_mask, (len(ones), len(action_mask)))
        initial_carry = ones[:, None] * observation[None], action_masks, ones, 0 * ones
        final_carry, actions = jax.lax.scan(
            step_model, initial_carry, (plans, split_key(key, horizon))
        )
        return final_carry[-1].reshape(particle_count, -1).mean(0), actions

    def optimise_plan(
        self,
        model: ModelState,
        mean: ActionSequence,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        *,
        record_trace: bool,
    ) -> tuple[ActionSequence, PlanTrace | None]:
        """Returns the planned action sequence from one `observation`. CEM starts from `mean`."""
        options = self.options
        shape = options.horizon, options.candidates, mean.shape[-1]
        evaluate_plans = partial(self.roll_out_plans, model, observation, action_mask)

        def run_cem_iteration(
            carry: tuple[ActionSequence, ActionSequence], key: PRNGKeyArray
        ) -> tuple[tuple[ActionSequence, ActionSequence], tuple[Array, ...]]:
            (mean, variance), (sample_key, model_key) = carry, split_key(key)
            noise = jax.random.truncated_normal(sample_key, -2, 2, shape)
            plans = (mean[:, None] + jnp.sqrt(variance)[:, None] * noise).clip(-1, 1)
            returns, actions = evaluate_plans(plans, model_key)
            elites = plans[:, jax.lax.top_k(returns, options.elites)[1]]
            mean += options.blend * (elites.mean(1) - mean)
            variance += options.blend * (elites.var(1) - variance)
            return (mean, variance), (returns, actions) if record_trace else ()

        if options.planner == "shooting":
            sample_key, model_key = split_key(key)
            plans = jax.random.uniform(sample_key, shape, jnp.float32, -1, 1)
            population = evaluate_plans(plans, model_key)
            plan = plans[:, population[0].argmax()]
        else:
            initial_carry = mean, jnp.full_like(mean, INITIAL_VARIANCE)
            (plan, _), populations = jax.lax.scan(
                run_cem_iteration, initial_carry, split_key(key, options.iterations)
            )
            population = jax.tree.map(lambda x: x[-1], populations)
        if not record_trace:
            return plan, None
        (returns, actions), (_, selected_actions) = population, evaluate_plans(plan[:, None], key)
        order = jnp.argsort(-returns)
        return plan, PlanTrace(
            selected_actions[:, 0], actions.swapaxes(0, 1)[order], returns[order]
        )

    def select_action(
        self,
        policy: ModelBasedPolicyState,
        carry: Float[Array, "envs horizon features"],
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        explore: bool,
    ) -> tuple[Array, Array]:
        return self._plan_actions(
            policy, carry, observation, action_mask, key if explore else None
        )[:2]

    def act_with_trace(
        self,
        policy: ModelBasedPolicyState,
        carry: ModelBasedCarry,
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray,
        simulator_context: SimulatorContext | None = None,
    ) -> tuple[Decision, PlanTrace]:
        is_first, means = carry
        action, means, traces = self._plan_actions(
            policy, means, observation, action_mask, None, record_trace=True
        )
        decision = Decision(action, ModelBasedCarry(jnp.zeros_like(is_first), means), is_first)
        return decision, jax.tree.map(lambda x: x[0], traces)

    def _plan_actions(
        self,
        policy: ModelBasedPolicyState,
        means: Float[Array, "envs horizon features"],
        observation: Array,
        action_mask: Array,
        key: PRNGKeyArray | None,
        record_trace: bool = False,
    ) -> tuple[Array, Array, PlanTrace | None]:
        """Returns the actions, the next `means` and the traces. A `key` of None is a fixed key."""
        fixed_keys = jnp.stack([wrap_key(DUMMY_KEY)] * len(observation))
        keys = fixed_keys if key is None else split_key(key, len(observation))
        plans, traces = jax.lax.map(
            lambda x: self.optimise_plan(policy.model, *x, record_trace=record_trace),
            (means, observation, action_mask, keys),
        )
        shifted_plans = jnp.pad(plans[:, 1:], ((0, 0), (0, 1), (0, 0)))
        return (
            self._decode_actions(plans[:, 0], action_mask),
            shifted_plans[:, : means.shape[1]],
            traces,
        )

    def get_export_programs(self) -> list[NetworkProgram]:
        names = "next_observation", "noise", "disagreement", "reward", "termination"

        def predict_transition(
            policy: ModelBasedPolicyState, observation: Array, action: Array
        ) -> dict[str, Array]:
            outputs = self.model.predict_expectation(policy.model, observation[None], action[None])
            return {name: x[0] for name, x in zip(names, outputs, strict=True)}

        return [
            NetworkProgram(
                "model",
                predict_transition,
                ("observation", "action"),
                observation_outputs=names[:3],
            )
        ]
