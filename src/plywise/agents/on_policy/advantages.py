"""Turns a rollout and its values into normalised advantages and value targets."""

from functools import partial

import jax.numpy as jnp
from jaxtyping import Array, Float

from plywise.agents.components.reward_scaling import RewardScaler
from plywise.agents.on_policy.minibatches import TrainingSamples, find_episode_starts
from plywise.agents.on_policy.networks import AbstractActorCritic, rescale_critic
from plywise.agents.on_policy.options import OnPolicyOptions
from plywise.core.action_codec import ActionCodec
from plywise.core.agent import AgentState
from plywise.core.pytree import fuse_into_one_kernel
from plywise.core.timestep import Transition
from plywise.maths import losses, returns
from plywise.maths.running_statistics import MAX_SCALE_DROP, compute_moments
from plywise.networks.parameter_layout import ParameterLayout

MIN_ADVANTAGE_STD = 0.1
"""In multiples of the reward scale."""


def _get_min_advantage_std(reward_rms: Array, reward_scale: Array) -> Float[Array, ""]:
    """Returns the magnitude below which advantages are mostly critic error.

    Full-size updates on that error would move a converged policy away from its optimum. The
    threshold is a fraction of the run's `reward_scale`, capped at this rollout's root mean square
    reward, `reward_rms`, which is far smaller once the agent has eliminated a large cost.
    """
    min_std = MIN_ADVANTAGE_STD * reward_scale
    return jnp.where(reward_rms > 0, jnp.minimum(min_std, reward_rms), min_std)


def estimate_advantages(
    options: OnPolicyOptions,
    action_codec: ActionCodec,
    critic_layout: ParameterLayout[AbstractActorCritic],
    state: AgentState,
    trajectory: Transition,
    value: Float[Array, "time envs"],
    next_value: Float[Array, "time envs"],
) -> tuple[AgentState, TrainingSamples, dict[str, Array]]:
    """Returns the state with updated reward and value statistics, the samples, and metrics.

    `value` and `next_value` belong to each transition's observation and next observation.
    """
    extras, (policy, learner) = trajectory.extras, state
    done_flags, is_auto = (
        (trajectory.terminated, trajectory.truncated),
        options.reward_scale == "auto",
    )
    previous_transform = learner.reward_statistics.get_transform(options.discount)
    statistics = learner.reward_statistics.update_statistics(
        trajectory.reward, done_flags[0], options.discount
    )
    transform, reward = statistics.get_transform(options.discount), trajectory.reward
    metrics: dict[str, Array] = {}
    old_scale, scale, is_reset = policy.scale, policy.scale, jnp.bool_(False)
    if is_auto:
        reward_scaler = RewardScaler(options.reward_scale, options.discount)
        reward, is_clipped = reward_scaler.clip_and_shift_rewards(
            statistics, transform, reward, trajectory.terminated
        )
        metrics["learner/clipped_rewards"] = is_clipped.mean()
        # Values that were fitted to rewards of a discarded scale would dominate these rewards.
        has_scale_dropped = previous_transform.is_known & (
            previous_transform.scale > MAX_SCALE_DROP * transform.scale
        )
        is_trained = policy.scale.rollouts > 0
        is_reset = has_scale_dropped | (~is_trained & (policy.scale.variance > 0))
        shift = jnp.where(is_trained, previous_transform.value_offset - transform.value_offset, 0.0)
        value, next_value = (jnp.where(is_reset, 0.0, x + shift) for x in (value, next_value))
        old_scale = policy.scale._replace(mean=policy.scale.mean + shift)
    estimate_advantage = partial(
        returns.compute_gae,
        *(reward, value, next_value, *done_flags),
        discount=options.discount,
    )
    advantage = estimate_advantage(gae_lambda=options.gae_lambda)
    target = value + (
        advantage if options.value_targets == "gae" else estimate_advantage(gae_lambda=1)
    )
    offset = transform.value_offset if is_auto else 0.0
    # Stacked, these columns need one reduction for their means, and one for their variances.
    rows = jnp.stack([value, target, target - value, advantage, reward], axis=-1)
    means, variances = fuse_into_one_kernel(compute_moments(rows.reshape(-1, 5)))
    value_mean, target_mean, error_mean, advantage_mean, _ = means
    _, target_variance, error_variance, advantage_variance, _ = variances
    *_, advantage_rms, reward_rms = jnp.sqrt(means**2 + variances)
    metrics |= {
        "learner/value": offset + value_mean,
        "learner/return": offset + target_mean,
        "learner/advantage": advantage_mean,
        "learner/advantage_deviation": jnp.sqrt(advantage_variance),
        "learner/explained_variance": losses.compute_explained_variance(
            error_variance, target_variance
        ),
        "histogram/advantage": losses.compute_histogram(advantage, advantage_rms),
    }
    if is_auto:
        rollout_count = jnp.where(is_reset, 0.0, policy.scale.rollouts)
        scale = old_scale._replace(rollouts=rollout_count).update_moments(
            target_mean, target_variance
        )
    if is_auto or options.fit_value_bias:
        # The least-squares correction of the bias. By gradient steps alone it takes many rollouts,
        # and the critic saturates its hidden units to represent the offset sooner.
        value_shift = error_mean if options.fit_value_bias else 0.0
        critic = rescale_critic(
            critic_layout, policy.networks[-1], old_scale, scale, is_reset, value_shift
        )
        policy = policy._replace(networks=(*policy.networks[:-1], critic), scale=scale)
    value_std = policy.scale.std
    min_std = _get_min_advantage_std(reward_rms, transform.scale) * transform.is_known
    metrics["learner/step_scale"] = jnp.where(advantage_rms < min_std, advantage_rms / min_std, 1.0)
    if options.normalise_advantages:
        advantage = (advantage - advantage_mean) / jnp.maximum(
            jnp.sqrt(advantage_variance), min_std + 1e-6 * value_std
        )
    else:
        advantage /= value_std
    if options.advantage_limit:
        advantage = advantage.clip(-options.advantage_limit, options.advantage_limit)
    discrete_actions, _ = action_codec.split_components(trajectory.action)
    target = (target - policy.scale.mean) / value_std
    samples = TrainingSamples(
        trajectory.action_mask,
        discrete_actions,
        extras.continuous_actions,
        extras.log_probability,
        advantage,
        target,
    )
    if options.recurrent:
        is_first = find_episode_starts(trajectory)
        samples = samples._replace(previous_action=extras.carries[0].action, is_first=is_first)
    return AgentState(policy, learner._replace(reward_statistics=statistics)), samples, metrics
