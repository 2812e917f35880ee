"""The run options that a vector environment implies or excludes."""

import logging

from plywise.config.run_options import RunOptions
from plywise.core.errors import UsageError
from plywise.envs.factory import EnvFactory

logger = logging.getLogger("plywise")


def get_env_defaults(env_factory: EnvFactory) -> dict[str, object]:
    """Returns the defaults of the run options that depend on a vector environment."""
    if (provider := env_factory.batched_envs) is None:
        return {}
    defaults: dict[str, object] = {"eval_every": 0} if provider.is_shared else {}
    return defaults | ({"num_envs": provider.default_size} if provider.default_size else {})


def validate_vector_env_options(env_factory: EnvFactory, options: RunOptions) -> None:
    """Raises `UsageError` if `options` contradict a vector environment of `env_factory`."""
    if (provider := env_factory.batched_envs) is None:
        return
    name = env_factory.name
    provider.require_size(options.num_envs)
    if options.cluster and provider.fixed_size:
        raise UsageError(
            f"cluster cannot divide the {provider.fixed_size} instances of {name} among "
            f"{options.workers} workers; pass a factory with a parameter named num_envs"
        )
    if not (provider.is_shared and options.eval_episodes):
        return
    if options.eval_every or options.until is not None:
        setting = f"eval_every={options.eval_every}" if options.eval_every else "until"
        raise UsageError(
            f"{setting} requires evaluations during training, which would interrupt the episodes "
            f"of {name}; pass a factory, so that evaluation gets its own vector environment"
        )
    logger.warning(
        "%s is evaluated only after training, as evaluation resets it; pass a factory to "
        "evaluate periodically",
        name,
    )
