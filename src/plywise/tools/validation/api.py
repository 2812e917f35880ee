"""Validates an environment, lists the compatible algorithms, and recommends one."""

import warnings
from typing import Any

from plywise.agents import registry
from plywise.config.env_kwargs import parse_env_kwargs
from plywise.core.errors import UsageError
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.spec import Spec
from plywise.core.types import OptionValues
from plywise.envs.adapters.gymnasium_env import INTERMITTENT_MASK_WARNING
from plywise.envs.adapters.gymnasium_vector_env import GymnasiumVectorEnvironment
from plywise.envs.factory import EnvFactory
from plywise.envs.guards.global_rng import preserve_global_states
from plywise.envs.registry import EnvSource, get_env_name, needs_user_code
from plywise.storage import system_info
from plywise.tools.formatting import format_count
from plywise.tools.validation import compatibility, findings
from plywise.tools.validation.determinism import check_seeding
from plywise.tools.validation.options import CheckOptions, CheckResult, Finding
from plywise.tools.validation.random_rollout import RandomRollout, format_error
from plywise.tools.validation.recommendation import TaskProfile, recommend_algorithm

MAX_LISTED_TEAMS = 4


def _describe_spaces(spec: Spec) -> Finding:
    spaces_by_prefix = {"": (spec.observation_space, spec.action_space)}
    if spec.agents:
        observation_spaces, action_spaces = (space.spaces for space in spaces_by_prefix[""])  # type: ignore[attr-defined]
        teams = [*spec.multi_agent_codec.teams.items()][:MAX_LISTED_TEAMS]
        spaces_by_prefix = {
            f"{team} ({len(members)}): ": (
                observation_spaces[members[0]],
                action_spaces[members[0]],
            )
            for team, members in teams
        }
    descriptions = [
        f"{prefix}observations {compatibility.format_space(observation_space)}, actions "
        f"{compatibility.format_space(action_space)}"
        for prefix, (observation_space, action_space) in spaces_by_prefix.items()
    ]
    if spec.privileged_keys:
        descriptions.append(f"only a critic reads {', '.join(spec.privileged_keys)}")
    return Finding("spaces", "ok", "two players; " * (spec.players == 2) + "; ".join(descriptions))


def _describe_vector_env(env_factory: EnvFactory) -> Finding:
    provider, env = env_factory.batched_envs, env_factory.first_env
    assert provider
    size = format_count(provider.fixed_size, "instance") if provider.fixed_size else "any size"
    text = f"a vector environment of {size}"
    if isinstance(env, GymnasiumVectorEnvironment):
        text += f", with the autoreset mode {env.autoreset_mode.name}"
    if not provider.is_shared:
        return Finding("copies", "ok", text)
    fix = "pass a factory to evaluate during training"
    return Finding("copies", "note", f"{text}; it can be evaluated only after training", fix)


def _run_rollout_checks(
    env_factory: EnvFactory, options: CheckOptions
) -> tuple[RandomRollout, list[Finding]]:
    """Collects a random rollout, and returns it with the findings derived from it."""
    with warnings.catch_warnings(record=True) as caught_warnings:
        # An overflow is reported as a separate finding. Other warnings are re-emitted once each.
        warnings.simplefilter("default")
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="plywise")
        rollout = RandomRollout(env_factory, options)
    for warning in caught_warnings:
        if str(warning.message) == INTERMITTENT_MASK_WARNING:
            rollout.errors["mask"] = INTERMITTENT_MASK_WARNING
        else:
            warnings.warn_explicit(warning.message, None, warning.filename, warning.lineno)  # type: ignore[arg-type]
    results = [*findings.check_execution(rollout), *findings.check_action_bounds(rollout)]
    if rollout.step_times:
        results += [
            finding for run_check in findings.ROLLOUT_CHECKS for finding in run_check(rollout)
        ]
    if "failure" in rollout.errors:
        return rollout, [*results, Finding("seeding", "untried", "the environment had failed")]
    results.append(check_seeding(rollout))
    if env_factory.batched_envs:
        results.append(_describe_vector_env(env_factory))
    elif not env_factory.is_simulator:
        fix = "if only one instance can exist, train with --num-envs 1 --eval-episodes 0"
        results.append(
            Finding(
                "copies", "untried", "one instance was created, but training creates several", fix
            )
        )
    return rollout, results


@apply_jax_settings
@preserve_global_states()
def check(
    env: EnvSource, *, env_kwargs: OptionValues | str | None = None, **options: Any
) -> CheckResult:
    """Takes random actions in `env`, and returns the findings. Errors of `env` are not raised.

    `options` are the fields of `CheckOptions`. Actions are replayed, states cloned and a second
    instance created only if the environment is a simulator.
    """
    check_options, parsed_kwargs = CheckOptions(**options), parse_env_kwargs(env_kwargs or {})
    env_name = get_env_name(env)
    system_info.enable_compilation_cache()
    try:
        # Disable RNG isolation, so that the report reflects the environment's own seeding.
        env_factory = EnvFactory(
            env, parsed_kwargs, simulator=check_options.simulator, isolate_rng=False
        )
    except Exception as error:
        if isinstance(error, UsageError) and not needs_user_code(env_name):
            raise
        fix = "fix this error and check again; no other check could run"
        return CheckResult(env_name, [Finding("opening", "fault", format_error(error), fix)])
    with env_factory, warnings.catch_warnings():
        # This warning is reported as a finding.
        warnings.filterwarnings("ignore", INTERMITTENT_MASK_WARNING)
        rollout, results = _run_rollout_checks(env_factory, check_options)
        task = TaskProfile.from_rollout(rollout)
        reasons = {
            algorithm: compatibility.find_incompatibility(
                algorithm, env_name, parsed_kwargs, env_factory.spec
            )
            for algorithm in registry.ALGORITHMS
        }
        candidates = [algorithm for algorithm, reason in reasons.items() if reason is None]
        if planners := [
            algorithm
            for algorithm in candidates
            if registry.resolve_algorithm_class(algorithm).requirements.simulator_access != "none"
        ]:
            restoration_finding = Finding("restoring", "untried", "the environment had failed")
            if "failure" not in rollout.errors:
                restoration_finding = compatibility.check_state_restoration(
                    env_factory, env, parsed_kwargs
                )
            results.append(restoration_finding)
            if restoration_finding.level != "ok":
                is_untested = restoration_finding.level == "untried"
                reason = (
                    compatibility.RESTORE_UNTESTED_REASON
                    if is_untested
                    else compatibility.RESTORE_FAILED_REASON
                )
                reasons |= dict.fromkeys(planners, reason)
    compatible_algorithms = [algorithm for algorithm, reason in reasons.items() if reason is None]
    recommended_algorithm = recommendation_reason = command = None
    if compatible_algorithms:
        recommended_algorithm, recommendation_reason = recommend_algorithm(
            task, compatible_algorithms
        )
        command = compatibility.suggest_train_command(recommended_algorithm, rollout, parsed_kwargs)
    else:
        results.append(
            Finding(
                "algorithms", "fault", "no algorithm is compatible", "see the reason given for each"
            )
        )
    incompatibility_reasons = {algorithm: reason for algorithm, reason in reasons.items() if reason}
    return CheckResult(
        env_name,
        [_describe_spaces(env_factory.spec), *results],
        compatible_algorithms,
        incompatibility_reasons,
        command,
        recommended_algorithm,
        recommendation_reason,
    )
