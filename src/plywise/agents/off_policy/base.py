"""The part that all agents with `TDOptions` share: the schedule, observing, and reward scaling."""

import abc

from jaxtyping import Array

from plywise.agents.components.reward_scaling import RewardScaler
from plywise.agents.off_policy.options import TDOptions
from plywise.agents.off_policy.transitions import TransitionBatch, TransitionReader
from plywise.core.agent import AgentState, Schedule
from plywise.core.spec import Spec
from plywise.core.timestep import Transition
from plywise.maths.running_statistics import RewardStatistics, RewardTransform, update_in_chunks

MIN_DATASET_STEPS = 256
"""A trajectory at least this long, and longer than a rollout, is an offline dataset."""


class TDAgent(abc.ABC):
    def __init__(self, options: TDOptions, spec: Spec):
        self.options, self._action_codec = options, spec.actions
        self._encoder, self._reader = options.make_encoder(spec), TransitionReader(options, spec)
        self.input_descriptions = self._encoder.input_descriptions
        # The curiosity bonus is added to sampled rewards, and may far exceed a sparse reward.
        icm_options = options.curiosity_options
        self._bonus_scale = icm_options.curiosity_weight if icm_options.curiosity else 0.0
        self.reward_scaler = RewardScaler(options.reward_scale, options.discount, self._bonus_scale)

    def schedule(self, num_envs: int) -> Schedule:
        return self.options.replay_options.make_replay_schedule(self._reader.sampling)

    def _is_dataset(self, trajectory: Transition) -> bool:
        rollout_steps = self.options.replay_options.rollout_steps
        return len(trajectory.reward) >= max(MIN_DATASET_STEPS, rollout_steps + 1)

    def observe(self, state: AgentState, trajectory: Transition) -> AgentState:
        if self._is_dataset(trajectory):
            return update_in_chunks(self._update_statistics, state, trajectory)
        return self._update_statistics(state, trajectory)

    def _sum_scaled_rewards(
        self,
        statistics: RewardStatistics,
        transform: RewardTransform,
        transitions: TransitionBatch,
        penalty: Array | float = 0.0,
    ) -> tuple[Array, dict[str, Array]]:
        """Returns each transition's n-step reward in the critics' units, and metrics."""
        rewards, is_clipped = self.reward_scaler.clip_and_shift_rewards(
            statistics, transform, transitions.rewards, transitions.terminated
        )
        metrics = {}
        if self.options.reward_scale == "auto":
            metrics["learner/clipped_rewards"] = transitions.compute_mean(is_clipped[0])
        return transitions.sum_rewards(rewards / transform.scale - penalty), metrics

    def _get_value_metrics(
        self,
        transitions: TransitionBatch,
        transform: RewardTransform,
        q_value: Array,
        td_errors: Array,
    ) -> dict[str, Array]:
        """Returns the means of the scaled `q_value` and `td_errors`, in reward units."""
        return {
            "learner/value": transform.value_offset
            + transitions.compute_mean(q_value) * transform.scale,
            "learner/td_error": transitions.compute_mean(td_errors) * transform.scale,
        }

    @abc.abstractmethod
    def _update_statistics(self, state: AgentState, trajectory: Transition) -> AgentState:
        """Adds `trajectory`, whose steps need not be consecutive, to the running statistics."""
