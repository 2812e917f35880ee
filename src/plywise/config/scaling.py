"""Scales the defaults with `num_envs`, and the default `num_envs` with the device.

Defaults and presets are chosen for a few environment instances. With thousands, they would give
thousands of small sequential updates per iteration, and too few steps to finish an episode.
"""

import logging
import math
from collections.abc import Collection
from typing import NamedTuple

from plywise.config.run_options import RunOptions
from plywise.core.agent import Algorithm, Schedule
from plywise.core.devices import Platform
from plywise.core.spec import Spec
from plywise.maths.schedules import MAX_STEPS

MAX_UNSCALED_ENVS = 64
"""Defaults and presets apply unchanged up to this `num_envs`, or up to the preset's if larger."""
MAX_DEFAULT_ENVS_PER_GPU = 2048
MAX_DEFAULT_OBSERVATION_BYTES = 2**24
"""Limits the default `num_envs` per GPU by the size of one batch of observations."""
MIN_ACTIONS_PER_ENV = 2048
"""The default `steps` and `num_envs` give each instance at least this many actions."""
MIN_ROLLOUT_STEPS, MIN_EPOCHS = 32, 4
MAX_REPLAY_BATCH_FACTOR = 8
MAX_SELF_PLAY_UPDATE_FACTOR = 4
"""Limits the growth of the updates per iteration, beyond which self-play reuses its data less."""
WARMUP_ACTIONS_PER_ENV, REPLAY_ROWS_PER_ENV = 32, 256
MIN_EVALUATIONS, MIN_METRICS_ROWS = 10, 50
"""Scaling stops lengthening `eval_every` and `log_every` at these counts per run."""
MAX_UPDATES_PER_ITERATION = 2000
"""Above `MAX_UNSCALED_ENVS` instances, more updates per iteration than this cause a warning."""
SCALED_RUN_OPTIONS = ("steps", "eval_every", "log_every")

logger = logging.getLogger("plywise")

type ScaledValues = dict[str, object]


class Placement(NamedTuple):
    """The properties of a run's device and environment that its defaults depend on."""

    platform: Platform
    has_jax_env: bool


def _round_down_to_power_of_two(value: float) -> int:
    return 2 ** int(math.log2(max(1, value)))


def scale_defaults(
    algorithm: Algorithm,
    run_options: RunOptions,
    spec: Spec,
    placement: Placement | None,
    fixed_names: Collection[str],
    preset_num_envs: int,
) -> ScaledValues:
    """Returns new values for the options that scale, except for those in `fixed_names`.

    `algorithm` and `run_options` hold the unscaled defaults, and the values of `fixed_names`.
    `preset_num_envs` is the `num_envs` for which the preset's other values were chosen.
    """
    has_jax_env = placement is not None and placement.has_jax_env
    is_on_gpu = placement is not None and placement.platform == "gpu"
    num_envs = run_options.num_envs
    current_values = run_options.to_dict() | algorithm.to_dict()
    values: ScaledValues = {}
    if is_on_gpu and algorithm.gpu_defaults:
        values |= {name: x for name, x in algorithm.gpu_defaults.items() if name not in fixed_names}
        other_values = {name: x for name, x in algorithm.to_dict().items() if name not in values}
        algorithm, _ = algorithm.resolve_values(other_values, values, spec)
    if has_jax_env and "num_envs" not in fixed_names:
        # More instances would multiply the updates of a fixed `batch_size` or `updates_per_step`.
        can_scale = algorithm.family and {"batch_size", "updates_per_step"}.isdisjoint(fixed_names)
        if is_on_gpu and can_scale and not run_options.cluster:
            num_envs = max(num_envs, _get_gpu_num_envs(algorithm, run_options, spec))
        values["num_envs"] = num_envs = num_envs + -num_envs % run_options.num_devices
    unscaled_envs = max(MAX_UNSCALED_ENVS, preset_num_envs)
    if algorithm.family and num_envs > unscaled_envs:
        schedule = algorithm.build(spec).schedule(num_envs)
        steps = run_options.steps
        if "steps" not in fixed_names:
            steps = max(steps, num_envs * schedule.steps_per_move * MIN_ACTIONS_PER_ENV)
        values |= _scale_run_options(run_options, num_envs, unscaled_envs, steps)
        if epsilon_steps := algorithm.to_dict().get("epsilon_steps"):
            scaled_steps = min(epsilon_steps * num_envs // unscaled_envs, steps // 4)
            values["epsilon_steps"] = max(epsilon_steps, scaled_steps)
        if algorithm.family == "on_policy":
            values |= _scale_on_policy_options(
                algorithm, num_envs, unscaled_envs, steps, fixed_names
            )
        else:
            values |= _scale_replay_options(algorithm, schedule, num_envs, unscaled_envs, steps)
    return {
        name: value
        for name, value in values.items()
        if name not in fixed_names and current_values.get(name, value) != value
    }


def warn_of_unscaled_options(run_options: RunOptions, schedule: Schedule) -> None:
    """Warns if the options that scaling could not change do not suit a large `num_envs`."""
    if (num_envs := run_options.num_envs) <= MAX_UNSCALED_ENVS:
        return
    iteration_steps = num_envs * schedule.rollout_steps * schedule.steps_per_move
    if iteration_steps > run_options.steps:
        logger.warning(
            "steps is %d, but one iteration of num_envs=%d takes %d steps; increase steps or "
            "lower num_envs",
            run_options.steps,
            num_envs,
            iteration_steps,
        )
    update_count = round(iteration_steps * schedule.updates_per_step)
    if update_count > MAX_UPDATES_PER_ITERATION:
        logger.warning(
            "num_envs=%d gives %d sequential updates per iteration, which is slow; set %s",
            num_envs,
            update_count,
            "a lower updates_per_step" if schedule.sampling else "a larger batch_size",
        )


def _get_gpu_num_envs(algorithm: Algorithm, run_options: RunOptions, spec: Spec) -> int:
    """Returns the largest `num_envs` that the step budget and the observation size allow."""
    schedule, codec = algorithm.build(spec).schedule(run_options.num_envs), spec.observations
    observation_bytes = codec.width * codec.dtype().itemsize
    max_envs_per_gpu = min(
        MAX_DEFAULT_ENVS_PER_GPU, MAX_DEFAULT_OBSERVATION_BYTES / observation_bytes
    )
    max_num_envs = run_options.steps / (schedule.steps_per_move * MIN_ACTIONS_PER_ENV)
    return _round_down_to_power_of_two(
        min(max_envs_per_gpu * run_options.num_devices, max_num_envs)
    )


def _scale_run_options(
    run_options: RunOptions, num_envs: int, unscaled_envs: int, steps: int
) -> ScaledValues:
    def scale_interval(interval: int, min_count: int) -> int:
        return max(interval, min(interval * num_envs // unscaled_envs, steps // min_count))

    return {
        "steps": steps,
        "eval_every": scale_interval(run_options.eval_every, MIN_EVALUATIONS),
        "log_every": scale_interval(run_options.log_every, MIN_METRICS_ROWS),
    }


def _scale_on_policy_options(
    algorithm: Algorithm,
    num_envs: int,
    unscaled_envs: int,
    steps: int,
    fixed_names: Collection[str],
) -> ScaledValues:
    """Shortens the rollout, and then keeps its minibatch count instead of the minibatch size."""
    options = algorithm.to_dict()
    rollout_steps = options["rollout_steps"]
    unscaled_size = unscaled_envs * rollout_steps
    if "rollout_steps" not in fixed_names:
        shortened_steps = max(MIN_ROLLOUT_STEPS, unscaled_size // num_envs)
        rollout_steps = min(
            rollout_steps, _round_down_to_power_of_two(min(shortened_steps, steps / num_envs))
        )
        rollout_steps += -rollout_steps % getattr(algorithm, "sequence_steps", 1)
    values: ScaledValues = {"rollout_steps": rollout_steps}
    if "batch_size" in options:
        growth = max(1, num_envs * rollout_steps / unscaled_size)
        epochs = max(min(options["epochs"], MIN_EPOCHS), round(options["epochs"] / growth**0.5))
        values |= {"batch_size": round(options["batch_size"] * growth), "epochs": epochs}
    return values


def _scale_replay_options(
    algorithm: Algorithm, schedule: Schedule, num_envs: int, unscaled_envs: int, steps: int
) -> ScaledValues:
    """Replaces many small updates per iteration by fewer and larger ones."""
    assert schedule.sampling
    options, growth = algorithm.to_dict(), num_envs / unscaled_envs
    batch_factor = min(_round_down_to_power_of_two(growth), MAX_REPLAY_BATCH_FACTOR)
    update_divisor = growth
    values: ScaledValues = {}
    if algorithm.family == "self_play":
        # Search makes each transition expensive, so it is sampled as often as before.
        update_divisor = max(batch_factor, growth / MAX_SELF_PLAY_UPDATE_FACTOR)
        values["learning_rate_half_life"] = math.ceil(
            options["learning_rate_half_life"] / update_divisor
        )
    warmup_steps = min(num_envs * schedule.steps_per_move * WARMUP_ACTIONS_PER_ENV, steps // 4)
    if (min_replay_size := num_envs * REPLAY_ROWS_PER_ENV) > schedule.sampling.replay_size:
        values["replay_size"] = min_replay_size
    if schedule.sampling.recency_rows:
        values["recency_steps"] = min(round(schedule.sampling.recency_rows * growth), MAX_STEPS)
    return values | {
        "batch_size": options["batch_size"] * batch_factor,
        "updates_per_step": schedule.updates_per_step / update_divisor,
        "warmup_steps": max(schedule.warmup_steps, warmup_steps),
    }
