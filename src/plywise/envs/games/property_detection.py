"""Detects the properties of a game from random rollouts."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import numpy as np

from plywise.core.environment import CompiledEnvironment, Environment, HostEnvironment, VectorEnv
from plywise.core.spec import Spec
from plywise.envs.host_vector_env import HostVectorEnv
from plywise.envs.jax_vector_env import JaxVectorEnv
from plywise.envs.random_actions import sample_legal_indices

JAX_EPISODE_COUNT, HOST_EPISODE_COUNT, MAX_EPISODE_STEPS = 256, 64, 64


def detect_game_properties(env: Environment) -> Spec:
    """Returns `env.spec` with `alternating`, `zero_sum` and `perfect_information` detected.

    A property is false only if a rollout gave a counterexample.
    """
    results_by_history: dict[int, tuple[int, float]] = {}
    if isinstance(env, CompiledEnvironment):
        properties = [
            _probe_episodes(JaxVectorEnv(env), range(JAX_EPISODE_COUNT), results_by_history)
        ]
    else:
        # A `BatchedEnvironment` is never a turn-based game.
        properties = [
            _probe_episodes(HostVectorEnv([cast(HostEnvironment, env)]), [seed], results_by_history)
            for seed in range(HOST_EPISODE_COUNT)
        ]
    alternating, zero_sum, perfect_information = np.all(properties, axis=0).tolist()
    is_single_player = env.spec.players == 1
    return dataclasses.replace(
        env.spec,
        alternating=alternating or is_single_player,
        zero_sum=zero_sum or is_single_player,
        perfect_information=perfect_information,
    )


def _probe_episodes(
    vector_env: VectorEnv, seeds: Sequence[int], results_by_history: dict[int, tuple[int, float]]
) -> tuple[bool, bool, bool]:
    """Returns (alternating, zero_sum, perfect_information) over one random episode per seed."""
    time_step, active_mask = vector_env.reset(seeds), np.ones(len(seeds), bool)
    # Pairs of episodes share an action seed, which exposes stochasticity at any depth.
    generators = [np.random.default_rng(seed // 2) for seed in seeds]
    alternating = zero_sum = perfect_information = True
    # A hash of each player's observations and actions in each episode. If equal histories lead to
    # different results, the result depends on information that the player cannot observe.
    histories = [[0, 0] for _ in seeds]
    for _ in range(MAX_EPISODE_STEPS):
        actions = np.array(
            list(map(sample_legal_indices, time_step.action_mask, generators, strict=True))
        )
        next_time_step = vector_env.step(actions, active_mask)
        continuation_mask = active_mask & ~(next_time_step.terminated | next_time_step.truncated)
        alternating &= bool((next_time_step.player != time_step.player)[continuation_mask].all())
        zero_sum &= bool(np.allclose(next_time_step.rewards[active_mask].sum(-1), 0, atol=1e-5))
        for env_index in np.flatnonzero(active_mask):
            player, history = time_step.player[env_index], histories[env_index]
            history[player] = hash(
                (history[player], time_step.observation[env_index].tobytes(), actions[env_index])
            )
            observation_bytes = (
                next_time_step.observation[env_index].tobytes()
                if continuation_mask[env_index]
                else b""
            )
            result = hash(observation_bytes), float(next_time_step.rewards[env_index, player])
            perfect_information &= results_by_history.setdefault(history[player], result) == result
        time_step, active_mask = next_time_step, continuation_mask
        if not active_mask.any():
            break
    return alternating, zero_sum, perfect_information
