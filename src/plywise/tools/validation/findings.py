"""Checks that derive findings from a `RandomRollout`, one function per topic."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from plywise.config.run_options import RunOptions
from plywise.core.action_bounds import describe_wide_action_bounds
from plywise.core.environment import BatchedEnvironment, CompiledEnvironment
from plywise.envs.adapters.gymnasium_env import TimedAdapter
from plywise.envs.registry import needs_user_code
from plywise.envs.workers.worker_count import estimate_process_count
from plywise.evaluation.evaluator import DEFAULT_MAX_EPISODE_STEPS
from plywise.tools.formatting import format_count, format_duration
from plywise.tools.validation.options import Finding, Level
from plywise.tools.validation.random_rollout import EpisodeRecord, RandomRollout

Findings = Iterator[Finding]
MAX_EXACT_FLOAT32_INTEGER = 2**24
"""A float32 cannot represent every integer above this."""
MIN_TIME_LIMIT, MIN_TIED_EPISODES, MIN_STEPS = 10, 3, 100
REWARD_OUTLIER_RATIO = 1e5


def get_effective_level(rollout: RandomRollout, level: Level) -> Level:
    """Returns `level` for a custom environment, and "note" for a built-in one.

    Use for findings that do not stop training, which users can fix only in a custom environment.
    """
    return level if needs_user_code(rollout.env_factory.name) else "note"


def check_execution(rollout: RandomRollout) -> Findings:
    if failure := rollout.errors.get("failure"):
        fix = "fix this error and check again; the other findings cover only the steps before it"
        yield Finding("running", "fault", failure, fix)
    else:
        text = f"{len(rollout.step_times):,} random actions in "
        yield Finding("running", "ok", text + format_count(len(rollout.episodes), "episode"))


def check_action_bounds(rollout: RandomRollout) -> Findings:
    if warning := describe_wide_action_bounds(rollout.spec.action_space):
        text, _, fix = warning.rpartition("; ")
        yield Finding("actions", get_effective_level(rollout, "warning"), text, fix)


def check_observations(rollout: RandomRollout) -> Findings:
    topic, errors, findings = "observations", rollout.errors, []
    if "finite" in errors:
        fix = "this stops training; look for a division by zero or a diverging state"
        findings.append(Finding(topic, "fault", errors["finite"], fix))
    # pgx declares no bounds; plywise supplies those of its observation space.
    if "bounds" in errors and not hasattr(rollout.env_factory.first_env, "game"):
        fix = "widen the Box or clip the value. plywise does not clip observations"
        findings.append(
            Finding(topic, get_effective_level(rollout, "fault"), errors["bounds"], fix)
        )
    if "reuse" in errors:
        fix = (
            "return a copy. plywise copies observations, but a wrapper that keeps a reference "
            "would read overwritten values"
        )
        findings.append(
            Finding(topic, get_effective_level(rollout, "warning"), errors["reuse"], fix)
        )
    if warning := rollout.env_factory.instrumentation.warnings.get("precision"):
        text, _, fix = warning.rpartition("; ")
        findings.append(Finding(topic, "warning", text, fix))
    elif rollout.max_magnitude > MAX_EXACT_FLOAT32_INTEGER:
        text = (
            f"a feature reached {rollout.max_magnitude:.3g}, where float32 cannot resolve "
            "differences of 1"
        )
        fix = "subtract any large offset, such as a timestamp's"
        findings.append(Finding(topic, get_effective_level(rollout, "warning"), text, fix))
    if not rollout.has_varying_observations and len(rollout.step_times) >= MIN_STEPS * 10 > len(
        rollout.episodes
    ):
        text = "the observation is constant, so the policy has no input signal"
        findings.append(
            Finding(
                topic,
                get_effective_level(rollout, "warning"),
                text,
                "include the state in the observation",
            )
        )
    yield from findings or [Finding(topic, "ok", "all finite, and within their space")]


def _has_time_feature(episodes: list[EpisodeRecord]) -> bool:
    """Returns whether some feature has a value that occurs only just before each episode ends."""
    trajectories = np.array(
        [
            episode.observations
            for episode in episodes
            if len(episode.observations) == len(episode.digests)
        ]
    )
    if len(trajectories) < 2:
        return False
    # Use the penultimate step, because the final observation may be a placeholder.
    penultimate_step, preceding_steps = trajectories[:, -2], trajectories[:, :-2]
    return bool(
        (
            (penultimate_step == penultimate_step[0]).all(0)
            & (preceding_steps != penultimate_step[0]).all((0, 1))
        ).any()
    )


def _detect_hidden_time_limit(
    rollout: RandomRollout, ended_episodes: list[EpisodeRecord]
) -> Finding | None:
    """Returns a finding if `ended_episodes` suggest a time limit reported as termination.

    The evidence is a spike of terminated episodes at the maximum length.
    """
    length_counts = Counter(len(episode.actions) for episode in ended_episodes)
    max_length, time_limit = max(length_counts), rollout.env_factory.first_env.time_limit
    longest_episodes = [episode for episode in ended_episodes if len(episode.actions) == max_length]
    near_max_count = sum(length_counts[max_length - offset] for offset in (1, 2, 3))
    has_length_spike = len(longest_episodes) >= max(
        MIN_TIED_EPISODES + 3 * near_max_count, len(ended_episodes) / 20
    )
    if (
        not (has_length_spike or (max_length == time_limit and len(longest_episodes) > 1))
        or max_length < MIN_TIME_LIMIT
    ):
        return None
    if (
        any(episode.end_reason == "truncated" for episode in longest_episodes)
        or rollout.spec.players > 1
    ):
        return None
    # A finite-horizon task is valid if the time is observed, or if only its last step is rewarded.
    has_only_final_reward = not any(
        any(episode.rewards[:-1]) for episode in longest_episodes
    ) and any(episode.rewards[-1] for episode in longest_episodes)
    if has_only_final_reward or _has_time_feature(longest_episodes):
        return None
    return Finding(
        "endings",
        get_effective_level(rollout, "fault"),
        f"{len(longest_episodes):,} of {len(ended_episodes):,} episodes were terminated at exactly "
        f"step {max_length:,}, and none lasted longer. This suggests a time limit that is not in "
        "the observation, so the value function would learn that episodes terminate at random",
        "at a time limit return truncated=True and terminated=False. If the task really ends "
        "there, add the remaining time to the observation",
    )


def check_episode_ends(rollout: RandomRollout) -> Findings:
    time_limit, ended_episodes = (
        rollout.env_factory.first_env.time_limit,
        [episode for episode in rollout.episodes if episode.end_reason],
    )
    max_length = max(len(episode.actions) for episode in rollout.episodes)
    limit_text = f"the time limit is {time_limit:,}" if time_limit else "no time limit is declared"
    if time_limit and max_length > time_limit:
        text = f"an episode lasted {max_length:,} steps, and {limit_text}"
        fix = "return truncated=True at the time limit, because evaluation truncates episodes there"
        yield Finding("endings", get_effective_level(rollout, "warning"), text, fix)
    elif not ended_episodes:
        text = f"no episode ended within {max_length:,} steps, and {limit_text}"
        if time_limit or max_length < MIN_STEPS * 10:
            yield Finding("endings", "untried", text, "increase --steps and --seconds")
        else:
            fix = (
                "return truncated=True after some steps, or wrap it in Gymnasium's TimeLimit. "
                "Otherwise training may never reset it, and evaluation truncates episodes at "
                f"{DEFAULT_MAX_EPISODE_STEPS:,} steps"
            )
            yield Finding("endings", get_effective_level(rollout, "warning"), text, fix)
    elif hidden_limit_finding := _detect_hidden_time_limit(rollout, ended_episodes):
        yield hidden_limit_finding
    else:
        reason_counts, lengths = (
            Counter(episode.end_reason for episode in ended_episodes),
            [len(episode.actions) for episode in ended_episodes],
        )
        counts = " and ".join(
            f"{count:,} {reason}" for reason, count in sorted(reason_counts.items())
        )
        text = f"{counts}, after {_format_range(lengths, ',')} steps"
        yield Finding("endings", "ok", text + f"; {limit_text}" * bool(time_limit))


def _format_range(values: Sequence[float], format_spec: str = ".4g") -> str:
    low, high = (format(reduce(values), format_spec) for reduce in (min, max))
    return low if low == high else f"{low} to {high}"


def has_constant_returns(rollout: RandomRollout) -> bool:
    """Returns whether the random actions had no effect on the return."""
    rewards = {reward for episode in rollout.episodes for reward in episode.rewards}
    lengths = {len(episode.actions) for episode in rollout.episodes if episode.end_reason}
    is_constant = rewards == {0} or (len(rewards) == 1 and len(lengths) <= 1)
    return is_constant and rollout.spec.players == 1 and len(rollout.step_times) >= MIN_STEPS


def has_no_positive_reward(rollout: RandomRollout) -> bool:
    """Returns whether the maximum and median rewards are both zero."""
    rewards = [reward for episode in rollout.episodes for reward in episode.rewards]
    return len(rewards) >= MIN_STEPS and max(rewards) == 0 == float(np.median(rewards))


def check_rewards(rollout: RandomRollout) -> Findings:
    rewards = [reward for episode in rollout.episodes for reward in episode.rewards]
    magnitudes = np.abs([reward for reward in rewards if reward])
    if "reward" in rollout.errors:
        fix = "this stops training; make any penalty finite"
        yield Finding("rewards", "fault", rollout.errors["reward"], fix)
    elif has_constant_returns(rollout):
        text = (
            f"all {len(rewards):,} rewards were {rewards[0]:g}, so random actions give no learning "
            "signal"
        )
        fix = (
            "verify that other rewards are reachable. If they are sparse, add reward shaping, or "
            "explore with --curiosity or pi-iw"
        )
        yield Finding("rewards", get_effective_level(rollout, "warning"), text, fix)
    elif len(magnitudes) and magnitudes.max() > REWARD_OUTLIER_RATIO * (
        typical_magnitude := np.percentile(magnitudes, 75)
    ):
        text = (
            f"the largest magnitude, {magnitudes.max():.3g}, dominates the typical magnitude of "
            f"{typical_magnitude:.3g}"
        )
        fix = "the reward scale does not matter, but this ratio does; reduce it below about 1,000"
        yield Finding("rewards", get_effective_level(rollout, "warning"), text, fix)
    elif rollout.spec.players > 1:
        yield Finding("rewards", "ok", f"at most {magnitudes.max(initial=0):.4g} in magnitude")
    else:
        text = f"{_format_range(rewards)} per step"
        text += f", and zero at {1 - len(magnitudes) / len(rewards):.1%} of steps" * (0 in rewards)
        if returns := [sum(episode.rewards) for episode in rollout.episodes if episode.end_reason]:
            text += f"; a random policy's mean return is {np.mean(returns):.4g}"
        yield Finding("rewards", "ok", text)


def check_action_masks(rollout: RandomRollout) -> Findings:
    if "mask" in rollout.errors:
        text, _, fix = rollout.errors["mask"].rpartition("; ")
        yield Finding("masks", get_effective_level(rollout, "fault"), text, fix)
    elif rollout.legal_fractions and min(rollout.legal_fractions) < 1:
        yield Finding(
            "masks",
            "ok",
            f"{np.mean(rollout.legal_fractions):.0%} of the actions are legal, on average",
        )
    elif rollout.legal_fractions:
        yield Finding("masks", "ok", "every action was always legal")


def check_speed(rollout: RandomRollout) -> Findings:
    # Use the median, because the first step may include warm-up costs.
    wall_seconds, cpu_seconds = np.median(rollout.step_times, axis=0)
    text = (
        f"{1e3 * wall_seconds:.2g} ms per step"
        if wall_seconds < 0.1
        else f"{wall_seconds:.2g} s per step"
    )
    worker_count = estimate_process_count(wall_seconds, cpu_seconds, RunOptions.num_envs)
    if isinstance(rollout.env_factory.first_env, CompiledEnvironment):
        yield Finding("speed", "ok", f"{text} from Python; training compiles it, and is far faster")
    elif isinstance(env := rollout.env_factory.first_env, BatchedEnvironment):
        yield Finding("speed", "ok", f"{text} of {format_count(env.num_envs, 'instance')}")
    elif not isinstance(env, TimedAdapter):
        yield Finding("speed", "ok", f"{text}; this environment does not support workers")
    elif not worker_count:
        yield Finding("speed", "ok", f"{text}; workers would not help")
    else:
        text += ", mostly spent waiting" * bool(cpu_seconds < wall_seconds / 2)
        text += f", so 100,000 steps take {format_duration(1e5 * wall_seconds)} in one process"
        fix = (
            f"--workers {worker_count} steps instances in parallel, if subprocesses can create them"
        )
        if rollout.env_factory.is_simulator:
            fix = "training starts workers automatically if they help, because this is a simulator"
        yield Finding("speed", "note", text, fix)


ROLLOUT_CHECKS = (
    check_observations,
    check_episode_ends,
    check_rewards,
    check_action_masks,
    check_speed,
)
