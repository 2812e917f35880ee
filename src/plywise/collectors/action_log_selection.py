"""Selects the `ActionLog` for each kind of host environment."""

from plywise.collectors.action_log import ActionLog
from plywise.collectors.atari_action_log import AtariActionLog
from plywise.collectors.autoreset_log import AutoresetLog
from plywise.core.environment import CompiledEnvironment, Environment, VectorEnv
from plywise.envs.adapters.atari_env import AtariEnvironment
from plywise.envs.adapters.gymnasium_vector_env import GymnasiumVectorEnvironment


def make_action_log(
    vector_env: VectorEnv, template: Environment, seed: int, num_envs: int
) -> ActionLog:
    """Returns the log of `vector_env`. `template` is the first instance of its environment."""
    assert not isinstance(template, CompiledEnvironment)
    if isinstance(vector_env, GymnasiumVectorEnvironment) and not vector_env.can_seed_instances:
        return AutoresetLog(vector_env, seed)
    log_class = AtariActionLog if isinstance(template, AtariEnvironment) else ActionLog
    return log_class(vector_env, template, seed, num_envs)
