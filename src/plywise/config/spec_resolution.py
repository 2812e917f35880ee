"""Resolves a run's configuration for an environment's spec, and rejects incompatible options."""

from plywise.config.run_config import RunConfig
from plywise.config.scaling import Placement
from plywise.core.errors import UnsupportedGameError, UsageError
from plywise.core.spec import Spec


def resolve_for_spec(
    config: RunConfig, spec: Spec, placement: Placement | None = None
) -> RunConfig:
    """Returns `config` with the presets for `spec`, or raises `UsageError` if incompatible."""
    requirements = config.algorithm.requirements
    if (requirements.environment_kind == "multi_agent") != bool(spec.agents):
        description, suggestions = (
            "no simultaneous-move agents",
            "ppo, sac or, for a turn-based game, muzero",
        )
        if spec.agents:
            description, suggestions = "simultaneous-move agents", "maddpg, matd3, masac or mad3pg"
        raise UsageError(f"{config.env} has {description}; use {suggestions}")
    if spec.privileged_keys and not requirements.supports_privileged_keys:
        raise UsageError(
            f"{config.env} has the privileged_keys {list(spec.privileged_keys)}, which only a "
            "separate critic may read; use ppo, a2c, trpo, ddpg, td3, sac, flash-sac or rpc, or "
            "let the policy read them with an empty privileged_keys (for playground/NAME, in "
            "env_kwargs)"
        )
    try:
        config = config.apply_spec_presets(spec, placement)
    except UnsupportedGameError as error:
        raise UnsupportedGameError(error.algorithm, error.reason, config.env) from None
    reject_options = config.run_options.reject_inactive_options
    if spec.players == 1:
        reject_options(["eval_opponent", "eval_rollouts"], "in a single-player environment")
    if not spec.agents:
        reject_options(["competitive"], "without simultaneous-move agents")
    if requirements.data_source == "online":
        reject_options(
            ["data"], "on an algorithm that learns only from the transitions that it collects"
        )
    if config.run_options.data is None and config.overrides.get("demonstration_fraction"):
        config.algorithm.reject_inactive_options(["demonstration_fraction"], "without data")
    if spec.frames > 1:
        reject_options(
            ["data"], "with frame stacking, because the replay buffer stores only the newest frame"
        )
    return config
