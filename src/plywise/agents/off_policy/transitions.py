"""Reads n-step transitions, and the features of their observations, from replay sequences."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from plywise.agents.off_policy.options import TDOptions
from plywise.core.spec import Spec
from plywise.maths.returns import compute_n_step_weights
from plywise.networks.observation_encoder import (
    EncoderStatistics,
    ObservationEncoder,
    RecurrentInputs,
    encode_action_features,
)
from plywise.replay.windows import Windows


class TransitionBatch(NamedTuple):
    """The n-step transitions of a sequence batch, with [time, windows] flattened into one axis.

    A transition spans k <= n steps: fewer where its episode or the stored data ends.
    """

    action: Array
    action_mask: Array
    next_action_mask: Array
    """The mask of the bootstrap observation, k steps later."""
    rewards: Float[Array, "n transitions"]
    terminated: Bool[Array, "n transitions"]
    reward_weights: Float[Array, "n transitions"]
    """gamma^i for step i < k, and otherwise 0."""
    bootstrap_discount: Float[Array, " transitions"]
    """gamma^k, or 0 if the last step terminates."""
    sample_weight: Float[Array, " transitions"]
    """Weight in the mean over valid transitions, or 0 for an invalid transition."""
    importance_weight: Float[Array, " transitions"]

    def compute_mean(self, values: Array | float) -> Array:
        return jnp.where(self.sample_weight > 0, self.sample_weight * values, 0).sum()

    def sum_rewards(self, rewards: Float[Array, "n transitions"]) -> Float[Array, " transitions"]:
        """Returns the discounted sum of `rewards`, such as scaled `self.rewards`, over k steps."""
        return jnp.where(self.reward_weights > 0, self.reward_weights * rewards, 0).sum(0)

    def discount_value(self, next_value: Float[Array, " transitions"]) -> Array:
        """Returns the bootstrap term of the TD target, which ignores a terminal `next_value`."""
        discount = self.bootstrap_discount
        return jnp.where(discount > 0, discount * next_value, 0)


class TransitionReader:
    """Each window starts one transition, or `sequence_length` of them for a recurrent network."""

    def __init__(self, options: TDOptions, spec: Spec):
        self.sampling, self._action_codec = options.make_sampling(spec), spec.actions
        self._n_step, self._discount = options.n_step, options.discount
        self._sequence_steps = self.sampling.window - options.n_step
        self._is_recurrent = options.recurrent

    def _slice_steps(self, x: Array, offset: int = 0) -> Array:
        """Flattens the rows of `x`, [windows, rows, ...], that are `offset` after each start."""
        start_index = self.sampling.history + offset
        steps = x[:, start_index : start_index + self._sequence_steps].swapaxes(0, 1)
        return steps.reshape(self._sequence_steps * len(x), *x.shape[2:])

    def _count_remaining_steps(self, batch: Windows) -> Int[Array, " transitions"]:
        return (batch.steps[None] - jnp.arange(self._sequence_steps)[:, None]).ravel()

    def select_bootstrap_rows(self, x: Array, batch: Windows) -> Array:
        """Returns the row of `x`, [windows, rows, ...], from which each transition bootstraps."""
        rows = self._slice_steps(x, 1)
        remaining_steps = self._count_remaining_steps(batch).reshape(-1, *[1] * (x.ndim - 2))
        for offset in range(2, self._n_step + 1):
            rows = jnp.where(remaining_steps >= offset, self._slice_steps(x, offset), rows)
        return rows

    def read_transitions(self, batch: Windows) -> TransitionBatch:
        records, sequence_steps, n_step = batch.rows, self._sequence_steps, self._n_step
        remaining_steps = self._count_remaining_steps(batch)
        step_weights = remaining_steps > 0
        if self.sampling.history:
            # An episode's first steps occur in fewer windows, so each occurrence has a higher
            # weight.
            preceding_steps = jnp.where(
                batch.same_episode.all(1), sequence_steps, batch.same_episode.sum(1)
            )
            occurrence_counts = preceding_steps[None] + jnp.arange(sequence_steps)[:, None] + 1
            step_weights = step_weights / jnp.minimum(occurrence_counts, sequence_steps).ravel()
        rewards, terminated = (
            jnp.stack([self._slice_steps(x, offset) for offset in range(n_step)])
            for x in (records.reward, records.terminated)
        )
        reward_weights, is_last = compute_n_step_weights(remaining_steps, n_step, self._discount)
        is_bootstrapped = is_last & ~terminated
        return TransitionBatch(
            action=self._slice_steps(records.action),
            action_mask=self._slice_steps(records.action_mask),
            next_action_mask=self.select_bootstrap_rows(records.action_mask, batch),
            rewards=rewards,
            terminated=terminated,
            reward_weights=reward_weights,
            bootstrap_discount=self._discount * (reward_weights * is_bootstrapped).sum(0),
            sample_weight=step_weights / jnp.where(step_weights.any(), step_weights.sum(), 1),
            importance_weight=jnp.tile(batch.weight, sequence_steps),
        )

    def encode_observations(
        self,
        statistics: EncoderStatistics,
        batch: Windows,
        encoder: ObservationEncoder,
        *,
        is_next: bool,
    ) -> Float[Array, "transitions features"]:
        """Returns the features of each first observation, or with `is_next` each bootstrap one."""

        def select_rows(x: Array) -> Array:
            return self.select_bootstrap_rows(x, batch) if is_next else self._slice_steps(x)

        records = batch.rows
        if not self._is_recurrent:
            return encoder.compute_features(statistics, select_rows(records.observation))
        row_count = self.sampling.history + self._sequence_steps + self._n_step * is_next
        actions = jnp.roll(
            encode_action_features(self._action_codec, records.action).swapaxes(0, 1), 1, axis=0
        )
        # A step resets the recurrent state unless its predecessor is known to be in its episode.
        padding = (1, self.sampling.window - 1), (0, 0)
        is_first = jnp.pad(~batch.same_episode.T, padding).at[0].set(True)
        initial_state = jnp.zeros((len(batch.steps), encoder.memory_size))
        features = encoder(
            statistics,
            records.observation.swapaxes(0, 1)[:row_count],
            RecurrentInputs(initial_state, actions[:row_count], is_first[:row_count]),
        )
        return select_rows(features.swapaxes(0, 1))

    def compute_window_errors(
        self, batch: Windows, errors: Float[Array, " transitions"]
    ) -> Float[Array, " windows"]:
        """Returns the mean of `errors` over the valid transitions of each window."""
        errors = jnp.where(self._count_remaining_steps(batch) > 0, errors, 0)
        error_sums = errors.reshape(self._sequence_steps, -1).sum(0)
        return error_sums / batch.steps.clip(1, self._sequence_steps)
