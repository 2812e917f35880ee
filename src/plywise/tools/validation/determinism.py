"""Checks that a seed determines an episode. Actions are replayed only in a simulator."""

from plywise.core.environment import CompiledEnvironment, VectorEnv
from plywise.envs.registry import needs_user_code
from plywise.tools.validation.findings import get_effective_level
from plywise.tools.validation.options import Finding
from plywise.tools.validation.random_rollout import (
    EpisodeRecord,
    RandomRollout,
    format_error,
    hash_time_step,
)

MAX_EPISODES, MAX_STEPS = 8, 200
SEEDING_FIX = (
    "call super().reset(seed=seed), and sample only from self.np_random or another generator "
    "derived from the seed"
)
NOT_REPRODUCIBLE_SUFFIX = ", so runs are not reproducible"
SIMULATOR_HINT = "if it is not a physical system, pass --simulator to test this"


def _find_divergence(envs: list[VectorEnv], episode: EpisodeRecord, max_steps: int) -> int | None:
    """Returns the first step at which any of `envs` diverges from `episode`, or None.

    The instances step alternately, for at most `max_steps` steps. Step 0 is the reset.
    """
    for step, expected_digest in enumerate(episode.digests[: max_steps + 1]):
        for env in envs:
            time_step = env.step(episode.actions[step - 1]) if step else env.reset([episode.seed])
            if hash_time_step(time_step) != expected_digest:
                return step
    return None


def _replay_episodes(
    rollout: RandomRollout, envs: list[VectorEnv], *, full_episodes: bool = False
) -> int | None:
    """Replays the episodes of `rollout` in `envs`. Returns the first divergent step, or None.

    `full_episodes` replays complete episodes, so that a new instance has the same history as the
    original.
    """
    # Replay a quarter of the rollout's steps, so that the time limit also bounds this check.
    remaining_steps = max(1, len(rollout.step_times) // 4)
    max_steps = remaining_steps if full_episodes else MAX_STEPS
    for episode in rollout.episodes[:MAX_EPISODES]:
        if (step := _find_divergence(envs, episode, min(remaining_steps, max_steps))) is not None:
            return step
        if (remaining_steps := remaining_steps - min(len(episode.actions), max_steps)) <= 0:
            break
    return None


def _check_reproducibility(rollout: RandomRollout) -> Finding:
    initial_state_count = len({episode.digests[0] for episode in rollout.episodes})
    fixed_start_note = "; every episode had the same initial observation" * (
        initial_state_count == 1 < len(rollout.episodes)
    )
    if not rollout.env_factory.is_simulator:
        if _find_divergence([rollout.vector_env], rollout.episodes[0], 0) is None:
            text = (
                f"the same seed gives the same initial observation{fixed_start_note}. No actions "
                "were replayed"
            )
            return Finding("seeding", "ok", text, SIMULATOR_HINT)
        text = f"the same seed gave different initial observations{NOT_REPRODUCIBLE_SUFFIX}"
        return Finding("seeding", "warning", text, f"unless it is a physical system, {SEEDING_FIX}")
    step, error_level = (
        _replay_episodes(rollout, [rollout.vector_env]),
        get_effective_level(rollout, "fault"),
    )
    provider = rollout.env_factory.batched_envs
    can_open_another = not (provider and provider.is_shared)
    if step is not None:
        text = f"the same seed and actions gave a different result at step {step:,}"
        text = text if step else "the same seed gave different initial observations"
        if not can_open_another or (
            _replay_episodes(rollout, [rollout.env_factory.make_vector_env(1)], full_episodes=True)
            is not None
        ):
            return Finding("seeding", error_level, text + NOT_REPRODUCIBLE_SUFFIX, SEEDING_FIX)
        return Finding(
            "seeding",
            get_effective_level(rollout, "warning"),
            f"{text}, although a new instance reproduces the episodes: some state persists across "
            "reset",
            "unless this is intended, reinitialise all episode state in reset. Otherwise a resumed "
            "run differs from an uninterrupted one",
        )
    is_compiled = isinstance(rollout.env_factory.first_env, CompiledEnvironment)
    if (
        not is_compiled
        and can_open_another
        and _replay_episodes(rollout, [rollout.vector_env, rollout.env_factory.make_vector_env(1)])
        is not None
    ):
        return Finding(
            "seeding",
            error_level,
            "one instance reproduces an episode, but not while a second instance also steps, as in "
            "training",
            "give each instance its own state and generator, with none shared through the class, "
            "the module or numpy.random",
        )
    return Finding(
        "seeding", "ok", f"the same seed and actions give the same episode{fixed_start_note}"
    )


def _add_generator_usage(rollout: RandomRollout, finding: Finding) -> Finding:
    """Adds any random generator misuse to `finding`. This is detected without replaying actions."""
    warnings = rollout.env_factory.instrumentation.warnings
    if warning := warnings.get("seeding") or warnings.get("construction"):
        cause, _, fix = warning.rpartition("; ")
    elif rollout.global_generators and needs_user_code(rollout.env_factory.name):
        cause = (
            f"the environment samples from {' and '.join(rollout.global_generators)}, which its "
            "instances share"
        )
        fix = f"plywise seeds it in its own runs, but for any other caller {SEEDING_FIX}"
        finding = finding._replace(text=finding.text.removesuffix(NOT_REPRODUCIBLE_SUFFIX))
    else:
        return finding
    if finding.level == "ok":
        return Finding("seeding", "warning", cause, fix)
    return finding._replace(text=f"{finding.text}: {cause}", remedy=fix)


def check_seeding(rollout: RandomRollout) -> Finding:
    """Returns the "seeding" finding. An exception during replay is reported as an error."""
    try:
        return _add_generator_usage(rollout, _check_reproducibility(rollout))
    except Exception as error:
        fix = "the environment must support reset at any time, and several concurrent instances"
        return Finding(
            "seeding", "fault", f"while replaying an episode, {format_error(error)}", fix
        )
