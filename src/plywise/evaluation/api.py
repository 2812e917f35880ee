"""The `evaluate` entry point, which builds an evaluator for a policy or a run directory."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any, Literal

from plywise.config.env_kwargs import parse_env_kwargs
from plywise.config.resolution import get_stored_env_name
from plywise.config.resume_validation import read_verified_config
from plywise.config.run_options import ENV_KWARGS_OPTIONS, pop_user_code_options
from plywise.core.errors import UnusedOptionError, UsageError
from plywise.core.jax_settings import apply_jax_settings
from plywise.core.spec import check_spec_compatibility
from plywise.core.types import OptionValues
from plywise.envs.factory import EnvFactory
from plywise.envs.registry import EnvSource, get_env_name, is_same_env_source, needs_user_code
from plywise.evaluation.evaluator import Evaluator
from plywise.evaluation.function_policy import RANDOM_POLICY, FunctionPolicy, RandomPolicy
from plywise.evaluation.opponents import BUILTIN_OPPONENTS, OpponentSource, load_opponent
from plywise.evaluation.results import Evaluation, EvaluationOptions
from plywise.inference.policy import Policy, load
from plywise.storage import system_info
from plywise.storage.run_directory import RunDirectory, RunPath

type SizeRule = Literal["require", "adopt", "limit"]
"""How `num_envs` applies to a vector environment of a fixed size: it must equal that size, is
replaced by it, or limits the number of parallel episodes."""


def evaluate(
    policy: Policy | Callable[..., object] | Literal["random"],
    env: EnvSource,
    *,
    env_kwargs: OptionValues | str | None = None,
    opponent: OpponentSource | None = None,
    **options: Any,
) -> Evaluation:
    """Evaluates `policy` on `env`, deterministically by default.

    `options` are the fields of `EvaluationOptions`. `policy` may also be a function from an
    observation to an action, which is evaluated on the same episodes, one at a time, or "random".
    In a board game, `opponent` is "random" (the default), "rollouts", "perfect", a run directory or
    a policy. In a multi-agent environment, `opponent` controls all agents outside `team`.
    """
    return _evaluate_policy(policy, env, env_kwargs, opponent, options, {})


@apply_jax_settings
def _evaluate_policy(
    policy: Policy | Callable[..., object] | Literal["random"],
    env: EnvSource,
    env_kwargs: OptionValues | str | None,
    opponent: OpponentSource | None,
    options: dict[str, Any],
    defaults: dict[str, Any],
) -> Evaluation:
    """Implements `evaluate`. The size of a vector environment overrides `defaults`."""
    evaluation_options = EvaluationOptions(**defaults | options)
    size_rule: SizeRule = "require" if "num_envs" in options else "adopt"
    with open_evaluator(
        policy, env, env_kwargs, opponent, evaluation_options, size_rule=size_rule
    ) as (evaluator, evaluated_policy):
        result = evaluator(evaluated_policy, evaluation_options.seed, "in evaluation")
    if missing_keys := [
        x for x in evaluation_options.log_info if x not in (result.final_info or {})
    ]:
        raise UsageError(f"log_info: the info of no episode's last step contains {missing_keys}")
    return result


@contextlib.contextmanager
def open_evaluator(
    policy: Policy | Callable[..., object] | Literal["random"],
    env: EnvSource,
    env_kwargs: OptionValues | str | None,
    opponent: OpponentSource | None,
    evaluation_options: EvaluationOptions,
    *,
    allow_cloning: bool = True,
    size_rule: SizeRule = "limit",
) -> Iterator[tuple[Evaluator, Any]]:
    """Yields an evaluator with open environments, and `policy` adapted to `evaluation_options`.

    Unless `allow_cloning`, search in a multi-player game requires a known simulator.
    """
    requested_size = evaluation_options.num_envs
    if is_random := isinstance(policy, str) and policy == RANDOM_POLICY:
        evaluation_options.reject_inactive_options(
            ["drop_observations", "deterministic"], "on random actions"
        )
    elif not isinstance(policy, Policy):
        if not callable(policy):
            raise UsageError(
                "evaluate requires a policy, such as plywise.load(run_directory), or a function "
                f"from an observation to an action; got {policy!r}"
            )
        evaluation_options.reject_inactive_options(
            ["workers"], "on a function, which is evaluated one episode at a time"
        )
        evaluation_options.reject_inactive_options(
            ["drop_observations", "deterministic"], "on a function"
        )
        evaluation_options = dataclasses.replace(evaluation_options, num_envs=1)
    if isinstance(opponent, str | os.PathLike) and opponent not in BUILTIN_OPPONENTS:
        opponent = load_opponent(opponent)
    is_planner = (
        isinstance(policy, Policy) and policy.agent.options.requirements.simulator_access != "none"
    )
    uses_tree_search = any(
        isinstance(x, Policy) and x.agent.options.requirements.simulator_access == "in_act"
        for x in (policy, opponent)
    )
    if not (is_planner or uses_tree_search):
        evaluation_options.reject_inactive_options(
            ["plan"], "unless the policy was trained with alphazero, pi-iw or pi-hiw"
        )
    if evaluation_options.simulations is not None:
        if not isinstance(policy, Policy) or (is_planner and not evaluation_options.plan):
            raise UnusedOptionError(
                "simulations", "without a search, such as the one that plan enables"
            )
        policy = policy.with_simulations(evaluation_options.simulations)
    system_info.enable_compilation_cache()
    kwargs = parse_env_kwargs(env_kwargs or {})
    with EnvFactory(
        env,
        kwargs,
        info_keys=evaluation_options.log_info,
        workers=evaluation_options.workers,
        restorable=is_planner,
        step_timeout=evaluation_options.step_timeout,
        check_precision=False,
        num_envs=min(evaluation_options.num_envs, evaluation_options.episodes),
    ) as env_factory:
        if (provider := env_factory.batched_envs) and provider.fixed_size:
            if size_rule == "require":
                provider.require_size(requested_size)
            elif size_rule == "adopt" and isinstance(policy, Policy):
                evaluation_options = dataclasses.replace(
                    evaluation_options, num_envs=provider.fixed_size
                )
        evaluated_policy: Any = RandomPolicy(env_factory.spec) if is_random else policy
        if callable(policy):
            evaluated_policy = FunctionPolicy(policy, env_factory.spec, evaluation_options.team)
        check_spec_compatibility(evaluated_policy.spec, env_factory.spec, "the policy")
        uses_search = evaluation_options.plan or opponent in ("rollouts", "perfect")
        if (
            uses_search
            and env_factory.spec.players > 1
            and not (allow_cloning or env_factory.is_simulator)
        ):
            raise UsageError(
                f"this opponent searches in clones of {env_factory.name}; if that is not a "
                "physical system, declare it with --simulator"
            )
        yield (
            Evaluator(env_factory, evaluation_options, opponent, uses_tree_search=uses_tree_search),
            evaluated_policy,
        )


def resolve_evaluation_env(
    run: RunPath, env: EnvSource | None, env_kwargs: OptionValues | str | None
) -> tuple[EnvSource, dict[str, object]]:
    """Returns `env` and `env_kwargs`, which default to those that `run` was evaluated with."""
    run_directory = RunDirectory.open_existing(run)
    config = read_verified_config(run_directory)
    env = env or get_stored_env_name(config, run_directory)
    if env_kwargs is None and is_same_env_source(str(config.get("env")), get_env_name(env)):
        training_kwargs, evaluation_kwargs = (
            parse_env_kwargs(config.get(name, {}), name) for name in ENV_KWARGS_OPTIONS
        )
        env_kwargs = training_kwargs | evaluation_kwargs
    return env, parse_env_kwargs(env_kwargs or {})


def get_instance_limit(run: RunPath, env: EnvSource) -> int | None:
    """Returns the `num_envs` of `run` for a custom `env`, which may support no more instances."""
    config = read_verified_config(RunDirectory.open_existing(run))
    return config.get("num_envs") if needs_user_code(get_env_name(env)) else None


def evaluate_run(
    run: RunPath,
    *,
    latest: bool = False,
    env: EnvSource | None = None,
    env_kwargs: OptionValues | str | None = None,
    **options: Any,
) -> Evaluation:
    """Evaluates the best or `latest` policy of `run`, by default on its evaluation environment."""
    env, env_kwargs = resolve_evaluation_env(run, env, env_kwargs)
    instance_limit = get_instance_limit(run, env)
    defaults = {"num_envs": instance_limit} if instance_limit else {}
    functions = pop_user_code_options(options)
    policy = load(run, "latest" if latest else "best", **functions)
    opponent = options.pop("opponent", None)
    return _evaluate_policy(policy, env, env_kwargs, opponent, options, defaults)
