"""Reinforcement learning on JAX, with one command-line interface and one Python API."""

import importlib
from typing import TYPE_CHECKING, Any

from plywise.core.errors import PlywiseError, RunError, Stopped, UsageError

if TYPE_CHECKING:
    from plywise.agents.model_based.mbpo import MBPO
    from plywise.agents.model_based.model_ensemble import MEPPO, METRPO
    from plywise.agents.model_based.pets import PETS
    from plywise.agents.multi_agent.algorithms import MAD3PG, MADDPG, MASAC, MATD3
    from plywise.agents.off_policy.ddpg import DDPG
    from plywise.agents.off_policy.flash_sac import FlashSAC
    from plywise.agents.off_policy.rpc import RPC
    from plywise.agents.off_policy.sac import SAC
    from plywise.agents.off_policy.td3 import TD3
    from plywise.agents.offline.bc import BC
    from plywise.agents.offline.iql import IQL
    from plywise.agents.offline.td3_bc import TD3BC
    from plywise.agents.on_policy.a2c import A2C
    from plywise.agents.on_policy.merlin import MERLIN
    from plywise.agents.on_policy.ppo import PPO
    from plywise.agents.on_policy.trpo import TRPO
    from plywise.agents.tree_search.alphazero import AlphaZero
    from plywise.agents.tree_search.muzero import MuZero
    from plywise.agents.value_based.dqn import DQN
    from plywise.agents.value_based.pqn import PQN
    from plywise.agents.width.pi_iw import PiHIW, PiIW
    from plywise.envs.adapters.jax_env import JaxEnv
    from plywise.envs.games.game import Game
    from plywise.envs.mazes.maze import Maze
    from plywise.estimators.dynamics_model import Model
    from plywise.estimators.mutual_information import mutual_information
    from plywise.evaluation.api import evaluate
    from plywise.evaluation.results import Evaluation
    from plywise.exporters.api import export
    from plywise.inference.policy import Policy, load
    from plywise.tools.interactive.api import play
    from plywise.tools.recording.api import record
    from plywise.tools.reporting.api import report
    from plywise.tools.serving.api import serve
    from plywise.tools.tuning.api import tune
    from plywise.tools.validation.api import check
    from plywise.tools.video.api import watch
    from plywise.training.api import Run, resume, train

__all__ = [
    "A2C",
    "BC",
    "DDPG",
    "DQN",
    "IQL",
    "MAD3PG",
    "MADDPG",
    "MASAC",
    "MATD3",
    "MBPO",
    "MEPPO",
    "MERLIN",
    "METRPO",
    "PETS",
    "PPO",
    "PQN",
    "RPC",
    "SAC",
    "TD3",
    "TD3BC",
    "TRPO",
    "AlphaZero",
    "Evaluation",
    "FlashSAC",
    "Game",
    "JaxEnv",
    "Maze",
    "Model",
    "MuZero",
    "PiHIW",
    "PiIW",
    "PlywiseError",
    "Policy",
    "Run",
    "RunError",
    "Stopped",
    "UsageError",
    "check",
    "evaluate",
    "export",
    "load",
    "mutual_information",
    "play",
    "record",
    "report",
    "resume",
    "serve",
    "train",
    "tune",
    "watch",
]

# Imported lazily: JAX takes about a second to import, which would delay `plywise --help`.
_MODULES = {
    "agents.model_based.model_ensemble": ("MEPPO", "METRPO"),
    "agents.model_based.mbpo": ("MBPO",),
    "agents.model_based.pets": ("PETS",),
    "agents.on_policy.a2c": ("A2C",),
    "agents.off_policy.ddpg": ("DDPG",),
    "agents.on_policy.merlin": ("MERLIN",),
    "agents.off_policy.rpc": ("RPC",),
    "agents.on_policy.ppo": ("PPO",),
    "agents.off_policy.sac": ("SAC",),
    "agents.off_policy.flash_sac": ("FlashSAC",),
    "agents.off_policy.td3": ("TD3",),
    "agents.offline.bc": ("BC",),
    "agents.offline.iql": ("IQL",),
    "agents.offline.td3_bc": ("TD3BC",),
    "agents.on_policy.trpo": ("TRPO",),
    "agents.multi_agent.algorithms": ("MAD3PG", "MADDPG", "MASAC", "MATD3"),
    "agents.tree_search.alphazero": ("AlphaZero",),
    "agents.tree_search.muzero": ("MuZero",),
    "agents.value_based.dqn": ("DQN",),
    "agents.value_based.pqn": ("PQN",),
    "agents.width.pi_iw": ("PiHIW", "PiIW"),
    "envs.games.game": ("Game",),
    "envs.adapters.jax_env": ("JaxEnv",),
    "envs.mazes.maze": ("Maze",),
    "evaluation.results": ("Evaluation",),
    "estimators.dynamics_model": ("Model",),
    "estimators.mutual_information": ("mutual_information",),
    "inference.policy": ("Policy", "load"),
    "evaluation.api": ("evaluate",),
    "training.api": ("Run", "resume", "train"),
    "exporters.api": ("export",),
    "tools.validation.api": ("check",),
    "tools.interactive.api": ("play",),
    "tools.recording.api": ("record",),
    "tools.reporting.api": ("report",),
    "tools.serving.api": ("serve",),
    "tools.tuning.api": ("tune",),
    "tools.video.api": ("watch",),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("plywise")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"plywise.{module}"), name)
    raise AttributeError(f"module 'plywise' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
